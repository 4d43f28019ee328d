"""Spelled-out attention, norms and activations become one node, and the results stay what they were."""

import math
from collections import Counter
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cudnn_compile import spec
from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import indexing, layers, reductions, views
from cudnn_compile.importing.builder import Builder
from cudnn_compile.importing.values import constant, dtype_of
from tests.importing.running import run

rng = np.random.default_rng(0)
LOWEST = float(np.finfo(np.float32).min)


def normal(*dim):
    return rng.standard_normal(dim).astype(np.float32)


def recognized(function, *arrays):
    """The graph's nodes, having checked that it computes what it does when nothing is recognized."""
    inputs = {f"x{i}": array for i, array in enumerate(arrays)}

    def imported():
        builder = Builder()
        results = function(*(builder.input(name, a.shape, dtype_of(a.dtype)) for name, a in inputs.items()))
        for position, result in enumerate(results if isinstance(results, tuple) else [results]):
            builder.output(f"y{position}", result)
        return builder.finish()

    with mock.patch("cudnn_compile.importing.builder.recognize"):
        expected = run(imported(), inputs)
    found = imported()
    for ours, theirs in zip(run(found, inputs), expected, strict=True):
        tolerance = 2e-5 if theirs.dtype == np.float32 else 5e-3
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, strict=True)
    return found.document["nodes"]


def work(nodes):
    kinds = (node["mode"] if node["tag"] == "POINTWISE" else node["tag"] for node in nodes)
    return Counter(kind for kind in kinds if kind not in ("RESHAPE", "TRANSPOSE", "SLICE"))


def mean(x, *axes):
    return reductions.reduce("AVG", x, axes or [-1], keepdims=True)


def standardized(x, *axes):
    centred = ew.sub(x, mean(x, *axes))
    return ew.div(centred, ew.pointwise("SQRT", ew.add(mean(ew.power(centred, 2), *axes), 1e-5)))


def inverse_rms(x):
    return ew.pointwise("RSQRT", ew.add(mean(ew.mul(x, x)), 1e-6))


def llama_norm(x, scale):
    return ew.mul(scale, ew.cast(ew.mul(ew.widened(x), inverse_rms(ew.widened(x))), x.dtype))


def grouped(x, scale, normalize):
    return ew.add(ew.mul(views.reshape(normalize(views.reshape(x, (2, 3, -1))), x.dim), scale), scale)


def instance_norm(x):
    return layers.group_norm(x, 3, constant(np.ones(3, np.float32)), constant(np.zeros(3, np.float32)), 1e-5)


def gelu(x, divisor=2**0.5):
    return ew.mul(ew.mul(x, ew.add(ew.pointwise("ERF", ew.div(x, divisor)), 1)), 0.5)


def tanh_gelu(x):
    inner = ew.mul(math.sqrt(2 / math.pi), ew.add(x, ew.mul(0.044715, ew.power(x, 3))))
    return ew.mul(ew.mul(0.5, x), ew.add(1, ew.pointwise("TANH_FWD", inner)))


def shifted_exp(x):
    shifted = ew.sub(x, reductions.reduce("MAX", x, [1], keepdims=True))
    powers = ew.pointwise("EXP", shifted)
    return shifted, powers, reductions.reduce("ADD", powers, [1], keepdims=True)


def rotated(x, angles):
    doubled = views.concatenate([angles, angles], -1)
    cos, sin = (ew.cast(ew.mul(ew.pointwise(mode, doubled), 1.5), x.dtype) for mode in ("COS", "SIN"))
    cos, sin = views.unsqueeze(cos, [1]), views.unsqueeze(sin, [1])
    low, high = views.split(x, -1, angles.dim[-1:] * 2)
    return ew.add(ew.mul(x, cos), ew.mul(views.concatenate([ew.neg(high), low], -1), sin))


def rotated_by_halves(x, angles, sign=ew.sub):
    (low, high), cos, sin = views.split(x, -1, [4, 4]), ew.pointwise("COS", angles), ew.pointwise("SIN", angles)
    return views.concatenate(
        [sign(ew.mul(low, cos), ew.mul(high, sin)), ew.add(ew.mul(high, cos), ew.mul(low, sin))], -1
    )


X, ROW, CHANNELS, HEADS = normal(2, 6, 4, 8), normal(8), normal(6, 1, 1), normal(2, 4, 5, 8)
ONE_NODE = {
    "layer norm": ("LAYER_NORM", lambda x, s: ew.add(ew.mul(standardized(x), s), s), X, ROW),
    "channels first": ("LAYER_NORM", lambda x, s: ew.add(s, ew.mul(s, standardized(x, 1))), X, CHANNELS),
    "scale after": ("RMS_NORM", lambda x, s: ew.mul(layers.rms_norm(x, -1, None, 1e-5), s), X, ROW),
    "scale first": ("RMS_NORM", lambda x, s: ew.mul(ew.mul(x, s), inverse_rms(x)), X, ROW),
    "widened": ("RMS_NORM", llama_norm, X.astype(np.float16), ROW.astype(np.float16)),
    "group norm": ("GROUP_NORM", lambda x, s: grouped(x, s, standardized), X, CHANNELS),
    "as ONNX exports it": ("GROUP_NORM", lambda x, s: grouped(x, s, instance_norm), X, CHANNELS),
    "instance norm": ("GROUP_NORM", lambda x, s: ew.mul(standardized(x, 2, 3), s), X, CHANNELS),
    "gelu": ("GELU_FWD", gelu, X),
    "tanh gelu": ("GELU_APPROX_TANH_FWD", tanh_gelu, X),
    "silu": ("SWISH_FWD", lambda x: ew.mul(ew.pointwise("SIGMOID_FWD", ew.mul(x, 1.702)), x), X),
    "silu by exp": ("SWISH_FWD", lambda x: ew.div(x, ew.add(1, ew.pointwise("EXP", ew.neg(x)))), X),
    "softmax": ("SOFTMAX", lambda x: ew.div(*shifted_exp(x)[1:]), X),
    "log softmax": ("SOFTMAX", lambda x: ew.sub(shifted_exp(x)[0], ew.pointwise("LOG", shifted_exp(x)[2])), X),
    "rope": ("ROPE", rotated, HEADS, normal(2, 5, 4)),
    "rope by halves": ("ROPE", rotated_by_halves, HEADS, normal(4, 1, 4)),
}
LOOK_ALIKE = {
    "another constant": (lambda x: gelu(x, 1.41), X),
    "other axes": (lambda x: ew.mul(ew.sub(x, mean(x, 1)), inverse_rms(ew.sub(x, mean(x, 2)))), X),
    "saved statistic": (lambda x: (ew.mul(x, inverse_rms(x)), inverse_rms(x)), X),
    "rounded on purpose": (lambda x: ew.mul(ew.widened(ew.cast(x, DType.HALF)), inverse_rms(x)), X),
    "no rotation": (lambda x, angles: rotated_by_halves(x, angles, ew.add), HEADS, normal(5, 4)),
}


@pytest.mark.parametrize("case", ONE_NODE)
def test_a_pattern_becomes_one_node(case):
    kind, *arguments = ONE_NODE[case]
    assert work(recognized(*arguments)) == {kind: 1}


@pytest.mark.parametrize("case", LOOK_ALIKE)
def test_what_only_looks_alike_is_left_alone(case):
    assert not work(recognized(*LOOK_ALIKE[case])).keys() & {kind for kind, *_ in ONE_NODE.values()}


def attend(q, k, v, change=lambda scores: scores):
    scores = ew.div(layers.matmul(q, views.move_axis(k, -1, -2)), 3)
    return layers.matmul(reductions.softmax(change(scores), -1), v)


def test_attention_takes_its_scale_cap_mask_and_heads():
    def model(q, k, v):
        k, v = (views.reshape(views.expand(views.unsqueeze(x, [2]), (2, 2, 2, 5, 8)), q.dim) for x in (k, v))
        mask = indexing.triangle(ew.full((5, 5), LOWEST, DType.FLOAT), 1, upper=True)
        return attend(ew.mul(q, 6), k, v, lambda s: ew.add(ew.mul(ew.pointwise("TANH_FWD", ew.div(s, 4)), 4), mask))

    (node,) = recognized(model, HEADS, normal(2, 2, 5, 8), normal(2, 2, 5, 8))
    assert (node["attn_scale_value"], node["softcap"], node["causal_mask"]) == (2, 4, True)
    assert node["inputs"] == {"Q": "x0", "K": "x1", "V": "x2"}


def test_heads_may_be_folded_into_the_batch():
    def model(x, mask):
        flat = views.reshape(x, (8, 5, 8))
        return attend(flat, flat, flat, lambda s: views.reshape(ew.add(views.reshape(s, (2, 4, 5, 5)), mask), s.dim))

    mask = normal(2, 1, 5, 5)
    mask[1, 0, 2] = -np.inf  # the model gives this row NaN
    assert work(recognized(model, HEADS, mask))["SDPA"] == 1


def test_keys_may_be_transposed_with_their_heads_folded():
    def model(x):
        keys = views.reshape(views.move_axis(views.reshape(x, (8, 5, 8)), -1, -2), (2, 4, 8, 5))
        return layers.matmul(reductions.softmax(layers.matmul(x, keys), -1), x)

    assert [node["tag"] for node in recognized(model, HEADS)] == ["SDPA"]


def test_weights_that_are_an_output_stay_spelled_out():
    def model(x):
        weights = reductions.softmax(layers.matmul(x, views.move_axis(x, -1, -2)), -1)
        return layers.matmul(weights, x), weights

    assert "SDPA" not in work(recognized(model, HEADS))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    lengths=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    right=st.integers(-1, 3),
    left=st.none() | st.integers(0, 2),
    hidden=st.sampled_from([-math.inf, LOWEST, -1e4, -3.0]),
    is_padded=st.booleans(),
    is_literal=st.booleans(),
    is_added=st.booleans(),
)
def test_any_mask_keeps_its_meaning(lengths, right, left, hidden, is_padded, is_literal, is_added):
    def model(q, k, padding):
        distance = ew.sub(views.iota(lengths, 1), views.iota(lengths, 0))
        seen = ew.logical_and(ew.le(distance, right), True if left is None else ew.gt(distance, -left - 1))
        seen = constant(seen.array) if is_literal else seen
        seen = ew.logical_and(seen, padding) if is_padded else seen
        bias = ew.where(seen, constant(0.0), hidden)
        return attend(q, k, k, lambda scores: ew.add(scores, bias) if is_added else ew.where(seen, scores, hidden))

    padding = np.arange(lengths[1]).reshape(1, 1, 1, -1) >= np.reshape([0, 2], (2, 1, 1, 1))
    nodes = recognized(model, normal(2, 2, lengths[0], 8), normal(2, 2, lengths[1], 8), padding)
    if hidden <= -1e4 and right >= 0 and left is None and not is_padded and 1 not in lengths:
        assert [set(node["inputs"]) for node in nodes] == [{"Q", "K", "V"}]


def check_a_decoders_attention_as_a_plan(pools, hidden, length, size):
    """In HALF, with a padded row that sees no key."""
    from tests.plans import assert_right, on_machine

    inputs = {"x": normal(2, 2, length, size), "scale": normal(size), "angles": normal(2, length, size // 2)}
    inputs["padding"] = np.arange(length).reshape(1, 1, 1, -1) >= np.reshape([0, 2], (2, 1, 1, 1))
    builder, types = Builder(), {"angles": DType.FLOAT, "padding": DType.BOOLEAN}
    x, scale, angles, padding = (
        builder.input(name, a.shape, types.get(name, DType.HALF)) for name, a in inputs.items()
    )
    q = rotated(llama_norm(x, scale), angles)
    seen = ew.logical_and(ew.le(views.iota((length, length), 1), views.iota((length, length), 0)), padding)
    builder.output("y", attend(q, x, x, lambda scores: ew.where(seen, scores, hidden)))
    document = builder.finish().document
    assert work(document["nodes"]).keys() >= {"RMS_NORM", "ROPE", "SDPA"}
    graph = spec.load(document)
    inputs = {name: array.astype(graph.tensors[name].dtype.array_name) for name, array in inputs.items()}
    assert_right(graph, inputs, on_machine(graph, inputs, pools))


@pytest.mark.parametrize("hidden", [-math.inf, -65504.0])
def test_what_is_recognized_is_right_as_a_plan(pools, hidden):
    check_a_decoders_attention_as_a_plan(pools, hidden, length=5, size=8)
