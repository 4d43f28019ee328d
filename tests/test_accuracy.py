"""The test of what is right accepts other right evaluations, and rejects planted faults."""

import numpy as np
import pytest

from cudnn_compile import reference
from cudnn_compile.dtypes import DType
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.ops.pointwise import Pointwise
from cudnn_compile.reference.accuracy import wrong_outputs
from tests.test_reference import INF, NAN, normal, one_node


def judge(op, inputs, dim, dtype):
    """The rounded result of one node, and a function that says what is wrong with another."""
    port = "C" if isinstance(op, Matmul) else "OUT_0"
    graph = one_node(op, inputs, {port: dim}, dtype, DType.FLOAT if dtype.is_float else DType.INT64)
    exact, rounded = (reference.evaluate(graph, inputs, rounded=flag) for flag in (False, True))
    return rounded[port].copy(), lambda result: wrong_outputs(graph, {port: result}, exact, rounded).get(port)


def product(dtype, m=64, k=512, n=64, seed=0):
    a, b = (reference.to_storage(normal(*dim, seed=seed), dtype) for dim in ((m, k), (k, n)))
    return a.astype(np.float32), b.astype(np.float32), *judge(Matmul(), {"A": a, "B": b}, (m, n), dtype)


@pytest.mark.parametrize("dtype", [DType.FLOAT, DType.HALF, DType.BFLOAT16, DType.FP8_E4M3])
@pytest.mark.parametrize(("m", "k", "n"), [(1, 7, 1), (1, 300, 2), (3, 4096, 2), (16, 512, 16)])
def test_another_order_of_summation_is_right(dtype, m, k, n):
    for seed in range(20):
        a, b, _, fault = product(dtype, m, k, n, seed)
        in_sequence = np.cumsum(a[:, :, None] * b, axis=1)[:, -1]
        assert fault(reference.to_storage(in_sequence, dtype)) is None


def test_tf32_is_wrong_for_float():
    a, b, _, fault = product(DType.FLOAT)
    assert "root mean square" in fault(a.astype(np.float16).astype(np.float32) @ b)


@pytest.mark.parametrize("dtype", [DType.FLOAT, DType.BFLOAT16, DType.FP8_E4M3])
def test_a_dropped_term_is_wrong(dtype):
    a, b, _, fault = product(dtype)
    assert fault(reference.to_storage(a[:, 1:] @ b[1:], dtype))


def test_one_element_far_off_is_wrong():
    *_, result, fault = product(DType.BFLOAT16, 512, 64, 512)
    result[3, 5] += 3
    assert fault(result).startswith("1 of 262144 elements are far off; at [3, 5]")


def test_nan_and_infinity_must_match_an_evaluation():
    _, fault = judge(Pointwise("IDENTITY"), {"IN_0": np.float32([1, NAN, -INF, 1e5])}, (4,), DType.HALF)
    assert fault([1, NAN, -INF, INF]) is None
    for result in ([NAN, NAN, -INF, INF], [1, 0, -INF, INF], [1, NAN, INF, INF], [1, NAN, -INF, -INF]):
        assert "NaN or infinite" in fault(result)
    assert fault([2, NAN, -INF, INF])


def test_integers_are_compared_exactly():
    result, fault = judge(Pointwise("NEG"), {"IN_0": np.int64([2**62, 5])}, (2,), DType.INT64)
    assert fault(result) is None
    assert "1 of 2 elements are wrong" in fault(result + np.int64([1, 0]))
    assert "shape" in fault(result[:1])


def test_a_double_sum_that_a_broadcast_repeats_does_not_average_out():
    a, b = np.tile(normal(1, 64).astype(np.float64), (96, 1)), normal(64, 1, seed=1).astype(np.float64)
    graph = one_node(Matmul(), {"A": a, "B": b}, {"C": (96, 1)}, DType.DOUBLE, DType.DOUBLE)
    exact = reference.evaluate(graph, {"A": a, "B": b})
    assert not wrong_outputs(graph, {"C": exact["C"] * (1 + 4e-15)}, exact, exact)
    assert wrong_outputs(graph, {"C": exact["C"] * (1 + 1e-12)}, exact, exact)
