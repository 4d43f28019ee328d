"""Every candidate on tensor cores agrees with the NumPy reference. Without a GPU, Hopper's are emulated too."""

from dataclasses import replace

import pytest

from cudnn_compile import Plan, devices, spec
from cudnn_compile.backends import generated
from cudnn_compile.backends.generated.gemm import hopper
from cudnn_compile.cuda import nvrtc
from cudnn_compile.dtypes import DType
from cudnn_compile.ir.regions import anonymize
from cudnn_compile.passes.assembly import compose, executable
from cudnn_compile.passes.partition import cuts, partition
from cudnn_compile.passes.placement import place_views
from cudnn_compile.passes.simplify import simplify
from cudnn_compile.pipeline.running import run_on_host_arrays
from cudnn_compile.tune.settings import family_of
from cudnn_compile.workers.threads import in_parallel
from tests import emulator
from tests.candidates import assert_right_for_region
from tests.lowering.graphs import SUITE, graph, matmul
from tests.plans import assert_right, build
from tests.random_graphs import random_inputs
from tests.tensor_core_graphs import CASES, scale
from tests.test_fast_kernels import filtering, wgrad

CONVOLUTIONS = {
    "3x3": (filtering([2, 64, 8, 8], [24, 64, 3, 3]), "hopper mma"),
    "strided and flipped": (filtering([2, 24, 9, 11], [40, 24, 3, 2], stride=2, math_mode="CONVOLUTION"), "mma"),
    "channels first": (filtering([2, 19, 7, 9], [21, 19, 3, 3], layout="row_major", dilation=2), "mma"),
    "groups": (filtering([1, 48, 6, 6], [64, 24, 3, 3]), "mma"),
    "three axes": (filtering([1, 24, 4, 5, 3], [24, 24, 2, 3, 2]), "mma"),
    "data gradient": (filtering([1, 24, 8, 8], [64, 24, 3, 3], backward=True), "hopper mma"),
    "strided data gradient": (filtering([2, 24, 9, 8], [32, 24, 3, 3], backward=True, stride=2), "mma"),
    "weight gradient": (wgrad([2, 64, 8, 8], [24, 64, 3, 3], dtype="BFLOAT16"), "hopper mma"),
    "odd weight gradient": (wgrad([3, 20, 7, 5], [18, 20, 2, 3], stride=2), "mma"),
}
EVERY = CASES | {name: (lambda d=document: spec.load(d), kinds) for name, (document, kinds) in CONVOLUTIONS.items()}


def one_region(whole):
    placed = place_views(simplify(whole))
    (region,) = partition(placed)
    return placed, anonymize(region)


@pytest.mark.parametrize("name", EVERY)
def test_every_candidate_is_right(name, pools, monkeypatch):
    make, expected = EVERY[name]
    whole, device = make(), pools.device
    if emulator.is_plugged_in():  # it has no multicast
        device, tilings = replace(device, capability=90), hopper.tilings
        monkeypatch.setattr(hopper, "tilings", lambda *given: [replace(each, cluster=1) for each in tilings(*given)])
    placed, part = one_region(whole)
    families = set(expected.split()) - (set() if "wgmma" in device.features else {"hopper"})
    found = [each for each in generated.fast(part.region, device) if family_of(each.engine) in families]
    assert {family_of(each.engine) for each in found} == families
    schedules = [compose(placed, [(part, each)]) for each in in_parallel(pools.compile, found)]
    verdicts = pools.judge(simplify(whole), list(map(executable, schedules)), timed=False)
    assert {each.engine: v.fault for each, v in zip(schedules, verdicts, strict=True) if v.fault} == {}

    # The verifier starts from the simplified graph. This holds that, too, to the graph as it was written.
    inputs = random_inputs(whole, 0)
    content = replace(build(whole, pools), steps=schedules[0].steps, workspace=executable(schedules[0]).workspace)
    with Plan(content) as plan:
        assert_right(whole, inputs, run_on_host_arrays(plan, inputs))


@pytest.mark.parametrize("name", CASES)
def test_nvrtc_takes_each_family(name, libraries):
    region = one_region(CASES[name][0]())[1].region
    for schedule in {
        family_of(each.engine): each for each in generated.fast(region, devices.load_target("h100"))
    }.values():
        assert nvrtc.compile_kernel(next(schedule.launches).source, "sm_90a").startswith(b"\x7fELF")


@pytest.mark.parametrize("target", ["a100", "l40s", "b200"])
@pytest.mark.parametrize("tokens", [1, 100, 2048])
def test_a_llama_mlp_is_on_tensor_cores_for_every_target(target, tokens, libraries):
    from cudnn_compile.pipeline import building

    with building.open_pools(target) as pools:
        steps = build(spec.load(SUITE / "examples" / "llama_mlp.yaml", {"T": tokens}), pools).steps
    families = {family_of(step.engine).partition(":")[0] for step in steps}
    assert families & {"mma", "thin", "cudnn"} and not families & {"gemm", "plain"}


def test_block_scales_of_16_bit_operands_are_applied_to_many_rows(pools):
    """Such a product is part of a cut that widens FP8 weights first."""
    tensors = {"a": [70, 256], "w": {"dim": [256, 130], "data_type": "FP8_E5M2"}, "scales": scale(2, 130)}
    ports = {"inputs": {"X": "w", "scale": "scales"}, "outputs": {"Y": "b"}}
    whole = graph(tensors, {"tag": "BLOCK_SCALE_DEQUANTIZE", "block_size": [128, 1], **ports}, matmul(), io="HALF")
    parts = (part for cut in cuts(one_region(whole)[1].region) for part in cut.parts if part.contraction)
    types = {DType.HALF, DType.FLOAT}
    widened = next(part for part in parts if {tensor.dtype for tensor in part.having("input")} == types)
    assert_right_for_region(widened, pools, "hopper")
