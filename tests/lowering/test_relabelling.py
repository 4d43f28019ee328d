"""Whatever lowering makes of a region, cuDNN finalizes it, and it computes the same thing on the same memory."""

import json

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from cudnn_compile import ir, reference
from cudnn_compile.backends.cudnn import lowering
from cudnn_compile.cuda import cudnn
from cudnn_compile.ops.modes import MODES
from tests.lowering.graphs import (
    LOWERED_MODES,
    filtering,
    graph,
    layer_norm,
    matmul,
    norm,
    one_mode,
    pointwise,
    reduction,
    wgrad,
)
from tests.lowering.interpreter import interpret, strided

few = settings(max_examples=50)
sizes = st.integers(1, 4)


def assert_same(region, h100, special=()):
    lowered = lowering.lower(region)
    random, inputs = np.random.default_rng(0), {}
    for tensor in region.having("input", "scalar"):
        memory = random.choice([*(np.arange(-16, 17) / 8), *special * 4], tensor.span)
        inputs[tensor.name] = strided(memory, tensor.dim, tensor.stride)
    results = interpret(lowered, region, inputs)
    for name, expected in reference.evaluate(region, inputs).items():
        np.testing.assert_allclose(results[name], expected, rtol=1e-9, atol=1e-9)
    with cudnn.OperationGraph(json.loads(json.dumps(lowered.description, allow_nan=False)), h100) as finalized:
        assert finalized.refusal is None


def assert_same_unless_refused(region, h100):
    try:
        assert_same(region, h100)
    except lowering.Refused:
        reject()


def laid_out(dim, order):
    return {"dim": list(dim), "stride": list(ir.packed_strides(dim, order))}


def some_of(draw, dim):
    return [size if draw(st.booleans()) else 1 for size in dim]


@pytest.mark.parametrize("mode", LOWERED_MODES)
def test_every_mode(mode, h100):
    attributes = dict.fromkeys(set(MODES[mode].attributes) - {"axis", "relu_upper_clip"}, 0.25)
    assert_same(one_mode(mode, **attributes), h100, special=(np.nan,))


def test_floor_mod_needs_a_newer_cudnn(h100):
    if int(cudnn.version().split(".")[1]) < 29:
        with pytest.raises(lowering.Refused, match=r"cuDNN 9\.\S+ has no FLOOR_MOD"):
            lowering.lower(one_mode("FLOOR_MOD"))
    else:
        assert_same(one_mode("FLOOR_MOD"), h100)


@few
@given(data=st.data())
def test_pointwise(data, h100):
    dim = data.draw(st.lists(sizes, min_size=1, max_size=6))
    order = data.draw(st.permutations(range(len(dim))))
    mode = data.draw(st.sampled_from(["ADD", "SUB", "CMP_GT", "CMP_LE", "MAX", "LOGICAL_OR"]))
    small = some_of(data.draw, dim)
    tensors = {"a": laid_out(dim, order), "b": laid_out(small, order), "k": {"value": 0.5}}
    nodes = [pointwise(mode, data.draw(st.sampled_from(["ab", "ba"])), "t"), pointwise("MUL", "kt", "u")]
    if data.draw(st.booleans()):
        nodes += [pointwise("GEN_INDEX", "a", "i", axis=data.draw(st.integers(0, len(dim) - 1)))]
    nodes += [pointwise("ADD", "ui" if len(nodes) == 3 else "ua")]
    assert_same_unless_refused(graph(tensors, *nodes), h100)


@few
@given(data=st.data(), m=sizes, n=sizes, k=sizes)
def test_matmul(data, m, n, k, h100):
    batch = data.draw(st.lists(sizes, max_size=3))
    a, b = [*batch, m, k], [*some_of(data.draw, batch), k, n]
    layouts = st.sampled_from(["row_major", "column_major"])
    tensors = {
        "x": {"dim": a, "layout": data.draw(layouts)},
        "gain": [k],
        "b": {"dim": b[data.draw(st.integers(0, len(batch))) :], "layout": data.draw(layouts)},
        "bias": some_of(data.draw, [*batch, m, n]),
    }
    nodes = pointwise("MUL", ["x", "gain"], "a"), matmul(result="c"), pointwise("SUB", ["bias", "c"])
    assert_same_unless_refused(graph(tensors, *nodes, io="HALF"), h100)


def test_an_input_read_on_both_sides_of_a_product(h100):
    region = graph({"a": [2, 4, 4], "b": [4, 4]}, matmul(result="c"), pointwise("ADD", "ca"), io="HALF")
    assert_same(region, h100)


@few
@given(data=st.data(), backward=st.booleans())
def test_norms(data, backward, h100):
    dim = data.draw(st.lists(st.integers(2, 4), min_size=1, max_size=5))
    order = data.draw(st.permutations(range(len(dim))))
    normalized = order[data.draw(st.integers(0, len(dim) - 1)) :]
    scale = [size if axis in normalized else 1 for axis, size in enumerate(dim)]
    tensors = {"x": laid_out(dim, order), "r": laid_out(dim, order), "scale": laid_out(scale, order)}
    statistic = laid_out([size // part for size, part in zip(dim, scale, strict=True)], order)
    if backward:
        inputs = {"X": "x", "DY": "r", "SCALE": "scale", "INV_VARIANCE": "s"}
        node = {"tag": "RMS_NORM_BPROP", "inputs": inputs, "outputs": {"DX": "y", "DSCALE": "ds", "DBIAS": "db"}}
        region = graph({**tensors, "s": statistic}, node, outputs=["y", "ds", "db"])
    else:
        nodes = pointwise("ADD", "xr", "h"), norm("h", INV_VARIANCE="s")
        region = graph({**tensors, "s": statistic, "eps": {"value": 1e-3}}, *nodes, outputs=["y", "h", "s"])
    assert_same(region, h100)


@few
@given(data=st.data(), rank=st.integers(1, 3), channels=sizes, groups=st.integers(1, 2))
def test_wgrad(data, rank, channels, groups, h100):
    def per_axis(least, most):
        return np.array(data.draw(st.lists(st.integers(least, most), min_size=rank, max_size=rank)))

    pre, post, stride, dilation, window = per_axis(0, 2), per_axis(0, 2), per_axis(1, 2), per_axis(1, 2), per_axis(1, 3)
    size = per_axis(5, 7)
    steps = (size + pre + post - dilation * (window - 1) - 1) // stride + 1
    layout = data.draw(st.sampled_from(["row_major", "channels_last"]))
    tensors = {
        "x": {"dim": [2, channels * groups, *size.tolist()], "layout": layout},
        "dy": {"dim": [2, 2 * groups, *steps.tolist()], "layout": layout},
        "y": {"dim": [2 * groups, channels, *window.tolist()], "layout": layout},
    }
    geometry = {"pre_padding": pre, "post_padding": post, "stride": stride, "dilation": dilation}
    mode = data.draw(st.sampled_from(["CONVOLUTION", "CROSS_CORRELATION"]))
    node = wgrad(rank, math_mode=mode, **{name: values.tolist() for name, values in geometry.items()})
    assert_same(graph(tensors, node), h100)


@few
@given(data=st.data(), way=st.sampled_from(["FPROP", "DGRAD"]), rank=st.integers(1, 3), groups=st.integers(1, 2))
def test_forward_and_data_gradient(data, way, rank, groups, h100):
    choices = {
        "padding": [(0, 0), (2, 1)],
        "stride": [1, 2],
        "dilation": [1, 2],
        "flipped": [False, True],
        "layout": ["row_major", "channels_last"],
        "then": ["", "br", "bzr", "zb"],
    }
    settings = {key: data.draw(st.sampled_from(values)) for key, values in choices.items()}
    assert_same_unless_refused(filtering(way, [2, 3 * groups, *[6] * rank], [4, 3, *[2] * rank], **settings), h100)


def test_a_bias_a_residual_and_a_relu_get_a_precompiled_engine(h100):
    region = filtering("FPROP", [8, 64, 14, 14], [64, 64, 3, 3], then="bzr")
    with cudnn.OperationGraph(lowering.lower(region).description, h100) as fused:
        assert any("TENSOR_CORE" in e.notes and "RUNTIME_COMPILATION" not in e.notes for e in fused.engines())


@pytest.mark.parametrize("backward", [False, True])
def test_layer_norm(backward, h100):
    assert_same(layer_norm(3, 8, backward=backward), h100)


@pytest.mark.parametrize("axes", [[0], [0, 1], [2], [1, 2], [0, 1, 2]])
def test_sums(axes, h100):
    assert_same(graph({"a": [2, 3, 4], "b": [2, 3, 4]}, pointwise("MUL", "ab", "x"), reduction("ADD", axes)), h100)
