"""A small norm joins the thin product after it only where every block can work it out for itself."""

from dataclasses import replace

import pytest

from cudnn_compile.ir import Options
from cudnn_compile.passes.partition import cuts, partition
from cudnn_compile.passes.placement import place_views
from cudnn_compile.passes.simplify import simplify
from cudnn_compile.tune.settings import family_of
from tests.lowering.graphs import graph, matmul, norm, pointwise
from tests.plans import EPS, build
from tests.random_graphs import random_inputs
from tests.random_graphs.campaign import run_plan

WEIGHTS = {"dim": [64, 64], "layout": "column_major"}
LAST_ROW = {"tag": "SLICE", "slices": [[1, 2], [0, 64]], "inputs": {"X": "h"}, "outputs": {"Y": "row"}}


def layer(*nodes, rows=2, outputs=("y",), **tensors):
    read = {name for node in nodes for name in node["inputs"].values()}
    given = {"x": [rows, 64], "scale": [1, 64], "w": WEIGHTS, "v": WEIGHTS, "u": WEIGHTS, **EPS}
    return graph({name: given[name] for name in given if name in read} | tensors, *nodes, outputs=outputs, io="HALF")


def with_residual(name, **tensors):
    return layer(norm("x", "h"), matmul("h", "w", "p"), pointwise("ADD", ["p", name]), **tensors)


GATED = layer(
    matmul("x", "u", "o"),
    norm("o", "h"),
    matmul("h", "w", "gate"),
    matmul("h", "v", "up"),
    pointwise("MUL", ["gate", "up"]),
)
# Each graph, and the number of nodes in each of its regions.
CASES = {
    "alone": (layer(norm("x", "h"), matmul("h", "w")), [2]),
    "too many rows": (layer(norm("x", "h"), matmul("h", "w"), rows=33), [1, 1]),
    "two readers": (layer(norm("x", "h"), matmul("h", "w"), matmul("h", "v", "z"), outputs="yz"), [3]),
    "between products": (GATED, [1, 4]),
    "in place": (with_residual("x", y={"alias": "x"}), [1, 2]),
    "read by the epilogue": (with_residual("h"), [1, 2]),
    "seen through a view": (
        layer(norm("x", "h"), LAST_ROW, matmul("h", "w", "p"), pointwise("ADD", ["p", "row"])),
        [1, 2],
    ),
    "down the columns": (layer(norm("x", "h"), matmul("h", "w"), scale=[2, 1]), [1, 1]),
}


@pytest.mark.parametrize("name", CASES)
def test_regions_and_results(name, pools):
    whole, sizes = CASES[name]
    assert [len(region.nodes) for region in partition(place_views(simplify(whole)))] == sizes
    content = build(whole, pools)
    assert not any(trial.engine.startswith("as the whole") for step in content.steps for trial in step.trials)
    assert run_plan(content, whole, random_inputs(whole, 0)) == {}


def test_a_block_does_not_overwrite_what_the_others_read(pools):
    whole = layer(pointwise("NEG", "x", "h"), matmul("h", "w", "p"), pointwise("ADD", "px"), y={"alias": "x"})
    first, copy = build(whole, pools, engines=["thin"]).steps
    assert (len(first.nodes), first.launches[0].in_place, copy.launches[0].writes) == (3, (), ("y",))


@pytest.mark.parametrize(("pin", "families"), [("plain", "plain plain"), ("rows", "rows thin"), ("tiny", "thin")])
def test_a_pinned_engine_gets_its_part(pin, families, pools):
    steps = build(CASES["alone"][0], pools, engines=[pin]).steps
    assert [family_of(step.engine) for step in steps] == families.split()


def test_a_norm_that_must_be_cut_off_again_costs_no_workspace(for_h100):
    nodes = norm("x", "h"), matmul("h", "w", "g"), matmul("h", "v", "p"), pointwise("MUL", "gp", "m"), matmul("m", "u")
    wide = {"dim": [64, 256], "layout": "column_major"}
    whole = layer(*nodes, rows=8, w=wide, v=wide, u={**wide, "dim": [256, 64]})
    needed = 2 * 8 * (64 + 256)
    limited = replace(whole, options=Options(max_workspace=needed))
    assert build(limited, for_h100, exclude=["thin"]).workspace.size == needed


def test_siblings_stay_together_when_their_norm_is_cut_off():
    (cut,) = cuts(partition(simplify(GATED))[-1])
    assert [len(part.contractions) for part in cut.parts] == [0, 2]
