import errno
import json
import subprocess
import sys

import jsonschema
import pytest
import yaml
from click.testing import CliRunner

from cudnn_compile import spec
from cudnn_compile.cli import main
from docs.generate import generated

from .samples import CASES, FRONTEND, ROOT, SUITE, matmul, pointwise, typed

MISSPELLED = CASES / "misspelled_tag.yaml"
EXAMPLE = ROOT / "graphs/examples/projection.yaml"


def run(*arguments, **keys):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **keys)


def test_text_marks_the_source_line():
    result = run("validate", MISSPELLED, EXAMPLE)
    assert result.exit_code == 1
    heading, source, marker, help, _, summary = result.stdout.splitlines()
    assert heading.startswith(f"{MISSPELLED}:7:11: error[unknown-tag]: ")
    assert source[marker.index("^") : len(marker)] == "RMSNORM"
    assert help.endswith("did you mean `RMS_NORM`?")
    assert summary == "Checked 2 files: 1 error."


def test_json_covers_every_file(write):
    result = run("validate", write("{", "a.json"), MISSPELLED, "--format", "json")
    faults = json.loads(result.stdout)
    assert [fault["code"] for fault in faults] == ["syntax", "unknown-tag"]
    assert list(faults[0]) == ["path", "line", "column", "severity", "code", "message", "help"]
    assert run("validate", ROOT / "graphs", "--strict", "--format", "json").stdout == "[]\n"


def test_github_and_sarif_escape_the_path(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write(MISSPELLED.read_text(), "a, 50%.yaml")
    (line,) = run("validate", path.name, "--format", "github").stdout.splitlines()
    assert line.startswith("::error file=a%2C 50%25.yaml,line=7,col=11,title=unknown-tag::")
    (sarif_run,) = json.loads(run("validate", path, "--format", "sarif").stdout)["runs"]
    (result,) = sarif_run["results"]
    assert result["ruleId"] in [rule["id"] for rule in sarif_run["tool"]["driver"]["rules"]]
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "a%2C%2050%25.yaml"},
        "region": {"startLine": 7, "startColumn": 11},
    }


def test_sarif_rules_have_what_github_requires():
    (sarif_run,) = json.loads(run("validate", EXAMPLE, "--format", "sarif").stdout)["runs"]
    for rule in sarif_run["tool"]["driver"]["rules"]:
        assert all(0 < len(rule[key]["text"]) <= 1024 for key in ("shortDescription", "fullDescription", "help"))


def test_sarif_messages_hold_no_placeholder_and_no_link(write):
    graph = pointwise("ABS", [4])
    graph["nodes"][0]["inputs"]["IN_0"] = "{0} [a](1)"
    (sarif_run,) = json.loads(run("validate", write(json.dumps(graph)), "--format", "sarif").stdout)["runs"]
    message = sarif_run["results"][0]["message"]["text"]
    assert "`{{0}} [a\\](1)`" in message and "{{dim: [...]}}" in message


def test_only_strict_fails_on_warnings(write):
    path = write(yaml.dump(matmul(typed("FLOAT", [4, 4]), [4, 4])))
    assert [run("validate", path, *flags).exit_code for flags in ([], ["--strict"])] == [0, 1]


def test_two_graphs_may_not_write_one_plan(write, tmp_path):
    for name in ("a/same.yaml", "b/Same.json"):
        write(json.dumps(pointwise("ABS", [4])), name)
    (fault,) = json.loads(run("validate", tmp_path, "--format", "json").stdout)
    assert fault["code"] == "duplicate-plan"
    assert "same.yaml" in fault["message"]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["validate", "absent.yaml"], 2, "error: absent.yaml does not exist"),
        (["validate", EXAMPLE, "--set", "Q=1"], 2, "no graph has the parameter `Q`"),
        (["infer", EXAMPLE, "--set", "T"], 2, "NAME=INTEGER"),
        (["infer", MISSPELLED], 1, "^^^^^^^"),
        (["infer", MISSPELLED, "--format", "json"], 1, "invalid graph: 1 error"),
        (["nonsense"], 2, "No such command"),
    ],
)
def test_failures_go_to_standard_error(arguments, status, words):
    result = run(*arguments)
    assert (result.exit_code, result.stdout) == (status, "")
    assert words in result.stderr


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (KeyboardInterrupt, 130, ""),
        (KeyError, 2, "internal error"),
        (MemoryError, 2, "out of memory"),
        (OSError(errno.ENOMEM, "no memory"), 2, "out of memory"),
    ],
)
def test_no_traceback(error, status, words, monkeypatch):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(spec, "GraphFile", fail)
    result = run("infer", EXAMPLE, env={"CUDNN_COMPILE_TRACEBACK": None})
    assert (result.exit_code, result.stderr.partition(":")[0]) == (status, words)


def test_a_closed_pipe_is_quiet():
    command = [sys.executable, "-m", "cudnn_compile", "schema"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_validate_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "cudnn_compile", "validate", EXAMPLE]
    log = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "pydantic" in modules
    # Not `cuda` itself: cuda-bindings 12 imports that empty namespace as Python starts.
    assert modules.isdisjoint({"numpy", "cuda.bindings", "cuda.pathfinder", "cudnn_compile.cuda", "cudnn_compile.api"})


@pytest.mark.parametrize("output_format", ["yaml", "json"])
@pytest.mark.parametrize("path", [EXAMPLE, FRONTEND[0]], ids=lambda path: path.stem)
def test_infer_prints_a_graph_file(path, output_format, write):
    printed = run("infer", path, "--format", output_format).stdout_bytes
    assert spec.load(write(printed, f"other.{output_format}")) == spec.load(path)


def test_infer_takes_parameters():
    assert yaml.safe_load(run("infer", EXAMPLE, "--set", "T=3").stdout)["tensors"]["y"]["dim"] == [1, 3, 3072]


def test_shell_completion():
    words = {"COMP_WORDS": "cudnn-compile validate --format s", "COMP_CWORD": "3"}
    assert run(env={"_CUDNN_COMPILE_COMPLETE": "bash_complete"} | words).stdout == "plain,sarif\n"


def test_the_schema_takes_valid_graphs_and_refuses_typos():
    schema = json.loads(run("schema").stdout)
    jsonschema.Draft7Validator.check_schema(schema)
    validator = jsonschema.Draft7Validator(schema)
    for path in SUITE:
        validator.validate(yaml.safe_load(path.read_text()))
    validator.validate(spec.to_document(spec.load(FRONTEND[0])))
    text = EXAMPLE.read_text()
    validator.validate(yaml.safe_load(text.lower().replace("bfloat16", "bf16")))
    for right, wrong in (("RMS_NORM", "RMSNORM"), ("SCALE", "GAIN"), ("layout", "order"), ("INFERENCE", "EVAL")):
        assert not validator.is_valid(yaml.safe_load(text.replace(right, wrong)))


def test_generated_files_are_current():
    stale = [path.name for path, text in generated().items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "run `python -m docs.generate`"
