"""Every kernel for products and convolutions whose sizes vary, band by band, at sizes that fill a GPU."""

import pytest

from cudnn_compile.passes.bands import bands_of
from cudnn_compile.passes.partition import cuts
from tests.chain_graphs import inverted_residual
from tests.column_sum_graphs import bias_gradient, conv_norm
from tests.expert_graphs import grouped, weight_gradient
from tests.lowering.graphs import filtering, varying
from tests.projection_graphs import gated, qkv
from tests.quantized_graphs import fp8_in_blocks, int4_linear, matmul_fp8
from tests.random_graphs.ranges import settings_to_try
from tests.ranges.checking import faults_of_family, regions_in
from tests.ranges.product_graphs import filter_gradient, normed_linear, routing, rows
from tests.row_sum_graphs import loss
from tests.tensor_core_graphs import biased, siblings

SAME = {"padding": (1, 1)}
TOKENS, IMAGES = rows(1, 3000, 700), rows(1, 40, 24)
BATCH, LENGTH = varying(B=(1, 9, 3), T=(1, 300, 70))
PIXELS = varying(H=(1, 70, 56), W=(1, 90, 56))

# Each with the families that must take it, in some band, on Hopper.
CASES = {
    "rows": ("hopper cluster mma thin gemm", lambda: biased(TOKENS, 1096, 1160)),
    "rows of FLOAT": ("split thin gemm", lambda: biased(TOKENS, 520, 512, io="FLOAT")),
    "columns and batches": ("hopper cluster mma", lambda: biased(LENGTH, LENGTH, 64, batch=(BATCH,))),
    "terms": ("hopper cluster mma", lambda: biased(136, 72, rows(1, 9000, 4000), ("column", "row"))),
    "terms, few rows": ("thin", lambda: biased(2, 128, 8 * TOKENS, ("row", "row"))),
    "terms of FLOAT": ("split", lambda: biased(512, 256, TOKENS, ("column", "row"), io="FLOAT")),
    "prologue": ("thin", lambda: normed_linear(*varying(B=(1, 4, 2), T=(1, 4, 2)), 576, 1536)),
    "siblings": ("hopper cluster mma thin", lambda: siblings(TOKENS, 576, (576, 1), (192, 1), (200, 1))),
    "gate": ("hopper mma thin", lambda: gated(TOKENS, 576, 1536)),
    "projection": ("hopper cluster mma thin", lambda: qkv(BATCH, LENGTH, 9, 3, hidden=576)),
    "FP8 in blocks": ("hopper mma stream", lambda: fp8_in_blocks(TOKENS, 1024, 1152)),
    "FP8 with an AMAX": ("mma", lambda: matmul_fp8(TOKENS, 1024, 1152)),
    "INT4 weights": ("hopper mma stream", lambda: int4_linear(TOKENS, 1096, 2048)),
    "column sums": ("hopper", lambda: bias_gradient(rows(1, 20000, 16000), 128, 256)),
    "row sums": ("hopper", lambda: loss(rows=TOKENS, columns=2051)),
    "gathering experts": ("hopper mma stream", lambda: grouped("GATHER", TOKENS, 8, 256, 384, sides=2)),
    "scattering experts": ("hopper mma stream", lambda: grouped("SCATTER", TOKENS, 40, 256, 384)),
    "experts' gradient": ("hopper mma", lambda: weight_gradient(TOKENS, 8, 256, 384)),
    "routes": ("route", lambda: routing(TOKENS, 6, 40)),
    "3 by 3": ("hopper cluster mma", lambda: filtering("FPROP", [IMAGES, 64, 14, 14], [72, 64, 3, 3], **SAME)),
    "1 by 1, gradient": ("hopper mma", lambda: filtering("DGRAD", [IMAGES, 72, 15, 13], [136, 72, 1, 1])),
    "channels first": (
        "gathered mma",
        lambda: filtering("FPROP", [IMAGES, 64, 14, 14], [72, 64, 3, 3], **SAME, layout="row_major"),
    ),
    "stem": ("narrow", lambda: filtering("FPROP", [IMAGES, 3, 96, 96], [64, 3, 7, 7], padding=(3, 3), stride=2)),
    "depthwise": ("depthwise direct", lambda: filtering("FPROP", [IMAGES, 96, 27, 28], [96, 1, 3, 3], **SAME)),
    "depthwise planes": (
        "depthwise",
        lambda: filtering("DGRAD", [IMAGES, 40, 14, 14], [40, 1, 3, 3], **SAME, layout="row_major"),
    ),
    "chain": ("chain", lambda: inverted_residual([IMAGES, 24, 28, 28], 144, 24, residual=True)),
    "batch norm": ("hopper", lambda: conv_norm(IMAGES, 64, 64, 28)),
    "filter gradient": ("hopper mma", lambda: filter_gradient(IMAGES, 64, 128, (28, 28))),
    "stem's gradient": ("narrow", lambda: filter_gradient(IMAGES, 3, 32, (48, 48))),
    "depthwise gradient": ("depthwise", lambda: filter_gradient(IMAGES, 96, 96, (14, 14), groups=96)),
    "pixels": ("hopper cluster mma gemm", lambda: filtering("FPROP", [2, 64, *PIXELS], [72, 64, 3, 3], **SAME)),
    "pixels, gradient": ("hopper mma", lambda: filtering("DGRAD", [2, 64, *PIXELS], [128, 64, 3, 3], **SAME)),
    "stem, pixels": (
        "narrow",
        lambda: filtering("FPROP", [2, 3, *PIXELS], [64, 3, 7, 7], padding=(3, 3), stride=2),
    ),
    "pixels, depthwise": ("depthwise direct", lambda: filtering("FPROP", [2, 96, *PIXELS], [96, 1, 3, 3], **SAME)),
    "pixels of a filter gradient": ("gathered mma", lambda: filter_gradient(2, 64, 128, PIXELS)),
    "pixels of a stem's gradient": ("narrow", lambda: filter_gradient(2, 3, 32, PIXELS)),
    "pixels of a depthwise gradient": ("depthwise", lambda: filter_gradient(5, 96, 96, PIXELS, groups=96)),
    "audio": ("hopper mma", lambda: filtering("FPROP", [BATCH, 128, LENGTH], [128, 128, 3], **SAME, stride=2)),
    "causal, along tokens": (
        "depthwise",
        lambda: filtering("FPROP", [BATCH, 256, LENGTH], [256, 1, 4], padding=(3, 0), layout="row_major"),
    ),
}


def _regions_by_band(whole):
    """Those of products and routes; and the parts of a gradient of experts, since `hopper` needs valid routes."""
    for band in bands_of(whole):
        for region in regions_in(band, whole):
            parts = [part for cut in cuts(region) for part in cut.parts] if "DOutput" in whole.nodes[0].inputs else []
            yield from ((band, each) for each in (region, *parts) if each.contractions or each.standalone)


@pytest.mark.parametrize("case", CASES)
def test_every_candidate_is_right_in_every_band(case, gpu, pools):
    if gpu.device.capability != 90:
        pytest.skip("needs a Hopper GPU")
    families, make = CASES[case]
    reached, faults = set(), {}
    for band, region in _regions_by_band(make()):
        for family in families.split():
            engines, found = faults_of_family(region, pools, family, settings_to_try(band, seed=0))
            reached |= {family} if engines else set()
            faults |= found
    assert faults == {}
    assert reached == set(families.split())
