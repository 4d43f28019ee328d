"""The kernels for depthwise convolutions, chains, small products, odd rows and short attention, on many blocks."""

import pytest

from cudnn_compile import Plan
from tests.attention_graphs import BOTH_LENGTHS, BOTTOM_RIGHT, attention
from tests.candidates import assert_family_right
from tests.chain_graphs import inverted_residual
from tests.lowering.graphs import filtering
from tests.plans import build
from tests.tensor_core_graphs import biased, siblings

pytestmark = pytest.mark.usefixtures("gpu")

CASES = {
    "depthwise: 5x5": lambda: filtering("FPROP", [9, 240, 29, 27], [240, 1, 5, 5], padding=(2, 2), then="bzr"),
    "depthwise: channels first": lambda: filtering(
        "DGRAD", [9, 50, 30, 44], [50, 1, 3, 3], padding=(1, 1), stride=2, layout="row_major"
    ),
    "chain: no expansion": lambda: inverted_residual([9, 104, 30, 37], 0, 40),
    "chain: no projection": lambda: inverted_residual([9, 40, 28, 28], 240, 0, taps=5, stride=2),
    "cluster: odd": lambda: biased(77, 515, 4100),
    "cluster: siblings": lambda: siblings(32, 4096, (512, 2), (264, 2)),
    "cluster: one image": lambda: filtering("FPROP", [1, 512, 13, 13], [256, 512, 3, 3], padding=(1, 1), stride=2),
    "hopper: odd rows": lambda: biased(1000, 3001, 136),
    "hopper: patches that overhang": lambda: filtering("FPROP", [7, 64, 30, 30], [96, 64, 3, 3], padding=(1, 1)),
    "short: masks": lambda: attention(150, 230, *BOTH_LENGTHS, "Stats", batch=5, size=128, **BOTTOM_RIGHT),
    "short: two stages": lambda: attention(128, 100, "SEQ_LEN_KV", batch=70, heads=(12, 12)),
    "short: a whole bias": lambda: attention(49, 49, "Bias", batch=40, heads=(12, 12), size=32, io="HALF"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_first_candidates_are_accepted(name, pools):
    assert_family_right(CASES[name](), pools, name.split(":")[0], chosen=slice(2))


def test_the_slices_of_a_decode_step_in_a_cluster(pools):
    whole = attention(1, 900, "SEQ_LEN_KV", "Stats", batch=2, heads=(12, 3))
    assert_family_right(whole, pools, "decode", chosen=slice(-2, None))


def test_a_convolution_past_2_to_the_31_elements(gpu, pools, torch):
    if gpu.device.memory < 64 * 2**30 or "wgmma" not in gpu.device.features:
        pytest.skip("needs a Hopper GPU with 64 GiB")
    image = torch.randn(33, 1024, 1024, 64, dtype=torch.half, device="cuda").permute(0, 3, 1, 2)
    w = torch.randn(16, 1, 2, 64, dtype=torch.half, device="cuda").permute(0, 3, 1, 2)
    content = build(filtering("FPROP", list(image.shape), list(w.shape), padding=(0, 0)), pools, engines=["hopper"])
    assert content.steps[0].engine.startswith("hopper")
    with Plan(content) as plan:
        y = plan(image=image, w=w)["y"]
    torch.testing.assert_close(y[-1:], torch.conv2d(image[-1:], w), rtol=2e-3, atol=2e-2)
