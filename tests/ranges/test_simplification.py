"""Each band's simplified graph against the file with fixed sizes. The verifier trusts the first, so it cannot tell."""

import itertools

import numpy as np
import pytest

from cudnn_compile import reference, sizes, spec
from cudnn_compile.passes.bands import bands_of
from cudnn_compile.passes.simplify import simplify
from tests.lowering.graphs import pointwise
from tests.random_graphs import random_inputs
from tests.ranges.graphs import node, ranged

DECODING = {"T": (1, 1, 5), "PAST": (0, 2, 5)}


def tokens(x, y, start, stop):
    return node("SLICE", x, y, slices=[[0, 1], [0, 2], [start, stop], [0, 8]])


def attention(keys, y, **attributes):
    ports = {"inputs": {"Q": "q", "K": keys, "V": keys}, "outputs": {"O": y}}
    mask = {"causal_mask": True, "diagonal_alignment": "BOTTOM_RIGHT"}
    return {"tag": "SDPA", "attn_scale_value": 0.3, **ports, **mask, **attributes}


def cache_of_fixed_capacity():
    tensors = {"q": [1, 2, "T", 8], "cache": [1, 2, 7, 8], "mask": ["PAST + T"], "past": {"value": "PAST"}}
    return ranged(
        DECODING,
        tensors,
        node("SLICE", "mask", "newest", slices=[["PAST", "PAST + T"]]),
        pointwise("GEN_INDEX", ["newest"], "index"),
        pointwise("ADD", ["index", "past"], "positions"),
        node("SCATTER", {"X": "cache", "INDEX": "positions", "UPDATES": "q"}, "updated", axis=2),
        tokens("updated", "filled", 0, "PAST + T"),
        attention("filled", "y"),
        requires=["PAST + T <= 7"],
    )


def last_token_in_a_window():
    return ranged(
        DECODING,
        {"q": [1, 2, "T", 8], "cache": [1, 2, "PAST + 1", 8]},
        node("CONCATENATE", ["cache", "q"], "keys", axis=2),
        attention("keys", "attended", left_bound=3),
        tokens("attended", "y", "T - 1", "T"),
    )


def masked_and_cropped():
    return ranged(
        DECODING,
        {"x": ["T", 4], "old": ["PAST + 1", 4], "past": {"value": "PAST"}, "fill": {"value": "1 / T"}},
        node("CONCATENATE", ["old", "x"], "joined", axis=0),
        node("PAD", "joined", "padded", pre_padding=["T - 2", 0], post_padding=["7 - PAST - T", 0]),
        {**pointwise("GEN_INDEX", ["padded"], "index"), "axis": 0},
        pointwise("CMP_LE", ["index", "past"], "is_old"),
        pointwise("BINARY_SELECT", ["padded", "fill", "is_old"], "masked"),
        node("SOFTMAX", "masked", axis=0),
    )


def last_rows_of_a_flat_product():
    return ranged(
        {"B": (1, 2, 3), "T": (1, 3, 9)},
        {"x": ["B", "T", 4], "w": [4, 6]},
        node("RESHAPE", "x", "rows", dim=["B * T", 4]),
        {"tag": "MATMUL", "inputs": {"A": "rows", "B": "w"}, "outputs": {"C": "product"}},
        node("RESHAPE", "product", "sequences", dim=["B", -1, 6]),
        node("SLICE", "sequences", slices=[[0, "B"], ["(T - 1) // 4 * 4", "T"], [0, 6]]),
    )


@pytest.mark.parametrize(
    "graph_of", [cache_of_fixed_capacity, last_token_in_a_window, masked_and_cropped, last_rows_of_a_flat_product]
)
def test_a_simplified_band_computes_what_the_fixed_graph_does_at_every_setting(graph_of):
    file = spec.GraphFile(graph_of() | {"io_data_type": "FLOAT"})
    graph = file.resolve()
    values = itertools.product(*(range(low, high + 1) for low, high in file.ranges.values()))
    settings = [dict(zip(file.ranges, each, strict=True)) for each in values]
    for band in bands_of(graph):
        simplified = simplify(sizes.in_band(graph, band))
        for setting in filter(band.__contains__, settings):
            fixed = file.resolve(setting, fixed=True)
            inputs = random_inputs(fixed, 0)
            expected, found = (reference.evaluate(each, inputs)["y"] for each in (fixed, simplified.at(setting)))
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, err_msg=str(setting), strict=True)
