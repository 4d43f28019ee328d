"""Calling a plan with ranges."""

from dataclasses import replace
from itertools import pairwise
from unittest import mock

import pytest

from cudnn_compile import Plan, UsageError, spec
from cudnn_compile.cuda import nvrtc
from cudnn_compile.pipeline import building
from cudnn_compile.pipeline.running import download, run_on_host_arrays, uploaded
from cudnn_compile.plan import plan_file
from cudnn_compile.plan.preparation import shared_preparation
from cudnn_compile.runtime.loaded import Loaded
from tests.plans import assert_right, build
from tests.random_graphs import random_inputs
from tests.ranges.graphs import node, ranged, scaled_softmax

GRAPH = spec.load(scaled_softmax())


@pytest.fixture(scope="module")
def content(pools):
    return build(GRAPH, pools)


def inputs_at(length):
    return random_inputs(GRAPH.at({"T": length}), seed=1)


def test_one_plan_serves_sizes_in_any_order_and_loads_no_more_code(content):
    with Plan(content) as plan:
        plan.on_gpu(0)
        with mock.patch.object(nvrtc, "compile_kernel", None), mock.patch.object(Loaded, "__init__", None):
            for length in (7, 1, 40, 7, 7, 7, 7, 7, 8, 17, 16, 7):
                inputs = inputs_at(length)
                assert_right(GRAPH.at({"T": length}), inputs, run_on_host_arrays(plan, inputs))


def test_a_plan_describes_its_ranges(content):
    plan = Plan(content)
    assert plan.ranges == {"T": (1, 40)}
    assert repr(plan.tensors["y"].dim) == "(T, 8)"
    assert (plan.tensors_at(T=33)["y"].dim, plan.tensors_at()["y"].dim) == ((33, 8), (5, 8))
    assert plan.workspace_bytes == max(each.workspace.size for each in content.bands)
    refusals = {"its range is 1 to 40": {"T": 41}, "`N` is not among": {"N": 1}, "takes an integer": {"T": 7.0}}
    for words, sizes in refusals.items():
        with pytest.raises(UsageError, match=words):
            plan.tensors_at(**sizes)


@pytest.mark.parametrize(
    ("name", "dim", "words"),
    [
        ("x", (41, 8), r"T is 41, but its range is 1 to 40: `x` has shape \[41, 8\]"),
        ("x", (0, 8), "T is 0, but its range is 1 to 40"),
        ("x", (40,), r"`x` has shape \[40\], but the plan takes \[T, 8\]"),
        ("y", (6, 8), r"`y` has shape \[6, 8\], but the plan takes \[5, 8\] at T=5"),
    ],
)
def test_a_shape_that_does_not_fit_is_named(content, name, dim, words):
    with Plan(content) as plan, uploaded(plan, inputs_at(5), 0) as given, pytest.raises(UsageError, match=words):
        plan.execute({**given, name: given[name]._replace(dim=dim)})


def test_bindings_of_several_sizes_keep_their_own(content):
    with Plan(content) as plan, uploaded(plan, inputs_at(3), 0) as short, uploaded(plan, inputs_at(9), 0) as long:
        bindings = plan.bind(short), plan.bind(long)
        for binding in bindings * 3:
            binding()
        for given, length in ((short, 3), (long, 9)):
            fixed = GRAPH.at({"T": length})
            assert_right(fixed, inputs_at(length), {"y": download(given["y"].address, fixed.tensors["y"])})


def test_the_bands_share_what_they_prepare_of_the_weights(content):
    preparation, calls = shared_preparation(content.executables)
    assert (len(calls), len(preparation.launches), len(preparation.workspace.prepared)) == (3, 1, 1)
    with Plan(content) as plan, uploaded(plan, inputs_at(1), 0) as first, plan.with_weights({"w": first["w"]}) as model:
        for length in (1, 30, 4):
            inputs = inputs_at(length) | {"w": inputs_at(1)["w"]}
            assert_right(GRAPH.at({"T": length}), inputs, run_on_host_arrays(model, inputs))


def test_a_call_at_new_sizes_prepares_nothing_and_leaves_no_stale_cuda_graph(pools):
    nodes = [node("SOFTMAX", x, y, axis=number % 2) for number, (x, y) in enumerate(pairwise("xabcy"))]
    graph = spec.load(ranged({"T": (2, 4, 9)}, {"x": ["T", 8]}, *nodes))
    inputs = random_inputs(graph.at({"T": 9}), seed=0)
    with Plan(build(graph, pools)) as plan, uploaded(plan, inputs, 0) as given:
        plan.execute(given)
        with mock.patch.object(Loaded, "prepare_launch", None):
            for length in (*[9] * 20, 5, 6, *[3] * 70, 9):  # it makes CUDA graphs of the launches that stay the same
                plan.execute({name: view._replace(dim=(length, 8)) for name, view in given.items()})
                fixed = graph.at({"T": length})
                assert_right(
                    fixed, {"x": inputs["x"][:length]}, {"y": download(given["y"].address, fixed.tensors["y"])}
                )


def test_the_file_keeps_the_bands_and_their_sizes(content, pools):
    read = plan_file.decode(plan_file.encode(content), "plan")
    assert (read.ranges, read.bands, read.steps, read.tensors) == (
        GRAPH.band,
        content.bands,
        content.steps,
        content.tensors,
    )
    assert spec.load(read.graph) == GRAPH
    assert building.find_fault(read, pools) is None


def test_a_kernel_that_is_right_only_at_the_typical_size_fails_verification(content, pools):
    last = content.steps[-1]
    frozen = tuple(replace(launch, sizes=(content.bands[-1].band.typical["T"],)) for launch in last.launches)
    fault = building.find_fault(replace(content, steps=(*content.steps[:-1], replace(last, launches=frozen))), pools)
    assert "at T=17" in fault
