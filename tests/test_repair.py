"""What the search does when a winner turns out wrong, or a pinned engine slow."""

from dataclasses import replace

from cudnn_compile.tune.search import Search
from cudnn_compile.workers import bench
from tests.lowering.graphs import graph, matmul
from tests.plans import bias_relu, build
from tests.random_graphs import random_inputs
from tests.random_graphs.campaign import run_plan


def test_only_the_step_that_makes_the_whole_plan_wrong_is_replaced(pools, monkeypatch, caplog):
    tensors = {"a": [20, 8], "b": [8, 24], "c": [24, 40], "d": [40, 24]}
    region = graph(tensors, matmul(result="p"), matmul("p", "c", "q"), matmul("q", "d"))
    before = [step.engine for step in build(region, pools).steps]
    solve = Search.solve

    def with_a_planted_fault(search, part):
        """The second product's winner leaves some of its result unwritten."""
        anonymous, schedule = solve(search, part)
        if "q" in part.producers and not search.settings.exclude_engines:
            (step,) = schedule.steps
            schedule = replace(schedule, steps=(replace(step, launches=(replace(step.launches[0], block=32),)),))
        return anonymous, schedule

    monkeypatch.setattr(Search, "solve", with_a_planted_fault)
    content = build(region, pools)
    after = [step.engine for step in content.steps]
    assert (after[0], after[2]) == (before[0], before[2]) and after[1] != before[1] and "plain" not in before
    assert "made the whole plan wrong" in content.steps[1].trials[0].lost
    assert f"{before[1]} passed alone for matmul_2" in caplog.text
    assert run_plan(content, region, random_inputs(region, 0)) == {}


def test_a_pinned_engine_is_used_however_slow(pools, monkeypatch):
    monkeypatch.setattr(bench, "_TOO_SLOW_RATIO", 0)
    monkeypatch.setattr(bench, "_LAUNCH_NOISE_US", 0)
    # In this process, where every candidate now counts as hopelessly slow.
    monkeypatch.setattr(pools._bench, "run", lambda job, *arguments, timeout: job(*arguments))
    (step,) = build(bias_relu(), pools, "default", ["plain"]).steps
    assert step.engine == "plain"
