"""cuDNN's engines, which are built for fixed sizes, in plans with ranges."""

import pytest

from cudnn_compile import spec
from cudnn_compile.backends.cudnn.backend import CudnnBackend
from cudnn_compile.ops.attention_extents import LENGTH_PORTS
from cudnn_compile.passes.partition import cuts
from cudnn_compile.passes.simplify import simplify
from tests import plans
from tests.attention_graphs import FUSED_RANGES
from tests.gpu.test_attention_engines import story
from tests.lowering.graphs import graph, matmul, pointwise, varying, wgrad
from tests.random_graphs.ranges import settings_to_try
from tests.ranges.checking import faults_of_plan
from tests.ranges.cuts import faults_of_draft

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("name", FUSED_RANGES)
def test_each_layout_of_attention_is_right_at_every_setting(name, pools):
    """Without lengths of the graph's own, no NaN lies past the rows in use. The draft must then be right by itself."""
    region = simplify(FUSED_RANGES[name](512))
    trusts_draft = LENGTH_PORTS.isdisjoint(region.contraction.inputs)

    def first_engine(draft, device):
        offer = CudnnBackend().offer(draft, pools, bool)
        if not offer.candidates and name == "gradient" and device.capability // 10 in (8, 12):
            pytest.skip(offer.refusals[0].lost)
        assert offer.candidates, offer.refusals
        return offer.candidates[0].build()

    faults = [faults_of_draft(region, cut, pools, first_engine, trusts_draft=trusts_draft) for cut in cuts(region)]
    assert faults and not any(faults), faults


def two_layers():
    batch, tokens = varying(B=(3, 6, 4), T=(50, 100, 77))
    nodes = matmul(result="p"), pointwise("RELU_FWD", "p", "r"), matmul("r", "c")
    return graph({"a": [batch, tokens, 256], "b": [256, 512], "c": [512, 64]}, *nodes, io="HALF")


def weight_gradient():
    (batch,) = varying(B=(3, 12, 5))
    dims = {"x": [batch, 32, 14, 14], "dy": [batch, 64, 12, 12], "y": [64, 32, 3, 3]}
    return graph({name: {"dim": dim, "layout": "channels_last"} for name, dim in dims.items()}, wgrad(2), io="HALF")


@pytest.mark.parametrize("make", [two_layers, weight_gradient, lambda: FUSED_RANGES["prefill"](512)])
def test_a_plan_that_is_pinned_to_cudnn_is_right_at_every_setting(make, pools):
    whole = make()
    content = plans.build(whole, pools, engines=["cudnn"])
    for band in content.bands:
        assert any(step.kind == "cudnn" for step in content.at(band.band.typical).steps), story(content)
    assert faults_of_plan(content, spec.to_document(whole), settings_to_try(whole.band, seed=0)) == {}
