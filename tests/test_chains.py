"""Chains of convolutions: their regions, their cuts and their kernel."""

import random

import pytest

from cudnn_compile import devices
from cudnn_compile.cuda import nvrtc
from cudnn_compile.passes.partition import cuts, partition
from cudnn_compile.passes.simplify import simplify
from cudnn_compile.verify.preparation import input_data_for
from tests.candidates import assert_family_right, candidates
from tests.chain_graphs import inverted_residual
from tests.plans import build
from tests.random_graphs import random_inputs
from tests.random_graphs.campaign import run_plan


def lengths(regions):
    return [len(region.contractions) for region in regions]


def test_a_block_is_one_region_that_can_be_cut_into_its_links():
    (region,) = partition(simplify(inverted_residual([1, 8, 6, 6], 48, 8, residual=True)))
    assert [lengths(cut.parts) for cut in cuts(region)] == [[1, 1, 1], [2, 1]]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"outputs": ["active0"]}, [1, 2]),
        ({"outputs": ["sum1"]}, [2, 1]),
        ({"taps": 7}, [1, 1, 1]),
        ({"io": "FLOAT"}, [1, 1, 1]),
    ],
)
def test_what_breaks_a_chain(settings, expected):
    assert lengths(partition(simplify(inverted_residual([1, 8, 6, 6], 48, 8, **settings)))) == expected


CASES = {
    "with a residual": lambda: inverted_residual([2, 24, 9, 11], 72, 24, residual=True),
    "strided": lambda: inverted_residual([1, 16, 21, 18], 96, 19, stride=2, padding=[0, 1], io="HALF"),
    "without an expansion": lambda: inverted_residual([1, 104, 10, 7], 0, 40),
    "without a projection": lambda: inverted_residual([1, 40, 7, 7], 136, 0, taps=5),
}


@pytest.mark.parametrize("name", CASES)
def test_candidates_are_right(name, pools):
    assert_family_right(CASES[name](), pools, "chain", chosen=slice(2))


@pytest.mark.parametrize("seed", range(3))
def test_any_geometry(seed, pools):
    pick = random.Random(seed).choice
    hidden, made = pick([(0, pick([8, 33])), (pick([8, 56]), 0), (pick([24, 120]), pick([2, 72]))])
    x, padding = (
        [pick([1, 2]), pick([8, 24, 64]), pick([9, 13, 30]), pick([9, 16, 35])],
        [pick([0, 1, 3]), pick([0, 2])],
    )
    sliding = {"taps": pick([2, 3, 5]), "stride": pick([1, 2, 3]), "dilation": pick([1, 2]), "padding": padding}
    assert_family_right(inverted_residual(x, hidden, made, **sliding), pools, "chain", chosen=slice(1))


@pytest.mark.parametrize("engines", [{"engines": ["chain"]}, {"exclude": ["chain"]}], ids=["whole", "cut"])
def test_a_plan_agrees_with_the_reference(engines, pools):
    whole = inverted_residual([1, 8, 6, 5], 32, 8, residual=True)
    content = build(whole, pools, **engines)
    assert len(content.steps) == (1 if "engines" in engines else 3)
    assert run_plan(content, whole, random_inputs(whole, 0)) == {}


def test_its_result_never_overwrites_the_pixels_that_other_blocks_read(libraries):
    whole = inverted_residual([64, 24, 56, 56], 144, 24, residual=True)
    (launch,) = candidates(whole, devices.load_target("h100"), "chain")[1][0].launches
    assert not launch.in_place
    assert nvrtc.compile_kernel(launch.source, "sm_90a").startswith(b"\x7fELF")


def test_the_verifier_keeps_a_later_links_scale_finite():
    """An infinite one would make 0 or 6 of a sum near 0, by the rounding of the tensor before it."""
    data = input_data_for(simplify(inverted_residual([1, 8, 6, 6], 48, 0)))
    assert {name for name in ("x", "scale0", "scale1", "shift1") if not data[name].takes_specials} == {"scale1"}
