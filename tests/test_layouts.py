"""The layouts and shapes that the passes choose for virtual tensors."""

import numpy as np
import pytest

from cudnn_compile import reference, spec
from cudnn_compile.passes.broadcasts import shrink_broadcasts
from cudnn_compile.passes.partition import partition
from cudnn_compile.passes.placement import place_views
from cudnn_compile.passes.simplify import simplify
from tests.expert_graphs import dequantize
from tests.lowering.graphs import graph, matmul, norm, pointwise, reduction
from tests.plans import EPS, build
from tests.projection_graphs import sliced, view
from tests.random_graphs import random_graph, random_inputs
from tests.random_graphs.campaign import run_plan


def conv(x, w, y):
    window = {"pre_padding": [1, 1], "post_padding": [1, 1], "stride": [1, 1], "dilation": [1, 1]}
    return {"tag": "CONV_FPROP", "inputs": {"X": x, "W": w}, "outputs": {"Y": y}, **window}


def residual_net(*last, io="HALF", outputs=("y",)):
    """Its input is row-major, as PyTorch's are by default, and each sum would inherit that."""
    nodes = [pointwise("RELU_FWD", "x", "h0")]
    for i in range(2):
        nodes += conv(f"h{i}", "w", f"c{i}"), pointwise("ADD", [f"h{i}", f"c{i}"], f"h{i + 1}")
    tensors = {"x": [2, 8, 5, 6], "w": [8, 8, 3, 3]} | (
        {"scale": [1, 1, 1, 8], **EPS} if last[:1] == TOKENS[:1] else {}
    )
    return graph(tensors, *nodes, *last, outputs=outputs, io=io)


TOKENS = view("TRANSPOSE", "h2", "pixels", permutation=[0, 2, 3, 1]), norm("pixels", "normed")
NETS = {
    "pooled": (residual_net(reduction("AVG", [2, 3], "h2")), "h0 h1 h2"),
    "flattened": (residual_net(view("RESHAPE", "h2", "y", dim=[2, 240])), "h0 h1"),
    "an image as the output": (residual_net(outputs=["h2"]), "h0 h1"),
    "then tokens": (residual_net(*TOKENS, reduction("MAX", [1], "normed")), "h0 h1 h2"),
    "without tensor cores": (residual_net(outputs=["h2"], io="FLOAT"), ""),
}


@pytest.mark.parametrize("name", NETS)
def test_images_between_convolutions_have_their_channels_last(name, pools):
    whole, expected = NETS[name]
    tensors = place_views(simplify(whole)).tensors
    assert [name for name in ("h0", "h1", "h2") if tensors[name].stride[1] == 1] == expected.split()
    assert run_plan(build(whole, pools), whole, random_inputs(whole, 0)) == {}


def test_what_follows_a_view_of_an_image_follows_its_layout():
    assert simplify(NETS["then tokens"][0]).tensors["normed"].stride == (240, 48, 8, 1)


def test_a_lone_convolution_keeps_the_layout_of_its_tensors():
    whole = graph({"x": [2, 8, 5, 6], "w": [8, 8, 3, 3]}, conv("x", "w", "c"), pointwise("RELU_FWD", "c"), io="HALF")
    assert simplify(whole).tensors["c"].stride == whole.tensors["y"].stride


def masked_attention(first_query):
    """The mask hides the padded keys, and the queries before `first_query`."""
    flags = {"data_type": "BOOLEAN"}
    tensors = {name: [2, 2, 16, 16] for name in "qkv"} | {"kept": {"dim": [2, 1, 1, 16], **flags}}
    constants = {"first": {"value": first_query}, "zero": {"value": 0.0}, "low": {"value": -100.0}}
    inputs = {"Q": "q", "K": "k", "V": "v", "Bias": "bias"}
    return graph(
        tensors | constants | {"late": flags, "seen": flags},
        view("SLICE", "q", "column", slices=[[0, 1], [0, 1], [0, 16], [0, 1]]),
        pointwise("GEN_INDEX", ["column"], "position", axis=2),
        pointwise("CMP_GE", ["position", "first"], "late"),
        pointwise("LOGICAL_AND", ["late", "kept"], "seen"),
        pointwise("BINARY_SELECT", ["zero", "low", "seen"], "bias"),
        {"tag": "SDPA", "attn_scale_value": 0.25, "inputs": inputs, "outputs": {"O": "y"}},
        io="HALF",
    )


@pytest.mark.parametrize(("first_query", "queries"), [(0, 1), (1, 16), (16, 1)])
def test_a_mask_that_treats_all_queries_alike_has_one_row(first_query, queries, pools):
    whole = masked_attention(first_query)
    simple = simplify(whole)
    assert simple.dims_at(simple.contraction)["Bias"] == (2, 1, queries, 16)
    assert run_plan(build(whole, pools), whole, random_inputs(whole, 0)) == {}


def test_shrinking_keeps_the_results_of_random_graphs():
    changed = 0
    for seed in range(400):
        whole = spec.load(random_graph(seed))
        if (shrunk := shrink_broadcasts(whole)).nodes != whole.nodes:
            changed, inputs = changed + 1, random_inputs(whole, seed)
            np.testing.assert_equal(reference.evaluate(shrunk, inputs), reference.evaluate(whole, inputs))
    assert changed


def test_a_reshaped_gather_joins_the_sum_after_it(pools):
    whole = graph(
        {"x": [20, 16], "index": {"dim": [12], "data_type": "INT32"}},
        {"tag": "GATHER", "inputs": {"X": "x", "INDEX": "index"}, "outputs": {"Y": "rows"}},
        view("RESHAPE", "rows", "by_token", dim=[4, 3, 16]),
        pointwise("MUL", ["by_token", "by_token"], "squares"),
        reduction("ADD", [1], "squares"),
    )
    content = build(whole, pools)
    assert len(content.steps) == 1
    assert run_plan(content, whole, random_inputs(whole, 0)) == {}


def test_the_gate_and_value_of_experts_are_siblings(pools):
    offsets = {"dim": [3, 1, 1], "data_type": "INT32"}
    inputs = {"Token": "x", "Weight": "w", "FirstTokenOffset": "offsets"}
    whole = graph(
        {"x": [24, 32], "w": {"dim": [3, 32, 64], "layout": "column_major"}, "offsets": offsets},
        {"tag": "MOE_GROUPED_MATMUL", "inputs": inputs, "outputs": {"Output": "both"}},
        sliced("both", "gate", (24, 64), 1, 0, 32),
        sliced("both", "value", (24, 64), 1, 32, 64),
        pointwise("MUL", ["gate", "value"]),
        io="BFLOAT16",
    )
    (region,) = partition(place_views(simplify(whole)))
    assert len(region.contractions) == 2
    assert run_plan(build(whole, pools), whole, random_inputs(whole, 0)) == {}


@pytest.mark.parametrize(
    ("rows", "dtype", "columns_of_a_block", "products"),
    [(3, "INT4", 1, 2), (3, "FP8_E4M3", 16, 2), (3, "FP8_E4M3", 32, 1), (40, "INT4", 1, 1)],
)
def test_the_gate_and_value_of_scaled_weights_are_siblings_for_few_rows(
    rows, dtype, columns_of_a_block, products, pools
):
    tensors = {
        "a": [rows, 256],
        "b_values": {"dim": [256, 96], "data_type": dtype, "layout": "column_major"},
        "b_scale": {"dim": [2, 96 // columns_of_a_block], "layout": "column_major"},
    }
    whole = graph(
        tensors,
        dequantize("b", 128, columns_of_a_block),
        matmul(result="both"),
        sliced("both", "gate", (rows, 96), 1, 0, 48),
        sliced("both", "value", (rows, 96), 1, 48, 96),
        pointwise("MUL", ["gate", "value"]),
        io="BFLOAT16",
    )
    assert len(simplify(whole).contractions) == products
    assert run_plan(build(whole, pools), whole, random_inputs(whole, 0)) == {}
