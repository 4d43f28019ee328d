"""The sums down a product's columns that its epilogue takes. Without a GPU, Hopper's kernels are emulated."""

from dataclasses import replace

import numpy as np
import pytest

from cudnn_compile.backends import generated
from cudnn_compile.backends.generated.gemm import hopper
from cudnn_compile.ir.regions import anonymize
from cudnn_compile.passes.assembly import compose
from cudnn_compile.passes.column_sums import column_sums
from cudnn_compile.passes.partition import cuts, partition
from cudnn_compile.passes.simplify import simplify
from tests import emulator
from tests.column_sum_graphs import bias_gradient, conv_norm, norm_gradient
from tests.lowering.graphs import graph, matmul, reduction
from tests.plans import assert_right
from tests.random_graphs import random_inputs
from tests.schedules import run_schedule


@pytest.fixture
def first_kernel(pools, monkeypatch):
    """Runs a graph of one region with its first kernel, on so few multiprocessors that a small graph has one."""
    device = replace(pools.device, multiprocessors=2)
    if emulator.is_plugged_in():  # it has no clusters
        device, tilings = replace(device, capability=90), hopper.tilings
        monkeypatch.setattr(hopper, "tilings", lambda *given: [replace(each, cluster=1) for each in tilings(*given)])
    elif "wgmma" not in device.features:
        pytest.skip("needs Hopper")

    def run(whole, inputs):
        simple = simplify(whole)
        (part,) = map(anonymize, partition(simple))
        schedule = generated.fast(part.region, device)[0]
        assert schedule.engine.endswith("with sums")
        return run_schedule(whole, pools.compile(compose(simple, [(part, schedule)])), inputs, pools)

    return run


@pytest.mark.parametrize(
    "whole",
    [
        conv_norm(3, 16, 40, 11),
        conv_norm(4, 64, 56, 8, taps=3),
        norm_gradient(3, 72, 16, 10),
        bias_gradient(330, 24, 136),
    ],
    ids=["statistics", "of patches", "norm gradient", "bias gradient"],
)
def test_the_sums_are_right(whole, first_kernel):
    inputs = random_inputs(whole, 0)
    assert_right(whole, inputs, first_kernel(whole, inputs))


@pytest.mark.parametrize("io", ["BFLOAT16", "HALF"])
def test_a_large_mean_does_not_spoil_the_variance(io, first_kernel):
    whole = conv_norm(3, 16, 40, 11, io=io)
    inputs = random_inputs(whole, 0)
    inputs["x"][:, 0], inputs["w"][:, 0] = 10, 10
    results = first_kernel(whole, inputs)
    stored = results["c"].astype(np.float64)
    assert (stored.mean((0, 2, 3)) > 15 * stored.std((0, 2, 3))).all()
    np.testing.assert_allclose(results["inverse"].ravel(), (stored.var((0, 2, 3)) + 1e-5) ** -0.5, rtol=1e-3)


def test_sums_along_the_rows_are_not_taken():
    whole = graph(
        {"a": [300, 16], "b": [16, 64]}, matmul(result="c"), reduction("ADD", [1], "c"), outputs="cy", io="HALF"
    )
    assert column_sums(partition(simplify(whole))[0]) is None


def test_cudnn_competes_for_the_convolution_and_for_the_norm():
    (region,) = partition(simplify(conv_norm(8, 16, 64, 8)))
    (cut,) = cuts(region)
    assert [part.nodes[0].op.tag for part in cut.parts] == ["CONV_FPROP", "BATCHNORM"]
