"""Attention on a real GPU: cuDNN's engines and the generated kernels pass the verifier, and whole layers are right."""

import pytest

from cudnn_compile import spec
from cudnn_compile.backends import generated
from cudnn_compile.passes.assembly import executable
from cudnn_compile.passes.simplify import simplify
from cudnn_compile.runtime.plan import Plan
from tests import plans
from tests.attention_graphs import BOTH_LENGTHS, BOTTOM_RIGHT, FUSED, TOP_LEFT, attention, faults_at_the_edges
from tests.lowering.graphs import SUITE

pytestmark = pytest.mark.usefixtures("gpu")

LLAMA = {"batch": 1, "heads": (32, 8), "size": 128}
GENERATED = {
    "prefill": lambda: attention(2048, 2048, "Stats", **LLAMA, **TOP_LEFT),
    "decode": lambda: attention(1, 2048, "SEQ_LEN_KV", **LLAMA),
    "a few queries": lambda: attention(5, 3000, *BOTH_LENGTHS, "Bias", batch=4, size=80, io="HALF", **BOTTOM_RIGHT),
}


def story(content):
    return [(step.engine, [(trial.engine, trial.lost) for trial in step.trials]) for step in content.steps]


@pytest.mark.parametrize("name", FUSED)
def test_cudnn_passes_verification_and_ignores_padding(name, pools):
    whole = FUSED[name]()
    content = plans.build(whole, pools, exclude=["flash", "decode", "short"])
    assert [step.kind for step in content.steps if not step.engine.startswith("mend")] == ["cudnn"], story(content)
    assert faults_at_the_edges(content, whole) == {}, story(content)


@pytest.mark.parametrize("name", GENERATED)
def test_every_generated_kernel_passes_verification(name, pools):
    region = simplify(GENERATED[name]())
    schedules = generated.fast(region, pools.device)
    verdicts = pools.judge(region, [executable(pools.compile(each)) for each in schedules], timed=False)
    assert schedules
    assert {each.engine: v.fault for each, v in zip(schedules, verdicts, strict=True) if v.fault} == {}


@pytest.mark.parametrize(
    ("name", "params", "attends_on"),
    [
        ("llama_prefill", {"T": 512, "H": 1024, "F": 2048}, "cudnn"),
        ("llama_decode_qkv", {}, None),
        ("llama_decode_attend", {"H": 1024, "F": 2048}, "decode"),
        ("llama_mlp_backward", {"T": 512, "H": 1024, "F": 2048}, None),
    ],
)
def test_layers_agree_with_pytorch_and_keep_off_the_plain_kernels(name, params, attends_on, pools, torch):
    from benchmarks.check import check_plan

    whole = spec.load(SUITE / "layers" / f"{name}.yaml", params)
    content = plans.build(whole, pools)
    assert not any(step.engine.startswith("plain") for step in content.steps), story(content)
    assert all(step.engine.startswith(attends_on) for step in content.steps if "attention" in step.nodes), story(
        content
    )
    with Plan(content) as plan:
        assert check_plan(plan, whole) == {}, story(content)
