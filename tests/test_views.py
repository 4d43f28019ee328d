"""Views: what they mean, that they move no data unless they must, and that plans with them are right."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cudnn_compile import GraphError, reference, spec
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import packed_strides
from cudnn_compile.ops.precision import Precision
from cudnn_compile.ops.views import Reshape
from cudnn_compile.passes.partition import partition
from cudnn_compile.passes.placement import place_views
from cudnn_compile.passes.simplify import simplify
from tests import plans
from tests.lowering.graphs import SUITE, graph, matmul, pointwise
from tests.random_graphs import random_inputs
from tests.random_graphs.campaign import run_plan
from tests.random_graphs.layers import _views, random_layer


def view(tag, x, y, **attributes):
    return {"tag": tag, "inputs": {"X": x}, "outputs": {"Y": y}, **attributes}


def reshape(x, y, *dim):
    return view("RESHAPE", x, y, dim=list(dim))


def transpose(x, y, *order):
    return view("TRANSPOSE", x, y, permutation=list(order))


def cut(x, y, *slices, **attributes):
    return view("SLICE", x, y, slices=list(slices), **attributes)


def join(parts, y, axis):
    return {"tag": "CONCATENATE", "axis": axis, "inputs": list(parts), "outputs": {"Y": y}}


def regions(whole):
    found = partition(place_views(simplify(whole)))
    return [sorted(getattr(node.op, "mode", node.op.tag) for node in region.nodes) for region in found]


def rotary(x="x"):
    return [
        cut(x, "low", [0, 6], [0, 8]),
        cut(x, "high", [0, 6], [8, 16]),
        pointwise("NEG", ["high"], "negated"),
        join(["negated", "low"], "turned", -1),
        pointwise("MUL", [x, "cos"], "a"),
        pointwise("MUL", ["turned", "sin"], "b"),
        pointwise("ADD", "ab"),
    ]


ROTARY = {"x": [6, 16], "cos": [16], "sin": [16]}
HALVES = ["ADD", "ADD", "MUL", "MUL", "MUL", "MUL", "NEG"]
PRODUCT = {"a": [8, 16], "b": [16, 24]}
# Each graph, and the nodes of each launch. IDENTITY is a copy.
LAUNCHES = {
    "rotary": (graph(ROTARY, *rotary()), [HALVES]),
    "rotary of a computed tensor": (
        graph(ROTARY, pointwise("EXP", "x", "e"), *rotary("e")),
        [sorted([*HALVES, "EXP", "EXP"])],
    ),
    "interleaved rotary": (
        graph(
            ROTARY,
            cut("x", "even", [0, 6], [0, 16], slice_strides=[1, 2]),
            cut("x", "odd", [0, 6], [1, 16], slice_strides=[1, 2]),
            pointwise("NEG", ["odd"], "negated"),
            reshape("negated", "first", 6, 8, 1),
            reshape("even", "second", 6, 8, 1),
            join(["first", "second"], "pairs", 2),
            reshape("pairs", "turned", 6, 16),
            *rotary()[-3:],
        ),
        [HALVES],
    ),
    "operands that are views": (
        graph({"x": [20, 8], "b": [16, 24]}, cut("x", "s", [3, 19], [0, 8]), transpose("s", "a", 1, 0), matmul()),
        [["MATMUL"]],
    ),
    "an epilogue behind views": (
        graph(
            {**PRODUCT, "bias": [3, 1, 8]},
            matmul(result="c"),
            reshape("c", "r", 8, 3, 8),
            transpose("r", "t", 1, 0, 2),
            pointwise("ADD", ["t", "bias"], "s"),
            pointwise("SIGMOID_FWD", "s", "g"),
            pointwise("MUL", "sg"),
        ),
        [["ADD", "MATMUL", "MUL", "SIGMOID_FWD"]],
    ),
    "products into a concatenation": (
        graph(
            {**PRODUCT, "w": [16, 5]},
            matmul(result="c"),
            matmul(b="w", result="d"),
            join("cd", "e", 1),
            pointwise("RELU_FWD", "e"),
        ),
        [["MATMUL", "RELU_FWD"]] * 2,
    ),
    "a layout chosen for a reshape": (
        graph(
            {"a": [3, 8, 16], "b": [3, 16, 8], "w": [24, 4]},
            matmul(result="c"),
            transpose("c", "t", 1, 0, 2),
            reshape("t", "r", 8, 24),
            matmul("r", "w"),
        ),
        [["MATMUL"]] * 2,
    ),
    "a reshape that must copy": (
        graph({"x": [4, 6]}, transpose("x", "t", 1, 0), reshape("t", "y", 24)),
        [["IDENTITY"]],
    ),
    "inputs of three sizes joined": (
        graph({"a": [2, 8], "b": [3, 8], "c": [50, 8]}, join("abc", "y", 0)),
        [["IDENTITY"] * 3],
    ),
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_views_cost_no_launch(name):
    whole, expected = LAUNCHES[name]
    assert regions(whole) == expected


@pytest.mark.parametrize(
    ("name", "count"),
    [("llama_prefill", 6), ("llama_decode_qkv", 1), ("llama_decode_attend", 4), ("llama_mlp_backward", 6)],
)
def test_layers_copy_nothing_but_v_in_its_product(name, count):
    found = regions(spec.load(SUITE / "layers" / f"{name}.yaml"))
    assert len(found) == count
    assert sum(region.count("IDENTITY") for region in found) == (name in ("llama_prefill", "llama_decode_qkv"))


@given(st.data())
def test_a_reshape_is_free_exactly_when_numpy_makes_a_view(data):
    factors = data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=5))
    order, step = data.draw(st.permutations(range(len(factors)))), data.draw(st.integers(1, 2))
    stride = tuple(step * each for each in packed_strides(factors, order))
    memory = np.arange(2 * np.prod(factors))
    x = np.lib.stride_tricks.as_strided(memory, factors, [each * memory.itemsize for each in stride])
    shuffled, merged = data.draw(st.permutations(factors)), data.draw(st.integers(0, len(factors)))
    dim = (*shuffled[:merged], int(np.prod(shuffled[merged:])))
    located = Reshape(dim).locate(tuple(factors), stride)
    assert (located is not None) == np.shares_memory(x.reshape(dim), memory)
    if located:
        np.testing.assert_array_equal(np.tensordot(located[0], np.indices(dim), 1), x.reshape(dim))


def run_in_memory(whole, inputs):
    """Evaluates each region with the reference, on windows of flat buffers, as a plan would run it."""
    placed = place_views(simplify(whole))
    buffers = {}

    def memory(name):
        tensor, (base, offset) = placed.tensors[name], placed.windows.get(name, (name, 0))
        flat = buffers.setdefault(base, np.full(placed.tensors[base].span, np.nan))[offset // tensor.dtype.size :]
        assert tensor.span <= flat.size and offset % min(tensor.alignment, 16) == 0
        return np.lib.stride_tricks.as_strided(flat, tensor.dim, [8 * step for step in tensor.stride])

    for tensor in whole.having("input"):
        memory(tensor.name)[...] = inputs[tensor.name]
    for region in partition(placed):
        # Float64 stays unrounded between regions, and a lone element may have a higher rank than its reader.
        wide = {t.name: replace(t, dtype=DType.DOUBLE) for t in region.having("input") if t.dtype.is_float}
        lone = {t.name: replace(wide.get(t.name, t), dim=(1,), stride=(1,)) for t in lone_operands(region)}
        read = {t.name: memory(t.name).copy() for t in region.having("input")}
        results = reference.evaluate(replace(region, tensors={**region.tensors, **wide, **lone}), inputs | read)
        for name, values in results.items():
            memory(name)[...] = values
    return {tensor.name: memory(tensor.name) for tensor in whole.having("output")}


def lone_operands(region):
    def outranks_a_reader(tensor):
        results = (name for node in region.consumers[tensor.name] for name in node.outputs.values())
        return any(len(region.tensors[name].dim) < len(tensor.dim) for name in results)

    given = region.having("input", "scalar", "constant")
    lone = (t for t in (*given, *filter(outranks_a_reader, region.having("virtual"))) if t.size == 1)
    return [t for t in lone if all(getattr(n.op, "mode", "GEN_INDEX") != "GEN_INDEX" for n in region.consumers[t.name])]


def test_rewriting_and_placing_keep_the_results(monkeypatch):
    # Nothing is rounded, so that the copies which placing adds leave every bit.
    monkeypatch.setattr(reference.evaluation, "precision_of", lambda graph: Precision(*[frozenset()] * 3))
    for seed in range(300):
        whole = spec.load(random_layer(seed, 20, [_views]))
        if all(node.op.tag != "RNG" for node in whole.nodes):  # float64 does not hold its seeds
            inputs = random_inputs(whole, seed)
            results = run_in_memory(whole, inputs)
            for name, expected in reference.evaluate(whole, inputs).items():
                np.testing.assert_allclose(results[name], expected, rtol=1e-9, atol=1e-12, err_msg=f"seed {seed}")


def test_long_chains_of_views_grow_no_faster_than_the_graph():
    size, nodes = 2000, []
    for i in range(size // 4):
        width = size - i
        nodes += [
            cut(f"x{i}", f"a{i}", [0, 2], [0, width - 1]),
            cut(f"x{i}", f"b{i}", [0, 2], [1, width]),
            pointwise("ADD", [f"a{i}", f"b{i}"], f"s{i}"),
            transpose(f"s{i}", f"x{i + 1}", 0, 1),
        ]
    whole = graph({"x0": [2, size]}, *nodes, outputs=[f"x{size // 4}"])
    assert len(place_views(simplify(whole)).nodes) < 10 * size


IN_PLACE = {"alias": "x"}
RUN = {
    **{name: LAUNCHES[name][0] for name in ("an epilogue behind views", "inputs of three sizes joined")},
    "rotary in place": graph({**ROTARY, "y": IN_PLACE}, *rotary(), io="HALF"),
    "a tensor and its transpose in place": graph(
        {"x": [40, 40], "y": IN_PLACE}, transpose("x", "t", 1, 0), pointwise("SUB", "xt")
    ),
    "inputs joined in place": graph(
        {"x": [12, 8], "z": [2, 8], "y": IN_PLACE}, cut("x", "s", [0, 10], [0, 8]), join("zs", "y", 0)
    ),
    "a misaligned slice": graph({"x": [4, 40]}, cut("x", "s", [0, 4], [3, 35]), pointwise("ABS", "s"), io="HALF"),
}


@pytest.mark.parametrize("name", RUN)
def test_plans_with_views_are_right(name, pools):
    content = plans.build(RUN[name], pools)
    assert run_plan(content, RUN[name], random_inputs(RUN[name], 0)) == {}
    assert not [trial for step in content.steps for trial in step.trials if "whole plan" in trial.engine]


def test_view_only_pairs_elements_by_their_strides():
    x = np.arange(6).reshape(2, 3)
    tensors = {"x": {"dim": [2, 3], "layout": "column_major"}}
    for mode, expected in (("LOGICAL", x.ravel()), ("VIEW_ONLY", x.ravel("F"))):
        whole = graph(tensors, view("RESHAPE", "x", "y", dim=[-1], reshape_mode=mode))
        np.testing.assert_array_equal(reference.evaluate(whole, {"x": x})["y"], expected)


@pytest.mark.parametrize(
    ("node", "code"),
    [
        (reshape("x", "y", 5, 5), "shape-mismatch"),
        (reshape("x", "y", -1, 5), "shape-mismatch"),
        (reshape("x", "y", -1, -1), "invalid-value"),
        (view("RESHAPE", "x", "y"), "missing-dim"),
        (transpose("x", "y", 0, 0), "invalid-value"),
        (cut("x", "y", [0, 4]), "shape-mismatch"),
        (cut("x", "y", [0, 4], [2, 7]), "shape-mismatch"),
        (cut("x", "y", [0, 4], [2]), "invalid-value"),
        (cut("x", "y", [0, 4], [0, "N"]), "unknown-parameter"),
        (cut("x", "y", [0, 4], [0, 6], slice_strides=[0]), "invalid-value"),
        (join("xz", "y", 1), "shape-mismatch"),
        (join("xz", "y", 2), "invalid-value"),
        (join("", "y", 0), "missing-port"),
        ({**join("", "y", 0), "inputs": {"0": "x", "2": "z"}}, "unknown-port"),
    ],
)
def test_a_faulty_view_gets_one_error(node, code):
    with pytest.raises(GraphError) as caught:
        graph({"x": [4, 6], "z": [3, 6]}, node)
    assert [str(each.code) for each in caught.value.diagnostics if each.severity == "error"] == [code]
