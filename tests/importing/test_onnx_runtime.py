"""The operators that ONNX's node tests lack, or hardly vary, against onnxruntime."""

import numpy as np
import pytest

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

import onnx
import onnxruntime
from onnx import helper, numpy_helper

from cudnn_compile import UnsupportedError
from cudnn_compile.importing.onnx import Model, translate
from tests.importing.running import run

rng = np.random.default_rng(0)


def normal(*dim):
    return rng.standard_normal(dim).astype(np.float32)


def octets(*dim):
    return rng.integers(0, 256, dim, np.uint8)


class Fixed:
    """An operand that is an initializer."""

    def __init__(self, array):
        self.array = array


def one_node(operator, operands, outputs="y", **attributes):
    """The model and its inputs. `outputs` has a letter for each output, or a space for an omitted one."""
    names = ["" if operand is None else f"x{i}" for i, operand in enumerate(operands)]
    given = {name: operand for name, operand in zip(names, operands, strict=True) if name}
    inputs = {name: operand for name, operand in given.items() if not isinstance(operand, Fixed)}
    domain, _, name = operator.replace("ms.", "com.microsoft.").rpartition(".")
    graph = helper.make_graph(
        [helper.make_node(name, names, [each.strip() for each in outputs], domain=domain, **attributes)],
        "g",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for n, a in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(each) for each in outputs.replace(" ", "")],
        [numpy_helper.from_array(each.array, name) for name, each in given.items() if name not in inputs],
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9), inputs


X, KEYS, ROW = normal(2, 3, 64), normal(2, 3, 32), normal(64)
IDS, FLAGS = rng.integers(0, 5, (2, 3), np.int32), np.int32([[1, 1, 1], [1, 1, 0]])
PAST, TABLES = [normal(2, 4, 2, 16), normal(2, 4, 2, 16)], [normal(9, 8), normal(9, 8)]
PROJECTION = [X, normal(64, 192) / 8, normal(192)]
HEADS, GROUPS, BLOCKS = {"num_heads": 4}, {"num_heads": 4, "kv_num_heads": 2}, {"K": 64, "N": 5, "block_size": 32}
STEP = [X[:, :1], KEYS[:, :1], KEYS[:, 1:2], normal(2, 2, 4, 16), normal(2, 2, 4, 16)]
LARGE, SMALL = np.array([2**63 - 1, -(2**63), 3**39, 5]), np.int32([2**31 - 1, -(2**31), 3**19, 5])


def recurrent(gates):
    weights = [normal(2, gates * 4, 5), normal(2, gates * 4, 4), normal(2, gates * 8)]
    return [normal(3, 2, 5), *weights, np.int32([3, 2]), normal(2, 2, 4)]


BOTH_WAYS = {"hidden_size": 4, "direction": "bidirectional"}
CASES = [
    ("ms.Gelu", [X], "y", {}),
    ("ms.BiasGelu", [X, ROW], "y", {}),
    ("ms.FastGelu", [X, ROW], "y", {}),
    ("ms.QuickGelu", [X], "y", {}),
    ("SimplifiedLayerNormalization", [X, ROW], "y", {"epsilon": 0.1}),
    ("ms.SkipLayerNormalization", [X, X[::-1], ROW, -ROW, 2 * ROW], "y  s", {}),
    ("ms.SkipSimplifiedLayerNormalization", [X, X[::-1], ROW], "y  s", {"epsilon": 0.1}),
    (
        "ms.EmbedLayerNormalization",
        [IDS, FLAGS, normal(5, 64), normal(7, 64), normal(2, 64), ROW, ROW, FLAGS],
        "ym",
        {},
    ),
    ("ms.FusedMatMul", [X, X], "y", {"transB": 1, "alpha": 0.5}),
    ("ms.MatMulIntegerToFloat", [octets(3, 8), octets(8, 5), normal(1), normal(5), octets(1), octets(5)], "y", {}),
    ("ms.DynamicQuantizeMatMul", [X, octets(64, 5), normal(5) / 99, octets(5), normal(5)], "y", {}),
    ("ms.MatMulNBits", [X, Fixed(octets(5, 2, 16)), Fixed(normal(10))], "y", BLOCKS),
    (
        "ms.MatMulNBits",
        [X[..., :40], octets(5, 2, 16), normal(10), octets(5), None, normal(5)],
        "y",
        BLOCKS | {"K": 40},
    ),
    ("ms.MatMulNBits", [X, octets(5, 2, 32), normal(10) / 99, octets(10)], "y", BLOCKS | {"bits": 8}),
    ("ms.Attention", [*PROJECTION, np.int32([3, 2])], "y", HEADS),
    ("ms.Attention", [*PROJECTION, FLAGS, None, normal(2, 4, 3, 3)], "y", HEADS | {"scale": 0.1}),
    ("ms.Attention", [*PROJECTION, None, np.stack(PAST)], "yp", HEADS | {"unidirectional": 1}),
    ("ms.MultiHeadAttention", [X, -X, X[::-1], normal(192), FLAGS], "y", HEADS),
    ("ms.MultiHeadAttention", [X, *PAST], "y", HEADS),
    ("ms.MultiHeadAttention", [X, -X, X[::-1], None, None, None, *PAST], "ykv", HEADS | {"unidirectional": 1}),
    ("ms.RotaryEmbedding", [X, IDS.astype(np.int64), *TABLES], "y", {}),
    (
        "ms.RotaryEmbedding",
        [X, np.array([2]), *TABLES],
        "y",
        {"interleaved": 1, "num_heads": 2, "rotary_embedding_dim": 16},
    ),
    ("ms.GroupQueryAttention", [X, KEYS, -KEYS, None, None, np.int32([2, 2]), Fixed(np.int32(3))], "ykv", GROUPS),
    (
        "ms.GroupQueryAttention",
        [*STEP, np.int32([4, 4]), Fixed(np.int32(5)), *TABLES],
        "ykv",
        GROUPS | {"do_rotary": 1},
    ),
    ("ms.GroupQueryAttention", [*STEP, np.int32([4, 3]), Fixed(np.int32(5))], "ykv", GROUPS | {"local_window_size": 2}),
    ("RNN", recurrent(1), "yh", BOTH_WAYS | {"activations": ["Relu", "Tanh"]}),
    ("GRU", recurrent(3), "yh", BOTH_WAYS),
    ("GRU", recurrent(3), "yh", BOTH_WAYS | {"linear_before_reset": 1}),
    ("LSTM", [*recurrent(4), normal(2, 2, 4), normal(2, 12)], "yhc", BOTH_WAYS | {"clip": 2.0}),
    *((operator, [x, x[::-1]], "y", {}) for operator in ("Add", "Sub", "Mul", "MatMul") for x in (LARGE, SMALL)),
    *((operator, [x], "y", {}) for operator in ("Neg", "Abs") for x in (LARGE, SMALL)),
    ("Cast", [LARGE], "y", {"to": onnx.TensorProto.INT32}),
]


@pytest.mark.parametrize(("operator", "operands", "outputs", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_an_operator_matches_onnxruntime(operator, operands, outputs, attributes):
    model, inputs = one_node(operator, operands, outputs, **attributes)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    for ours, theirs in zip(run(translate(Model(model), {}), inputs), expected, strict=True):
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(
    ("operands", "attributes", "reason"),
    [
        (PROJECTION, HEADS | {"do_rotary": 1}, "`do_rotary` is not supported"),
        (PROJECTION, {}, "`num_heads` is missing"),
        (PROJECTION[:1], HEADS, "input 1 is missing"),
        ([*PROJECTION, None, None, None, IDS], HEADS, "input 6 is not supported"),
    ],
)
def test_a_form_that_is_not_translated_is_refused(operands, attributes, reason):
    with pytest.raises(UnsupportedError, match=f"com.microsoft.Attention: .*{reason}"):
        translate(Model(one_node("ms.Attention", operands, **attributes)[0]), {})
