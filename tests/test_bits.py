"""The pointwise modes on bits, and UNPACK_INT4."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cudnn_compile import Error, reference
from cudnn_compile.dtypes import DType
from cudnn_compile.ops.modes import FLOAT_MODES, MODES
from cudnn_compile.passes.simplify import simplify
from tests.lowering.graphs import graph, matmul, pointwise
from tests.plans import on_machine

IN_PYTHON = {
    "BITWISE_AND": lambda a, b: a & b,
    "BITWISE_OR": lambda a, b: a | b,
    "BITWISE_XOR": lambda a, b: a ^ b,
    "SHIFT_LEFT": lambda a, b: a << b if 0 <= b < 64 else 0,
    "SHIFT_RIGHT": lambda a, b: a >> (b if 0 <= b < 64 else 64),
    "WRAPPING_ADD": lambda a, b: a + b,
    "WRAPPING_SUB": lambda a, b: a - b,
    "WRAPPING_MUL": lambda a, b: a * b,
    "WRAPPING_POW": lambda a, b: pow(a, abs(b), 2**64) if b >= 0 or abs(a) == 1 else 0,
}
EDGES = [0, 1, -1, 3, 31, 63, 64, -77, 2**63 - 1, -(2**63), 0x123456789ABCDEF]
int64s = st.sampled_from(EDGES) | st.integers(-(2**63), 2**63 - 1)


def every_mode(count):
    nodes = [pointwise(mode, "ab", mode) for mode in IN_PYTHON]
    return graph({"a": [count], "b": [count]}, *nodes, outputs=IN_PYTHON, io="INT64")


def check_every_mode(pools):
    inputs = dict(zip("ab", np.reshape(np.meshgrid(EDGES, EDGES), (2, -1)), strict=True))
    whole = every_mode(len(EDGES) ** 2)
    np.testing.assert_equal(dict(on_machine(whole, inputs, pools)), reference.evaluate(whole, inputs))


@given(a=int64s, b=int64s)
def test_the_reference_keeps_the_low_64_bits_of_python_s_result(a, b):
    assert IN_PYTHON.keys() == MODES.keys() - FLOAT_MODES.keys()
    found = reference.evaluate(every_mode(1), {"a": [a], "b": [b]})
    for mode, function in IN_PYTHON.items():
        assert found[mode].item() == (function(a, b) + 2**63) % 2**64 - 2**63, mode


def test_kernels_match_the_reference(pools):
    check_every_mode(pools)


def test_floats_are_a_fault():
    with pytest.raises(Error, match="is FLOAT, but must be INT32"):
        graph({"a": [4], "b": [4]}, pointwise("SHIFT_LEFT", "ab", "y"), io="FLOAT")


def stored_plus_eight(**weight):
    """x [4, 64] times weights [16, 64] of which a checkpoint holds each value + 8."""
    tensors = {
        "x": [4, 64],
        "bytes": {"dim": [16, 32], "data_type": "UINT8", **weight},
        "signs": {"value": 0x88},
        "signed": {"data_type": "UINT8"},
    }
    return graph(
        tensors,
        pointwise("BITWISE_XOR", ["bytes", "signs"], "signed"),
        {"tag": "UNPACK_INT4", "inputs": {"X": "signed"}, "outputs": {"Y": "rows"}},
        {"tag": "TRANSPOSE", "permutation": [1, 0], "inputs": {"X": "rows"}, "outputs": {"Y": "w"}},
        matmul("x", "w", "y"),
        io="HALF",
    )


@pytest.mark.parametrize("weight", [{}, {"weight": True}, {"layout": "column_major"}])
def test_a_product_reads_unpacked_bytes_as_int4(weight, pools):
    rng, whole = np.random.default_rng(0), stored_plus_eight(**weight)
    x, values = rng.integers(-2, 3, (4, 64)), rng.integers(0, 16, (16, 64))
    found = on_machine(whole, {"x": x, "bytes": (values[:, 0::2] | values[:, 1::2] << 4).astype(np.uint8)}, pools)
    np.testing.assert_array_equal(found["y"], x @ (values - 8).T)
    simple = simplify(whole)
    assert simple.tensors[simple.contractions[0].inputs["B"]].dtype is DType.INT4
