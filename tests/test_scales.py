"""A product reads quantized operands as they are stored, and the graph means what it did."""

from random import Random

import pytest

from cudnn_compile.ops.matmul import BlockScaledMatmul
from cudnn_compile.passes.partition import cuts
from cudnn_compile.passes.simplify import simplify
from tests.lowering.graphs import graph, matmul, pointwise
from tests.plans import build
from tests.random_graphs import random_inputs
from tests.random_graphs.campaign import run_plan
from tests.tensor_core_graphs import FP8, biased, reshape, scale, scaled_by_block


def operand_types(whole):
    simple = simplify(whole)
    return [simple.tensors[simple.contraction.inputs[port]].dtype.name for port in "AB"]


def dequantizing(*nodes, outputs="y", **tensors):
    given = {"a": [8, 64], "w": {"dim": [64, 16], "data_type": "INT8"}, "s": [16], **tensors}
    read = {name for node in nodes for name in node["inputs"].values()}
    return graph(
        {name: each for name, each in given.items() if name in read | set("bc") & tensors.keys()},
        *nodes,
        outputs=outputs,
        io="HALF",
    )


SCALING, CAST = pointwise("MUL", "ws", "b"), pointwise("IDENTITY", "w", "c")
CASES = {
    "scaled": (dequantizing(SCALING, matmul()), "INT8"),
    "cast": (dequantizing(CAST, matmul("a", "c"), c={"data_type": "HALF"}), "INT8"),
    "cast, then scaled": (dequantizing(CAST, pointwise("MUL", "cs", "b"), matmul(), c={"data_type": "HALF"}), "INT8"),
    "by a constant": (dequantizing(SCALING, matmul(), s={"value": 0.25}), "INT8"),
    "scaled, then rounded": (dequantizing(SCALING, pointwise("IDENTITY", "b", "r"), matmul("a", "r")), "HALF"),
    "also an output": (dequantizing(SCALING, matmul(), outputs="yb"), "HALF"),
    "also read elsewhere": (dequantizing(SCALING, matmul(), pointwise("NEG", "b", "n"), outputs="yn"), "HALF"),
    "a scale for each term": (dequantizing(SCALING, matmul(), s=[64, 1]), "HALF"),
}


@pytest.mark.parametrize("name", CASES)
def test_what_the_product_reads(name, pools):
    whole, expected = CASES[name]
    assert operand_types(whole) == ["HALF", expected]
    assert run_plan(build(whole, pools), whole, random_inputs(whole, 0)) == {}


def test_blocks_along_k_become_inputs_of_the_product():
    whole = scaled_by_block(4, 256, 384)
    assert operand_types(whole) == [FP8, FP8]
    assert simplify(whole).contraction.op == BlockScaledMatmul(
        a_blocks=((1, 0), (128, 1)), b_blocks=((128, 0), (128, 2))
    )


@pytest.mark.parametrize("layout", ["row", "column"])
@pytest.mark.parametrize("dtype", ["INT8", FP8])
def test_no_cut_copies_aligned_8bit_weights(layout, dtype):
    region = simplify(biased(512, 256, 128, ("row", layout), (None, dtype)))
    assert all(
        node.op.tag != "POINTWISE" or node.op.mode != "IDENTITY" for cut in cuts(region) for node in cut.graph.nodes
    )


@pytest.mark.parametrize("seed", range(12))
def test_weights_scaled_in_any_pattern_and_stored_transposed(seed, pools):
    """As a checkpoint has them: [N, K], split into blocks, with a scale along some of the resulting axes."""
    random = Random(seed)
    batch, lines, terms = random.choice([1, 2]), random.choice([1, 4, 16]), random.choice([8, 32, 64])
    blocks = [batch, 2, lines, 3, terms]
    n, k = 2 * lines, 3 * terms
    along = [
        size if random.random() < chance else 1 for size, chance in zip(blocks, (0.5, 0.8, 0.3, 0.7, 0.1), strict=True)
    ]
    tensors = {"a": [random.choice([batch, 2]), 5, k], "w": {"dim": blocks, "data_type": FP8}, "s": scale(*along)}
    transposing = {"tag": "TRANSPOSE", "permutation": [0, 2, 1], "inputs": {"X": "flat"}, "outputs": {"Y": "b"}}
    nodes = pointwise("MUL", "ws", "scaled"), reshape("scaled", "flat", batch, n, k), transposing, matmul()
    whole = graph(tensors, *nodes, io="BFLOAT16")
    assert run_plan(build(whole, pools), whole, random_inputs(whole, seed)) == {}
