"""The verifier accepts every fast candidate. A wrong one would only lose quietly, and leave plans slow."""

import pytest

from cudnn_compile import devices
from cudnn_compile.passes.assembly import executable
from cudnn_compile.workers.threads import in_parallel
from tests.lowering.graphs import graph, matmul, pointwise, wgrad
from tests.plans import build, fast_kernels
from tests.random_graphs import random_inputs
from tests.random_graphs.campaign import run_plan
from tests.tensor_core_graphs import biased, matrix, scaled_by_block, scaled_by_row_and_column, siblings


def product(m, n, k, a="row", b="column", batches=((), ()), y=None, io="BFLOAT16"):
    tensors = {"a": matrix(m, k, a, batches[0]), "b": matrix(k, n, b, batches[1]), "y": y or {}}
    return graph(tensors, matmul(), io=io)


def with_epilogue(m, n, k, b):
    tensors = {"a": [m, k], "b": matrix(k, n, b), "bias": [n], "gain": [m, 1], "residual": [m, n]}
    nodes = [
        matmul(result="c"),
        pointwise("ADD", ["c", "bias"], "t"),
        pointwise("GELU_FWD", "t", "u"),
        pointwise("MUL", ["u", "gain"], "v"),
        pointwise("ADD", ["v", "residual"]),
    ]
    return graph(tensors, *nodes, outputs=["t", "y"], io="BFLOAT16")


def gradient(x, filters, window, groups=1, padding=1, stride=1, dilation=1, io="HALF", **attributes):
    rank = len(x) - 2
    steps = [(size + 2 * padding - dilation * (window - 1) - 1) // stride + 1 for size in x[2:]]
    tensors = {
        "x": {"dim": x, "layout": "channels_last"},
        "dy": {"dim": [x[0], filters, *steps], "layout": "channels_last"},
        "y": [filters, x[1] // groups, *[window] * rank],
    }
    geometry = {"pre_padding": padding, "post_padding": padding, "stride": stride, "dilation": dilation}
    return graph(tensors, wgrad(rank, **{key: [value] * rank for key, value in geometry.items()}, **attributes), io=io)


LAYOUTS = [(a, b) for a in ("row", "column") for b in ("row", "column")]
CASES = {
    **{f"hopper: {a} by {b}": lambda a=a, b=b: product(2048, 2048, 256, a, b) for a, b in LAYOUTS},
    **{f"hopper: odd, {a} by {b}": lambda a=a, b=b: product(333, 517, 203, a, b, io="HALF") for a, b in LAYOUTS},
    **{f"hopper: thin, {a} by {b}": lambda a=a, b=b: product(5, 4100, 520, a, b) for a, b in LAYOUTS},
    "hopper: many waves": lambda: product(4000, 4104, 192),
    "hopper: many waves, deep": lambda: product(4096, 4096, 2048, b="row"),
    "hopper: one row": lambda: product(1, 1000, 4096),
    "hopper: 64 rows, wide": lambda: product(64, 30000, 128),
    "hopper: few columns": lambda: product(3000, 3, 256),
    "hopper: tiny": lambda: product(2, 3, 5),
    "hopper: split K": lambda: product(130, 136, 8200),
    "hopper: split K, thin": lambda: product(8, 64, 16384, b="row"),
    "hopper: batches": lambda: product(200, 136, 72, batches=((3, 5), (3, 5))),
    "hopper: batches that share A": lambda: product(200, 136, 72, b="row", batches=((), (6,))),
    "hopper: batches that share B": lambda: product(200, 136, 72, batches=((6,), ())),
    "hopper: batches that cross": lambda: product(70, 72, 136, "column", batches=((3, 1), (1, 4))),
    "hopper: transposed result": lambda: product(520, 264, 128, y={"layout": "column_major"}),
    "hopper: padded FLOAT result": lambda: product(300, 200, 128, y={"stride": [203, 1], "data_type": "FLOAT"}),
    "hopper: epilogue": lambda: with_epilogue(2048, 4096, 128, "column"),
    "hopper: epilogue, odd": lambda: with_epilogue(333, 517, 72, "row"),
    "hopper: epilogue, thin": lambda: with_epilogue(7, 2048, 256, "column"),
    "hopper: epilogue, split K": lambda: with_epilogue(128, 128, 8192, "column"),
    "hopper: wgrad": lambda: gradient([8, 64, 14, 14], 128, 3),
    "hopper: wgrad, strided and flipped": lambda: gradient([5, 128, 17, 15], 72, 3, stride=2, math_mode="CONVOLUTION"),
    "hopper: wgrad, dilated": lambda: gradient([6, 64, 20, 12], 64, 3, padding=2, dilation=2, io="BFLOAT16"),
    "hopper: FP8": lambda: scaled_by_row_and_column(2100, 4104, 1552),
    "hopper: FP8, split K": lambda: scaled_by_row_and_column(130, 136, 16400),
    "hopper: FP8 in blocks": lambda: scaled_by_block(2048, 4096, 1024),
    "hopper: INT8 weights": lambda: biased(2000, 4104, 1024, types=(None, "INT8")),
    "hopper: FP8 weights, row-major": lambda: biased(1024, 4096, 520, ("row", "row"), (None, "FP8_E4M3")),
    "hopper: weights in groups": lambda: scaled_by_block(700, 4096, 1024, columns=1, types=(None, "INT8")),
    "hopper: Q, K and V": lambda: siblings(2048, 512, (4096, 1), (1024, 1), (1000, 1)),
    "hopper: three sides": lambda: siblings(2048, 256, (2048, 3)),
    "depthwise: 3 by 3": lambda: gradient([8, 96, 28, 28], 96, 3, groups=96),
    "depthwise: odd and strided": lambda: gradient([3, 37, 19, 23], 37, 5, groups=37, padding=2, stride=2, io="FLOAT"),
    "depthwise: one axis, dilated": lambda: gradient([4, 128, 301], 128, 4, 128, dilation=2, math_mode="CONVOLUTION"),
    "narrow: stem": lambda: gradient([4, 3, 64, 64], 64, 7, padding=3, stride=2),
    "narrow: odd": lambda: gradient([3, 5, 21, 19], 24, 3, dilation=2, io="BFLOAT16", math_mode="CONVOLUTION"),
    "narrow: one axis": lambda: gradient([2, 16, 500], 72, 5),
}


def test_the_cases_reach_every_variant_on_an_h100():
    engines = set()
    for name, make in CASES.items():
        found = [schedule.engine for schedule in fast_kernels(make(), devices.load_target("h100"))[1]]
        assert any(engine.startswith(name.partition(":")[0]) for engine in found), (name, found)
        engines.update(found)
    for variant in ("ping-pong", "cluster", "half of shared", "slices", "64x", "128x", "x256", "x192", "x128", "x64"):
        assert any(variant in engine for engine in engines), variant


@pytest.mark.parametrize("name", CASES)
def test_every_candidate_is_accepted(name, gpu, pools):
    region, sources = fast_kernels(CASES[name](), gpu.device)
    schedules = in_parallel(pools.compile, sources)
    verdicts = pools.judge(region, list(map(executable, schedules)), timed=False)
    faults = {each.engine: verdict.fault for each, verdict in zip(schedules, verdicts, strict=True) if verdict.fault}
    assert schedules and not faults, f"{len(faults)} of {len(schedules)} were rejected: {faults}"


@pytest.mark.parametrize("result", ["BFLOAT16", "FLOAT", "FP8_E4M3"])
def test_an_fp8_product_with_scales_runs_on_tensor_cores(result, gpu, pools):
    if gpu.device.capability < 89:
        pytest.skip("needs FP8 tensor cores")
    scale = {"dim": [1, 1], "data_type": "FLOAT"}
    tensors = {"a": [512, 1024], "b": matrix(1024, 512, "column"), "p": scale, "q": scale, "y": {"data_type": result}}
    region = graph(tensors, matmul(result="c"), pointwise("MUL", "cp", "t"), pointwise("MUL", "tq"), io="FP8_E4M3")
    content = build(region, pools, "default")
    engines = [step.engine for step in content.steps]
    assert any(engine.startswith(("cudnn", "hopper", "cluster")) for engine in engines), engines
    assert not any(engine.startswith(("gemm", "plain")) for engine in engines), engines
    assert run_plan(content, region, random_inputs(region, 0)) == {}
