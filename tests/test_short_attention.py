"""Attention whose keys all fit in a block's shared memory."""

import pytest

from cudnn_compile import devices
from cudnn_compile.cuda import nvrtc
from tests.attention_graphs import BOTH_LENGTHS, BOTH_OFFSETS, BOTTOM_RIGHT, PAGES, TOP_LEFT, attention, edge_inputs
from tests.candidates import assert_family_right, candidates, device_for
from tests.plans import assert_right
from tests.schedules import run_schedule

H100 = devices.load_target("h100")
ONE = {"batch": 1, "heads": (1, 1)}
CASES = {
    "an image's patches": lambda: attention(150, 197, "Stats", **ONE),
    "a padding bias": lambda: attention(70, 280, "Bias", **ONE | {"batch": 2}, tensors={"Bias": [2, 1, 1, 280]}),
    "a whole bias of odd length": lambda: attention(49, 49, "Bias", "Attn_scale", batch=1, size=32, io="HALF"),
    "causal, with wide heads": lambda: attention(140, 140, "Max", "Sum_exp", size=80, **ONE, **TOP_LEFT),
    "lengths": lambda: attention(40, 70, *BOTH_LENGTHS, "Stats", batch=4, heads=(2, 1), size=24, **BOTTOM_RIGHT),
    "packed": lambda: attention(60, 300, *BOTH_OFFSETS, heads=(1, 1), size=16, left_bound=21, **BOTTOM_RIGHT),
    "more heads than blocks": lambda: attention(40, 30, *BOTH_LENGTHS, batch=7, heads=(3, 3), size=16),
    "more packed heads than blocks": lambda: attention(60, 40, *BOTH_OFFSETS, batch=5, heads=(2, 2), size=16),
    "pages": lambda: attention(40, 70, "SEQ_LEN_KV", *PAGES, heads=(1, 1), size=16),
}


@pytest.mark.parametrize("name", CASES)
def test_candidates_are_right(name, pools):
    assert_family_right(CASES[name](), pools, "short", chosen=slice(2))


@pytest.mark.parametrize("name", ["lengths", "packed", "more heads than blocks", "more packed heads than blocks"])
def test_it_ignores_the_rows_out_of_use(name, pools):
    whole = CASES[name]()
    source, *_ = candidates(whole, device_for("short", pools), "short")[1]
    inputs = edge_inputs(whole)
    assert_right(whole, inputs, run_schedule(whole, pools.compile(source), inputs, pools))


def test_nvrtc_takes_it(libraries):
    best, *_ = candidates(CASES["a padding bias"](), H100, "short")[1]
    assert nvrtc.compile_kernel(next(best.launches).source, "sm_90a").startswith(b"\x7fELF")


@pytest.mark.parametrize("graph", [attention(128, 2048), attention(1, 128), attention(128, 128, softcap=30.0)])
def test_other_attention_is_left_to_other_kernels(graph):
    assert not candidates(graph, H100, "short")[1]


@pytest.mark.parametrize("ports", [("SEQ_LEN_KV", "Stats", "SINK_TOKEN"), ("SEQ_LEN_KV", *PAGES)])
def test_a_cluster_joins_the_slices_of_a_decode_step(ports, pools):
    whole = attention(1, 400, *ports, batch=1, heads=(3, 1), size=24)
    engines = assert_family_right(whole, pools, "decode", chosen=slice(-2, None))
    assert all("in a cluster" in engine for engine in engines) == ("tma" in device_for("decode", pools).features)
