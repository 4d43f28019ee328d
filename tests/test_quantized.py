"""INT4 inputs, MATMUL_FP8 and the block-scale nodes. tests/test_tensor_cores.py runs each product kernel on INT4."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from cudnn_compile import GraphError, Plan, UsageError, reference, spec
from cudnn_compile.arrays import laid_out, read_inputs
from cudnn_compile.backends.cudnn import lowering
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Tensor, packed_strides
from cudnn_compile.passes.partition import cuts, partition
from cudnn_compile.passes.placement import place_views
from cudnn_compile.passes.simplify import simplify
from cudnn_compile.reference.packing import packed, unpacked
from tests.emulator.arrays import DeviceArray
from tests.expert_graphs import assert_plans_right, dequantize, plans_by_engine
from tests.lowering.graphs import SUITE, graph, matmul, pointwise
from tests.lowering.interpreter import attributes
from tests.plans import build, on_machine
from tests.quantized_graphs import int4_linear, linears_with_offsets, matmul_fp8, quantize, with_offsets
from tests.random_graphs import random_inputs
from tests.random_graphs.campaign import run_plan

INT4 = {"dim": [2, 4], "data_type": "INT4"}
VALUES, BYTES = [[1, -2, 7, -8], [0, -1, 3, 4]], np.array([[0xE1, 0x87], [0xF0, 0x43]], np.uint8)


def widening(**keys):
    return graph({"w": INT4 | keys}, pointwise("IDENTITY", "w"), io="INT8")


def regions_of(whole):
    return partition(place_views(simplify(whole)))


@settings(max_examples=30)
@given(st.permutations(range(3)), st.tuples(*[st.integers(1, 3)] * 3))
def test_the_first_of_two_neighbours_in_memory_has_the_low_bits(order, halves):
    dim = tuple(2 * size for size in halves)
    tensor = Tensor("w", dim, packed_strides(dim, order), DType.INT4, "input")
    values = reference.to_storage(np.random.default_rng(0).integers(-8, 8, dim), DType.INT4)
    in_memory = values.transpose(order).astype(np.int8).ravel()
    assert (
        laid_out(tensor, values).tolist() == (in_memory[::2] % 16 + in_memory[1::2] % 16 * 16).astype(np.uint8).tolist()
    )
    assert packed(tensor, values).shape == tensor.as_passed.dim
    assert unpacked(tensor, packed(tensor, values)).tolist() == values.tolist()


@pytest.mark.parametrize("stored", [BYTES, np.array(VALUES, np.int8)])
def test_a_file_holds_bytes_or_values(tmp_path, stored):
    save_file({"w": stored}, tmp_path / "w.safetensors")
    assert read_inputs(tmp_path / "w.safetensors", widening())["w"].tolist() == VALUES
    assert reference.evaluate(widening(), {"w": stored})["y"].tolist() == VALUES


@pytest.mark.parametrize(
    ("stored", "words"), [(np.full((2, 4), 8), "cannot hold the value 8"), (BYTES.ravel(), r"or \[2, 2\] as uint8")]
)
def test_other_data_is_refused(tmp_path, stored, words):
    save_file({"w": stored}, tmp_path / "w.safetensors")
    with pytest.raises(UsageError, match=words):
        read_inputs(tmp_path / "w.safetensors", widening())


def test_plans_and_models_take_bytes(machine, pools, tmp_path):
    whole = graph({"w": INT4 | {"weight": True}, "x": [2, 4]}, pointwise("ADD", "wx"), io="INT8")
    save_file({"w": BYTES}, tmp_path / "w.safetensors")
    with Plan(build(whole, pools)) as plan:
        assert (plan.tensors["w"].dim, plan.tensors["w"].dtype) == ((2, 2), DType.UINT8)
        given = {"w": BYTES, "x": np.zeros((2, 4)), "y": np.zeros((2, 4))}
        w, x, y = (DeviceArray.like(machine, plan.tensors[name], values) for name, values in given.items())
        for weights in ({"w": w}, tmp_path / "w.safetensors"):
            with plan.with_weights(weights) as model:
                model.execute({"x": x, "y": y})
                assert y.numpy().tolist() == VALUES


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: widening(dim=[2, 3]), "needs an even size"),
        (lambda: widening(stride=[5, 1]), "an even stride"),
        (lambda: widening(dim=[1], value=3), "only an input in memory can be INT4"),
        (lambda: graph({"x": [4], "y": {"data_type": "INT4"}}, pointwise("ABS", "x")), "only an input can be INT4"),
        (lambda: graph({"w": INT4, "y": {"alias": "w"}}, pointwise("ABS", "w")), "is INT4, which no call may change"),
        (lambda: quantize([4, 100], 32), "does not divide axis 1"),
        (lambda: quantize([4, 64], 32, values="HALF"), "must be FP8_E4M3 or FP8_E5M2 or INT8"),
        (lambda: graph({"y_values": [4, 64], "y_scale": [4, 3]}, dequantize("y", 32)), "must be [4, 2]"),
        (lambda: matmul_fp8(8, 16, 32, descale_a=[16, 1]), "must broadcast to the product"),
    ],
)
def test_faults(make, words):
    with pytest.raises(GraphError) as raised:
        make()
    assert words in str(raised.value)


def test_the_frontends_json_loads():
    tensors = [
        {"uid": 1, "dim": [1, 8, 64], "stride": [512, 64, 1], "data_type": "HALF", "is_virtual": False},
        {"uid": 2, "dim": [], "data_type": "FP8_E5M2", "is_virtual": False},
        {"uid": 3, "dim": [], "data_type": "FLOAT", "is_virtual": False},
        {"uid": 4, "dim": [], "data_type": "HALF", "is_virtual": False},
    ]
    nodes = [
        {"tag": "BLOCK_SCALE_QUANTIZE", "block_size": 32, "axis": None, "inputs": {"X": 1}},
        {"tag": "BLOCK_SCALE_DEQUANTIZE", "block_size": [1, 32], "is_negative_scale": False},
    ]
    nodes[0]["outputs"] = {"Y": 2, "scale": 3}
    nodes[1] |= {"inputs": {"X": 2, "scale": 3}, "outputs": {"Y": 4}}
    loaded = spec.load({"json_version": "2.0", "context": {}, "tensors": tensors, "nodes": nodes})
    assert [tensor.dim for tensor in loaded.having("output")] == [(1, 8, 64), (1, 8, 2), (1, 8, 64)]


def test_a_lone_block_size_is_for_the_axis_that_has_fewer_scales():
    whole = graph({"y_values": [1, 64, 8], "y_scale": [1, 2, 8]}, dequantize("y", 32))
    assert whole.nodes[0].op.block_size == (1, 32, 1)


@pytest.mark.parametrize("scale", ["FLOAT", "BFLOAT16", "HALF", "FP8_E4M3"])
def test_quantizing_never_saturates_and_loses_only_rounding(scale):
    x = np.random.default_rng(0).normal(size=(64, 64)) * np.logspace(-3, 3, 64)[:, None]
    x[0] = 0
    results = reference.evaluate(quantize([64, 64], 16, scale=scale), {"x": x})
    scales = results["scale"].repeat(16, 1)
    assert (abs(x) <= 448 * scales * (1 + 1e-6)).all()
    assert (abs(results["y"] * scales - x) <= abs(x) / 16 + scales / 1024).all()


CASES = {
    "scales that are rounded up": lambda: quantize([3, 64, 5], 16, axis=1, scale="FP8_E4M3"),
    "a short last block": lambda: graph(
        {"y_values": {"dim": [5, 10], "data_type": "INT4"}, "y_scale": [3, 3]}, dequantize("y", 2, 4)
    ),
    "zero points": lambda: with_offsets("SUB", "MUL"),
    "offsets": lambda: with_offsets("MUL", "ADD"),
}


@pytest.mark.parametrize("name", CASES)
def test_plans_are_right(name, pools):
    whole = CASES[name]()
    assert run_plan(build(whole, pools), whole, random_inputs(whole, 0)) == {}


@pytest.mark.parametrize(
    "make",
    [
        lambda: linears_with_offsets([1], 40, 256, 32, zero_type="INT8"),
        lambda: linears_with_offsets([2, 9], 48, 384, 128, sides=2, io="HALF"),
    ],
    ids=["zero points", "offsets of siblings"],
)
def test_few_rows_apply_offsets_inside_the_product(make, pools):
    whole = make()
    assert_plans_right(whole, plans_by_engine(whole, pools, "stream"), pools, random_inputs(whole, 0))


@pytest.mark.parametrize(("rows", "products"), [([32], 1), ([33], 2), ([3, 11], 2)])
def test_many_rows_take_offsets_as_a_second_product(rows, products):
    assert len(simplify(linears_with_offsets(rows, 64, 256, 64)).contractions) == products


def test_amax_is_found_in_the_products_epilogue(pools):
    whole = matmul_fp8(70, 40, 48, allow_tf32=True)
    assert_plans_right(whole, plans_by_engine(whole, pools, "hopper mma"), pools, random_inputs(whole, 0))


@pytest.mark.parametrize(
    "make",
    [
        *(lambda name=name: CASES[name]() for name in ("zero points", "offsets")),
        *(lambda rows=rows: spec.load(SUITE / "layers/int4_mlp.yaml", {"T": rows}) for rows in (1, 16, 2048)),
    ],
)
def test_only_products_read_int4_weights(make):
    regions = regions_of(make())
    graphs = [*regions, *(cut.graph for region in regions for cut in cuts(region))]
    readers = [node for g in graphs for t in g.having("input") if t.dtype is DType.INT4 for node in g.consumers[t.name]]
    assert {node.op.tag for node in readers} == {"MATMUL"}


def test_the_fp8_mlp_quantizes_each_activation_once_and_multiplies_in_fp8():
    regions = regions_of(spec.load(SUITE / "layers/fp8_mlp.yaml"))
    assert [len(region.contractions) for region in regions] == [0, 2, 0, 1]
    operands = (r.tensors[name] for r in regions for node in r.contractions for name in node.inputs.values())
    assert {tensor.dtype for tensor in operands} == {DType.FP8_E4M3}


def test_an_int4_embedding_is_looked_up_in_place(pools):
    gathering = {"tag": "GATHER", "axis": 0, "inputs": {"X": "w", "INDEX": "ids"}, "outputs": {"Y": "y"}}
    whole = graph({"w": INT4, "ids": {"dim": [3], "data_type": "INT32"}}, gathering)
    assert len(simplify(whole).nodes) == 1
    results = on_machine(whole, {"w": BYTES, "ids": np.array([1, 2, -2], np.int32)}, pools)
    assert results["y"].tolist() == [VALUES[1], [0] * 4, VALUES[0]]


def test_a_slice_that_splits_a_byte_reads_a_widened_copy():
    def operand(start):
        slicing = {"tag": "SLICE", "slices": [[start, start + 32], [0, 8]], "inputs": {"X": "w"}, "outputs": {"Y": "b"}}
        tensors = {"a": [4, 32], "w": {"dim": [64, 8], "data_type": "INT4", "layout": "column_major"}}
        simple = simplify(graph(tensors, slicing, matmul(), io="HALF"))
        return simple.tensors[simple.contraction.inputs["B"]].dtype

    assert (operand(2), operand(1)) == (DType.INT4, DType.INT8)


def test_cudnn_gets_block_scales_as_the_frontend_gives_them():
    (region,) = regions_of(int4_linear(16, 64, 256))
    description = lowering.lower(region).description
    (dequantizing,) = (attributes(each) for each in description if each["type"] == "OPERATION_BLOCK_SCALE_DEQUANTIZE")
    values, scales = (attributes(description[dequantizing[port][0]]) for port in ("XDESC", "SCALE_DESC"))
    assert dequantizing["BLOCK_SIZE"] == [128, 1]
    assert (values["DATA_TYPE"], list(values["STRIDES"][1:])) == (["INT4"], [1, 256])
    assert (list(scales["DIMENSIONS"]), list(scales["STRIDES"][1:])) == ([1, 2, 64], [1, 2])
