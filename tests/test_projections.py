"""Work that reads a product through views runs in its epilogue, and can be cut off again."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cudnn_compile import reference, spec
from cudnn_compile.backends import generated
from cudnn_compile.backends.generated.gemm import hopper
from cudnn_compile.ir import packed_strides
from cudnn_compile.ir.regions import anonymize
from cudnn_compile.ops.views import Reshape, Slice, Transpose
from cudnn_compile.passes.assembly import compose
from cudnn_compile.passes.partition import cuts, partition
from cudnn_compile.passes.placement import place_views
from cudnn_compile.passes.selections import Selection
from cudnn_compile.passes.siblings import reads_through_views
from cudnn_compile.passes.simplify import simplify
from cudnn_compile.passes.weights import is_preparation, mark_preparation
from cudnn_compile.reference.accuracy import wrong_outputs
from cudnn_compile.tune.settings import family_of
from tests import emulator
from tests.lowering.graphs import SUITE
from tests.plans import build
from tests.projection_graphs import gated, qkv
from tests.random_graphs import random_graph, random_inputs
from tests.random_graphs.campaign import run_plan
from tests.schedules import run_schedule


def regions_of(graph):
    return [each for each in partition(mark_preparation(place_views(simplify(graph)))) if not is_preparation(each)]


def projection_of(graph):
    (region,) = filter(reads_through_views, regions_of(graph))
    return region


@pytest.mark.parametrize("tokens", [1, 256])
def test_a_decoder_layer_is_five_regions(tokens):
    few, more = (spec.load(SUITE / "models/llama.yaml", {"LAYERS": count, "T": tokens}) for count in (2, 3))
    assert len(regions_of(more)) - len(regions_of(few)) == 5


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("rotation", ["ROPE", "spelled out"])
def test_a_decode_step_rotates_and_caches_in_the_product(joined, rotation):
    (region,) = regions_of(qkv(joined=joined, rotation=rotation, normed=True))
    assert {"RMS_NORM", "MATMUL", "SCATTER"} <= {node.op.tag for node in region.nodes}


def faults_by_engine(whole, pools, monkeypatch):
    """Runs the graph with the first kernel of each family for its projection."""
    device = pools.device
    if emulator.is_plugged_in():  # it has no multicast
        device, tilings = replace(device, capability=90), hopper.tilings
        monkeypatch.setattr(hopper, "tilings", lambda *given: [replace(each, cluster=1) for each in tilings(*given)])
    placed = place_views(simplify(whole))
    parts = list(map(anonymize, partition(placed)))
    projection = next(part for part in parts if reads_through_views(part.region))
    firsts = {family_of(each.engine): each for each in reversed(generated.fast(projection.region, device))}
    faults = {}
    for family in firsts.keys() & {"thin", "stream", "hopper", "cluster", "mma"}:
        sources = [(part, firsts[family] if part is projection else pools.plain(part.region)) for part in parts]
        schedule = pools.compile(compose(placed, sources))
        inputs = random_inputs(whole, 0)
        exact, rounded = (reference.evaluate(whole, inputs, rounded=flag) for flag in (False, True))
        faults[family] = wrong_outputs(whole, run_schedule(whole, schedule, inputs, pools), exact, rounded)
    return faults


@pytest.mark.parametrize(
    ("whole", "families"),
    [
        (qkv(normed=True), "thin"),
        (qkv(batch=2, joined=False, rotation="ROPE", kv_heads=1), "thin hopper mma"),
        (qkv(tokens=72, keeps_kv=True), "hopper cluster mma"),
    ],
)
def test_each_family_is_right(whole, families, pools, monkeypatch):
    has_wgmma = emulator.is_plugged_in() or "wgmma" in pools.device.features
    expected = {family: {} for family in families.split() if family not in ("hopper", "cluster") or has_wgmma}
    assert faults_by_engine(whole, pools, monkeypatch) == expected


@pytest.mark.parametrize("exclude", [(), ("thin", "hopper", "cluster", "mma")])
def test_the_caches_are_written_in_place(exclude, pools):
    whole = qkv(batch=2, normed=True, keeps_kv=True)
    content = build(whole, pools, exclude=exclude)
    assert (len(content.steps) == 1) == (not exclude)
    assert not any(trial.engine.startswith("as the whole") for step in content.steps for trial in step.trials)
    assert run_plan(content, whole, random_inputs(whole, 0)) == {}


def test_cudnn_competes_for_the_whole_product():
    without_norm, apart = cuts(projection_of(qkv(normed=True)))
    assert [reads_through_views(part) for part in without_norm.parts] == [False, True]
    assert not any(map(reads_through_views, apart.parts))
    (product,) = next(cuts(apart.parts[0])).parts[1:]
    assert [node.op.tag for node in product.nodes] == ["MATMUL"]


def test_the_halves_of_a_gate_are_never_stored(for_h100):
    (region,) = regions_of(gated())
    assert [tensor.name for tensor in region.having("output")] == ["y"]
    assert all(not schedule.buffers for schedule in generated.fast(region, for_h100.device))


def test_no_column_is_summed_twice():
    assert not any(map(reads_through_views, regions_of(gated(outputs=["y", "both"]))))


@pytest.mark.parametrize("seed", [8, 13, 17, 30])
def test_random_projections(seed, pools):
    whole = spec.load(random_graph(seed, "projections"))
    assert run_plan(build(whole, pools), whole, random_inputs(whole, seed)) == {}


@st.composite
def view_chains(draw):
    """A tensor that numbers its elements, then views of it, each with its source's dims, and their result."""
    first = array = np.arange(48).reshape(draw(st.sampled_from([(48,), (4, 12), (2, 3, 8)])))
    chain = []
    for _ in range(draw(st.integers(1, 4))):
        dim, kind = array.shape, draw(st.sampled_from([Reshape, Transpose, Slice]))
        if kind is Reshape:
            inner = draw(st.sampled_from([size for size in range(1, array.size + 1) if array.size % size == 0]))
            view, array = Reshape((array.size // inner, inner)), array.reshape(-1, inner)
        elif kind is Transpose:
            order = tuple(draw(st.permutations(range(array.ndim))))
            view, array = Transpose(order), array.transpose(order)
        else:
            starts, steps = [draw(st.integers(0, size - 1)) for size in dim], [draw(st.integers(1, 2)) for _ in dim]
            view = Slice(tuple(zip(starts, dim, strict=True)), tuple(steps))
            array = array[tuple(slice(each.first, None, each.step) for each in view.ranges)]
        chain.append((view, dim))
    return first, chain, array


@given(view_chains())
@settings(max_examples=200)
def test_a_selection_finds_the_elements_that_views_give(case):
    first, chain, last = case
    selection = Selection.whole(last.shape)
    for view, dim in reversed(chain):
        if (selection := selection.of_source(view, dim)) is None:
            assert isinstance(view, Reshape)
            return
    strides, offset = selection.locate(packed_strides(first.shape))
    np.testing.assert_array_equal(offset + np.tensordot(strides, np.indices(last.shape), 1), last)
