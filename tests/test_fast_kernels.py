"""Every tuned kernel that a region is offered must pass verification: a wrong one would only be dropped, unnoticed."""

import re
from random import Random

import pytest

from cudnn_compile import UnsupportedError, devices, spec
from cudnn_compile.backends import generated
from cudnn_compile.cuda import nvrtc
from cudnn_compile.ir.regions import anonymize
from cudnn_compile.passes.partition import partition
from cudnn_compile.passes.simplify import simplify
from cudnn_compile.pipeline import building
from cudnn_compile.tune.settings import family_of
from tests.attention_graphs import attention
from tests.plans import assert_candidates_right


@pytest.fixture(scope="module")
def pools(machine):
    with building.open_pools() as pools:
        yield pools


H100 = devices.load_target("h100")


def wgrad(x, filters, *, stride=1, dilation=1, padding=(1, 1), dtype="HALF", math_mode="CROSS_CORRELATION"):
    pixels = [
        (size + sum(padding) - dilation * (taps - 1) - 1) // stride + 1
        for size, taps in zip(x[2:], filters[2:], strict=True)
    ]
    each = {"pre_padding": padding[0], "post_padding": padding[1], "stride": stride, "dilation": dilation}
    node = {"tag": "CONV_WGRAD", "math_mode": math_mode, **{key: [value] * len(pixels) for key, value in each.items()}}
    return {
        "io_data_type": dtype,
        "tensors": {
            "x": {"dim": x, "layout": "channels_last"},
            "dy": {"dim": [x[0], filters[0], *pixels], "layout": "channels_last"},
            "dw": {"dim": filters},
        },
        "nodes": [{**node, "inputs": {"X": "x", "DY": "dy"}, "outputs": {"DW": "dw"}}],
        "outputs": ["dw"],
    }


def filtering(x, filters, *, layout="channels_last", backward=False, **settings):
    """The forward convolution, or the data gradient, of `wgrad`'s tensors, then a bias."""
    document = wgrad(x, filters, **settings)
    tensors = {name: {**tensor, "layout": layout} for name, tensor in document["tensors"].items()}
    tag, read, written = (
        ("CONV_DGRAD", ("DY", "dy"), ("DX", "x")) if backward else ("CONV_FPROP", ("X", "x"), ("Y", "dy"))
    )
    node = {**document["nodes"][0], "tag": tag, "inputs": dict([read, ("W", "dw")]), "outputs": dict([written])}
    bias = {"dim": [1, tensors[written[1]]["dim"][1]] + [1] * len(x[2:])}
    add = {"tag": "POINTWISE", "mode": "ADD", "inputs": {"IN_0": written[1], "IN_1": "bias"}, "outputs": {"OUT_0": "y"}}
    return {**document, "tensors": {**tensors, "bias": bias}, "nodes": [node, add], "outputs": ["y"]}


def thin(a, b, dtype="BFLOAT16", layout="column_major"):
    return {
        "io_data_type": dtype,
        "tensors": {"a": {"dim": a}, "b": {"dim": b, "layout": layout}, "bias": {"dim": b[-1:]}},
        "nodes": [
            {"tag": "MATMUL", "inputs": {"A": "a", "B": "b"}, "outputs": {"C": "c"}},
            {"tag": "POINTWISE", "mode": "ADD", "inputs": {"IN_0": "c", "IN_1": "bias"}, "outputs": {"OUT_0": "y"}},
        ],
        "outputs": ["y"],
    }


def in_float(document, *names):
    tensors = document["tensors"]
    return {**document, "tensors": tensors | {name: {**tensors.get(name, {}), "data_type": "FLOAT"} for name in names}}


def gated(a, b, layout="column_major"):
    nodes = [
        {"tag": "MATMUL", "inputs": {"A": "a", "B": f"w_{name}"}, "outputs": {"C": name}} for name in ("gate", "up")
    ]
    return {
        "io_data_type": "BFLOAT16",
        "tensors": {"a": {"dim": a}, **{name: {"dim": b, "layout": layout} for name in ("w_gate", "w_up")}},
        "nodes": [
            *nodes,
            {"tag": "POINTWISE", "mode": "SWISH_FWD", "inputs": {"IN_0": "gate"}, "outputs": {"OUT_0": "act"}},
            {"tag": "POINTWISE", "mode": "MUL", "inputs": {"IN_0": "act", "IN_1": "up"}, "outputs": {"OUT_0": "y"}},
        ],
        "outputs": ["y"],
    }


def norm(dim):
    ports = {"inputs": {"X": "x", "SCALE": "scale", "EPSILON": "eps"}, "outputs": {"Y": "y", "INV_VARIANCE": "inverse"}}
    return {
        "io_data_type": "BFLOAT16",
        "tensors": {"x": {"dim": dim}, "scale": {"dim": [1, dim[1]]}, "eps": {"value": 1e-5}},
        "nodes": [{"tag": "RMS_NORM", "forward_phase": "TRAINING", **ports}],
        "outputs": ["y", "inverse"],
    }


def normed(document, tag="RMS_NORM", *kept):
    """`document`, with its `a` made by a residual add and a norm. The tensors `kept` become outputs too."""
    tensors = dict(document["tensors"])
    dim = tensors.pop("a")["dim"]
    tensors |= {"x": {"dim": dim}, "r": {"dim": dim}, "scale": {"dim": [1] * len(dim[1:]) + dim[-1:]}}
    statistics = {"INV_VARIANCE": "inverse", **({"MEAN": "mean"} if tag == "LAYER_NORM" else {})}
    ports = {"inputs": {"X": "sum", "SCALE": "scale", "EPSILON": "eps"}, "outputs": {"Y": "a", **statistics}}
    nodes = [
        {"tag": "POINTWISE", "mode": "ADD", "inputs": {"IN_0": "x", "IN_1": "r"}, "outputs": {"OUT_0": "sum"}},
        {"tag": tag, "forward_phase": "TRAINING", **ports},
    ]
    return {
        **document,
        "tensors": tensors | {"eps": {"value": 1e-5}},
        "nodes": nodes + document["nodes"],
        "outputs": [*document["outputs"], *kept],
    }


def test_only_a_product_whose_last_bits_show_needs_full_precision():
    documents = [in_float(thin([4, 8], [8, 4]), *names) for names in ([], ["c"], ["y"], ["c", "y"])]
    assert [simplify(spec.load(each)).contraction.needs_full_precision for each in documents] == [
        False,
        False,
        False,
        True,
    ]


def region_of(document):
    (region,) = partition(simplify(spec.load(document)))
    return anonymize(region).region


def assert_all_right(pools, document, expected):
    assert_candidates_right(spec.load(document), pools, expected)


PORTABLE = [
    (wgrad([5, 40, 9, 11], [40, 1, 7, 7], padding=(3, 3)), "tensor cores"),
    (wgrad([17, 8, 13, 17], [8, 1, 3, 3], stride=2, dtype="BFLOAT16", math_mode="CONVOLUTION"), "tensor cores"),
    (wgrad([4, 16, 8, 9], [16, 1, 3, 5], dilation=2, padding=(4, 1)), "tensor cores"),
    (wgrad([2, 144, 9, 10], [144, 1, 3, 3]), "36x4 channels"),
    (wgrad([2, 66, 30], [66, 1, 4], padding=(3, 0), dtype="FLOAT"), "depthwise"),
    (wgrad([3, 3, 20, 24], [24, 3, 7, 7], stride=2, padding=(3, 3)), "narrow"),
    (wgrad([2, 1, 9, 19], [8, 1, 3, 3], dilation=2, dtype="BFLOAT16", math_mode="CONVOLUTION"), "narrow"),
    (norm([2, 2056]), "spread"),
    (gated([5, 264], [264, 43]), "thin"),
    (thin([11, 1096], [1096, 50]), "thin"),
    (thin([1025, 3, 5], [1025, 5, 2]), "tiny"),
    (thin([3, 1, 72], [3, 72, 17]), "thin"),
    (thin([3, 1100], [1100, 50], "FLOAT"), "thin"),
    (thin([2, 2, 70], [2, 70, 19], "DOUBLE"), "thin"),
    (thin([5, 1031], [1031, 44], "FLOAT", "row_major"), "thin"),
    (thin([3, 2, 136], [3, 136, 72], "HALF", "row_major"), "thin"),
    (filtering([2, 3, 30, 22], [72, 3, 7, 7], stride=2, padding=(3, 3)), "narrow"),
    (filtering([2, 3, 13, 24], [10, 3, 3, 3], layout="row_major", math_mode="CONVOLUTION"), "narrow"),
    (filtering([2, 48, 9, 11], [48, 8, 3, 3], dilation=2, dtype="BFLOAT16"), "narrow"),
    (filtering([1, 12, 10, 7], [8, 3, 3, 2], backward=True, padding=(2, 0)), "narrow"),
    (filtering([2, 20, 70], [3, 20, 5], layout="row_major"), "narrow"),
    (normed(thin([1, 1096], [1096, 50])), "thin"),
    (normed(thin([3, 1, 4040], [4040, 40]), "LAYER_NORM", "sum", "a", "mean"), "thin"),
    (normed(gated([2, 7, 264], [264, 43]), "RMS_NORM", "inverse"), "thin"),
]
HOPPER = [
    wgrad([8, 64, 12, 12], [136, 64, 3, 3]),
    wgrad([5, 128, 16, 16], [64, 128, 3, 3], stride=2, dtype="BFLOAT16", math_mode="CONVOLUTION"),
    wgrad([40, 64, 7, 7], [24, 64, 3, 3], dilation=2, padding=(2, 2)),
    wgrad([16, 72, 10, 6], [200, 72, 1, 1], padding=(0, 0)),
    wgrad([4, 64, 64], [128, 64, 5], padding=(4, 0)),
    gated([1000, 520], [520, 1096]),
    gated([2, 300, 136], [2, 136, 328], "row_major"),
    in_float(thin([2000, 4096], [4096, 2000]), "c", "y"),
    in_float(thin([40, 5000], [5000, 9000]), "c", "y"),
    in_float(wgrad([64, 128, 28, 28], [128, 128, 3, 3]), "dw"),
    gated([130, 64], [64, 75]),
    gated([40, 1024], [1024, 2000]),
]
GATHERED = [
    (thin([515, 1001], [1001, 390], "FLOAT"), "split"),
    (thin([100, 3000], [3000, 2000], "FLOAT", "row_major"), "split"),
    (thin([70, 130, 70], [70, 70, 136], "FLOAT", "row_major"), "split"),
    (filtering([8, 96, 20, 20], [256, 96, 1, 1], padding=(0, 0), dtype="FLOAT", layout="row_major"), "split"),
    (filtering([8, 3, 112, 112], [384, 3, 16, 16], stride=16, padding=(0, 0)), "gathered"),
    (filtering([4, 80, 1001], [256, 80, 3], layout="row_major", dtype="BFLOAT16"), "gathered"),
    (filtering([8, 58, 20, 20], [58, 58, 3, 3], backward=True, stride=2), "gathered"),
    (wgrad([16, 58, 14, 14], [116, 58, 3, 3]), "gathered"),
]


@pytest.mark.parametrize(("document", "expected"), PORTABLE, ids=[expected for _, expected in PORTABLE])
def test_on_any_gpu(pools, document, expected):
    assert_all_right(pools, document, expected)


@pytest.mark.parametrize(("document", "expected"), [*((document, "hopper") for document in HOPPER), *GATHERED])
def test_on_hopper(gpu, pools, document, expected):
    if gpu.device.capability != 90:
        pytest.skip("needs a Hopper GPU")
    assert_all_right(pools, document, expected)


@pytest.mark.parametrize("seed", range(4))
def test_a_narrow_convolution_of_any_geometry(pools, seed):
    pick = Random(seed).choice
    groups, takes, makes, backward = pick([1, 1, 3, 4]), pick([2, 3, 4, 8, 13]), pick([2, 5, 8, 12]), pick([0, 0, 1])
    sizes = [(pick(range(9, 20)), pick([1, 2, 3, 4])) for _ in range(pick([1, 2, 2]))]
    document = filtering(
        [2, groups * takes, *(size for size, _ in sizes)],
        [groups * makes, takes, *(taps for _, taps in sizes)],
        layout=pick(["channels_last", "row_major"]),
        backward=backward,
        stride=1 if backward else pick([1, 2, 3]),
        dilation=pick([1, 2]),
        padding=(pick([0, 1, 4]), pick([0, 2])),
        math_mode=pick(["CROSS_CORRELATION", "CONVOLUTION"]),
    )
    assert_all_right(pools, document, "narrow")


@pytest.mark.parametrize("seed", range(4))
def test_a_thin_product_of_any_float_type_and_layout(pools, seed):
    pick = Random(seed).choice
    k, n = 8 * pick(range(1, 200)), 8 * pick(range(1, 12))
    kind = pick(["HALF", "FLOAT", "DOUBLE"]), pick(["row_major", "column_major"])
    assert_all_right(pools, thin([pick([1, 2]), k], [k, n], *kind), "thin")


def test_a_thin_product_reaches_rows_past_32_bits():
    """Its rows are numbered from threadIdx.x, which would keep the product with their stride in 32 bits."""
    region = anonymize(spec.load(thin([32, 8], [8, 2**28]))).region
    found = [each for each in generated.fast(region, H100) if each.engine.startswith("thin")]
    assert found and all(re.search(r"store\(t1 .*\(u64\)", next(each.launches).source) for each in found)


def test_every_launch_fits_in_a_grid():
    region = anonymize(spec.load(thin([3 * 10**9, 1, 2], [3 * 10**9, 2, 1]))).region
    offered = [generated.plain(region, H100), *generated.fast(region, H100)]
    assert [(each.engine, next(each.launches).grid) for each in offered] == [("plain", 11718750), ("tiny", 11718750)]
    with pytest.raises(UnsupportedError, match="split the batch"):
        generated.plain(attention(1, 1, batch=2**31, heads=(1, 1), size=1), H100)


@pytest.mark.parametrize("document", [*(document for document, _ in (*PORTABLE, *GATHERED)), *HOPPER])
def test_nvrtc_takes_each_family(document):
    """g++, which the emulator uses, accepts more than NVRTC does."""
    pytest.importorskip("cuda.bindings")
    region = region_of(document)
    for schedule in {family_of(each.engine): each for each in generated.fast(region, H100)}.values():
        for launch in schedule.launches:
            assert nvrtc.compile_kernel(launch.source, "sm_90a").startswith(b"\x7fELF")
