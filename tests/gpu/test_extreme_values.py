"""Plans are right on the values that real programs bring, whichever backend wins."""

import numpy as np
import pytest

from tests.lowering.graphs import graph, matmul, norm, pointwise
from tests.plans import EPS, build, on_machine
from tests.random_graphs.campaign import run_plan

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("engines", [[], ["cudnn"]], ids=["default", "cudnn"])
@pytest.mark.parametrize("io", ["BFLOAT16", "HALF"])
def test_attention_averages_the_rows_that_a_finite_mask_hides_whole(io, engines, pools):
    node = {"tag": "SDPA", "attn_scale_value": 0.125, "inputs": {"Q": "q", "K": "k", "V": "v", "Bias": "mask"}}
    tensors = {**dict.fromkeys("qkv", (2, 8, 520, 64)), "mask": [2, 1, 520, 520]}
    region = graph(tensors, {**node, "outputs": {"O": "y"}}, io=io)
    rng = np.random.default_rng(0)
    inputs = {name: rng.normal(name == "v", size=tensors[name]) for name in "qkv"}
    position, padding = np.arange(520), np.reshape([100, 7], (2, 1, 1, 1))
    visible = (position[:, None] >= position) & (position >= padding)
    inputs["mask"] = np.where(visible, 0, -region.tensors["mask"].dtype.largest)
    assert run_plan(build(region, pools, "default", engines), region, inputs) == {}


READERS = {
    "pointwise": ({"x": [1, 256, 512], "r": [1, 256, 512]}, [pointwise("ADD", "xr", "h"), pointwise("MUL", "hr")]),
    "product": (
        {"a": [1, 256, 64], "b": [1, 64, 512], "r": [1, 256, 512]},
        [matmul(result="h"), pointwise("MUL", "hr")],
    ),
    "norm": (
        {"x": [1, 256, 512], "r": [1, 256, 512], "scale": [1, 1, 512], **EPS},
        [pointwise("ADD", "xr", "h"), norm("h")],
    ),
}


@pytest.mark.parametrize("case", READERS)
def test_a_cudnn_engine_reads_an_output_as_it_is_stored(case, pools):
    """With `h` unrounded, about a quarter of the elements of `y` would round another way."""
    tensors, nodes = READERS[case]
    region = graph(tensors, *nodes, outputs="hy", io="BFLOAT16")
    rng = np.random.default_rng(0)
    inputs = {tensor.name: rng.normal(size=tensor.dim) for tensor in region.having("input")}
    results = on_machine(region, inputs, pools, engines=["cudnn"])
    second = graph({**tensors, "h": [1, 256, 512]}, nodes[1], io="BFLOAT16")
    expected = on_machine(second, {**inputs, "h": results["h"]}, pools, engines=["plain"])
    assert np.mean(results["y"] != expected["y"]) < 0.01
