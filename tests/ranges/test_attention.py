"""Attention kernels that read the batch and the numbers of queries and keys at run time."""

import pytest

from cudnn_compile import GraphError, sizes
from cudnn_compile.passes.simplify import simplify
from cudnn_compile.sizes.samples import distinct, edges, odd_setting
from cudnn_compile.verify.preparation import prepare_verification
from tests.attention_graphs import (
    BOTH_OFFSETS,
    BOTTOM_RIGHT,
    PAGES,
    STREAM,
    TOP_LEFT,
    attention,
    fp8_attention,
    gradient,
)
from tests.lowering.graphs import graph, varying
from tests.ranges.checking import faults_of_family, regions_in

SMALL = {"heads": (2, 1), "size": 16}
DROPS = {"dropout_probability": 0.25}


def self_attention(*ports, make=attention, **settings):
    batch, tokens = varying(B=(1, 2, 2), T=(1, 70, 66))
    return make(tokens, tokens, *ports, batch=batch, **SMALL | settings)


def after_a_cache(*ports, make=attention, **settings):
    tokens, cache = varying(T=(1, 11, 2), CACHE=(1, 300, 100))
    return make(tokens, cache, *ports, batch=1, **SMALL | BOTTOM_RIGHT | settings)


def packed(*ports, make=attention, **settings):
    """At some settings the rows limit a sequence's length, and at others `max_seq_len_q` does."""
    batch, rows = varying(B=(1, 3, 2), T=(1, 100, 90))
    return make(48, 48, *BOTH_OFFSETS, *ports, batch=batch, packed_rows=rows, **SMALL | TOP_LEFT | settings)


def paged(*ports, **settings):
    batch, pages = varying(B=(1, 3, 2), N=(1, 20, 5))
    return attention(1, 16 * pages, "SEQ_LEN_KV", *PAGES, *ports, batch=batch, **SMALL | settings)


KERNELS = {
    "plain, gradient": lambda: packed("SINK_TOKEN", "DSINK_TOKEN", make=gradient, io="FLOAT", size=5),
    "flash, packed": lambda: packed(*STREAM, "SEQ_LEN_KV", left_bound=40, **DROPS),
    "flash, gradient": lambda: self_attention("Bias", "dBias", make=gradient, **TOP_LEFT),
    "decode, FP8": lambda: after_a_cache("Amax_O", make=fp8_attention),
    "decode, pages": lambda: paged("Stats"),
    "short": lambda: self_attention("Bias"),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_is_right_at_the_edges_of_its_band_and_at_odd_sizes(name, pools):
    whole = KERNELS[name]()
    (region,) = regions_in(whole.band, whole)
    settings = [*distinct(edges(whole.band)), odd_setting(whole.band)]
    engines, faults = faults_of_family(region, pools, name.split(",")[0], settings, chosen=slice(1))
    assert engines
    assert faults == {}


def test_a_bound_stays_if_it_hides_a_key_at_any_setting():
    whole = after_a_cache(left_bound=200)
    (region,) = regions_in(whole.band, whole)
    assert (region.contraction.op.left_bound, region.contraction.op.right_bound) == (200, 0)
    one_query = sizes.Band((sizes.Range("T", 1, 1, 1), sizes.Range("CACHE", 1, 200, 100)))
    (region,) = regions_in(one_query, whole)
    assert not region.contraction.op.has_diagonal


def test_a_batch_that_would_change_the_layout_cannot_vary():
    (batch,) = varying(B=(1, 4, 2))
    with pytest.raises(GraphError, match="packed at a batch of 1"):
        attention(8, 8, "CU_SEQ_LEN_Q", batch=batch, max_seq_len_q=None, tensors={"Q": [batch, 4, 8, 64]})


def test_the_scores_need_one_expression_for_their_dims():
    with pytest.raises(GraphError, match="no one expression"):
        packed(*STREAM, "RNG_DUMP", **DROPS)


def test_a_gradient_over_one_key_is_not_blamed_for_its_rounding():
    def unjudged(keys):
        shapes = {"q": [1, 1, 3, 8], "k": [1, 1, keys, 8], "v": [1, 1, keys, 8], "dy": [1, 1, 3, 8]}
        common = {"attn_scale_value": 0.5, "inputs": {"Q": "q", "K": "k", "V": "v"}}
        forward = {"tag": "SDPA", **common, "outputs": {"O": "o", "Stats": "stats"}}
        backward = {"tag": "SDPA_BWD", **common, "outputs": {port: port for port in ("dQ", "dK", "dV")}}
        backward["inputs"] = {**common["inputs"], "O": "o", "dO": "dy", "Stats": "stats"}
        whole = simplify(graph(shapes, forward, backward, outputs=["dQ", "dK", "dV"], io="HALF"))
        tolerances = prepare_verification(whole, lambda *_: (None, None, b"")).tolerances
        return [name for name, each in tolerances.items() if each.follows_a_choice]

    assert (unjudged(1), unjudged(2)) == (["dQ", "dK"], [])
