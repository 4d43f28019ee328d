"""A plan from before the rules of docs/numbers.md opens, but does not run if they change its results."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import cudnn_compile
from cudnn_compile import CacheMissError, PlanError, spec
from cudnn_compile.cuda import cudnn
from cudnn_compile.pipeline.running import run_on_host_arrays
from cudnn_compile.plan import plan_file
from cudnn_compile.plan.obsolete import changed_result
from tests.cache.samples import cli

DATA = Path(__file__).parent / "data"
STORED = DATA / "format-2/obsolete"
CAUSES = {
    "rounding_remainder": "`hi` reaches",
    "double_constant": "`tenth` is FLOAT",
    "integer_product": "`t` saturates",
}


@pytest.mark.parametrize("name", CAUSES)
def test_it_opens_but_does_not_run_even_when_saved_again(name, machine, tmp_path):
    assert json.loads(cli("inspect", STORED / f"{name}.plan", "--format", "json").stdout)["name"] == name
    content = replace(plan_file.read(STORED / f"{name}.plan"), device=machine.device.model, verified=True)
    plan_file.write(replace(content, cudnn_version=cudnn.version()), tmp_path / "again.plan")
    with pytest.raises(PlanError, match=f"obsolete.*0.2.0.*{CAUSES[name]}.*cudnn-compile compile"):
        cudnn_compile.load(tmp_path / "again.plan")


def test_rebuilding_it_applies_the_rules(machine):
    plan = cudnn_compile.compile(STORED / "rounding_remainder.plan", effort="heuristic")
    results = run_on_host_arrays(plan, {"x": np.full(4, 1 + 2**-10)})
    assert results["lo"].tolist() == [2**-10] * 4


def test_rebuilding_says_which_types_only_the_source_can_change(libraries, caplog):
    cudnn_compile.compile(STORED / "double_constant.plan", target="h100")
    assert "`tenth` is FLOAT" in caplog.text and "compile its graph file" in caplog.text


def test_a_cache_misses_it_and_replaces_it(libraries, tmp_path, monkeypatch):
    cache, source = shutil.copytree(STORED / "cache", tmp_path / "cache"), DATA / "cases/rounding_remainder.yaml"
    monkeypatch.setattr(cudnn, "version", lambda: plan_file.read(STORED / "rounding_remainder.plan").cudnn_version)
    with pytest.raises(CacheMissError, match="obsolete"):
        cudnn_compile.PlanCache(cache).get(source, target="h100")
    assert "1 built" in cli("cache", "build", source, "--target", "h100", "--cache-dir", cache).stdout
    assert cudnn_compile.PlanCache(cache).get(source, target="h100").content.obsolete is None


@pytest.mark.parametrize("path", sorted(DATA.glob("format-?/*.plan")), ids=lambda path: path.stem)
def test_other_old_plans_still_run(path):
    assert plan_file.read(path).obsolete is None


@pytest.mark.parametrize(
    ("name", "obsolete"),
    [("maximum_is_found", True), ("cast_and_back", True), ("rank2_bias", False), ("rmsnorm_backward_rank3", False)],
)
def test_which_graphs_the_rules_change(name, obsolete):
    graph = spec.load(DATA / f"cases/{name}.yaml")
    steps = [("generated", [node.name for node in graph.nodes])]
    assert bool(changed_result("0.2.0", spec.to_document(graph), steps)) == obsolete
    assert changed_result("0.3.0", spec.to_document(graph), steps) is None


@pytest.mark.parametrize("form", ["c", "frontend"])
def test_it_is_not_exported(form, tmp_path):
    refusal = cli("export", STORED / "double_constant.plan", "--format", form, "-o", tmp_path / "out", status=1)
    assert "is obsolete" in refusal.stderr and not list(tmp_path.iterdir())


def test_inspect_says_that_it_will_not_run():
    assert "obsolete, so it will not run: it was made by" in cli("inspect", STORED / "double_constant.plan").stdout
