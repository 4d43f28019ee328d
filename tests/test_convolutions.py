"""CONV_FPROP and CONV_DGRAD: their faults, floors and kernels."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cudnn_compile import Plan, devices, reference, spec
from cudnn_compile.backends.generated.codegen.index import ZERO, variable
from cudnn_compile.backends.generated.gemm.contraction import Contraction
from cudnn_compile.backends.generated.gemm.tma import Box, tma_product_of
from cudnn_compile.diagnostics import GraphError
from cudnn_compile.passes.cost import moved_bytes
from cudnn_compile.passes.partition import partition
from cudnn_compile.passes.rules import multiplications
from cudnn_compile.passes.simplify import simplify
from cudnn_compile.pipeline.running import run_on_host_arrays
from tests.lowering import graphs
from tests.lowering.graphs import SUITE, filtering
from tests.lowering.interpreter import strided
from tests.plans import assert_candidates_right, build, fast_kernels
from tests.random_graphs import random_inputs
from tests.random_graphs.campaign import run_plan
from tests.spec.samples import one_node

H100 = devices.load_target("h100")


@pytest.mark.parametrize(
    ("tag", "inputs", "outputs", "message"),
    [
        ("CONV_FPROP", {"X": [1, 4, 2, 2], "W": [8, 4, 3, 3]}, {"Y": None}, "filter is larger than the padded input"),
        ("CONV_FPROP", {"X": [1, 4, 5, 5], "W": [8, 3, 3, 3]}, {"Y": None}, "does not divide the 4"),
        ("CONV_FPROP", {"X": [1, 4, 5, 5], "W": [8, 4, 3]}, {"Y": None}, "must have the rank of X"),
        ("CONV_DGRAD", {"DY": [1, 8, 3, 3], "W": [8, 4, 3, 3]}, {"DX": None}, "DX `dx` needs a `dim`"),
        ("CONV_DGRAD", {"DY": [1, 8, 3, 3], "W": [8, 4, 3, 3]}, {"DX": [1, 4, 6, 5]}, r"give \[4, 3\]"),
    ],
)
def test_faults(tag, inputs, outputs, message):
    with pytest.raises(GraphError, match=message):
        spec.load(one_node(tag, inputs, outputs))


def test_floors_count_only_what_a_stride_leaves():
    forward, backward = (filtering(way, [2, 8, 6, 6], [4, 8, 1, 1], stride=2) for way in ("FPROP", "DGRAD"))
    assert moved_bytes(forward) == 2 * (2 * 8 * 9 + 4 * 8 + 2 * 4 * 9)
    for graph in (forward, backward):
        assert multiplications(graph.contraction.op, graph.contraction, graph) == 2 * 9 * 4 * 8


@pytest.mark.parametrize(("name", "count"), [("resnet_bottleneck", 3), ("conv_step", 3)])
def test_each_convolution_of_the_layers_is_one_region_for_the_hopper_product(name, count):
    regions = partition(simplify(spec.load(SUITE / f"layers/{name}.yaml")))
    assert len(regions) == count
    for region in regions:
        assert fast_kernels(region, H100)[1][0].engine.startswith("hopper")


@pytest.mark.parametrize(
    ("graph", "family"),
    [
        (filtering("FPROP", [2, 6, 11, 5], [6, 1, 3, 3], padding=(1, 1), then="br"), "direct"),
        (filtering("DGRAD", [1, 8, 9, 10], [6, 4, 2, 3], padding=(2, 0), stride=2, layout="row_major"), "direct"),
        (filtering("FPROP", [2, 6, 19], [40, 3, 3], dilation=2, flipped=True, io="INT8", layout="row_major"), "gemm"),
        (filtering("DGRAD", [2, 12, 4, 5, 4], [5, 12, 2, 3, 1], padding=(0, 1), flipped=True, io="FLOAT"), "gemm"),
    ],
    ids=lambda value: value if isinstance(value, str) else value.contraction.op.tag,
)
def test_kernels(graph, family, pools):
    assert_candidates_right(graph, pools, family)
    assert run_plan(build(graph, pools, engines=[family]), graph, random_inputs(graph, 0)) == {}


def copied_box(memory, tiling, corner):
    """What TMA gives: lines of 64 elements, with zeros out of bounds."""
    axes = [
        start + np.arange(0, size, step) for start, size, step in zip(corner, tiling.box, tiling.steps, strict=True)
    ]
    indices = np.meshgrid(*axes[::-1], indexing="ij")[::-1]
    inside = np.all([(index >= 0) & (index < size) for index, size in zip(indices, tiling.dim, strict=True)], 0)
    offsets = sum(index * stride // 2 for index, stride in zip(indices, (2, *tiling.byte_strides), strict=True))
    assert all(stride % 16 == 0 for stride in tiling.byte_strides) and max(tiling.box) <= 256
    return np.where(inside, memory[offsets * inside], 0).reshape(-1, 64)


def loaded_matrix(operand, memory, steps, batch):
    """The lines by K of one side, as the product's stages hold them."""

    def box(line, step):
        tiling, corner = operand.locate(Box(64, 64, ZERO + batch, ZERO + line, ZERO + step))
        found = copied_box(memory, tiling, [coordinate.constant for coordinate in corner])
        return found if operand.along_k else found.T

    boxes = [[box(line, step) for step in range(steps)] for line in range(0, operand.lines, 64)]
    return np.block(boxes)[: operand.lines]


@settings(max_examples=60)
@given(data=st.data(), way=st.sampled_from(["FPROP", "DGRAD"]), flipped=st.booleans(), simple=st.booleans())
def test_the_boxes_of_the_hopper_product_make_the_convolution(data, way, flipped, simple):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    sizes, stride = pick([8, 8], [4, 12], [16], [2, 6]), 1 if simple or way == "DGRAD" else pick(1, 2)
    taps, dilation = (1, 1) if simple else (pick(1, 2, 3), pick(1, 2))
    taken, made, reach = pick(24, 72) if taps == 1 else pick(64, 128), pick(8, 72), (taps - 1) * dilation
    before = data.draw(st.integers(0, reach))
    channels, filters = (taken, made) if way == "FPROP" else (made, taken)
    x, w = [16, channels, *(size * stride for size in sizes)], [filters, channels, *[taps] * len(sizes)]
    layout = pick("channels_last", "row_major") if simple and sizes != [2, 6] else "channels_last"
    graph = filtering(
        way, x, w, padding=(before, reach - before), stride=stride, dilation=dilation, flipped=flipped, layout=layout
    )
    product = tma_product_of(Contraction.of(graph, H100))
    assert product

    memory = {t.name: np.random.default_rng(t.size).integers(-2, 3, t.span) * 1.0 for t in graph.having("input")}
    inputs = {t.name: strided(memory[t.name], t.dim, t.stride) for t in graph.having("input")}
    expected = reference.evaluate(graph, inputs)["y"]
    result = np.full(expected.shape, np.nan)
    m, n = np.indices((product.a.lines, product.b.lines))
    for batch in range(product.batches):
        a, b = (loaded_matrix(side, memory[side.tensor.name], product.steps, batch) for side in (product.a, product.b))
        place = [0] * result.ndim
        for axes, index in product.position(ZERO + batch, variable("m", len(a)), variable("n", len(b))):
            flat = eval(str(index).replace("/", "//"), {"m": m, "n": n})
            for axis in reversed(axes):
                flat, place[axis] = divmod(flat, result.shape[axis])
        result[tuple(place)] = a @ b.T
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("way", ["FPROP", "DGRAD", "WGRAD"])
def test_padding_past_32_bits_is_not_the_image(way, pools):
    """Only the middle one of three places of the filter meets X."""
    x, w, y = np.reshape([2.0, 3.0], (1, 1, 2)), np.full((1, 1, 1), 5.0), np.reshape([7.0, 11.0, 13.0], (1, 1, 3))
    inputs, port, expected = {
        "FPROP": ({"X": x, "W": w}, "Y", [[[0, 10, 0]]]),
        "DGRAD": ({"DY": y, "W": w}, "DX", [[[55, 0]]]),
        "WGRAD": ({"X": x, "DY": y}, "DW", [[[22]]]),
    }[way]
    node = {"tag": f"CONV_{way}", "inputs": {name: name for name in inputs}, "outputs": {port: "y"}}
    dims = {name: np.shape(values) for name, values in {**inputs, "y": expected}.items()}
    whole = graphs.graph(dims, {**node, "padding": [2**32], "stride": [2**32]})
    with Plan(build(whole, pools)) as plan:
        np.testing.assert_array_equal(run_on_host_arrays(plan, inputs)["y"], expected)
