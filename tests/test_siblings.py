"""Products of one A are found by dataflow, whatever lies between them, and only where they can run together."""

from random import Random

import pytest

from cudnn_compile.passes.partition import cuts, partition
from cudnn_compile.passes.placement import place_views
from cudnn_compile.passes.simplify import simplify
from tests.lowering.graphs import graph, matmul, pointwise, reduction
from tests.plans import build
from tests.random_graphs import random_inputs
from tests.random_graphs.campaign import run_plan
from tests.tensor_core_graphs import reshape

K = 32


def layer(*nodes, outputs, rows=40):
    """Every tensor that no node writes is an input: `x` and `z` are activations, and `w8` has 8 columns."""
    written = {name for node in nodes for name in node["outputs"].values()}
    read = sorted({name for node in nodes for name in node["inputs"].values()} - written)
    weights = {name: {"dim": [K, 8 if name.endswith("8") else K], "layout": "column_major"} for name in read}
    return graph(
        {name: [rows, K] if name in "xz" else weights[name] for name in read}, *nodes, outputs=outputs, io="HALF"
    )


def products_in_regions(whole):
    return [len(region.contractions) for region in partition(place_views(simplify(whole)))]


GATE, UP, GATED = matmul("x", "w", "g"), matmul("x", "v", "u"), pointwise("MUL", "gu")
CASES = {
    "Q, K and V": (layer(matmul("x", "w", "q"), matmul("x", "w8", "k"), matmul("x", "v8", "t"), outputs="qkt"), [3]),
    "unrelated work between": (layer(GATE, matmul("z", "w", "o"), UP, GATED, outputs="yo"), [1, 2]),
    "a reader of the first between": (layer(GATE, matmul("g", "w8", "o"), UP, GATED, outputs="yo"), [2, 1]),
    "the second needs what the first leads to": (
        layer(GATE, matmul("g", "v", "o"), UP, pointwise("MUL", "ou"), outputs="y"),
        [1, 1, 1],
    ),
    "the second multiplies by the first": (layer(GATE, matmul("x", "g", "y"), outputs="y", rows=K), [1, 1]),
    "the second reads a view of the first": (
        layer(
            GATE, reshape("g", "f", 20, 64), reduction("ADD", [0, 1], "f", "s"), UP, pointwise("MUL", "us"), outputs="y"
        ),
        [1, 0, 1],
    ),
    "a small node that another region repeats": (
        graph(
            {"a": [4, 16], "w": [16, 16], "v": [16, 16], "x": [8, 16], "big": [2, 4, 16]},
            matmul("a", "w", "g"),
            reduction("ADD", [0], "x", "r"),
            pointwise("ADD", "gr", "n"),
            pointwise("MUL", ["n", "big"], "e"),
            reduction("ADD", [0], "e", "z"),
            matmul("a", "v", "u"),
            pointwise("MUL", "nu"),
            outputs="yz",
            io="HALF",
        ),
        [0, 2, 0],
    ),
    "a gated pair and a single": (layer(GATE, matmul("x", "w8", "o"), UP, GATED, outputs="yo"), [1, 2]),
}


@pytest.mark.parametrize("name", CASES)
def test_regions_and_results(name, pools):
    whole, expected = CASES[name]
    assert products_in_regions(whole) == expected
    content = build(whole, pools, engines=["mma"])
    assert len(content.steps) == len(expected)
    assert run_plan(content, whole, random_inputs(whole, 0)) == {}


def test_branches_are_cut_apart_before_their_sides():
    second = matmul("x", "w8", "a"), matmul("x", "v8", "b"), pointwise("MUL", "ab", "o")
    (region,) = partition(simplify(layer(GATE, UP, GATED, *second, outputs="yo")))
    (cut,) = cuts(region)
    assert [len(part.contractions) for part in cut.parts] == [2, 2]
    assert [len(part.contractions) for part in next(cuts(cut.parts[0])).parts] == [1, 1]


@pytest.mark.parametrize("seed", range(12))
def test_any_tangle_of_products_is_right(seed, pools):
    random, nodes, values = Random(seed), [], ["x", "z"]
    for number in range(random.randrange(5, 12)):
        if random.random() < 0.6:
            nodes.append(matmul(random.choice(["x", "x", "x", *values]), f"w{number}_", f"t{number}"))
        else:
            nodes.append(pointwise(random.choice(["ADD", "MAX"]), random.sample(values, 2), f"t{number}"))
        values.append(f"t{number}")
    read = {name for node in nodes for name in node["inputs"].values()}
    outputs = [name for name in values[2:] if name not in read or random.random() < 0.2]
    whole = layer(*nodes, outputs=outputs, rows=random.choice([3, 40]))
    assert run_plan(build(whole, pools, engines=["mma", "thin"]), whole, random_inputs(whole, seed)) == {}
