"""A plan with no cuDNN step needs no cuDNN, nor any one version of it."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import cudnn_compile
from cudnn_compile import InstallationError, PlanError
from cudnn_compile.devices import load_target
from cudnn_compile.pipeline import building
from cudnn_compile.pipeline.running import run_on_host_arrays
from cudnn_compile.plan import plan_file
from cudnn_compile.runtime.plan import check_machine
from tests.cache.samples import cli, listed
from tests.plans import assert_right, bias_relu, build, with_cudnn_step
from tests.random_graphs import random_inputs

DATA = Path(__file__).parent / "data"
OTHER_CUDNNS = pytest.mark.parametrize("version", ["9.99.0", None])


@pytest.fixture(scope="module")
def content(libraries, pools):
    return build(bias_relu(), pools, exclude=["cudnn"])


def assert_runs(path):
    inputs = random_inputs(bias_relu(), 0)
    with cudnn_compile.load(path) as plan:
        assert_right(bias_relu(), inputs, run_on_host_arrays(plan, inputs))


@OTHER_CUDNNS
def test_it_runs_and_is_verified_and_timed(version, content, install_cudnn, tmp_path):
    plan_file.write(content, path := tmp_path / "p.plan")
    install_cudnn(version)
    assert_runs(path)
    assert "right" in cli("verify", path).stdout
    assert json.loads(cli("bench", path, "--format", "json").stdout)[0]["time_us"] > 0


@pytest.mark.parametrize(("version", "finished"), [("9.99.0", True), (None, True), (None, False)])
def test_an_untuned_one_is_verified_once(version, finished, content, install_cudnn, user_cache, tmp_path, monkeypatch):
    steps = tuple(replace(step, finished=finished) for step in content.steps)
    plan_file.write(replace(content, verified=False, steps=steps), path := tmp_path / "p.plan")
    install_cudnn(version)
    assert_runs(path)
    monkeypatch.delattr(building, "pools_for")
    assert_runs(path)
    assert len(listed(user_cache)) == 1 and "1 whole, 0 damaged" in cli("cache", "verify").stdout


def test_one_that_calls_cudnn_says_so_and_stops_no_other(content, install_cudnn, tmp_path):
    plan_file.write(with_cudnn_step(content), tmp_path / "a.plan")
    plan_file.write(content, tmp_path / "b.plan")
    install_cudnn(None)
    with pytest.raises(InstallationError, match=f"a.plan calls cuDNN {content.cudnn_version}, but .* not found"):
        cudnn_compile.load(tmp_path / "a.plan")
    first, second = json.loads(cli("verify", tmp_path, "--format", "json", status=2).stdout)
    assert "calls cuDNN" in first["error"] and second["error"] is None


@OTHER_CUDNNS
def test_plans_of_earlier_formats_are_tied_only_to_what_they_call(version, machine, install_cudnn, monkeypatch):
    monkeypatch.setattr("cudnn_compile.cuda.driver.describe", lambda ordinal: load_target("h100"))
    install_cudnn(version)
    for name in ("format-1/generated.plan", "format-2/thin.plan"):
        check_machine(plan_file.read(DATA / name), 0, name)
    with pytest.raises(PlanError if version else InstallationError, match=r"cuDNN 9\.19\.0"):
        check_machine(plan_file.read(DATA / "format-1/cudnn.plan"), 0, "cudnn.plan")


@pytest.mark.parametrize(("name", "needs"), [("generated", "any cuDNN or none"), ("cudnn", "cuDNN 9.19.0")])
def test_inspect_says_which_cudnn_a_plan_needs(name, needs):
    path = DATA / f"format-1/{name}.plan"
    assert cli("inspect", path).stdout.splitlines()[0].endswith(f"with {needs}")
    assert json.loads(cli("inspect", path, "--format", "json").stdout)["needs_cudnn"] == (name == "cudnn")
