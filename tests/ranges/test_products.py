"""Products, convolutions and grouped products whose sizes vary. Without a GPU, Hopper's kernels are emulated too."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cudnn_compile import GraphError, devices, sizes
from cudnn_compile.backends.generated.families import FAMILIES
from cudnn_compile.backends.generated.gemm.estimates import band_average
from cudnn_compile.backends.generated.gemm.scheduler import usable_slices
from cudnn_compile.backends.generated.proposals import proposals
from cudnn_compile.passes.partition import partition
from cudnn_compile.passes.placement import place_views
from cudnn_compile.passes.simplify import simplify
from cudnn_compile.rounding import ceil_div
from cudnn_compile.sizes.samples import corners, distinct, edges, odd_setting
from tests.chain_graphs import inverted_residual
from tests.column_sum_graphs import conv_norm
from tests.expert_graphs import dequantize, grouped, weight_gradient
from tests.lowering.graphs import filtering, graph, varying
from tests.projection_graphs import qkv
from tests.quantized_graphs import fp8_in_blocks, int4_linear, matmul_fp8
from tests.ranges.checking import faults_of_family, regions_in
from tests.ranges.product_graphs import filter_gradient, normed_linear, routing, rows
from tests.tensor_core_graphs import FP8, biased

H100 = devices.load_target("h100")
SAME = {"padding": (1, 1)}
PIXELS = varying(H=(1, 9, 8), W=(1, 11, 8))


def every_axis():
    batch, m, n, k = varying(B=(1, 2, 2), M=(1, 20, 5), N=(1, 20, 9), K=(1, 70, 9))
    return biased(m, n, k, batch=(batch,))


# Each with its family, and a part of the engine's name.
KERNELS = {
    "every axis": ("plain", "", every_axis),
    "every axis, in chunks": ("mma", "", every_axis),
    "slices of a K that varies": ("hopper", "slices", lambda: biased(9, 16, rows(130, 1100, 1050))),
    "blocks with no tile": ("hopper", "", lambda: biased(rows(1, 200, 150), 136, 64)),
    "a short A": ("cluster", "", lambda: biased(rows(1, 21, 9), 24, 136)),
    "few rows, and a prologue": ("thin", "", lambda: normed_linear(*varying(B=(1, 2, 2), T=(1, 5, 2)), 64, 24)),
    "warps past the end of K": ("thin", "at once", lambda: biased(3, 16, 128 * rows(1, 3, 3))),
    "INT4 weights": ("stream", "", lambda: int4_linear(rows(1, 11, 3), 24, 128)),
    "experts": ("hopper", "", lambda: grouped("GATHER", rows(1, 9, 4), 3, 64, 32)),
    "routes": ("route", "", lambda: routing(rows(1, 150, 9), 2, 3)),
    "patches": ("hopper", "", lambda: filtering("FPROP", [1, 64, *PIXELS], [8, 64, 3, 3], **SAME)),
    "few channels": ("narrow", "", lambda: filtering("FPROP", [rows(1, 15, 4), 3, 4, 4], [8, 3, 3, 3], **SAME)),
    "a causal filter along tokens": (
        "depthwise",
        "strips",
        lambda: filtering("FPROP", [2, 8, rows(1, 30, 9)], [8, 1, 4], padding=(3, 0)),
    ),
    "slices with no pixels": ("narrow", "", lambda: filter_gradient(rows(1, 5, 4), 3, 16, (4, 4))),
}


@pytest.mark.parametrize("case", KERNELS)
def test_a_kernel_is_right_at_the_edges_of_its_ranges(case, pools):
    family, note, make = KERNELS[case]
    whole = make()
    (region,) = regions_in(whole.band, whole)
    tried = distinct([*edges(whole.band), odd_setting(whole.band)])
    engines, faults = faults_of_family(region, pools, family, tried, slice(1), named=note)
    assert engines
    assert faults == {}


def _nodes_and_families(region):
    return [node.name for node in region.nodes], {each.family for each in proposals(region, H100, FAMILIES)}


LAYERS = {
    "projection, from one token": lambda: qkv(*varying(B=(1, 4, 2), T=(1, 4, 2)), normed=True),
    "FP8 in blocks": lambda: fp8_in_blocks(rows(129, 1024, 400), 512, 512),
    "FP8 with an AMAX": lambda: matmul_fp8(rows(129, 1024, 400), 512, 512),
    "FLOAT, along K": lambda: biased(512, 512, rows(129, 1024, 400), io="FLOAT"),
    "experts' gradient": lambda: weight_gradient(rows(129, 1024, 400), 4, 128, 128),
    "batch norm": lambda: conv_norm(rows(17, 128, 32), 64, 64, 28),
    "a stem on images of any size": lambda: filtering("FPROP", [2, 3, *PIXELS], [16, 3, 3, 3], **SAME, stride=2),
    "depthwise gradient": lambda: filter_gradient(rows(2, 40, 8), 32, 32, (7, 7), groups=32),
    "chain": lambda: inverted_residual([rows(2, 16, 5), 16, 4, 4], 32, 16),
}


@pytest.mark.parametrize("case", LAYERS)
def test_a_band_has_the_fusions_and_families_of_its_typical_size(case):
    whole = LAYERS[case]()
    fixed = partition(place_views(simplify(whole.typical)))
    expected = [_nodes_and_families(region) for region in fixed if region.contractions]
    assert expected
    assert [_nodes_and_families(region) for region in regions_in(whole.band, whole) if region.contractions] == expected


@st.composite
def _ranges(draw, most):
    low, typical, high = sorted(draw(st.lists(st.integers(1, most), min_size=3, max_size=3)))
    return low, high + 1, typical


@settings(max_examples=5)
@given(_ranges(9), _ranges(3000), _ranges(3000), _ranges(9000), st.sampled_from(["row", "column"]))
def test_every_launch_of_a_product_is_valid_at_the_corners(batch, m, n, k, layout):
    batch, m, n, k = varying(B=batch, M=m, N=n, K=k)
    whole = biased(m, n, k, ("row", layout), batch=(batch,))
    (region,) = regions_in(whole.band, whole)
    found = proposals(region, H100, FAMILIES)
    assert {"plain", "hopper", "mma"} <= {each.family for each in found}
    for launch in (launch for each in found for launch in each.schedule.launches):
        assert not sizes.varies(launch.block, launch.shared_bytes, *(n for _, each in launch.maps for n in each.box))
        for setting in corners(whole.band):
            grid, maps = sizes.at((launch.grid, launch.maps), setting)
            assert grid > 0
            assert all(min(each.dim) > 0 and sizes.gcd(*each.byte_strides) % 16 == 0 for _, each in maps)


@given(_ranges(500), st.integers(1, 200))
def test_there_are_never_more_slices_than_steps(steps, wanted):
    assert 1 <= usable_slices(rows(*steps), wanted) <= min(wanted, steps[0])


def test_an_estimate_looks_past_the_typical_size():
    def waves(tiles):
        return ceil_div(tiles, 132)

    assert band_average(waves, 132) == 1
    assert 2 < band_average(waves, rows(129, 1024, 132)) < 4


def test_an_axis_whose_last_block_may_be_short_cannot_vary():
    def scaled(length, blocks):
        tensors = {"y_values": {"dim": [2, length], "data_type": FP8}, "y_scale": [2, blocks]}
        return graph(tensors, dequantize("y", 1, 32))

    count = rows(1, 100, 40)
    assert scaled(32 * count, count).band
    with pytest.raises(GraphError, match="an axis whose last block may be short cannot vary"):
        scaled(count, ceil_div(count, 32))
