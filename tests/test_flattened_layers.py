"""The reshapes and casts that PyTorch puts around a layer do not keep its work from fusing."""

import pytest

from cudnn_compile.ir.regions import anonymize
from cudnn_compile.passes.partition import cuts, partition
from cudnn_compile.passes.placement import place_views
from cudnn_compile.passes.simplify import simplify
from tests.lowering.graphs import graph, matmul, norm, pointwise, reduction
from tests.plans import EPS, build
from tests.projection_graphs import view
from tests.random_graphs import random_inputs
from tests.random_graphs.campaign import run_plan

WIDTH = 64
WIDE = {"data_type": "FLOAT"}


def whole_norm(x, y):
    return [norm(x, y)]


def spelled_out_norm(x, y):
    return [
        pointwise("IDENTITY", [x], f"{y}_wide"),
        pointwise("MUL", [f"{y}_wide"] * 2, f"{y}_square"),
        reduction("AVG", [2], f"{y}_square", f"{y}_mean"),
        pointwise("ADD", [f"{y}_mean", "eps"], f"{y}_spread"),
        pointwise("RSQRT", [f"{y}_spread"], f"{y}_inverse"),
        pointwise("MUL", [f"{y}_wide", f"{y}_inverse"], f"{y}_normal"),
        pointwise("MUL", [f"{y}_normal", "scale"], y),
    ]


def softmax(x, y):
    return [{"tag": "SOFTMAX", "axis": 2, "inputs": {"X": x}, "outputs": {"Y": y}}]


def stack(normalize, batch, tokens, layers=3):
    """Layers of a norm, a linear layer on flattened rows, and a residual."""
    tensors, nodes = {"x0": [batch, tokens, WIDTH], "scale": [1, 1, WIDTH], **EPS}, []
    for i in range(layers):
        tensors[f"w{i}"] = {"dim": [WIDTH, WIDTH], "layout": "column_major"}
        if normalize is spelled_out_norm:
            tensors |= {f"h{i}_{name}": WIDE for name in ("wide", "square", "mean", "spread", "inverse", "normal")}
        nodes += [
            *normalize(f"x{i}", f"h{i}"),
            view("RESHAPE", f"h{i}", f"rows{i}", dim=[batch * tokens, WIDTH]),
            matmul(f"rows{i}", f"w{i}", f"product{i}"),
            view("RESHAPE", f"product{i}", f"tokens{i}", dim=[batch, tokens, WIDTH]),
            pointwise("ADD", [f"x{i}", f"tokens{i}"], f"x{i + 1}"),
        ]
    read = {name for node in nodes for name in node["inputs"].values()}
    tensors = {name: entry for name, entry in tensors.items() if name in read}
    return graph(tensors, *nodes, outputs=[f"x{layers}"], io="BFLOAT16")


def regions_of(whole):
    return partition(place_views(simplify(whole)))


@pytest.mark.parametrize("normalize", [whole_norm, spelled_out_norm, softmax])
@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (2, 3)])
def test_a_small_layer_is_one_step(normalize, batch, tokens, pools):
    whole = stack(normalize, batch, tokens)
    regions = regions_of(whole)
    assert [len(region.contractions) for region in regions] == [1, 1, 1]
    assert len({anonymize(region).key for region in regions}) == 1
    assert run_plan(build(whole, pools), whole, random_inputs(whole, 0)) == {}


@pytest.mark.parametrize("normalize", [whole_norm, spelled_out_norm, softmax])
def test_a_large_layer_stores_nothing_wide(normalize):
    regions = regions_of(stack(normalize, 4, 100))
    assert [len(region.contractions) for region in regions] == [0, 1, 1, 1]
    parts = [*regions, *next(cuts(regions[1])).parts]
    assert {tensor.dtype.size for part in parts for tensor in part.having("output")} == {2}


@pytest.mark.parametrize(
    ("stored", "node_counts"),
    [([], [12, 12]), (["q_normed", "k_normed"], [1, 1, 2])],
    ids=["each with its norm", "together after stored norms"],
)
def test_the_rotations_after_two_norms_take_few_launches(stored, node_counts, pools):
    tensors, nodes = {"scale": [1, 1, 1, 16], "angles": {"dim": [3, 1, 1, 8], **WIDE}, **EPS}, []
    for name, heads in (("q", 4), ("k", 2)):
        tensors[name] = [1, heads, 3, 16]
        ports = {"inputs": {"INPUT": f"{name}_normed", "FREQS": "angles"}, "outputs": {"OUTPUT": f"{name}_rotated"}}
        nodes += norm(name, f"{name}_normed"), {"tag": "ROPE", **ports}
    whole = graph(tensors, *nodes, outputs=["q_rotated", "k_rotated", *stored], io="HALF")
    assert [len(region.nodes) for region in regions_of(whole)] == node_counts
    assert run_plan(build(whole, pools), whole, random_inputs(whole, 0)) == {}
