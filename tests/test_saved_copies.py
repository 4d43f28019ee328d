"""Graphs as models spell them, whose copies and extra passes the compiler leaves out. Results stay the same."""

import pytest

from cudnn_compile import spec
from cudnn_compile.passes.partition import partition
from cudnn_compile.passes.placement import place_views
from cudnn_compile.passes.simplify import simplify
from cudnn_compile.passes.weights import is_preparation, mark_preparation
from tests.lowering.graphs import graph, matmul, norm, pointwise, reduction, varying
from tests.plans import EPS, build
from tests.projection_graphs import sliced, view
from tests.random_graphs import random_graph, random_inputs
from tests.random_graphs.campaign import run_plan


def steps(whole):
    """The tags and modes of each region that runs at every call."""
    regions = partition(mark_preparation(place_views(simplify(whole))))
    nodes = (region.nodes for region in regions if not is_preparation(region))
    return [" ".join(getattr(node.op, "mode", node.op.tag) for node in each) for each in nodes]


def images(**dims):
    return {name: {"dim": list(dim), "layout": "channels_last"} for name, dim in dims.items()}


def convolution(x, w, y, **attributes):
    return {"tag": "CONV_FPROP", "inputs": {"X": x, "W": w}, "outputs": {"Y": y}, **attributes}


def pad(x, y, before, after, **attributes):
    return view("PAD", x, y, pre_padding=before, post_padding=after, **attributes)


def joined(parts, y, axis):
    return {"tag": "CONCATENATE", "axis": axis, "inputs": parts, "outputs": {"Y": y}}


def padded_convolution(before, after, batch=2, **attributes):
    nodes = pad("x", "padded", before, after, **attributes), convolution("padded", "w", "y", stride=[2, 2])
    return graph(images(x=(batch, 8, 10, 10), w=(16, 8, 3, 3)), *nodes, io="HALF")


def cropped_gradient():
    gradient = {"tag": "CONV_DGRAD", "stride": [2, 2], "inputs": {"DY": "dy", "W": "w"}, "outputs": {"DX": "dx"}}
    tensors = images(dy=(2, 16, 5, 5), w=(16, 8, 3, 3), dx=(2, 8, 11, 11))
    return graph(
        tensors, gradient, pad("dx", "cropped", [0, 0], [-1, -1]), pointwise("RELU_FWD", ["cropped"]), io="HALF"
    )


def rotation_gradient(shift=16):
    """As autograd has it: the gradient of each half's slice is that half among zeros."""
    return graph(
        {"dy": [6, 32], "sin": [32]},
        pointwise("MUL", ["dy", "sin"], "scaled"),
        sliced("scaled", "low", (6, 32), 1, 0, 16),
        sliced("scaled", "high", (6, 32), 1, 16, 32),
        pointwise("NEG", ["low"], "negated"),
        pad("negated", "second", [shift], [16 - shift]),
        pad("high", "first", [0], [16]),
        pointwise("ADD", ["second", "first"], "turned"),
        pointwise("ADD", ["turned", "dy"]),
        io="HALF",
    )


def normed_heads(tokens=5):
    return graph(
        {"x": [1, tokens, 3, 64], "scale": [1, 1, 1, 64], "angles": [tokens, 1, 1, 32], **EPS},
        norm("x", "normed"),
        view("TRANSPOSE", "normed", "heads", permutation=[0, 2, 1, 3]),
        {"tag": "ROPE", "inputs": {"INPUT": "heads", "FREQS": "angles"}, "outputs": {"OUTPUT": "y"}},
        io="HALF",
    )


def shifted_windows(x, y, dim=(2, 4, 6, 32)):
    """Rolls an image along both axes, and lists its pixels by windows of 2 by 3."""
    nodes, name = [], x
    for axis in (1, 2):
        parts = [f"{name}_end", f"{name}_start"]
        nodes += sliced(name, parts[0], dim, axis, 1, dim[axis]), sliced(name, parts[1], dim, axis, 0, 1)
        nodes.append(joined(parts, name := f"{name}_rolled", axis))
    return [
        *nodes,
        view("RESHAPE", name, "split", dim=[2, 2, 2, 2, 3, 32]),
        view("TRANSPOSE", "split", "by_window", permutation=[0, 1, 3, 2, 4, 5]),
        view("RESHAPE", "by_window", y, dim=[48, 32]),
    ]


def windows_of_a_norm(weight=True, outputs=("y",)):
    tensors = {"x": [2, 4, 6, 32], "scale": {"dim": [1, 1, 1, 32], "weight": weight}, **EPS}
    return graph(tensors, norm("x", "normed"), *shifted_windows("normed", "y"), io="HALF", outputs=outputs)


def norm_of_windows():
    tensors = {"x": [2, 4, 6, 32], "residual": [48, 32], "scale": {"dim": [1, 32], "weight": True}, **EPS}
    nodes = *shifted_windows("x", "rows"), pointwise("ADD", ["rows", "residual"], "sum"), norm("sum")
    return graph(tensors, *nodes, io="HALF")


def dense_block():
    tensors, nodes = images(x=(2, 8, 6, 6)), []
    for layer in range(3):
        tensors |= images(**{f"w{layer}": (8, 8 * max(layer, 1), 1, 1)})
        parts = [f"f{each}" for each in range(layer)]
        nodes += [joined(parts, f"all{layer}", 1)] if layer > 1 else []
        nodes.append(convolution(["x", "f0", "all2"][layer], f"w{layer}", f"f{layer}"))
    return graph(tensors, *nodes, joined(["f0", "f1", "f2"], "y", 1), io="HALF")


def time_embedding():
    return graph(
        {**images(x=(2, 8, 6, 6), w=(16, 8, 1, 1)), "a": [2, 24], "b": [24, 16]},
        convolution("x", "w", "image"),
        matmul("a", "b", "embedding"),
        view("RESHAPE", "embedding", "shift", dim=[2, 16, 1, 1]),
        pointwise("ADD", ["image", "shift"]),
        io="HALF",
    )


def saved_dropout_mask():
    draw = {"tag": "RNG", "distribution": "BERNOULLI", "bernoulli_probability": 0.9, "seed": 3, "dim": [2, 6, 16]}
    return graph(
        {"a": [12, 24], "b": [24, 16], "mask": {"data_type": "BOOLEAN"}},
        matmul("a", "b", "rows"),
        view("RESHAPE", "rows", "tokens", dim=[2, 6, 16]),
        {**draw, "inputs": {}, "outputs": {"Y": "mask"}},
        pointwise("MUL", ["tokens", "mask"]),
        io="HALF",
        outputs=("y", "mask"),
    )


def weighted_sum_of_attention():
    attention = {
        "tag": "SDPA",
        "attn_scale_value": 0.25,
        "inputs": dict(zip("QKV", "qkv", strict=True)),
        "outputs": {"O": "o"},
    }
    nodes = attention, pointwise("MUL", ["o", "dy"], "terms"), reduction("ADD", range(4), "terms")
    return graph(dict.fromkeys(["q", "k", "v", "dy"], (1, 2, 8, 16)), *nodes, io="HALF", outputs=("y", "o"))


SAVED = {
    "padding": (lambda: padded_convolution([0, 0], [1, 1]), ["CONV_FPROP"]),
    "crop": (cropped_gradient, ["CONV_DGRAD RELU_FWD"]),
    "gradient of slices": (rotation_gradient, ["MUL MUL NEG ADD ADD"]),
    "normed heads": (normed_heads, ["MUL MUL ADD ADD DIV ADD RSQRT MUL MUL MUL MUL ROPE"]),
    "windows of a norm": (windows_of_a_norm, ["GATHER RMS_NORM"]),
    "norm of windows": (norm_of_windows, ["GATHER ADD RMS_NORM"]),
    "dense block": (dense_block, ["CONV_FPROP"] * 3),
    "time embedding": (time_embedding, ["MATMUL", "CONV_FPROP ADD"]),
    "dropout mask": (saved_dropout_mask, ["MATMUL RNG MUL"]),
    "sum of a stored result": (weighted_sum_of_attention, ["SDPA", "MUL ADD"]),
}


@pytest.mark.parametrize("name", SAVED)
def test_the_work_takes_no_step_of_its_own(name, pools):
    make, expected = SAVED[name]
    whole = make()
    assert steps(whole) == expected
    assert run_plan(build(whole, pools), whole, random_inputs(whole, 0)) == {}


@pytest.mark.parametrize(
    "whole",
    [
        padded_convolution([0, 0], [1, 1], value=1),
        padded_convolution([3, 0], [0, 0]),  # the first row of results would see only zeros
        padded_convolution([-1, 0], [1, 1]),
        padded_convolution([1, 0, 0, 0], [0, 0, 1, 1]),
        rotation_gradient(shift=15),
    ],
)
def test_a_pad_that_is_more_than_zeros_around_its_readers_operand_stays(whole):
    assert "PAD" in " ".join(steps(whole))


def test_the_rewrites_hold_where_sizes_vary():
    (size,) = varying(T=(1, 40, 5))
    assert steps(padded_convolution([0, 0], [1, 1], batch=size)) == SAVED["padding"][1]
    assert steps(normed_heads(size)) == SAVED["normed heads"][1]


def test_small_windows_are_copied_if_their_index_would_be_made_at_each_call():
    assert "GATHER" not in " ".join(steps(windows_of_a_norm(weight=False)))


def test_a_norm_that_is_read_elsewhere_too_is_computed_once():
    assert steps(windows_of_a_norm(outputs=("y", "normed"))) == ["RMS_NORM", "GATHER"]


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_keep_their_results(seed, pools):
    whole = spec.load(random_graph(seed, "rearranged"))
    assert run_plan(build(whole, pools), whole, random_inputs(whole, seed)) == {}
