"""The norms over channels on cuDNN against the reference, and the sweeps on a GPU, where they could race."""

from dataclasses import replace

import pytest

from cudnn_compile.backends import generated
from cudnn_compile.backends.cudnn.backend import CudnnBackend
from cudnn_compile.ir.regions import anonymize
from cudnn_compile.passes.assembly import compose, executable
from cudnn_compile.passes.partition import partition
from cudnn_compile.passes.placement import place_views
from cudnn_compile.passes.simplify import simplify
from cudnn_compile.workers.threads import in_parallel
from tests.norm_graphs import example
from tests.plans import build
from tests.random_graphs import random_inputs
from tests.random_graphs.campaign import rejections, run_plan

IMAGES, TOKENS = {"N": 4, "C": 64, "H": 14}, {"B": 2, "S": 64, "D": 256}
ON_CUDNN = {
    **dict.fromkeys(["batchnorm", "genstats", "bn_finalize", "dbn_weight"], IMAGES),
    **dict.fromkeys(["instance_norm", "instance_norm_bprop"], IMAGES),
    **dict.fromkeys(["ada_layer_norm", "ada_layer_norm_bprop"], TOKENS),
}
SWEPT = {
    "batchnorm": {"N": 16, "C": 64, "H": 28},
    "group_norm": {"N": 2, "C": 320, "H": 32},
    "softmax": {"T": 3, "V": 150_001},
}


@pytest.mark.parametrize("name", ON_CUDNN)
def test_on_cudnn(name, gpu, pools):
    whole = example(name, **ON_CUDNN[name])
    plan = build(whole, pools, engines=["cudnn"])
    assert [step.kind for step in plan.steps] == ["cudnn"], rejections(plan)
    assert run_plan(plan, whole, random_inputs(whole, 0)) == {}


@pytest.mark.parametrize("name", ["dbn", "batchnorm_inference"])
def test_a_batch_norms_gradient_on_cudnn_with_finite_data(name, gpu, pools):
    """The verifier turns down the engine that recomputes the ReLU's operand, for what it makes of NaN."""
    whole = example(name, **IMAGES)
    placed = place_views(simplify(whole))
    (part,) = map(anonymize, partition(placed))
    first, *_ = CudnnBackend().offer(part.region, pools, lambda family: True).candidates
    schedule = compose(placed, [(part, first.build())])
    plan = build(whole, pools, engines=["plain"])
    plan = replace(plan, steps=schedule.steps, workspace=executable(schedule).workspace)
    assert run_plan(plan, whole, random_inputs(whole, 0)) == {}


@pytest.mark.parametrize("name", SWEPT)
def test_sweeps(name, gpu, pools):
    (region,) = partition(place_views(simplify(example(name, **SWEPT[name]))))
    sweeps = [schedule for schedule in generated.fast(region, pools.device) if "swept" in schedule.engine][:2]
    verdicts = pools.judge(region, list(map(executable, in_parallel(pools.compile, sweeps))), timed=False)
    assert {verdict.fault for verdict in verdicts} == {None}


def test_rope_with_the_gpus_own_sine(gpu, pools):
    whole = example("rope", io="HALF", T=16, HEADS=2, KV_HEADS=1)
    inputs = random_inputs(whole, 0)
    inputs["angles"] *= 1000
    assert run_plan(build(whole, pools), whole, inputs) == {}
