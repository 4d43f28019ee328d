"""No command overwrites its input or a file of another kind."""

import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import cudnn_compile
from cudnn_compile import UsageError
from cudnn_compile.cache.compiling import Compiler
from cudnn_compile.plan import plan_file
from tests.plans import bias_relu
from tests.test_plan_commands import cli, write

TENSORRT = b"ftrt\x01\0\0\0 an engine that took an hour to build"
links = pytest.mark.parametrize("link", [os.symlink, os.link])


@pytest.fixture(scope="module")
def built(libraries, tmp_path_factory):
    """Two plans whose graphs have one name, by their number of rows."""
    plans = {}
    for rows in (8, 16):
        folder = tmp_path_factory.mktemp("built")
        assert compile_to(folder, write(folder, "g", bias_relu(rows))).exit_code == 0
        plans[rows] = (folder / "g.plan").read_bytes()
    return plans


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_work(monkeypatch):
    """A refusal must come before the compiler is started."""
    monkeypatch.setattr(Compiler, "__init__", lambda *_: pytest.fail("the work began"))


def compile_to(output, *sources, target="h100"):
    return cli("compile", *sources, "--target", target, "-o", output)


def put(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content)


def contents():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def rows_in(folder):
    return {path.name: plan_file.read(path).tensors[0].dim[0] for path in Path(folder).iterdir()}


def assert_refused(words, *arguments):
    before = contents()
    result = cli(*arguments)
    assert result.exit_code == 2 and words in result.stderr, result.stderr
    assert contents() == before


@pytest.mark.parametrize("output", ["plans", "elsewhere"])
def test_each_plan_is_rebuilt_under_its_own_file_name(built, output):
    put("plans/decode.plan", built[8])
    put("plans/g.plan", built[16])
    os.symlink("decode.plan", "plans/latest.plan")
    assert compile_to(output, "plans", target="h200").exit_code == 0
    assert rows_in(output) == {"decode.plan": 8, "g.plan": 16, "latest.plan": 8}
    assert all("H200" in plan_file.read(path).device for path in Path(output).iterdir())
    assert Path("plans/latest.plan").is_symlink()


def test_a_plan_does_not_replace_another_input(built):
    put("a/g.plan", built[8])
    put("b/g.plan", built[16])
    for first in ("a/g.plan", write(Path(), "g", bias_relu(4))):
        result = compile_to("b", first, "b/g.plan")
        assert result.exit_code == 2 and "would replace the input b/g.plan" in result.stderr
        assert rows_in("b") == {"g.plan": 16}


def test_two_sources_do_not_write_one_file(built):
    put("a/g.plan", built[8])
    put("b/g.plan", built[16])
    result = compile_to("out", "a", "b")
    assert result.exit_code == 2 and "a/g.plan and b/g.plan would both write out/g.plan" in result.stderr
    assert rows_in("out") == {"g.plan": 8}
    os.symlink("g.plan", "out/h.plan")
    result = compile_to("out", write(Path(), "g", bias_relu(2)), write(Path(), "h", bias_relu(4)))
    assert result.exit_code == 2 and rows_in("out") == {"g.plan": 2, "h.plan": 2}


def test_another_tools_plan_stays_and_the_other_graphs_go_on(libraries):
    put("plans/g.plan", TENSORRT)
    result = compile_to("plans", write(Path(), "g", bias_relu()), write(Path(), "h", bias_relu()))
    assert result.exit_code == 2 and "plans/g.plan exists and is not a cudnn-compile plan" in result.stderr
    assert "Wrote 1 plan" in result.stdout and Path("plans/g.plan").read_bytes() == TENSORRT


@links
def test_compile_does_not_write_through_a_link_to_its_graph(link, no_work):
    link(write(Path(), "g", bias_relu()), "g.plan")
    assert_refused("would replace the input g.json", "compile", "g.json", "--target", "h100", "-o", ".")


@pytest.mark.parametrize(("output", "words"), [("notes/plans", "notes is not a folder"), (".", "it is a folder")])
def test_a_place_that_cannot_be_written_is_refused_before_the_work(output, words, no_work):
    put("notes", b"text")
    Path("g.plan").mkdir()
    assert_refused(words, "compile", write(Path(), "g", bias_relu()), "--target", "h100", "-o", output)


def test_a_caches_entry_is_not_rebuilt_into_a_plain_plan(no_work):
    shutil.copytree(Path(__file__).parent / "data/format-2/cache", "cache")
    (family,) = Path("cache/plans").iterdir()
    assert_refused("`cache build` rebuilds", "compile", family, "--target", "h100", "-o", family)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_a_damaged_plan_of_any_format_may_be_replaced(built, data):
    whole, magic = built[8], len(plan_file.MAGIC)
    at = data.draw(st.integers(0, 80))
    damaged = [
        whole[:at],
        whole[: magic + at] + b"\xff" + whole[magic + at + 1 :],  # the version, a length or the header
        whole.replace(b"\r\n", b"\n"),
        whole.decode("latin-1").encode(),
    ]
    put("g.plan", data.draw(st.sampled_from(damaged)))
    plan_file.write(plan_file.decode(built[16], "plan"), "g.plan")
    assert rows_in(".") == {"g.plan": 16}


def test_save_leaves_another_file(built):
    put("g.plan", built[8])
    put("engine.plan", TENSORRT)
    plan = cudnn_compile.compile("g.plan", target="h100")
    with pytest.raises(UsageError, match="is not a cudnn-compile plan"):
        plan.save("engine.plan")
    assert Path("engine.plan").read_bytes() == TENSORRT


@pytest.fixture
def run():
    """The arguments of `run`, up to the output's name."""
    np.savez("x.npz", x=np.full((8, 32), -1))
    np.savez("bias.npz", bias=np.full(32, 3))
    return "run", write(Path(), "g", bias_relu()), "--inputs", "x.npz", "--inputs", "bias.npz", "--reference", "-o"


@pytest.mark.parametrize("output", ["out.npz", "out.safetensors"])
def test_run_replaces_an_earlier_output(run, output):
    Path(output).touch()
    assert [cli(*run, output).exit_code for _ in range(2)] == [0, 0] and Path(output).stat().st_size


@links
@pytest.mark.parametrize("source", ["g.json", "x.npz", "bias.npz"])
def test_run_does_not_replace_an_input(run, link, source):
    link(source, "out.npz")
    assert_refused(f"would replace the input {source}", *run, "out.npz")


def test_run_does_not_replace_a_file_of_another_kind(run):
    put("notes.safetensors", b"only a name says that this is data")
    with zipfile.ZipFile("model.pt", "w") as archive:
        archive.writestr("model/data.pkl", b"weights")
    os.symlink("model.pt", "out.npz")
    assert_refused("is not a .safetensors file", *run, "notes.safetensors")
    assert_refused("is not a .npz file", *run, "out.npz")


def test_run_does_not_replace_a_checkpoint(run):
    save_file({"fc.weight": np.ones(4)}, "model.safetensors", {"format": "pt"})
    assert_refused("as `run` writes them", *run, "model.safetensors")


def test_a_plan_under_any_name_is_rebuilt_if_it_is_named_but_not_with_its_folder(built):
    put("plans/g.plan", built[8])
    put("plans/g.bak", built[16])
    assert compile_to("all", "plans").exit_code == compile_to("one", "plans/g.bak").exit_code == 0
    assert (rows_in("all"), rows_in("one")) == ({"g.plan": 8}, {"g.bak": 16})
    assert "this is a plan" in cli("validate", "plans/g.bak").stdout
