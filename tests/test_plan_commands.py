"""`compile`, `inspect`, `run`, `verify` and `bench`, as a user calls them."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from cudnn_compile import spec
from cudnn_compile.cli import main
from cudnn_compile.plan import plan_file
from tests.plans import assert_right, bias_relu, with_cudnn_step
from tests.random_graphs import random_inputs
from tests.test_reference_cases import CASES, FOLDER

ROOT = Path(__file__).parents[1]


def cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def write(folder, name, region):
    path = folder / f"{name}.json"
    path.write_text(json.dumps({**spec.to_document(region), "name": name}), "utf-8")
    return path


def test_a_plan_for_a_target_is_untuned(for_h100, tmp_path):
    source = ROOT / "graphs/examples/projection.yaml"
    assert cli("compile", source, "--target", "H100", "--set", "T=16", "-o", tmp_path).exit_code == 0
    found = json.loads(cli("inspect", tmp_path / "projection.plan", "--format", "json").stdout)
    assert (found["name"], found["format_version"], found["params"]["T"]) == ("projection", 3, 16)
    assert "H100" in found["device"] and found["cudnn_version"].startswith("9.") and found["workspace_bytes"] > 0
    assert not found["tuned"] and not found["verified"] and found["tensors"]["y"]["role"] == "output"
    assert [(step["kind"], len(step["nodes"])) for step in found["steps"]] == [("generated", 1)] * 2
    assert "untuned, not yet verified" in cli("inspect", tmp_path / "projection.plan").stdout


def test_a_failed_graph_keeps_its_earlier_plan_and_stops_no_other(for_h100, tmp_path):
    write(tmp_path, "fine", bias_relu())
    write(tmp_path, "huge", bias_relu(2**20, 2**16))
    (tmp_path / "typo.yaml").write_bytes((FOLDER / "misspelled_tag.yaml").read_bytes())
    (plans := tmp_path / "plans").mkdir()
    (plans / "huge.plan").write_bytes(plan_file.MAGIC + b"earlier")
    result = cli("compile", tmp_path, "--target", "h100", "-o", plans)
    assert result.exit_code == 1 and "Wrote 1 plan" in result.stdout and "2 failed" in result.stdout
    assert "invalid graph: 1 error" in result.stderr and "unsupported graph: huge: " in result.stderr
    assert sorted(path.name for path in plans.iterdir()) == ["fine.plan", "huge.plan"]
    assert (plans / "huge.plan").read_bytes() == plan_file.MAGIC + b"earlier"


def test_no_gpu_and_no_target_names_the_option(for_h100, tmp_path):
    command = [sys.executable, "-m", "cudnn_compile", "compile", write(tmp_path, "g", bias_relu()), "-o", tmp_path]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join(path for path in sys.path if Path(path).name != "startup")
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 2 and result.stderr.startswith("installation: ") and "--target h100" in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--target", "h1000"], "h100, h200"), (["--engine", "x"], "is no engine"), (["--set", "Q=1"], "no parameter")],
)
def test_a_wrong_call_exits_with_2(options, message, for_h100, tmp_path):
    result = cli("compile", write(tmp_path, "g", bias_relu()), "-o", tmp_path / "plans", *options)
    assert result.exit_code == 2 and message in result.stderr and not (tmp_path / "plans").exists()


def run_case(name, tmp_path, *options):
    case, source = CASES[name], FOLDER / f"{name}.yaml"
    np.savez(tmp_path / "in.npz", **case.get("inputs", {}))
    result = cli("run", source, "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz", *options)
    if error := case.get("error"):
        assert result.exit_code == 1 and all(word in result.stderr for word in error["mentions"])
        assert any(f"{source}:{line}:" in result.stderr for line in error["lines"])
        return
    assert result.exit_code == 0, result.stderr
    with np.load(tmp_path / "out.npz") as outputs:
        assert_right(spec.load(source), case["inputs"], outputs)
        for output, expected in case["outputs"].items():
            np.testing.assert_allclose(outputs[output], expected, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("name", sorted(CASES))
def test_a_case_on_the_cpu(name, tmp_path):
    run_case(name, tmp_path, "--reference")


@pytest.mark.parametrize("name", sorted(CASES))
def test_a_case_on_the_gpu(name, machine, tmp_path):
    run_case(name, tmp_path)


@pytest.fixture(scope="module")
def tuned(machine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    result = cli("compile", write(folder, "g", bias_relu()), "-o", folder, "--deterministic")
    assert result.exit_code == 0, result.stderr
    return folder / "g.plan"


def test_a_tuned_plan_runs_and_can_be_rebuilt(tuned, tmp_path):
    found = json.loads(cli("inspect", tuned, "--format", "json").stdout)
    assert found["tuned"] and found["verified"] and found["steps"][0]["time_us"] > 0
    inputs = random_inputs(bias_relu(), 0)
    np.savez(tmp_path / "in.npz", **inputs)
    assert cli("run", tuned, "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz").exit_code == 0
    with np.load(tmp_path / "out.npz") as outputs:
        assert_right(bias_relu(), inputs, outputs)
    assert cli("compile", tuned, "--target", "h200", "-o", tmp_path).exit_code == 0
    rebuilt = plan_file.read(tmp_path / "g.plan")
    assert "H200" in rebuilt.device and rebuilt.settings["deterministic"]


def test_verify_judges_every_plan_of_a_folder(tuned, tmp_path):
    right = plan_file.read(tuned)
    other = json.loads(json.dumps(right.graph).replace("RELU_FWD", "ABS"))
    plan_file.write(right, tmp_path / "a.plan")
    plan_file.write(replace(right, graph=other), tmp_path / "b.plan")
    plan_file.write(replace(with_cudnn_step(right), cudnn_version="9.1.0"), tmp_path / "c.plan")
    (tmp_path / "d.plan").write_bytes(tuned.read_bytes()[:-1])
    result = cli("verify", tmp_path, "--format", "json")
    fine, wrong, stale, cut = (entry["error"] for entry in json.loads(result.stdout))
    assert result.exit_code == 1 and fine is None
    assert "it is wrong" in wrong and "cuDNN 9.1.0" in stale and "truncated" in cut


def test_bench_gives_a_time_and_a_floor(tuned):
    result = cli("bench", tuned, "--format", "json")
    (found,) = json.loads(result.stdout)
    assert result.exit_code == 0 and found["time_us"] > 0 and found["floor_us"] > 0
    assert [step["time_us"] for step in found["steps"]] == [found["time_us"]]
