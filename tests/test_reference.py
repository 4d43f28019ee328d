"""The reference against PyTorch in float64, autograd and plain Python."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cudnn_compile import reference
from cudnn_compile.diagnostics import UsageError
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Node, Tensor, packed_strides
from cudnn_compile.ops.convolution import ConvWgrad
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.ops.modes import FLOAT_MODES, MODES
from cudnn_compile.ops.norm import RmsNorm, RmsNormBprop
from cudnn_compile.ops.pointwise import Pointwise

NAN, INF = math.nan, math.inf


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def normal(*dim, seed=0):
    return np.random.default_rng([seed, *dim]).normal(size=dim)


def one_node(op, inputs, outputs, dtype=DType.DOUBLE, compute=DType.DOUBLE):
    """A graph of one node, whose tensors are named for their ports. `outputs` maps ports to dims."""
    types = {t.array_name: t for t in DType}
    tensors = [Tensor(p, v.shape, packed_strides(v.shape), types[v.dtype.name], "input") for p, v in inputs.items()]
    tensors += [Tensor(port, dim, packed_strides(dim), dtype, "output") for port, dim in outputs.items()]
    node = Node("node", op, {port: port for port in inputs}, {port: port for port in outputs}, compute)
    return Graph("graph", {tensor.name: tensor for tensor in tensors}, (node,))


def run(op, inputs, outputs, rounded=False, **types):
    return reference.evaluate(one_node(op, inputs, outputs, **types), inputs, rounded=rounded)


def pointwise(mode, *operands, dtype=DType.DOUBLE, compute=DType.DOUBLE, rounded=False, **attributes):
    inputs = {f"IN_{i}": np.asarray(operand) for i, operand in enumerate(operands)}
    outputs = {"OUT_0": np.broadcast_shapes(*(operand.shape for operand in inputs.values()))}
    return run(Pointwise(mode, **attributes), inputs, outputs, rounded, dtype=dtype, compute=compute)["OUT_0"]


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-11, atol=1e-13)


# The modes that PyTorch has under the same meaning, by its name.
IN_TORCH = {
    **{mode: mode.lower() for mode in "ADD SUB MUL DIV POW ATAN2 ABS NEG CEIL FLOOR RECIPROCAL SQRT RSQRT".split()},  # noqa: SIM905
    **{mode: mode.lower() for mode in ("EXP", "LOG", "SIN", "COS", "TAN", "ERF")},
    **{f"LOGICAL_{name.upper()}": f"logical_{name}" for name in ("and", "or", "not")},
    **{f"CMP_{name.upper()}": name for name in ("eq", "gt", "ge", "lt", "le")},
    **{"CMP_NEQ": "ne", "MOD": "fmod", "FLOOR_MOD": "remainder", "MAX": "maximum", "MIN": "minimum"},
    "IDENTITY": "clone",
}
ACTIVATIONS = [
    ("RELU", {}, lambda f, x: f.relu(x)),
    ("RELU", {"relu_lower_clip_slope": 0.1}, lambda f, x: f.leaky_relu(x, 0.1)),
    ("RELU", {"relu_lower_clip": -1.0, "relu_upper_clip": 2.0}, lambda f, x: f.hardtanh(x, -1, 2)),
    ("RELU", {"relu_lower_clip": 1.0, "relu_lower_clip_slope": 0.5}, lambda f, x: f.leaky_relu(x - 1, 0.5) + 1),
    ("TANH", {}, lambda f, x: x.tanh()),
    ("SIGMOID", {}, lambda f, x: x.sigmoid()),
    ("ELU", {}, lambda f, x: f.elu(x)),
    ("ELU", {"elu_alpha": 0.3}, lambda f, x: f.elu(x, 0.3)),
    ("GELU", {}, lambda f, x: f.gelu(x)),
    ("GELU_APPROX_TANH", {}, lambda f, x: f.gelu(x, approximate="tanh")),
    ("SOFTPLUS", {}, lambda f, x: f.softplus(x, threshold=50)),
    ("SOFTPLUS", {"softplus_beta": 2.5}, lambda f, x: f.softplus(x, 2.5, 50)),
    ("SWISH", {}, lambda f, x: f.silu(x)),
    ("SWISH", {"swish_beta": 1.7}, lambda f, x: f.silu(1.7 * x) / 1.7),
]


def test_every_mode_is_tested():
    activations = {f"{name}_{direction}" for name, _, _ in ACTIVATIONS for direction in ("FWD", "BWD")}
    assert {*IN_TORCH, *activations, "ADD_SQUARE", "BINARY_SELECT", "GEN_INDEX"} == set(FLOAT_MODES)


@pytest.mark.parametrize("mode", IN_TORCH)
def test_mode_matches_torch_with_special_values(torch, mode):
    values = np.concatenate([3 * normal(20), [0, 1, -1, 2, -2.5, INF, -INF, NAN]])
    operands = [values[:, None], values][: MODES[mode].arity]
    close(pointwise(mode, *operands), getattr(torch, IN_TORCH[mode])(*map(torch.tensor, operands)).numpy())


@pytest.mark.parametrize(("name", "attributes", "function"), ACTIVATIONS)
def test_activation_matches_torch_and_autograd(torch, name, attributes, function):
    x = np.concatenate([3 * normal(200), [0, 1, -1, 2, 40, -40, 800, -800]])
    dy, leaf = normal(len(x), seed=1), torch.tensor(x, requires_grad=True)
    y = function(torch.nn.functional, leaf)
    y.backward(torch.tensor(dy))
    close(pointwise(f"{name}_FWD", x, **attributes), y.detach().numpy())
    close(pointwise(f"{name}_BWD", dy, x, **attributes), leaf.grad.numpy())
    assert np.isnan(pointwise(f"{name}_FWD", [NAN], **attributes))


def test_modes_that_torch_lacks():
    assert pointwise("ADD_SQUARE", [2.0], [3.0]) == 11
    assert pointwise("BINARY_SELECT", [1.0], [2.0], [0, -3, NAN]).tolist() == [2, 1, 1]
    assert pointwise("BINARY_SELECT", [1], [2], [0, 0.5], compute=DType.INT64).tolist() == [2, 1]
    assert pointwise("GEN_INDEX", normal(2, 3), axis=0).tolist() == [[0, 0, 0], [1, 1, 1]]
    assert pointwise("GEN_INDEX", normal(2, 3), axis=1).tolist() == [[0, 1, 2], [0, 1, 2]]


def test_relu_at_infinity_and_nan():
    assert pointwise("RELU_FWD", [-INF, INF], relu_lower_clip=-2.0).tolist() == [-2, INF]
    assert pointwise("RELU_BWD", [3.0], [NAN]) == 3


def test_tails_keep_their_relative_accuracy():
    tails = [
        (pointwise("GELU_FWD", [-10.0]), -10 * 7.619853024160526e-24),
        (pointwise("SIGMOID_FWD", [-700.0]), math.exp(-700)),
        (pointwise("SIGMOID_BWD", [1.0], [100.0]), math.exp(-100)),
        (pointwise("TANH_BWD", [1.0], [50.0]), math.cosh(50) ** -2),
        (pointwise("SOFTPLUS_FWD", [-100.0]), math.exp(-100)),
    ]
    np.testing.assert_allclose(*np.array([(got[0], expected) for got, expected in tails]).T, rtol=1e-12)


@pytest.mark.parametrize("mode", [mode for mode in FLOAT_MODES if mode != "GEN_INDEX"])
def test_rounded_evaluation_computes_in_float32(mode):
    operands = [abs(normal(50, seed=i)).astype(np.float32) for i in range(MODES[mode].arity)]
    rounded = pointwise(mode, *operands, compute=DType.FLOAT, rounded=True)
    assert (rounded == rounded.astype(np.float32)).all()
    np.testing.assert_allclose(rounded, pointwise(mode, *operands), rtol=1e-5, atol=1e-6)


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


INTEGER_MODES = {
    "ADD": lambda a, b: a + b,
    "MUL": lambda a, b: a * b,
    "DIV": lambda a, b: truncated(a, b) if b else 0,
    "MOD": lambda a, b: a - b * truncated(a, b) if b else 0,
    "FLOOR_MOD": lambda a, b: a % b if b else 0,
    "POW": lambda a, b: a ** min(abs(b), 64 + b % 2) if b >= 0 or abs(a) == 1 else 0,
    "FLOOR": lambda a, b: a,
    "CMP_LT": lambda a, b: a < b,
}
int64s = st.one_of(st.integers(-3, 3), st.sampled_from([-(2**63), 2**63 - 1]), st.integers(-(2**63), 2**63 - 1))


@pytest.mark.parametrize("mode", INTEGER_MODES)
@given(a=int64s, b=int64s)
def test_integer_arithmetic_is_exact_and_saturates(mode, a, b):
    result = pointwise(mode, *[[a], [b]][: MODES[mode].arity], dtype=DType.INT64, compute=DType.INT64)
    assert result.item() == max(-(2**63), min(INTEGER_MODES[mode](a, b), 2**63 - 1))


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        (DType.FP8_E4M3, [17, 19, 1e4, -INF, NAN, 2**-10], [16, 20, 448, -448, NAN, 0]),
        (DType.FP8_E5M2, [9, 11, 1e6, INF, NAN], [8, 12, 57344, 57344, NAN]),
        (DType.HALF, [2049, 1e6], [2048, INF]),
        (DType.BFLOAT16, [257, 259], [256, 260]),
        (DType.INT8, [0.5, 1.5, -2.6, 300, -INF, NAN], [0, 2, -3, 127, -128, 0]),
        (DType.UINT8, [-1, 7, 256], [0, 7, 255]),
        (DType.INT32, [2**40, -(2**40)], [2**31 - 1, -(2**31)]),
        (DType.INT64, [2.0**63, -1e30, INF], [2**63 - 1, -(2**63), 2**63 - 1]),
        (DType.BOOLEAN, [0, -0.0, 0.1, NAN], [False, False, True, True]),
    ],
)
def test_conversion(dtype, values, expected):
    stored = reference.to_storage(values, dtype)
    assert stored.dtype.name == dtype.array_name
    np.testing.assert_equal(stored.tolist(), expected)


def test_only_the_rounded_evaluation_rounds_wide_floats():
    assert pointwise("IDENTITY", [257.0], dtype=DType.BFLOAT16) == 257
    assert pointwise("IDENTITY", [257.0], dtype=DType.BFLOAT16, rounded=True) == 256
    assert pointwise("IDENTITY", [17.0], dtype=DType.FP8_E4M3) == 16


def test_inputs_are_rounded_and_checked():
    graph = one_node(Pointwise("NEG"), {"IN_0": np.zeros(2, np.float16)}, {"OUT_0": (2,)})
    assert reference.evaluate(graph, {"IN_0": [2049, 1]})["OUT_0"].tolist() == [-2048, -1]
    with pytest.raises(UsageError, match="no value was given for 'IN_0'"):
        reference.evaluate(graph, {})
    with pytest.raises(UsageError, match=r"'IN_0' has shape \[1, 2\]"):
        reference.evaluate(graph, {"IN_0": [[1, 2]]})


@given(st.lists(st.lists(st.integers(-1, 6), min_size=2, max_size=2), min_size=3, max_size=3))
def test_matmul_overrides_hide_what_lies_past_them(overrides):
    a, b = normal(2, 3, 4), normal(2, 4, 5)
    expected = np.full((2, 3, 5), 7.0)
    for batch, (m, n, k) in enumerate(np.maximum(overrides, 0).T):
        expected[batch, :m, :n] = a[batch, :m, :k] @ b[batch, :k, :n]
        a[batch, m:] = a[batch, :, k:] = b[batch, k:] = b[batch, :, n:] = NAN
    ports = {f"{axis}_override": np.int32(v).reshape(2, 1, 1) for axis, v in zip("MNK", overrides, strict=True)}
    close(run(Matmul(7.0), {"A": a, "B": b, **ports}, {"C": (2, 3, 5)})["C"], expected)


def test_matmul_broadcasts_batches():
    a, b = normal(2, 1, 3, 4), normal(6, 4, 5)
    close(run(Matmul(), {"A": a, "B": b}, {"C": (2, 6, 3, 5)})["C"], np.einsum("amk,bkn->abmn", a[:, 0], b))


spatial_axis = st.tuples(*(st.integers(low, 3) for low in (1, 0, 0, 1, 1, 0)))


@given(st.lists(spatial_axis, min_size=1, max_size=3), st.tuples(*[st.integers(1, 3)] * 3), st.booleans())
def test_wgrad_matches_autograd(axes, channels, flipped):
    torch = pytest.importorskip("torch")
    taps, pre, post, stride, dilation, spare = zip(*axes, strict=True)
    groups, inward, outward = channels
    x = normal(2, groups * inward, *((np.array(taps) - 1) * dilation + 1 + spare))
    w = torch.zeros(groups * outward, inward, *taps, dtype=torch.float64, requires_grad=True)
    padding = [side for pair in zip(pre[::-1], post[::-1], strict=True) for side in pair]
    padded = torch.nn.functional.pad(torch.tensor(x), padding)
    filters = w.flip(list(range(2, w.ndim))) if flipped else w
    y = getattr(torch, f"conv{len(axes)}d")(padded, filters, None, stride, 0, dilation, groups)
    dy = normal(*y.shape)
    y.backward(torch.tensor(dy))
    op = ConvWgrad(pre, post, stride, dilation, "CONVOLUTION" if flipped else "CROSS_CORRELATION")
    close(run(op, {"X": x, "DY": dy}, {"DW": tuple(w.shape)})["DW"], w.grad.numpy())


@pytest.mark.parametrize("axes", [(2,), (0,), (1, 2), (0, 2), (0, 1, 2)])
def test_norm_and_its_gradients_match_autograd(torch, axes):
    dim = (3, 4, 5)
    scale_dim = tuple(d if axis in axes else 1 for axis, d in enumerate(dim))
    row_dim = tuple(1 if axis in axes else d for axis, d in enumerate(dim))
    given = {"X": normal(*dim), "SCALE": normal(*scale_dim), "BIAS": normal(*scale_dim, seed=1)}
    x, scale, bias = (torch.tensor(value, requires_grad=True) for value in given.values())
    last, dy = tuple(range(-len(axes), 0)), normal(*dim, seed=2)
    normalized = torch.nn.functional.rms_norm(x.movedim(axes, last), [dim[axis] for axis in axes], eps=0.01)
    y = normalized.movedim(last, axes) * scale + bias
    y.backward(torch.tensor(dy))

    forward = run(RmsNorm("TRAINING"), {**given, "EPSILON": np.array([0.01])}, {"Y": dim, "INV_VARIANCE": row_dim})
    close(forward["Y"], y.detach().numpy())
    inputs = {"DY": dy, "X": given["X"], "SCALE": given["SCALE"], "INV_VARIANCE": forward["INV_VARIANCE"]}
    backward = run(RmsNormBprop(), inputs, {"DX": dim, "DSCALE": scale_dim, "DBIAS": scale_dim})
    for gradient, leaf in zip(backward.values(), (x, scale, bias), strict=True):
        close(gradient, leaf.grad.numpy())
