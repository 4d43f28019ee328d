"""Pointwise work, sums, sorts and scans whose sizes vary: each candidate, and whole plans, at a band's edges."""

import itertools

import pytest

from cudnn_compile import spec
from cudnn_compile.sizes.samples import distinct, edges, odd_setting
from cudnn_compile.tune.settings import Settings
from tests.lowering.graphs import pointwise
from tests.plans import EPS, build
from tests.random_graphs import FAMILIES, random_graph
from tests.random_graphs.campaign import check
from tests.random_graphs.ranges import settings_to_try, with_ranges
from tests.ranges.checking import faults_of_family, faults_of_plan, regions_in
from tests.ranges.graphs import node, ranged

T, BT = {"T": (1, 9, 70)}, {"B": (1, 2, 3), "T": (1, 9, 21)}
LONG = {"T": (200, 9000, 40_000)}
INDEX = {"dim": ["T"], "data_type": "INT32"}


def scatter(mode, ranges=T):
    tensors = {"x": ["T + 3", 2], "index": INDEX, "updates": ["T", 2]}
    return ranged(ranges, tensors, node("SCATTER", {"X": "x", "INDEX": "index", "UPDATES": "updates"}, mode=mode))


def norm_gradient():
    inputs = {"DY": "dy", "X": "x", "SCALE": "scale", "INV_VARIANCE": "inverse"}
    gradient = {"tag": "RMS_NORM_BPROP", "inputs": inputs, "outputs": {"DX": "y", "DSCALE": "dscale"}}
    tensors = {"dy": ["T", 32], "x": ["T", 32], "scale": [1, 32], "inverse": {"dim": ["T", 1], "data_type": "FLOAT"}}
    return ranged(T, tensors, gradient, outputs=["y", "dscale"])


CANDIDATES = {
    "odd rows": ("map", ranged({"T": (8, 9, 70)}, {"x": {"dim": [3, "T"], "stride": [72, 1]}}, pointwise("ABS", "x"))),
    "broadcasts": ("map", ranged(BT, {"x": ["B", "T", 8], "p": ["T", 1]}, pointwise("ADD", "xp"))),
    "transpose": (
        "transpose",
        ranged(T, {"x": ["T", 16], "y": {"layout": "column_major"}}, pointwise("RELU_FWD", "x")),
    ),
    "long softmax": ("rows", ranged(LONG, {"x": [2, "T"]}, node("SOFTMAX", "x"))),
    "softmax of what is left": (
        "plain",
        ranged(BT, {"x": ["B", "T"], "z": [2, "T - B"]}, node("SOFTMAX", "z"), pointwise("NEG", "x", "w"), outputs="yw")
        | {"requires": ["B < T"]},
    ),
    "norm's gradient": ("rows", norm_gradient()),
    "replace": ("scatter", scatter("REPLACE")),
    "add": ("plain", scatter("ADD", {"T": (1, 9, 600)})),
    "top k": ("top_k", ranged({"T": (3, 9, 5000)}, {"x": [2, "T"]}, node("TOP_K", "x", k=3))),
    "scan": ("scan", ranged({"T": (1, 9, 9000)}, {"x": [2, "T"]}, node("SCAN", "x", mode="MAX"))),
}


@pytest.mark.parametrize("case", CANDIDATES)
def test_a_familys_kernels_are_right_at_the_edges_of_a_range(case, pools):
    family, document = CANDIDATES[case]
    graph = spec.load(document)
    settings = distinct([*edges(graph.band), odd_setting(graph.band)])
    engines, faults = faults_of_family(regions_in(graph.band, graph)[0], pools, family, settings, slice(2))
    assert engines
    assert faults == {}


def growing_cache():
    """Slices and a concatenation whose ends vary, a padding that does, and a constant that does."""
    tensors = {"old": ["P + 1", 4], "new": ["T", 4], "count": {"value": "P + T"}, "scale": [1, 4], **EPS}
    return ranged(
        {"P": (0, 3, 9), "T": (2, 2, 11)},
        tensors,
        node("SLICE", "old", "kept", slices=[[0, "P + 1"], [0, 4]]),
        node("CONCATENATE", ["kept", "new"], "joined", axis=0),
        node("RMS_NORM", {"X": "joined", "SCALE": "scale", "EPSILON": "eps"}, "normed", forward_phase="INFERENCE"),
        node("SLICE", "normed", "last", slices=[["P + T - 1", "P + T + 1"], [0, 4]]),
        pointwise("DIV", ["last", "count"]),
        node("PAD", "new", "padded", post_padding=["11 - T", 0]),
        node("SLICE", "joined", "odd", slices=[[1, "P + T + 1"], [0, 4]], slice_strides=[2]),
        outputs=["y", "joined", "padded", "odd"],
    )


def varying_constants():
    """A real one, and an integer at a port that takes an index."""
    return ranged(
        {"T": (2, 5, 16)},
        {"x": ["T", 4], "last": {"value": "T - 1", "data_type": "INT32"}, "scale": {"value": "-1 / sqrt(T) + 0.5"}},
        node("GATHER", {"X": "x", "INDEX": "last"}, "row"),
        pointwise("MUL", ["row", "scale"]),
    )


def windows():
    geometry = {"window": [3], "stride": [2], "padding": [1]}
    return ranged(
        {"T": (2, 5, 16)},
        {"x": [1, 2, "T"]},
        node("RESAMPLE", "x", "pooled", resample_mode="AVGPOOL_EXCLUDE_PADDING", **geometry),
        node("RESAMPLE", "pooled", resample_mode="NEAREST", stride=[0.5], padding=[0.5]),
    )


@pytest.mark.parametrize("make", [growing_cache, varying_constants, windows])
def test_a_plan_is_right_wherever_its_graph_varies(make, pools):
    graph = spec.load(document := make())
    assert spec.load(spec.to_document(graph)) == graph
    assert faults_of_plan(build(graph, pools), document, settings_to_try(graph.band, seed=0)) == {}


@pytest.mark.parametrize("first_seed", [0, 100, 200, 300])
def test_a_random_graph_with_ranges_is_right_between_guard_bytes(first_seed, pools, caplog):
    seeds = itertools.count(first_seed)
    documents = (with_ranges(random_graph(seed, FAMILIES[seed % len(FAMILIES)]), seed) for seed in seeds)
    small = (each for each in documents if each and max(t.size for t in spec.load(each).tensors.values()) < 4000)
    assert check(next(small), first_seed, pools, Settings.of("heuristic", (), ()))[1] == {}
    assert not caplog.records  # no step had to be replaced
