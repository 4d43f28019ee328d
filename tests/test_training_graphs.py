"""What a backward pass needs of the passes: short lives for its gradients, aligned rows, and few small launches."""

import numpy as np
import pytest

from cudnn_compile import reference
from cudnn_compile.backends import generated
from cudnn_compile.passes.partition import cuts, partition
from cudnn_compile.passes.placement import place_views
from cudnn_compile.passes.sections import Sections
from cudnn_compile.passes.simplify import simplify
from tests.lowering.graphs import graph, matmul, norm, pointwise, reduction
from tests.models import assert_kept_its_winners
from tests.plans import EPS, assert_candidates_right, build, on_machine
from tests.projection_graphs import view
from tests.random_graphs import random_inputs
from tests.random_graphs.campaign import run_plan


def backward_pass(layers):
    """The data gradients of a stack of linear layers, and only then their weight gradients."""
    tensors = {"dy0": [256, 32]} | {
        f"{name}{i}": dim for i in range(layers) for name, dim in (("w", [32, 32]), ("x", [32, 256]))
    }
    nodes = [matmul(f"dy{i}", f"w{i}", f"dy{i + 1}") for i in range(layers)]
    nodes += (matmul(f"x{i}", f"dy{i + 1}", f"dw{i}") for i in range(layers))
    return graph(tensors, *nodes, outputs=[f"dw{i}" for i in range(layers)], io="HALF")


def test_the_workspace_does_not_grow_with_the_layers(pools):
    few, many = (build(backward_pass(layers), pools) for layers in (3, 9))
    assert few.workspace.size == many.workspace.size
    assert run_plan(few, backward_pass(3), random_inputs(backward_pass(3), 0)) == {}


def test_an_update_in_place_waits_for_the_readers_of_its_alias():
    whole = graph(
        {"x": [32, 32], "w": [32, 32], "next": {"alias": "w"}},
        matmul("x", "x", "step"),
        matmul("x", "w", "y"),
        view("TRANSPOSE", "step", "turned", permutation=[1, 0]),
        matmul("turned", "step", "next"),
        outputs=["y", "next"],
    )
    assert [region.nodes[-1].outputs["C"] for region in partition(place_views(simplify(whole)))][-2:] == ["y", "next"]


def logits_gradient(columns):
    return graph(
        {"logits": [24, columns], "table": [columns, 16], "hidden": [24, 16]},
        pointwise("TANH_FWD", ["logits"], "gradient"),
        matmul("gradient", "table", "y"),
        view("TRANSPOSE", "gradient", "turned", permutation=[1, 0]),
        matmul("turned", "hidden", "z"),
        outputs="yz",
        io="BFLOAT16",
    )


@pytest.mark.parametrize(("columns", "pitch"), [(67, 72), (100, 104), (64, 64), (13, 13)])
def test_an_operand_with_odd_rows_gets_aligned_ones(columns, pitch, pools):
    whole = logits_gradient(columns)
    assert simplify(whole).tensors["gradient"].stride == (pitch, 1)
    assert run_plan(build(whole, pools), whole, random_inputs(whole, 0)) == {}


def test_aligned_rows_of_odd_length_are_written_in_vectors(pools):
    whole = graph({"x": [3, 5, 67], "y": {"stride": [360, 72, 1]}}, pointwise("NEG", "x"), io="HALF")
    assert "8 elements of a row" in generated.fast(whole, pools.device)[0].engine
    assert_candidates_right(whole, pools, "of a row")


def test_outputs_that_wait_for_their_alias_are_copied_in_one_launch(pools):
    tensors, nodes = {}, []
    for i in range(5):
        tensors |= {f"x{i}": [2 + i, 2 + i], f"y{i}": {"alias": f"x{i}"}}
        nodes += view("TRANSPOSE", f"x{i}", f"t{i}", permutation=[1, 0]), pointwise("SUB", [f"x{i}", f"t{i}"], f"y{i}")
    whole = graph(tensors, *nodes, outputs=[f"y{i}" for i in range(5)])
    content = build(whole, pools)
    assert len(content.steps) == 2
    assert run_plan(content, whole, random_inputs(whole, 0)) == {}


def test_counters_between_the_layers_share_a_launch(pools):
    tensors, nodes = {"x0": [8, 8], "one": {"value": 1}}, []
    for i in range(3):
        tensors |= {
            f"count{i}": {"dim": [1], "data_type": "INT64"},
            f"new{i}": {"alias": f"count{i}", "data_type": "INT64"},
        }
        nodes += pointwise("ADD", [f"count{i}", "one"], f"more{i}"), view("RESHAPE", f"more{i}", f"new{i}", dim=[1])
        nodes.append(matmul(f"x{i}", f"x{i}", f"x{i + 1}"))
    whole = graph(tensors, *nodes, outputs=["x3", "new0", "new1", "new2"])
    assert len(partition(place_views(simplify(whole)))) == 4
    assert run_plan(build(whole, pools), whole, random_inputs(whole, 0)) == {}


@pytest.mark.parametrize(("layers", "launches"), [(2, 2), (9, 10)])
def test_the_coefficients_of_many_layers_are_made_in_one_launch(layers, launches, pools):
    tensors, nodes = {"x0": [32, 8], **EPS}, []
    for i in range(layers):
        tensors |= {f"w{i}": [8, 8], f"spread{i}": [8]}
        nodes += [
            matmul(f"x{i}", f"w{i}", f"product{i}"),
            pointwise("ADD_SQUARE", ["eps", f"spread{i}"], f"variance{i}"),
            pointwise("SIGMOID_FWD", [f"variance{i}"], f"factor{i}"),
            pointwise("MUL", [f"product{i}", f"factor{i}"], f"x{i + 1}"),
        ]
    whole = graph(tensors, *nodes, outputs=[f"x{layers}"])
    assert len(partition(simplify(whole))) == launches
    assert run_plan(build(whole, pools), whole, random_inputs(whole, 0)) == {}


ALL_GRADIENTS = ["sum", "dscale", "dbias", "total"]


def norm_and_bias_gradients(rows, columns, outputs=ALL_GRADIENTS):
    tensors = dict.fromkeys(["dy", "x", "residual"], (rows, columns)) | {"scale": [1, columns]}
    inputs = {"DY": "dy", "X": "x", "SCALE": "scale", "MEAN": "mean", "INV_VARIANCE": "inverse"}
    return graph(
        tensors | dict.fromkeys(["mean", "inverse"], (rows, 1)),
        {"tag": "LAYER_NORM_BPROP", "inputs": inputs, "outputs": {"DX": "dx", "DSCALE": "dscale", "DBIAS": "dbias"}},
        pointwise("ADD", ["dx", "residual"], "sum"),
        reduction("ADD", [0], "sum", "total"),
        outputs=outputs,
        io="BFLOAT16",
    )


@pytest.mark.parametrize(
    ("outputs", "exclude", "steps"), [(ALL_GRADIENTS, (), 1), (["total"], (), 1), (ALL_GRADIENTS, ["rows"], 2)]
)
def test_a_bias_gradient_joins_the_norm_gradient_before_it(outputs, exclude, steps, pools):
    whole = norm_and_bias_gradients(70, 72, outputs)
    content = build(whole, pools, exclude=["cudnn", *exclude])
    assert len(content.steps) == steps
    assert run_plan(content, whole, random_inputs(whole, 0)) == {}


def test_rows_too_long_for_one_pass_are_cut_from_the_bias_gradient(for_h100):
    (region,) = partition(simplify(norm_and_bias_gradients(5, 33000)))
    assert generated.fast(region, for_h100.device) == []
    assert [part.nodes[-1].op.tag for part in next(cuts(region)).parts] == ["POINTWISE", "REDUCTION"]


def exponential_sum(rows, columns, *, guarded):
    constants = {"zero": {"value": 0.0}, "infinity": {"value": float("inf")}, "is_infinite": {"data_type": "BOOLEAN"}}
    guard = [
        pointwise("ABS", ["top"], "magnitude"),
        pointwise("CMP_EQ", ["magnitude", "infinity"], "is_infinite"),
        pointwise("BINARY_SELECT", ["zero", "top", "is_infinite"], "shift"),
    ]
    return graph(
        {"x": [rows, columns], **(constants if guarded else {})},
        reduction("MAX", [1], "x", "top"),
        *(guard if guarded else ()),
        pointwise("SUB", ["x", "shift" if guarded else "top"], "below"),
        pointwise("EXP", ["below"], "powers"),
        reduction("ADD", [1], "powers"),
    )


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("engine", ["rows", "plain"])
def test_a_long_row_of_exponentials_is_summed_in_one_node(guarded, engine, pools):
    whole = exponential_sum(6, 32771, guarded=guarded)
    (region,) = partition(simplify(whole))
    assert len(region.nodes) == 2
    x = np.random.default_rng(0).normal(0, 5, (6, 32771)).astype(np.float32)
    x[1], x[2, 7], x[3, 9], x[4, ::2], x[5, [3, 99]] = -np.inf, np.inf, np.nan, -np.inf, np.inf
    expected = reference.evaluate(whole, {"x": x})["y"]
    np.testing.assert_allclose(reference.evaluate(simplify(whole), {"x": x})["y"], expected, rtol=1e-12)
    np.testing.assert_allclose(on_machine(whole, {"x": x}, pools, engines=[engine])["y"], expected, rtol=1e-5)


def test_running_statistics_do_not_keep_a_model_from_being_verified_in_sections(pools):
    tensors, nodes, layers = {"x0": [4, 8], "w": [8, 8]}, [], 20
    for i in range(layers):
        tensors |= {f"old{i}": [8], f"new{i}": {"alias": f"old{i}"}}
        nodes += [
            matmul(f"x{i}", "w", f"product{i}"),
            pointwise("TANH_FWD", [f"product{i}"], f"x{i + 1}"),
            reduction("AVG", [0], f"x{i + 1}", f"mean{i}"),
            view("RESHAPE", f"old{i}", f"row{i}", dim=[1, 8]),
            pointwise("ADD", [f"mean{i}", f"row{i}"], f"sum{i}"),
            view("RESHAPE", f"sum{i}", f"new{i}", dim=[8]),
        ]
    whole = graph(tensors, *nodes, outputs=[f"new{i}" for i in range(layers)])
    content = build(whole, pools, exclude=["cudnn"])
    assert_kept_its_winners(content)
    assert len(content.steps[-1].launches[0].writes) == layers
    assert max(len(each.launches) for each in Sections(place_views(simplify(whole)), content.executable).whole()) <= 24
    assert run_plan(content, whole, random_inputs(whole, 0)) == {}


def test_a_norm_converts_its_own_scale(pools):
    nodes = pointwise("IDENTITY", ["narrow"], "wide"), view("RESHAPE", "wide", "scale", dim=[1, 32]), norm()
    whole = graph({"x": [4, 32], "narrow": {"dim": [32], "data_type": "HALF"}, **EPS}, *nodes)
    content = build(whole, pools)
    assert len(content.steps) == 1
    assert run_plan(content, whole, random_inputs(whole, 0)) == {}


@pytest.mark.parametrize("exponent", [2, 3.0])
def test_a_small_power_is_a_product(exponent, pools):
    whole = graph({"x": [7], "n": {"value": exponent}}, pointwise("POW", "xn"))
    x = np.array([-1.5, 0.0, -0.0, 3.0, np.inf, -np.inf, np.nan], np.float32)
    np.testing.assert_array_equal(on_machine(whole, {"x": x}, pools)["y"], x**exponent)
