"""RMS_NORM and its gradient without SCALE mean what they mean with a SCALE of ones."""

import numpy as np
import pytest

from cudnn_compile import GraphError, reference, spec
from cudnn_compile.pipeline import building
from tests.plans import assert_candidates_right, build
from tests.random_graphs import random_inputs
from tests.spec.samples import one_node

EPSILON = {"value": 1e-5}
STATISTIC = [2, 3, 1]


def forward(x, outputs=None, **inputs):
    phase = "TRAINING" if outputs else "INFERENCE"
    return one_node(
        "RMS_NORM", {"X": x, "EPSILON": EPSILON, **inputs}, {"Y": None, **(outputs or {})}, forward_phase=phase
    )


def backward(x, outputs=None, **inputs):
    ports = {"DY": x, "X": x, "INV_VARIANCE": STATISTIC, **inputs}
    return one_node("RMS_NORM_BPROP", ports, {"DX": None, **(outputs or {})})


GRAPHS = {
    "rows": (lambda **scale: forward([6, 40], **scale), [1, 40]),
    "axes from the statistic": (lambda **scale: forward([2, 3, 40], {"INV_VARIANCE": STATISTIC}, **scale), [1, 1, 40]),
    "gradient": (lambda **scale: backward([2, 3, 40], **scale), [1, 1, 40]),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_the_reference_is_that_of_a_scale_of_ones(name):
    make, scale_dim = GRAPHS[name]
    bare, scaled = spec.load(make()), spec.load(make(SCALE=scale_dim))
    inputs = random_inputs(bare, 0)
    expected = reference.evaluate(scaled, {**inputs, "scale": np.ones(scale_dim)})
    np.testing.assert_equal(reference.evaluate(bare, inputs), expected)


@pytest.mark.parametrize("name", GRAPHS)
def test_the_reference_agrees_with_pytorch(name):
    pytorch = pytest.importorskip("benchmarks.pytorch")
    graph = spec.load(GRAPHS[name][0]())
    inputs = random_inputs(graph, 0)
    expected = pytorch.evaluate(graph, inputs)
    for output, values in reference.evaluate(graph, inputs).items():
        np.testing.assert_allclose(values, expected[output], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", GRAPHS)
def test_the_kernels_are_right(name, pools):
    assert_candidates_right(spec.load(GRAPHS[name][0]()), pools, "rows")


def test_a_norm_before_a_thin_product_is_right(pools):
    document = forward([2, 64])
    document["tensors"]["w"] = {"dim": [64, 32], "layout": "column_major"}
    document["nodes"].append({"tag": "MATMUL", "inputs": {"A": "y", "B": "w"}, "outputs": {"C": "z"}})
    plan = build(spec.load(document | {"outputs": ["z"]}), pools)
    assert building.find_fault(plan, pools) is None


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (forward([2, 3, 40]), "unclear which axes"),
        (forward([6, 40], BIAS=[1, 40]), "BIAS `bias` needs SCALE"),
        (backward([2, 3, 40], {"DSCALE": None}), "DSCALE `dscale` needs SCALE"),
    ],
)
def test_what_needs_a_scale_says_so(document, words):
    with pytest.raises(GraphError, match=words):
        spec.load(document)
