"""The fusions that whole models need, at the sizes where clusters, TMA and cuDNN's engines take part."""

import pytest

from cudnn_compile.backends import generated
from cudnn_compile.ir.regions import anonymize
from cudnn_compile.passes.assembly import executable
from cudnn_compile.passes.partition import partition
from cudnn_compile.passes.placement import place_views
from cudnn_compile.passes.siblings import reads_through_views
from cudnn_compile.passes.simplify import simplify
from cudnn_compile.workers.threads import in_parallel
from tests.column_sum_graphs import bias_gradient, conv_norm, norm_gradient
from tests.lowering.graphs import reduction
from tests.models import assert_kept_its_winners
from tests.plans import build
from tests.projection_graphs import gated, qkv
from tests.random_graphs import random_inputs
from tests.random_graphs.campaign import run_plan
from tests.row_sum_graphs import head, loss
from tests.test_training_graphs import exponential_sum, norm_and_bias_gradients

pytestmark = pytest.mark.usefixtures("gpu")

LLAMA = {"heads": 32, "kv_heads": 8, "hidden": 2048}
PROJECTIONS = {
    "decode": lambda: qkv(normed=True, heads=9, kv_heads=3, hidden=576),
    "batched decode": lambda: qkv(batch=32, **LLAMA),
    "prefill": lambda: qkv(tokens=2048, keeps_kv=True, **LLAMA),
    "gate": lambda: gated(rows=300, hidden=512, width=1000),
}


def faults_of_candidates(region, pools):
    region = anonymize(region).region
    schedules = in_parallel(pools.compile, generated.fast(region, pools.device))
    verdicts = pools.judge(region, list(map(executable, schedules)), timed=True)
    print(*(f"{v.time_us} {each.engine}" for each, v in zip(schedules, verdicts, strict=True)), sep="\n")
    return {each.engine: verdict.fault for each, verdict in zip(schedules, verdicts, strict=True)}


@pytest.mark.parametrize("name", PROJECTIONS)
def test_every_kernel_of_a_projection_is_right(name, pools):
    (region,) = filter(reads_through_views, partition(place_views(simplify(PROJECTIONS[name]()))))
    faults = faults_of_candidates(region, pools)
    assert faults
    assert not any(faults.values()), faults


@pytest.mark.parametrize(
    "make",
    [
        lambda: conv_norm(64, 64, 256, 56),
        lambda: conv_norm(64, 128, 128, 28, taps=3),
        lambda: norm_gradient(64, 256, 64, 56),
        lambda: bias_gradient(8192, 768, 3072),
        lambda: loss(rows=1024, columns=50257),
        lambda: head(reduction("ARGMAX", [-1], "logits"), rows=300, columns=32000),
    ],
    ids=["statistics", "of patches", "norm gradient", "bias gradient", "loss", "argmax"],
)
def test_every_kernel_with_sums_in_its_epilogue_is_right(make, pools):
    if "wgmma" not in pools.device.features:
        pytest.skip("needs Hopper")
    (region,) = partition(simplify(make()))
    faults = faults_of_candidates(region, pools)
    assert faults
    assert not any(faults.values()), faults


@pytest.mark.parametrize(
    "make",
    [lambda: norm_and_bias_gradients(8192, 768), lambda: exponential_sum(1024, 50257, guarded=True)],
    ids=["bias gradient", "logsumexp"],
)
def test_every_kernel_of_joined_sums_is_right(make, pools):
    (region,) = partition(simplify(make()))
    faults = faults_of_candidates(region, pools)
    assert faults
    assert not any(faults.values()), faults


def test_cudnn_runs_the_product_of_a_projection_that_is_cut(pools):
    whole = qkv(batch=2, tokens=40, keeps_kv=True)
    content = build(whole, pools, engines=["cudnn"])
    assert "cudnn" in {step.kind for step in content.steps}
    assert_kept_its_winners(content)
    assert run_plan(content, whole, random_inputs(whole, 0)) == {}
