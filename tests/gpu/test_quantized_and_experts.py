"""Quantized products and experts on a real GPU: cuDNN against the reference, and our kernels on many tiles."""

import numpy as np
import pytest

from cudnn_compile import Plan, reference
from cudnn_compile.dtypes import DType
from cudnn_compile.pipeline.running import run_on_host_arrays
from tests.expert_graphs import assert_plans_right, grouped, plans_by_engine, weight_gradient, with_valid_routes
from tests.lowering.graphs import graph, pointwise
from tests.plans import build
from tests.quantized_graphs import fp8_in_blocks, int4_linear, matmul_fp8
from tests.random_graphs import random_inputs
from tests.random_graphs.campaign import run_plan

pytestmark = pytest.mark.usefixtures("gpu")

ON_CUDNN = {
    "MATMUL_FP8": lambda: matmul_fp8(256, 128, 256, allow_tf32=True),
    "BLOCK_SCALE_DEQUANTIZE of INT4": lambda: int4_linear(16, 256, 512),
    "BLOCK_SCALE_DEQUANTIZE of FP8": lambda: fp8_in_blocks(128, 256, 256),
    "MOE_GROUPED_MATMUL": lambda: grouped("NONE", 128, 4, 256, 128),
}
OURS = {
    "INT4": (lambda: int4_linear(16, 1024, 4096), "stream hopper"),
    "gathered and gated": (lambda: grouped("GATHER", 1024, 20, 392, 1024, sides=2), "hopper"),
    "scattered": (lambda: grouped("SCATTER", 768, 20, 136, 2048), "hopper"),
    "experts at decode": (lambda: grouped("GATHER", 8, 32, 1024, 128, sides=2), "stream"),
}


@pytest.mark.parametrize("name", ON_CUDNN)
def test_cudnn_agrees_with_the_reference(name, pools):
    whole = ON_CUDNN[name]()
    content = build(whole, pools, engines=["cudnn"])
    story = [(step.engine, [(trial.engine, trial.lost) for trial in step.trials]) for step in content.steps]
    assert any(step.kind == "cudnn" for step in content.steps), story
    assert run_plan(content, whole, random_inputs(whole, 0)) == {}, story


@pytest.mark.parametrize("name", OURS)
def test_the_first_kernel_of_each_family_is_right(name, pools):
    make, families = OURS[name]
    whole = make()
    assert_plans_right(whole, plans_by_engine(whole, pools, families), pools, random_inputs(whole, 0))


def test_the_experts_gradient_is_right_on_hopper(pools):
    whole = weight_gradient(3000, 40, 256, 264)
    plans = plans_by_engine(whole, pools, "hopper", rewrite=with_valid_routes)
    assert_plans_right(whole, plans, pools, random_inputs(whole, 0))


def test_the_gpus_conversions_to_fp8_round_and_saturate_as_the_reference_does(pools):
    tensors = {"x": [2**16], "e4m3": {"data_type": "FP8_E4M3"}, "e5m2": {"data_type": "FP8_E5M2"}}
    nodes = pointwise("IDENTITY", "x", "e4m3"), pointwise("IDENTITY", "x", "e5m2")
    whole = graph(tensors, *nodes, outputs=["e4m3", "e5m2"], io="HALF")
    every_half = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with Plan(build(whole, pools, engines=["map"])) as plan:
        for name, values in run_on_host_arrays(plan, {"x": every_half}).items():
            expected = reference.to_storage(every_half, DType[f"FP8_{name.upper()}"])
            np.testing.assert_array_equal(values.astype(np.float32), expected.astype(np.float32))
