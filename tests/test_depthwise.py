"""The kernels for depthwise forward convolutions and data gradients."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cudnn_compile import devices
from cudnn_compile.backends.generated.conv.slides import Slide
from tests.candidates import assert_family_right, candidates
from tests.lowering.graphs import filtering


def depthwise(way, x, taps, **settings):
    return filtering(way, x, [x[1], 1, *taps], **settings)


def drawn(seed):
    pick = random.Random(seed).choice
    rank, dilation = pick([1, 2, 2]), pick([1, 1, 2])
    taps = [pick([1, 2, 3, 4]) for _ in range(rank)]
    return depthwise(
        pick(["FPROP", "DGRAD"]),
        [pick([1, 3]), pick([3, 8, 12, 74]), *(pick([7, 8, 12, 21]) for _ in taps)],
        taps,
        padding=(pick([0, 1, 2, 5]), pick([0, 1, 4])),
        stride=pick([1, 2, 3]),
        dilation=dilation,
        flipped=pick([False, True]),
        layout=pick(["channels_last", "row_major"]),
        io=pick(["HALF", "BFLOAT16", "FLOAT"]),
        then=pick(["", "br", "bz"]),
    )


CASES = {
    "3x3": (depthwise("FPROP", [2, 24, 19, 9], [3, 3], padding=(1, 1), then="bzr"), "strips"),
    "7x7": (depthwise("FPROP", [1, 96, 7, 7], [7, 7], padding=(3, 3), then="b", io="BFLOAT16"), "strips"),
    "strided gradient": (depthwise("DGRAD", [2, 8, 13, 10], [5, 5], padding=(2, 2), stride=2), "strips"),
    "31x31": (depthwise("FPROP", [1, 3, 14, 20], [31, 31], padding=(15, 15)), "planes"),
    "channels first": (depthwise("FPROP", [2, 5, 40, 56], [3, 3], padding=(1, 1), layout="row_major"), "planes"),
    "causal": (depthwise("FPROP", [1, 3, 2100], [4], padding=(3, 0), layout="row_major", then="b"), "planes"),
}


@pytest.mark.parametrize("name", CASES)
def test_every_candidate_is_right(name, pools):
    graph, kind = CASES[name]
    assert all(kind in engine for engine in assert_family_right(graph, pools, "depthwise"))


@pytest.mark.parametrize("seed", range(6))
def test_any_geometry(seed, pools):
    assert_family_right(drawn(seed), pools, "depthwise", chosen=slice(None, None, 4))


def test_a_tensor_past_32_bits_has_wide_indices():
    graph = depthwise("FPROP", [64, 64, 1024, 1024], [3, 3], padding=(1, 1))
    _, schedules = candidates(graph, devices.load_target("h100"), "depthwise")
    assert "typedef u64 Index" in next(schedules[0].launches).source


@given(st.integers(1, 5), st.integers(1, 4), st.booleans(), st.integers(1, 3), st.integers(-3, 9), st.integers(1, 4))
def test_a_span_holds_every_term_of_its_results(taps, stride, forward, dilation, padding, runs):
    up, down = (1, stride) if forward else (stride, 1)
    slide = Slide(2, 99, 99, taps, up, down, dilation, padding)
    places = (result * down + tap * dilation - padding for result in range(runs * up) for tap in range(taps))
    assert all(0 <= place // up - slide.first < slide.span(runs * up) for place in places if place % up == 0)
