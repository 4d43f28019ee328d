import itertools
import json
import math
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cudnn_compile import spec
from cudnn_compile.diagnostics import GraphError, UsageError
from cudnn_compile.dtypes import DType
from cudnn_compile.ops.modes import FLOAT_MODES, MODES
from cudnn_compile.ops.shapes import broadcast, crowded_axis

from .samples import (
    FRONTEND,
    ROOT,
    SUITE,
    matmul,
    norm,
    norm_backward,
    one_node,
    pointwise,
    rng,
    then_copied,
    typed,
    wgrad,
)

NHWC = {"dim": [2, 3, 4, 5], "layout": "channels_last"}
PADDED = {"dim": [4, 8], "stride": [16, 1]}
INT8_MATRIX, FP8_MATRIX = typed("INT8", [4, 4]), typed("FP8_E4M3", [4, 4])


@pytest.mark.parametrize(
    ("graph", "name", "dim", "stride"),
    [
        (pointwise("ADD", [5], NHWC), "out_0", (2, 3, 4, 5), (60, 1, 15, 3)),
        (pointwise("ADD", [4, 1], {"dim": [1, 8], "layout": "column_major"}), "out_0", (4, 8), (8, 1)),
        (pointwise("ABS", PADDED), "out_0", (4, 8), (8, 1)),
        (pointwise("ABS", {"dim": [4, 8], "stride": [0, 1]}), "out_0", (4, 8), (8, 1)),
        (pointwise("ABS", [2, 4, 8], out={"layout": "column_major"}), "out_0", (2, 4, 8), (32, 1, 4)),
        (pointwise("ABS", {"value": 2}), "out_0", (1,), (1,)),
        (matmul([3, 1, 4, 8], [5, 8, 2]), "c", (3, 5, 4, 2), (40, 8, 2, 1)),
        (wgrad([1, 8, 5, 5], [1, 4, 5, 5], [4, 2, 3, 3], padding=[1, 1]), "dw", (4, 2, 3, 3), (18, 1, 6, 2)),
        (norm(PADDED, [1, 8]), "y", (4, 8), (16, 1)),
        (norm({"dim": [4, 8], "stride": [0, 1]}, [1, 8]), "y", (4, 8), (8, 1)),
        (norm(NHWC, [1, 3, 1, 1], outputs={"INV_VARIANCE": None}), "inv_variance", (2, 1, 4, 5), (20, 1, 5, 1)),
        (norm_backward(None, NHWC, [1, 3, 1, 1], [2, 1, 4, 5]), "dy", (2, 3, 4, 5), (60, 1, 15, 3)),
        (norm_backward(None, [2, 3, 8], [1, 1, 8], [2, 3, 1]), "dbias", (1, 1, 8), (8, 8, 1)),
        (rng(dim=[2, 3, 4]), "y", (2, 3, 4), (12, 4, 1)),
        (rng(y=[2, 3, 4, 5]), "y", (2, 3, 4, 5), (60, 1, 15, 3)),
        (rng(dim=[2, 3], stride=[1, 2]), "y", (2, 3), (1, 2)),
    ],
)
def test_dims_and_strides(graph, name, dim, stride):
    tensor = spec.load(graph).tensors[name]
    assert (tensor.dim, tensor.stride) == (dim, stride)


@pytest.mark.parametrize(
    ("graph", "name", "dtype", "compute"),
    [
        (then_copied(pointwise("EXP", [4])), "out_0", "HALF", "FLOAT"),
        (then_copied(pointwise("EXP", [4], top={"io_data_type": "INT8"})), "out_0", "FLOAT", "FLOAT"),
        (then_copied(pointwise("EXP", [4], top={"intermediate_data_type": "bf16"})), "out_0", "BFLOAT16", "FLOAT"),
        (pointwise("EXP", [4], top={"io_data_type": "DOUBLE"}), "out_0", "DOUBLE", "DOUBLE"),
        (pointwise("EXP", [4], compute_data_type="HALF"), "out_0", "HALF", "HALF"),
        (pointwise("ADD", [4], {"value": 1}), "in_1", "FLOAT", "FLOAT"),
        (pointwise("ADD", [4], {"is_pass_by_value": True}), "in_1", "FLOAT", "FLOAT"),
        (pointwise("CMP_GT", [4], [4], compute_data_type="BOOLEAN"), "out_0", "BOOLEAN", "FLOAT"),
        (pointwise("CMP_GT", typed("INT64"), typed("INT8")), "out_0", "BOOLEAN", "INT64"),
        (pointwise("GEN_INDEX", [4]), "out_0", "INT32", "INT64"),
        (pointwise("GEN_INDEX", [2**31 + 1]), "out_0", "INT64", "INT64"),
        (pointwise("ADD", typed("INT8"), typed("BOOLEAN")), "out_0", "INT32", "INT64"),
        (pointwise("ADD", typed("INT8"), typed("INT64")), "out_0", "INT64", "INT64"),
        (pointwise("ADD", [4], [4], top={"io_data_type": "UINT8"}), "out_0", "UINT8", "INT64"),
        (then_copied(pointwise("ADD", [4], [4], top={"io_data_type": "UINT8"})), "out_0", "INT32", "INT64"),
        (pointwise("ADD", typed("INT32"), [4]), "out_0", "HALF", "FLOAT"),
        (pointwise("BINARY_SELECT", typed("INT8"), typed("INT8"), [4]), "out_0", "INT32", "INT64"),
        (pointwise("BINARY_SELECT", typed("bool"), typed("bool"), [4]), "out_0", "BOOLEAN", "INT64"),
        (matmul(INT8_MATRIX, INT8_MATRIX, compute_data_type="INT32"), "c", "INT32", "INT64"),
        (matmul(FP8_MATRIX, FP8_MATRIX), "c", "HALF", "FLOAT"),
        (then_copied(matmul(FP8_MATRIX, FP8_MATRIX)), "c", "FLOAT", "FLOAT"),
        (matmul([2, 4, 4], [4, 4], ports={"k_OVERRIDE": [2, 1, 1]}), "k_override", "INT32", "FLOAT"),
        (norm([4, 8], [1, 8], outputs={"INV_VARIANCE": None}), "inv_variance", "FLOAT", "FLOAT"),
        (norm_backward(None, [4, 8], [1, 8], [4, 1]), "inv_variance", "FLOAT", "FLOAT"),
        (rng(inputs={"Seed": {"value": 7}, "Offset": [1]}, dim=[4]), "seed", "INT64", "FLOAT"),
    ],
)
def test_types(graph, name, dtype, compute):
    loaded = spec.load(graph)
    assert (loaded.tensors[name].dtype, loaded.nodes[0].compute) == (DType[dtype], DType[compute])


def test_attributes_take_their_normal_form():
    assert spec.load(pointwise("gen_index", [2, 3, 4], axis=-2)).nodes[0].op.axis == 1
    assert spec.load(pointwise("ABS", [4], swish_beta=3)).nodes[0].op.swish_beta == 1
    op = spec.load(wgrad([1, 2, 5], [1, 2, 5], [2, 2, 3], padding=[1])).nodes[0].op
    assert (op.pre_padding, op.post_padding, op.stride, op.dilation) == ((1,), (1,), (1,), (1,))


@pytest.mark.parametrize("mode", FLOAT_MODES)
def test_every_mode_loads_with_its_arity(mode, check):
    assert check(pointwise(mode.lower(), *[[4]] * MODES[mode].arity)) == []


def test_roles_names_and_order():
    graph = spec.load(ROOT / "graphs/examples/sgd_step.yaml")
    roles = {name: tensor.role for name, tensor in graph.tensors.items()}
    assert roles == {"p": "input", "g": "input", "lr": "scalar", "step": "virtual", "p_new": "output"}
    document = then_copied(pointwise("ABS", [4], name="pointwise_1"))
    document["nodes"].reverse()
    assert [node.name for node in spec.load(document).nodes] == ["pointwise_1", "pointwise_2"]


@pytest.mark.parametrize("path", SUITE + FRONTEND, ids=lambda path: path.stem)
def test_samples_are_clean_and_survive_a_round_trip_in_any_node_order(path):
    assert spec.GraphFile(path).check() == []
    graph = spec.load(path)
    document = json.loads(json.dumps(spec.to_document(graph), allow_nan=False))
    assert spec.load(document) == graph
    random.Random(0).shuffle(document["nodes"])
    assert spec.load(document).tensors == graph.tensors


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, 1e-5, 0.0])
def test_any_constant_survives_strict_json(value):
    graph = spec.load(pointwise("MAX", [4], {"value": value}, top={"max_workspace": 0, "allow_tf32": True}))
    assert spec.load(json.loads(json.dumps(spec.to_document(graph), allow_nan=False))) == graph
    assert repr(graph.tensors["in_1"].value) == repr(value)


def test_parameters_and_sweep_points():
    top = {"params": {"T": 2, "H": 8, "B": 1}, "sweep": {"T": [1, 4], "B": [1, 2]}}
    file = spec.GraphFile(pointwise("ABS", ["B", "T", "3 * H"], top=top))
    assert [file.resolve(point).tensors["out_0"].dim[:2] for point in file.points()] == [(1, 1), (2, 1), (1, 4), (2, 4)]
    assert list(file.points({"T": 9})) == [{"T": 9, "H": 8, "B": 1}, {"T": 9, "H": 8, "B": 2}]
    assert file.resolve({"H": np.int64(2)}).tensors["out_0"].dim == (1, 2, 6)
    with pytest.raises(UsageError, match="did you mean `T`"):
        file.resolve({"t": 1})
    with pytest.raises(UsageError, match="expected an integer"):
        file.resolve({"T": 1.5})
    with pytest.raises(GraphError, match="size 1 or more"):
        file.resolve({"T": 0})


def test_a_resolved_graph_refuses_other_parameters():
    document = spec.to_document(spec.load(ROOT / "graphs/examples/bias_relu.yaml", {"N": 8}))
    assert spec.load(document, {"N": 8}).params["N"] == 8
    with pytest.raises(UsageError, match="fixed sizes"):
        spec.load(document, {"N": 16})


def test_a_long_chain_needs_no_recursion():
    links = [({"IN_0": f"t{i}"}, {"OUT_0": f"t{i + 1}"}) for i in reversed(range(3000))]
    nodes = [{"tag": "POINTWISE", "mode": "ABS", "inputs": read, "outputs": written} for read, written in links]
    graph = spec.load({"io_data_type": "HALF", "tensors": {"t0": {"dim": [4]}}, "nodes": nodes, "outputs": ["t3000"]})
    assert [node.inputs["IN_0"] for node in graph.nodes] == [f"t{i}" for i in range(3000)]


dims = st.lists(st.integers(1, 4), min_size=1, max_size=4).map(tuple)


@settings(derandomize=True)
@given(st.lists(dims, min_size=1, max_size=3))
def test_broadcasting_is_numpys(shapes):
    try:
        expected = np.broadcast_shapes(*shapes)
    except ValueError:
        expected = None
    assert broadcast(*shapes) == expected


@settings(derandomize=True, max_examples=300)
@given(dims, st.lists(st.integers(0, 40), min_size=4, max_size=4))
def test_accepted_strides_never_overlap(dim, steps):
    stride = tuple(steps[: len(dim)])
    offsets = {np.dot(index, stride) for index in itertools.product(*map(range, dim))}
    assert crowded_axis(dim, stride) or len(offsets) == math.prod(dim)


@settings(derandomize=True, deadline=None)
@given(*[st.integers(1, n) for n in (12, 12, 4, 3, 2)], st.integers(0, 3))
def test_the_suggested_padding_fits(x, dy, taps, stride, dilation, padding):
    def faults(**keys):
        graph = wgrad([1, 1, x], [1, 1, dy], [1, 1, taps], stride=[stride], dilation=[dilation], **keys)
        return spec.GraphFile(graph).check()

    for fault in faults(padding=[padding]):
        assert fault.code == "shape-mismatch"
        if fault.help:
            pre, post = (json.loads(part.split(":")[1]) for part in fault.help.split("`")[1::2])
            assert faults(pre_padding=pre, post_padding=post) == []
        else:
            assert all(faults(pre_padding=[total]) for total in range(40))


@pytest.mark.parametrize("permutation", [[0, -1, -2], [-3, 2, 1], [0, -1, 1]])
def test_a_permutation_counts_negative_axes_from_the_end(permutation):
    negative, positive = (
        spec.load(one_node("TRANSPOSE", {"X": [2, 3, 4]}, {"Y": None}, permutation=order))
        for order in (permutation, [0, 2, 1])
    )
    assert negative == positive and negative.tensors["y"].dim == (2, 4, 3)


@pytest.mark.parametrize("permutation", [[0, 2, -1], [-4, 1, 2], [3, 1, 2], [-1, -2]])
def test_a_permutation_lists_each_axis_once(permutation, check):
    (fault,) = check(one_node("TRANSPOSE", {"X": [2, 3, 4]}, {"Y": None}, permutation=permutation))
    assert f"`permutation` is {permutation}" in fault.message
