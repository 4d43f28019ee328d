"""What `export --format c` writes, and that it compiles. Nothing here needs a GPU."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import cudnn_compile
from cudnn_compile.cli import main
from cudnn_compile.export.c import sources, text
from cudnn_compile.plan import plan_file
from tests.lowering.graphs import SUITE
from tests.plans import with_cudnn_step

STRICT = ["-pedantic", "-Wshadow", "-Wconversion", "-Wcast-qual"]  # beside -Wall -Wextra -Werror
AWKWARD = ['a"; int x = */ \\', "??/", "a.b", "a_b", "a-b", "%s%n", "größe 7", "€", "int", "${prefix}"]
DATA = Path(__file__).parents[1] / "data"
FILES = ["a_plan.c", "a_plan.h", "a_plan.inc"]


@pytest.fixture(scope="module")
def plan(libraries):
    """For an H100. It has a range, a weight that is prepared, a host scalar, and names that are no identifiers."""
    first, *others, last = AWKWARD
    tensors = {name: {"dim": ["linux", 8]} for name in (first, *others)}
    tensors |= {"w": {"dim": [8], "weight": True}, "*/": {"dim": [1], "is_pass_by_value": True, "data_type": "FLOAT"}}
    nodes, total = [{"tag": "POINTWISE", "mode": "EXP", "inputs": {"IN_0": "w"}, "outputs": {"OUT_0": "sum"}}], "sum"
    for name in (first, *others, "*/"):
        inputs, total = {"IN_0": total, "IN_1": name}, last if name == "*/" else f"{total}+"
        nodes.append({"tag": "POINTWISE", "mode": "ADD", "inputs": inputs, "outputs": {"OUT_0": total}})
    sizes = {"params": {"linux": 4}, "ranges": {"linux": [2, 9]}}
    document = {"name": '%s "', **sizes, "io_data_type": "HALF", "tensors": tensors, "nodes": nodes, "outputs": [last]}
    return cudnn_compile.compile(document, target="h100", exclude_engines="cudnn").content


@pytest.fixture
def export(plan, tmp_path):
    def export(*options, content=plan, file="a.plan"):
        plan_file.write(content, tmp_path / file)
        arguments = ["export", str(tmp_path / file), "--format", "c", "-o", str(tmp_path / "out"), *options]
        return CliRunner().invoke(main, arguments)

    return export


def listed(folder):
    return sorted(path.name for path in folder.iterdir())


def imported_symbols(path):
    return set(subprocess.check_output(["nm", "--undefined-only", "--just-symbols", path], text=True).split())


def test_the_command_says_what_it_wrote_and_warns_of_an_unverified_plan(plan, export, tmp_path):
    result = export()
    assert result.exit_code == 0 and listed(tmp_path / "out") == FILES
    assert "inputs and outputs: 10, weights: 1, host scalars: 1" in result.stdout and "linux = 2 to 9" in result.stdout
    assert "link with: -lcuda -pthread" in result.stdout and "no GPU has checked" in result.stderr
    assert not export(content=replace(plan, verified=True)).stderr
    assert "libcudnn" in export(content=with_cudnn_step(plan.at())).stdout
    unfinished = replace(plan, steps=tuple(replace(step, finished=False) for step in plan.steps))
    assert "meant for cuDNN" in export(content=unfinished).stderr


def test_the_files_are_named_after_the_plan_or_as_asked(export, tmp_path):
    assert export(file="3d net.v2.plan").exit_code == export("--name", "pthread").exit_code == 0
    assert {name.partition(".")[0] for name in listed(tmp_path / "out")} == {"n3d_net_v2_plan", "pthread_plan"}
    for name in ("../a", "a b", "7", "", "a\n", "a" * 300):
        result = export("--name", name)
        assert result.exit_code == 2 and "must be an ASCII letter" in result.stderr
    result = CliRunner().invoke(main, ["export", str(tmp_path / "a.plan"), "--name", "a", "-o", str(tmp_path / "b")])
    assert result.exit_code == 2 and "--format c" in result.stderr


@pytest.mark.parametrize("name", FILES)
def test_only_an_earlier_export_is_replaced(name, export, tmp_path):
    assert [export().exit_code, export().exit_code] == [0, 0]
    for path in (tmp_path / "out").iterdir():
        path.unlink()
    (tmp_path / "out" / name).write_text("/* mine */")
    result = export()
    assert result.exit_code == 2 and "is not a file that `export` wrote" in result.stderr
    assert listed(tmp_path / "out") == [name] and (tmp_path / "out" / name).read_text() == "/* mine */"


def test_a_file_in_place_of_the_folder_is_kept(export, tmp_path):
    (tmp_path / "out").write_text("mine")
    assert export().exit_code == 2 and (tmp_path / "out").read_text() == "mine"


def test_an_obsolete_plan_is_refused(export, tmp_path, monkeypatch):
    monkeypatch.setattr(plan_file, "changed_result", lambda *_: "its rules have changed")
    result = export()
    assert result.exit_code == 1 and "obsolete" in result.stderr and not (tmp_path / "out").exists()


def test_a_plan_of_an_earlier_format_is_exported_without_any_cuda_package(tmp_path):
    stored = next(path for path in sorted(DATA.glob("format-[12]/*.plan")) if not plan_file.read(path).obsolete)
    script = "import sys; sys.modules['cuda'] = None; from cudnn_compile.cli import main; main()"
    subprocess.run([sys.executable, "-c", script, "export", stored, "--format", "c", "-o", tmp_path], check=True)
    assert len(listed(tmp_path)) == 3


@settings(max_examples=100)
@given(st.lists(st.text("ab2_. é", min_size=1, max_size=4), unique=True))
def test_names_become_distinct_words_and_a_word_stays_as_it_is(names):
    words = text.distinct_words(names)
    assert len(set(words)) == len(names) and all(re.fullmatch(r"[A-Za-z0-9]+(_[A-Za-z0-9]+)*", each) for each in words)
    assert all(word == name for word, name in zip(words, names, strict=True) if name.isascii() and name.isalnum())


def test_literals_hold_every_pair_of_bytes(compilers, tmp_path):
    pairs = bytes(byte for first in range(256) for second in range(256) for byte in (first, second)) + b"??/??="
    for data in (pairs, bytes(byte for byte in pairs if byte < 128)):
        source = f"const char data[] = {text.long_string(data)};"
        subprocess.run(["gcc", "-std=c99", "-xc", "-", "-c", "-o", tmp_path / "a.o"], input=source.encode(), check=True)
        assert data + b"\0" in (tmp_path / "a.o").read_bytes()


@pytest.mark.parametrize(("compiler", "standard"), [("gcc", "-std=c99"), ("g++", "-std=c++11")])
def test_the_source_compiles_without_a_warning_and_links_only_what_it_calls(
    compiler, standard, plan, compilers, tmp_path
):
    from benchmarks.export import compile_with

    for prefix, content in (("own_plan", plan), ("cudnn_plan", with_cudnn_step(plan.at()))):
        sources.write(content, tmp_path, prefix)
        built = tmp_path / f"{prefix}.o"
        compile_with(compiler, [standard, "-O2", *STRICT, "-c", tmp_path / f"{prefix}.c", "-o", built], [])
        called = imported_symbols(built)
        assert "cuLaunchKernelEx" in called and ("cudnnBackendExecute" in called) == content.needs_cudnn
        assert not any(re.match("cuda[A-Z]|nvrtc|_Z" + "|cudnn" * (not content.needs_cudnn), each) for each in called)
        defined = subprocess.check_output(["nm", "--extern-only", "--defined-only", "--just-symbols", built], text=True)
        assert all(each.startswith(f"{prefix}_") for each in defined.split())


def test_two_exports_share_a_cpp_program_that_reads_their_names_with_no_gpu(plan, compilers, machine, tmp_path):
    from benchmarks.export import compile_with
    from tests.export.building import driver_path

    for prefix in ("first_plan", "second_plan"):
        sources.write(plan, tmp_path, prefix)
    (tmp_path / "main.cpp").write_text(
        """
        #include <cstdio>
        #include "first_plan.h"
        #include "second_plan.h"
        int main() {
          cudnn_compile_tensor tensor;
          const int64_t params[second_plan_num_params] = {5};
          for (int index = 0; !second_plan_describe_tensor(index, params, &tensor); ++index)
            if (first_plan_find_tensor(tensor.name) == index) printf("%s %zu\\n", tensor.name, tensor.bytes);
          first_plan_describe_tensor(first_plan_tensor_a_b, nullptr, &tensor);
          printf("%s %zu\\n%s\\n", tensor.name, tensor.bytes, first_plan_info.name);
          printf("%s|%s\\n", first_plan_last_error(), second_plan_last_error());
        }
        """
    )
    files = ["-xc", tmp_path / "first_plan.c", "-xc++", tmp_path / "second_plan.c", tmp_path / "main.cpp", "-xnone"]
    compile_with("g++", [*files, "-o", tmp_path / "main"], [driver_path()])
    *tensors, largest, name, errors = subprocess.check_output([tmp_path / "main"], encoding="utf-8").splitlines()
    assert sorted(tensors) == sorted(f"{each} 80" for each in AWKWARD)
    assert (largest, name, errors) == ("a_b 144", plan.name, "|there is no tensor 10: the plan has 10")


def test_the_declarations_of_cudnn_are_those_of_its_header(libraries, compilers, tmp_path):
    from cuda import pathfinder

    from benchmarks.export import compile_with

    content = cudnn_compile.compile(SUITE / "wgrad_stem.yaml", target="h100", whole_graph=True).content
    sources.write(content, tmp_path, "a_plan")
    declared = re.findall(r"^  (CUDNN_(?:ATTR|TYPE|BACKEND)_\w+) = (\d+)", (tmp_path / "a_plan.c").read_text(), re.M)
    checks = (f'_Static_assert({name} == {value}, "");' for name, value in declared)
    (tmp_path / "both.c").write_text("\n".join(["#include <cudnn.h>", '#include "a_plan.c"', *checks]))
    # cudnn.h wants only these of the CUDA runtime, whose own header needs those of the compiler.
    (tmp_path / "cuda_runtime_api.h").write_text(
        "#include <stddef.h>\ntypedef struct CUstream_st *cudaStream_t;\ntypedef struct CUgraph_st *cudaGraph_t;\n"
    )
    headers = pathfinder.find_nvidia_header_directory("cudnn")
    compile_with("gcc", ["-fsyntax-only", f"-I{tmp_path}", "-isystem", headers, tmp_path / "both.c"], [])
    assert len(declared) == 11
