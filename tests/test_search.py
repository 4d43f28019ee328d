"""The search treats backends and families alike, knowing none by name."""

from dataclasses import replace

import pytest

from cudnn_compile import DeviceError, spec
from cudnn_compile.backends.cudnn.backend import CudnnBackend
from cudnn_compile.backends.generated import backend, families
from cudnn_compile.backends.generated.backend import GeneratedBackend
from cudnn_compile.backends.interface import Offer, Priority
from cudnn_compile.passes.simplify import simplify
from cudnn_compile.pipeline import building
from cudnn_compile.tune.settings import family_of
from cudnn_compile.verify.tools import Tools
from cudnn_compile.verify.verification import Verdict
from cudnn_compile.workers import bench
from cudnn_compile.workers.threads import Once
from tests.lowering.graphs import SUITE, graph, matmul, pointwise
from tests.plans import bias_relu, build
from tests.random_graphs import random_inputs
from tests.random_graphs.campaign import run_plan


@pytest.fixture
def fresh(pools, monkeypatch):
    """`pools`, with no memory of earlier searches."""
    monkeypatch.setattr(pools, "once", Once())
    return pools


def timed_by(pools, monkeypatch, clock):
    """Every candidate is right, and takes what `clock` says for the list of its launches' entry points."""

    def judge(graph, executables, timed, proven_us=()):
        return [Verdict(clock([launch.entry for launch in each.launches])) for each in executables]

    monkeypatch.setattr(pools, "judge", judge)
    monkeypatch.setattr(pools, "compare", lambda graph, plans, _: [v.time_us for v in judge(graph, plans, True)])


@pytest.fixture
def stand_in_for_cudnn(monkeypatch):
    """cuDNN offers one engine for every region: the plain kernel, whose entry point is then called `cudnn`."""

    def offer(self, region, toolchain, is_allowed):
        (plain,) = GeneratedBackend().offer(region, toolchain, "plain".__eq__).candidates

        def build_it():
            (step,) = (schedule := plain.build()).steps
            launches = tuple(replace(launch, entry="cudnn") for launch in step.launches)
            return replace(schedule, steps=(replace(step, kind="cudnn", engine="cudnn:1", launches=launches),))

        names = {"backend": "cudnn", "family": "cudnn:1", "engine": "cudnn:1"}
        return Offer([replace(plain, **names, priority=Priority.ALWAYS, build=build_it)])

    monkeypatch.setattr(CudnnBackend, "offer", offer)


@pytest.mark.usefixtures("stand_in_for_cudnn")
@pytest.mark.parametrize(("cudnn_us", "winner"), [(0.9, "cudnn"), (1.003, "cudnn"), (1.02, "generated")])
def test_cudnn_competes_against_a_kernel_at_the_floor_and_wins_a_tie(cudnn_us, winner, fresh, monkeypatch):
    timed_by(fresh, monkeypatch, lambda entries: cudnn_us if entries == ["cudnn"] else 1.0)
    (step,) = build(bias_relu(), fresh, "default").steps
    assert step.kind == winner
    assert [trial.time_us for trial in step.trials] == [1.0 if winner == "cudnn" else cudnn_us]


@pytest.mark.usefixtures("stand_in_for_cudnn")
@pytest.mark.parametrize(("alone_us", "kinds"), [(101, ["generated", "cudnn"]), (110, ["generated", "generated"])])
def test_a_near_tie_is_settled_inside_the_plan(alone_us, kinds, fresh, monkeypatch):
    def clock(entries):
        """cuDNN is a little slower alone, and much faster behind another step."""
        if len(entries) == 1:
            return alone_us if entries == ["cudnn"] else 100
        return 200 + 5 * (entries[0] == "cudnn") - 20 * (entries[1] == "cudnn")

    timed_by(fresh, monkeypatch, clock)
    whole = graph({"a": [40, 8], "b": [8, 24], "c": [24, 40]}, matmul(result="p"), matmul("p", "c"))
    steps = build(whole, fresh, "default").steps
    assert [step.kind for step in steps] == kinds
    assert any(trial.lost == "it was slower inside the plan" for trial in steps[1].trials) == (kinds[1] == "cudnn")


@pytest.mark.usefixtures("stand_in_for_cudnn")
def test_a_runner_up_that_wins_one_timing_by_chance_is_not_taken(fresh, monkeypatch):
    timed_by(fresh, monkeypatch, lambda entries: 101 if entries == ["cudnn"] else 100)
    timings = iter([[100, 98], [100, 101]])
    monkeypatch.setattr(fresh, "compare", lambda graph, plans, _: [*next(timings), 105][: len(plans)])
    (step,) = build(bias_relu(), fresh, "default").steps
    assert step.kind == "generated" and next(timings, None) is None


def test_whole_plans_are_timed_with_another_kernel_between_calls(pools, monkeypatch):
    content, separators = build(bias_relu(), pools), []
    separate = Tools.separate
    monkeypatch.setattr(Tools, "separate", lambda tools: separators.append(separate(tools)))
    times = bench.compare(0, pools.verification(simplify(bias_relu())), [content.executable] * 2, 250)
    assert len(times) == 2 and min(times) > 0 and len(separators) == 2 * 4


@pytest.mark.usefixtures("stand_in_for_cudnn")
def test_a_pinned_engine_runs_the_whole_region_if_it_can(fresh, monkeypatch):
    """Even though a cut in which it runs a part has a lower estimate."""
    timed_by(fresh, monkeypatch, lambda entries: None)
    whole = graph({"a": [40, 7], "b": [7, 24]}, matmul(result="c"), pointwise("RELU_FWD", "c"), io="HALF")
    assert [(step.kind, len(step.nodes)) for step in build(whole, fresh, engines=["cudnn"]).steps] == [("cudnn", 2)]


def test_an_engine_that_does_not_build_without_its_gpu_leaves_the_step_unfinished(libraries, monkeypatch):
    def fail(description, engine):
        raise DeviceError("no kernel image is available")

    with building.open_pools("a100") as for_a100:
        monkeypatch.setattr(for_a100, "cudnn_plan", fail)
        (step,) = build(spec.load(SUITE / "wgrad_3x3.yaml"), for_a100).steps
    assert (family_of(step.engine), step.finished) == ("mma", False)


def test_the_family_on_the_architecture_page_needs_only_its_own_file(fresh, monkeypatch):
    monkeypatch.setattr(backend, "FAMILIES", declared := list(families.FAMILIES))
    monkeypatch.setattr(families, "FAMILIES", declared)
    page = (SUITE.parent / "docs" / "architecture.md").read_text("utf-8")
    exec(page.partition("```python illustration\n")[2].partition("```")[0], {})
    whole = graph({"a": [9, 20], "b": [20, 7]}, matmul(result="c"), pointwise("RELU_FWD", "c"))
    content = build(whole, fresh, engines=["naive"])
    assert [step.engine for step in content.steps] == ["naive 256 threads"]
    assert run_plan(content, whole, random_inputs(whole, 0)) == {}


@pytest.mark.parametrize("name", ["wgrad_3x3", "matmul_dropout_norm", "layers/llama_prefill"])
def test_every_step_of_an_untuned_plan_says_what_became_of_cudnn(name, for_h100):
    for step in build(spec.load(SUITE / f"{name}.yaml"), for_h100).steps:
        assert step.kind == "cudnn" or any(each.engine.startswith("cudnn") and each.lost for each in step.trials)


def test_an_untuned_plan_takes_cudnn_where_nothing_was_measured(for_h100):
    convolution, product = (spec.load(SUITE / f"{name}.yaml") for name in ("wgrad_3x3", "matmul_bias_gelu"))
    with building.open_pools("a100") as for_a100:
        assert [step.kind for step in build(convolution, for_a100).steps] == ["cudnn"]
        (step,) = build(product, for_a100).steps
    assert step.kind == "cudnn" or (family_of(step.engine), step.finished) == ("mma", False)
    assert [family_of(step.engine) for step in build(product, for_h100).steps] == ["hopper"]


@pytest.mark.parametrize(("first_us", "is_tried_further"), [(120, True), (200, False)])
def test_a_family_that_is_expected_to_lose_is_tried_further_only_if_it_comes_close(
    first_us, is_tried_further, fresh, monkeypatch
):
    proposals = backend.proposals

    def two_families(region, device, allowed):
        """Each has the plain kernel, with its family for an entry point."""
        plain = proposals(region, device, allowed)[-1]
        (step,) = plain.schedule.steps
        found = []
        for engine, slowdown in (("map a", 1), ("rows a", 2), ("rows b", 2)):
            launches = tuple(replace(launch, entry=family_of(engine)) for launch in step.launches)
            schedule = replace(plain.schedule, steps=(replace(step, engine=engine, launches=launches),))
            found.append(plain._replace(family=family_of(engine), slowdown=slowdown, schedule=schedule))
        return found

    monkeypatch.setattr(backend, "proposals", two_families)
    timed_by(fresh, monkeypatch, lambda entries: first_us if entries == ["rows"] else 100)
    (step,) = build(bias_relu(), fresh, "default", exclude=["cudnn"]).steps
    assert ("rows b" in [trial.engine for trial in step.trials]) == is_tried_further
