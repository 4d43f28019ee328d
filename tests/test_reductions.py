"""REDUCTION and LAYER_NORM: their meaning, how they fuse, and the row kernels."""

from typing import get_args

import numpy as np
import pytest

from cudnn_compile import devices, reference, spec
from cudnn_compile.backends import generated
from cudnn_compile.backends.generated.reduce import families
from cudnn_compile.diagnostics import GraphError
from cudnn_compile.ops.reduction import Mode
from cudnn_compile.passes.partition import partition
from cudnn_compile.passes.simplify import simplify
from tests.lowering.graphs import graph, layer_norm, matmul, pointwise, reduction, softmax
from tests.plans import assert_candidates_right, build, fast_kernels
from tests.random_graphs import random_inputs
from tests.random_graphs.campaign import run_plan
from tests.spec.samples import one_node

KNOWN = {
    "ADD": -1,
    "MUL": 0,
    "MIN": -4,
    "MAX": 3,
    "AMAX": 4,
    "AVG": -1 / 3,
    "NORM1": 7,
    "NORM2": 5,
    "MUL_NO_ZEROS": -12,
}
EPSILON = {"EPSILON": {"value": 0.0}}


def every_mode(dim, io):
    """As few regions as there can be."""
    outputs = get_args(Mode)
    tensors = {"x": dim, **{mode: {"data_type": "FLOAT"} for mode in ("AVG", "NORM2")}}
    return graph(tensors, *(reduction(mode, [-1], result=mode) for mode in outputs), outputs=outputs, io=io)


@pytest.mark.parametrize("io", ["FLOAT", "INT32"])
def test_every_mode(io, pools):
    whole, x = every_mode([2, 3], io), np.array([[3, 0, -4], [-2, np.nan if io == "FLOAT" else -1, -3]])
    results = reference.evaluate(whole, {"x": x})
    assert {mode: values[0, 0] for mode, values in results.items()} == pytest.approx(KNOWN)
    assert io != "FLOAT" or all(np.isnan(values[1, 0]) for values in results.values())
    assert run_plan(build(whole, pools), whole, {"x": x}) == {}


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (one_node("REDUCTION", {"X": [4, 8]}, {"Y": None}, mode="ADD"), "the reduced axes are unknown"),
        (one_node("REDUCTION", {"X": [4, 8]}, {"Y": [4]}, mode="ADD"), "must have the dims of X"),
        (one_node("REDUCTION", {"X": [4, 8]}, {"Y": [2, 1]}, mode="ADD"), "must have the dims of X"),
        (one_node("REDUCTION", {"X": [4, 8]}, {"Y": None}, mode="ADD", axes=[2]), "has rank 2"),
        (one_node("REDUCTION", {"X": [4, 8]}, {"Y": [4, 1]}, mode="ADD", axes=[0]), r"writes \[1, 8\]"),
        (one_node("LAYER_NORM", {"X": [2, 4, 8], **EPSILON}, {"Y": None}, forward_phase="INFERENCE"), "which axes"),
        (
            one_node("LAYER_NORM", {"X": [4, 8], "BIAS": [1, 8], **EPSILON}, {"Y": None}, forward_phase="INFERENCE"),
            "needs SCALE",
        ),
    ],
)
def test_faults(document, message):
    with pytest.raises(GraphError, match=message):
        spec.load(document)


def test_a_layer_norm_without_a_scale_keeps_the_first_axis():
    whole = spec.load(one_node("LAYER_NORM", {"X": [2, 2], **EPSILON}, {"Y": None}, forward_phase="INFERENCE"))
    np.testing.assert_array_equal(reference.evaluate(whole, {"x": [[1, 3], [8, 0]]})["y"], [[-1, 1], [1, -1]])


def log_sum_exp(dim):
    nodes = *softmax(-1), pointwise("LOG", ["total"], "log"), pointwise("ADD", ["log", "top"], "lse")
    return graph({"x": dim}, *nodes, outputs=["y", "lse"], io="HALF", intermediate_data_type="FLOAT")


def test_sums_over_the_same_rows_are_one_kernel():
    _, offered = fast_kernels(log_sum_exp([512, 1000]), devices.load_target("h100"))
    assert {len(list(schedule.launches)) for schedule in offered} == {1}


def test_what_does_not_fuse_with_a_sum():
    def sizes(whole, **options):
        regions = partition(simplify(whole), **options)
        assert all(map(generated.has_plain_kernel, regions))
        return [len(region.nodes) for region in regions]

    both_ways = reduction("ADD", [0], result="a"), reduction("ADD", [1], result="b")
    assert sizes(graph({"x": [8, 8]}, *both_ways, outputs="ab")) == [1, 1]
    assert sizes(graph({"x": [8, 8]}, reduction("ADD", [0], result="a"), reduction("MAX", [1], "a"))) == [1, 1]
    assert sizes(graph({"a": [8, 8], "b": [8, 8]}, matmul(result="x"), *softmax(1)), ambitious=False) == [1, 5]
    draw = {"tag": "RNG", "distribution": "UNIFORM", "dim": [8], "inputs": {"Seed": "a", "Offset": "a"}}
    seeded = graph(
        {"x": {"dim": [8], "data_type": "INT64"}}, reduction("ADD", [0], result="a"), {**draw, "outputs": {"Y": "y"}}
    )
    assert sizes(seeded) == [1, 1]


def test_a_few_long_rows_fill_the_gpu():
    device = devices.load_target("h100")
    for whole in (graph({"x": [2**24]}, reduction("NORM2", [0])), layer_norm(2, 2**22), log_sum_exp([4, 2**20])):
        first = next(iter(fast_kernels(whole, device)[1][0].launches))
        assert first.grid >= 2 * device.multiprocessors


@pytest.mark.parametrize(
    "whole",
    [
        log_sum_exp([2, 17000]),
        layer_norm(2, 33001, backward=True, io="FLOAT"),
        graph({"x": [600, 40]}, pointwise("ABS", "x", "t"), reduction("MIN", [0], "t")),
    ],
    ids=["softmax", "layer norm backward", "columns"],
)
def test_rows_in_slices(whole, pools, monkeypatch):
    monkeypatch.setattr(families, "_LONG", 1000)
    assert_candidates_right(whole, pools, "slices")


@pytest.mark.parametrize("backward", [False, True])
def test_layer_norm(backward, pools):
    whole = layer_norm(9, 200, backward=backward)
    assert run_plan(build(whole, pools), whole, random_inputs(whole, 0)) == {}


def channel_norm(dim):
    ports = {"inputs": {"X": "x", "SCALE": "scale", "EPSILON": "eps"}, "outputs": {"Y": "y", "INV_VARIANCE": "inverse"}}
    tensors = {"x": dim, "scale": [1, dim[1], 1, 1], "eps": {"value": 1e-5}}
    return graph(
        tensors, {"tag": "RMS_NORM", "forward_phase": "TRAINING", **ports}, outputs=["y", "inverse"], io="HALF"
    )


@pytest.mark.parametrize(
    "whole",
    [
        graph({"x": {"dim": [3, 40, 7, 7], "layout": "channels_last"}}, reduction("AVG", [2, 3]), io="BFLOAT16"),
        graph({"x": [70, 24]}, *softmax(0), io="HALF"),
        channel_norm([2, 37, 4, 6]),
    ],
    ids=["pooling", "softmax", "norm"],
)
def test_rows_that_interleave_are_read_in_vectors(whole, pools):
    assert_candidates_right(whole, pools, "x8 elements")
