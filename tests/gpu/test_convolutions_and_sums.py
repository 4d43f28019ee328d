"""Convolutions and sums on the engines that only a GPU runs, at sizes that fill it."""

import pytest

from cudnn_compile import devices, spec
from tests.lowering.graphs import SUITE, filtering, graph, layer_norm, reduction, softmax
from tests.plans import assert_candidates_right, build, fast_kernels
from tests.random_graphs import random_inputs
from tests.random_graphs.campaign import run_plan

SAME = {"padding": (1, 1)}
GENERATED = {
    "hopper: 1 by 1": lambda: filtering("FPROP", [9, 72, 31, 29], [256, 72, 1, 1], then="bzr"),
    "hopper: 1 by 1, gradient": lambda: filtering("DGRAD", [9, 72, 31, 29], [136, 72, 1, 1], io="BFLOAT16"),
    "hopper: 1 by 1, channels first": lambda: filtering("FPROP", [3, 64, 12, 12], [96, 64, 1, 1], layout="row_major"),
    "hopper: 3 by 3": lambda: filtering("FPROP", [9, 64, 56, 56], [64, 64, 3, 3], **SAME, then="br"),
    "hopper: strided": lambda: filtering("FPROP", [16, 128, 27, 28], [72, 128, 3, 3], **SAME, stride=2, flipped=True),
    "hopper: gradient": lambda: filtering("DGRAD", [4, 72, 28, 28], [128, 72, 3, 3], padding=(3, 1), dilation=2),
    "hopper: one axis": lambda: filtering("FPROP", [2, 1024, 64], [64, 1024, 4], padding=(3, 0)),
    "depthwise: 3 by 3": lambda: filtering("FPROP", [8, 96, 27, 28], [96, 1, 3, 3], **SAME, then="br"),
    "direct: grouped": lambda: filtering("DGRAD", [8, 64, 28, 28], [64, 4, 3, 3], **SAME, stride=2, layout="row_major"),
    "slices: norm": lambda: graph({"x": [2**23 + 8]}, reduction("NORM2", [0]), io="BFLOAT16"),
    "slices: columns": lambda: graph({"x": [8192, 1000]}, reduction("ADD", [0]), io="HALF"),
    "slices: softmax": lambda: graph({"x": [4, 128256]}, *softmax(1)),
    "slices: layer norm": lambda: layer_norm(3, 2**19, backward=True),
    "rows: layer norm": lambda: layer_norm(2048, 1024, backward=True),
}
BY_CUDNN = {
    "forward": lambda: filtering("FPROP", [2, 32, 14, 14], [48, 32, 3, 3], padding=(2, 1), flipped=True),
    "forward, fused": lambda: filtering("FPROP", [2, 32, 14, 14], [48, 32, 3, 3], **SAME, then="bz"),
    "stem": lambda: filtering("FPROP", [2, 3, 32, 32], [64, 3, 7, 7], padding=(3, 3), stride=2),
    "strided gradient": lambda: filtering("DGRAD", [2, 32, 14, 14], [48, 32, 3, 3], **SAME, stride=2),
    "channels first": lambda: filtering("DGRAD", [2, 32, 9, 9], [48, 32, 3, 3], layout="row_major", io="FLOAT"),
    "layer norm": lambda: layer_norm(64, 256),
    "layer norm backward": lambda: layer_norm(64, 256, backward=True),
}


def test_the_cases_reach_their_kernels_on_an_h100():
    for name, make in GENERATED.items():
        assert name.partition(":")[0] in fast_kernels(make(), devices.load_target("h100"))[1][0].engine, name


@pytest.mark.parametrize("name", GENERATED)
def test_every_candidate_is_accepted(name, gpu, pools):
    if name.startswith("hopper") and gpu.device.capability != 90:
        pytest.skip("needs a Hopper GPU")
    assert_candidates_right(GENERATED[name](), pools, name.partition(":")[0])


@pytest.mark.parametrize("name", BY_CUDNN)
def test_cudnn_agrees_with_the_reference(name, gpu, pools):
    whole = BY_CUDNN[name]()
    content = build(whole, pools, engines=["cudnn"])
    assert [step.kind for step in content.steps] == ["cudnn"], [step.trials for step in content.steps]
    assert run_plan(content, whole, random_inputs(whole, 0)) == {}


@pytest.mark.parametrize("name", ["resnet_bottleneck", "conv_step"])
def test_layers(name, gpu, pools):
    whole = spec.load(SUITE / f"layers/{name}.yaml", {"N": 2, "H": 16, "W": 8})
    assert run_plan(build(whole, pools), whole, random_inputs(whole, 0)) == {}
