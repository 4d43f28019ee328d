"""Attention graphs, and inputs that try their edges."""

import numpy as np

from cudnn_compile import reference, spec
from cudnn_compile.backends.cudnn.lowering import with_fixed_sizes
from cudnn_compile.ir import packed_strides
from cudnn_compile.ops.attention_drafts import Draft
from cudnn_compile.ops.attention_extents import LENGTH_PORTS, PAGE_TABLES, SIDES
from cudnn_compile.passes.partition import cuts
from cudnn_compile.passes.simplify import simplify
from cudnn_compile.rounding import ceil_div
from tests.lowering.graphs import graph, varying
from tests.random_graphs import random_inputs
from tests.random_graphs.campaign import run_plan

TOP_LEFT = {"right_bound": 0, "diagonal_alignment": "TOP_LEFT"}
BOTTOM_RIGHT = {"right_bound": 0, "diagonal_alignment": "BOTTOM_RIGHT"}
BOTH_LENGTHS = ("SEQ_LEN_Q", "SEQ_LEN_KV")
BOTH_OFFSETS = ("CU_SEQ_LEN_Q", "CU_SEQ_LEN_KV")
PAGES = tuple(PAGE_TABLES.values())
STREAM = ("Seed", "Offset")
FP8_SCALES = ("Descale_Q", "Descale_K", "Descale_V", "Descale_S", "Scale_S", "Scale_O")
_OUTPUTS = ("Stats", "Max", "Sum_exp", "RNG_DUMP", "Amax_S", "Amax_O", "dBias", "DSINK_TOKEN")


def by_token(dim):
    return {"dim": dim, "stride": list(packed_strides(dim, (0, 2, 1, 3)))}


def _tensors(queries, keys, ports, batch, heads, size, page, packed_rows):
    """By default, packed sequences are three quarters as long as they may be, on average."""

    def rows(port, count, length, width=size):
        offsets = next(side.offsets for side in SIDES if port in side.tensors)
        if PAGE_TABLES.get(port) in ports:
            return [batch * ceil_div(length, page) + 1, count, page, width]
        if offsets in ports:
            return by_token([1, count, packed_rows or batch * length * 3 // 4, width])
        return [batch, count, length, width]

    return {
        **{port: rows(port, heads[0], queries) for port in ("Q", "O", "dO")},
        **{port: rows(port, heads[1], keys) for port in "KV"},
        "Stats": rows("Stats", heads[0], queries, 1),
        "Bias": [1, heads[0], queries, keys],
        "Dropout_mask": [batch, heads[0], queries, keys],
        "Dropout_scale": {"value": 1.25},
        "Attn_scale": {"is_pass_by_value": True},
        "SINK_TOKEN": [1, heads[0], 1, 1],
        **dict.fromkeys(BOTH_LENGTHS, (batch, 1, 1, 1)),
        **dict.fromkeys(BOTH_OFFSETS, (batch + 1, 1, 1, 1)),
        **dict.fromkeys(PAGES, (batch, 1, ceil_div(keys, page), 1)),
        **dict.fromkeys((*STREAM, *FP8_SCALES), (1, 1, 1, 1)),
    }


def attention(
    queries,
    keys,
    *ports,
    tag="SDPA",
    batch=2,
    heads=(4, 2),
    size=64,
    page=16,
    packed_rows=None,
    io="BFLOAT16",
    tensors=None,
    **attributes,
):
    """`ports` are the optional ones to connect. Each tensor has its port's name. Sizes may be `varying`."""
    dims, is_backward = _tensors(queries, keys, ports, batch, heads, size, page, packed_rows), tag == "SDPA_BWD"
    inputs = ["Q", "K", "V", *(("O", "dO", "Stats") if is_backward else ()), *(p for p in ports if p not in _OUTPUTS)]
    outputs = [*(("dQ", "dK", "dV") if is_backward else "O"), *(port for port in ports if port in _OUTPUTS)]
    defaults = {} if "Attn_scale" in ports else {"attn_scale_value": size**-0.5}
    limits = zip(BOTH_OFFSETS, ("max_seq_len_q", "max_seq_len_kv"), (queries, keys), strict=True)
    defaults |= {key: most for port, key, most in limits if port in ports}
    wiring = {"inputs": {port: port for port in inputs}, "outputs": {port: port for port in outputs}}
    node = {"tag": tag, **wiring, **defaults, **attributes}
    return graph({port: dims[port] for port in inputs} | (tensors or {}), node, outputs=outputs, io=io)


def gradient(queries, keys, *ports, **settings):
    return attention(queries, keys, *ports, tag="SDPA_BWD", **settings)


def fp8_attention(queries, keys, *ports, io="FP8_E4M3", **settings):
    return attention(queries, keys, *FP8_SCALES, *ports, tag="SDPA_FP8_FWD", io=io, **settings)


def _edge_lengths(extents, side):
    """The batches have, in turn: short lengths, no keys, lengths past the end, and fewer keys than queries."""
    _, _, queries, keys = extents.scores
    if side is SIDES[0]:
        return np.resize([queries - queries // 3, queries, queries + 5, queries], extents.batches)
    return np.resize([keys * 2 // 3 + 1, 0, keys + 5, min(keys, queries // 2 + 1)], extents.batches)


def _rows_in_use(inputs, extents, side):
    """Sets the lengths or the offsets of one side. Returns which rows of each batch are in use."""
    extent, lengths = extents.of(side), _edge_lengths(extents, side)
    if side.lengths in inputs:
        inputs[side.lengths] = np.resize(np.int32(lengths), inputs[side.lengths].shape)
        lengths = np.resize(inputs[side.lengths], extents.batches)
    elif side.offsets not in inputs:
        lengths = np.full(extents.batches, extent.longest)
    if side.offsets in inputs:  # the first rows belong to no sequence
        offsets = np.minimum(np.cumsum([2, *lengths]), (extent.packed_rows or 2**30) - 1)
        inputs[side.offsets], lengths = np.int32(offsets).reshape(inputs[side.offsets].shape), np.diff(offsets)
    lengths = np.minimum(lengths, extent.longest)[:, None]
    if not extent.is_packed:
        return np.arange(extent.longest) < lengths
    within = np.arange(extent.packed_rows) - offsets[:-1, None]
    return ((within >= 0) & (within < lengths)).any(axis=0, keepdims=True)


def _pages_in_use(inputs, port, used, rng):
    """Shuffles a cache's pages, and gives those out of use wild numbers. Returns which rows of each are in use."""
    table, (pages, _, size, _) = inputs[PAGE_TABLES[port]], inputs[port].shape
    entries = rng.permutation(pages)[: table.size].reshape(len(table), -1)
    by_page = np.pad(used, ((0, 0), (0, entries.shape[1] * size - used.shape[1]))).reshape(*entries.shape, size)
    table[...] = np.where(by_page.any(axis=2), entries, rng.choice([-1, 2**30], entries.shape)).reshape(table.shape)
    in_use = np.zeros((pages, size), bool)
    in_use[entries] = by_page
    return in_use


def _forward_results(whole, inputs):
    """The O and Stats that go with a gradient's other inputs."""
    node = whole.contraction
    ports = {port: name for port, name in node.inputs.items() if port not in ("O", "dO", "Stats")}
    tensors = spec.to_document(whole)["tensors"]
    (entry,) = spec.to_document(whole)["nodes"]
    entry |= {"tag": "SDPA", "inputs": ports, "outputs": {"O": "O", "Stats": "Stats"}}
    entry.pop("is_deterministic_algorithm", None)
    forward = graph({name: tensors[name] for name in (*ports, "O", "Stats")}, entry, outputs=["O", "Stats"])
    results = reference.evaluate(forward, inputs, rounded=True)
    return {name: reference.to_storage(values, whole.tensors[name].dtype) for name, values in results.items()}


def edge_inputs(whole, seed=0, filler=np.nan):
    """Lengths as `_edge_lengths` gives them. `filler` is in every row out of use, and Bias hides one whole row."""
    inputs, node, rng = random_inputs(whole, seed), whole.contraction, np.random.default_rng(seed)
    extents = node.op.extents(whole.dims_at(node))
    in_use = {}
    for side in SIDES:
        used = _rows_in_use(inputs, extents, side)
        for port in (port for port in side.tensors if port in inputs):
            in_use[port] = _pages_in_use(inputs, port, used, rng) if PAGE_TABLES.get(port) in inputs else used
    if "Bias" in inputs and inputs["Bias"].ndim > 1 and min(inputs["Bias"].shape[-2:]) > 1:
        inputs["Bias"][..., 0, :] = inputs["Bias"][..., 1::3] = -np.inf
    if "dO" in inputs:
        inputs |= _forward_results(whole, inputs)
    for port, used in in_use.items():
        inputs[port].swapaxes(1, 2)[~used] = filler
    return inputs


def faults_at_the_edges(content, whole):
    """What the plan gets wrong on `edge_inputs`. After a NaN a draft is computed again, which hides its faults."""
    fillers = [np.nan] if LENGTH_PORTS.isdisjoint(whole.contraction.inputs) else [np.nan, -3]
    faults = {filler: run_plan(content, whole, edge_inputs(whole, filler=filler)) for filler in fillers}
    return {filler: found for filler, found in faults.items() if found}


# The forms that cuDNN's engines take.
FUSED = {
    "unmasked": lambda: attention(200, 328, io="HALF"),
    "unmasked with statistics and a host scale": lambda: attention(128, 256, "Stats", "Attn_scale"),
    "causal": lambda: attention(512, 512, "Stats", size=128, **TOP_LEFT),
    "causal, tokens outermost": lambda: attention(
        300,
        300,
        batch=1,
        heads=(4, 4),
        tensors={port: {"dim": [1, 4, 300, 64], "stride": [0, 64, 768, 1]} for port in "QKV"},
        **TOP_LEFT,
    ),
    "bottom right": lambda: attention(128, 384, **BOTTOM_RIGHT),
    "a band": lambda: attention(128, 256, right_bound=5, diagonal_alignment="TOP_LEFT"),
    "bias": lambda: attention(128, 256, "Bias"),
    "a HALF bias and statistics": lambda: attention(128, 256, "Bias", "Stats", io="HALF"),
    "lengths": lambda: attention(128, 384, *BOTH_LENGTHS, "Stats", batch=4),
    "lengths, bottom right": lambda: attention(128, 384, "SEQ_LEN_KV", batch=4, **BOTTOM_RIGHT),
    "lengths, top left and bias": lambda: attention(128, 384, *BOTH_LENGTHS, "Bias", batch=4, **TOP_LEFT),
    "decode": lambda: attention(1, 512, "SEQ_LEN_KV", batch=4, size=128),
}
FUSED_FEATURES = {
    "window": lambda: attention(256, 256, "Stats", left_bound=70, **TOP_LEFT),
    "window, bottom right": lambda: attention(128, 384, left_bound=70, **BOTTOM_RIGHT),
    "window, pages": lambda: attention(128, 384, "SEQ_LEN_KV", *PAGES, batch=4, left_bound=70, **BOTTOM_RIGHT),
    "pages": lambda: attention(1, 384, "SEQ_LEN_KV", *PAGES, batch=4),
    "packed": lambda: attention(128, 192, *BOTH_OFFSETS, "Stats", batch=4),
    "packed, causal": lambda: attention(192, 192, *BOTH_OFFSETS, "Stats", batch=4, **TOP_LEFT),
    "packed queries, pages": lambda: attention(128, 384, "CU_SEQ_LEN_Q", "SEQ_LEN_KV", *PAGES, batch=4, **BOTTOM_RIGHT),
    "more packed queries than keys": lambda: attention(
        128, 128, "CU_SEQ_LEN_Q", "SEQ_LEN_KV", *PAGES, batch=4, max_seq_len_q=384, left_bound=70, **BOTTOM_RIGHT
    ),
    "ALiBi": lambda: attention(256, 256, "Stats", heads=(6, 2), alibi_mask=True, **TOP_LEFT),
    "sinks": lambda: attention(256, 256, "SINK_TOKEN", "Stats", left_bound=128, **TOP_LEFT),
    "softcap": lambda: attention(256, 256, softcap=30.0, **TOP_LEFT),
    "dropout mask": lambda: attention(128, 256, "Dropout_mask", "Dropout_scale"),
    "a BFLOAT16 bias and statistics": lambda: attention(128, 256, "Bias", "Stats"),
    "FP8": lambda: fp8_attention(256, 256, "Stats", "Amax_O", size=128, **TOP_LEFT),
    "FP8, Amax_S": lambda: fp8_attention(256, 256, "Amax_S", "Amax_O", size=128),
    "FP8, bare": lambda: attention(256, 256, tag="SDPA_FP8_FWD", io="FP8_E4M3", size=128),
    "FP8, lengths": lambda: fp8_attention(256, 256, *BOTH_LENGTHS, batch=4, size=128, **TOP_LEFT),
    "gradient": lambda: gradient(200, 328, heads=(4, 4), io="HALF"),
    "gradient, causal": lambda: gradient(256, 256, size=128, **TOP_LEFT),
    "gradient, window": lambda: gradient(128, 384, left_bound=70, **BOTTOM_RIGHT),
    "gradient, lengths": lambda: gradient(128, 384, *BOTH_LENGTHS, batch=4, **BOTTOM_RIGHT),
    "gradient, packed": lambda: gradient(192, 192, *BOTH_OFFSETS, batch=4, **TOP_LEFT),
    "gradient, bias": lambda: gradient(128, 256, "Bias"),
    "gradient, ALiBi": lambda: gradient(256, 256, alibi_mask=True, **TOP_LEFT),
    "gradient, sinks": lambda: gradient(256, 256, "SINK_TOKEN", "DSINK_TOKEN", **TOP_LEFT),
    "gradient, softcap": lambda: gradient(256, 256, softcap=30.0, **TOP_LEFT),
    "gradient, dropout mask": lambda: gradient(128, 256, "Dropout_mask", "Dropout_scale"),
}


def prefill(most, *ports, **settings):
    """A decoder's: a varying number of queries, token by token, after a cache of a fixed length."""
    (tokens,) = varying(T=(2, most, most // 2))
    rows = dict.fromkeys("QO", by_token([1, 4, tokens, 64]))
    return attention(tokens, most, *BOTH_LENGTHS, *ports, batch=1, tensors=rows, **BOTTOM_RIGHT | settings)


def encoder(most, *ports, make=attention, size=64, **settings):
    """A varying batch of sequences of a varying length, token by token. Any Bias hides keys."""
    batch, tokens = varying(B=(1, 3, 2), T=(1, most, most // 2))
    rows = ("Q", "K", "V", "O", *(("dO",) if make is gradient else ()))
    tensors = dict.fromkeys(rows, by_token([batch, 2, tokens, size]))
    tensors |= {"Bias": [batch, 1, 1, tokens]} if "Bias" in ports else {}
    return make(tokens, tokens, *ports, batch=batch, heads=(2, 2), size=size, tensors=tensors, **settings)


def head_by_head(most, *ports, **settings):
    """The strides of its heads vary too, so cuDNN needs copies."""
    tokens, cache = varying(T=(1, most // 2, 9), CACHE=(1, most, most // 2))
    return attention(tokens, cache, *ports, **BOTTOM_RIGHT | settings)


def serving(most, **settings):
    """Varying numbers of packed queries, of requests and of pages."""
    batch, tokens, pages = varying(B=(1, 3, 2), T=(1, most, most // 2), N=(1, most // 16, 2))
    ports = "CU_SEQ_LEN_Q", "SEQ_LEN_KV", *PAGES
    return attention(tokens, 16 * pages, *ports, batch=batch, packed_rows=tokens, **BOTTOM_RIGHT | settings)


# Forms with ranges that cuDNN's engines take, each for a given largest length.
FUSED_RANGES = {
    "prefill": prefill,
    "encoder": lambda most: encoder(most, "Bias"),
    "head by head": lambda most: head_by_head(most, "Stats"),
    "serving": serving,
    "gradient": lambda most: encoder(most, make=gradient, **TOP_LEFT),
}


def drafts_of(whole):
    """The draft of each cut that has one, with the fixed sizes that cuDNN is built for."""
    drafts = (part for cut in cuts(simplify(whole)) for part in cut.parts if isinstance(part.nodes[0].op, Draft))
    return [with_fixed_sizes(each.nodes[0].op, each.nodes[0], each) if each.band else each for each in drafts]


def cudnn_part(whole):
    """The region that cuDNN is offered: the whole, or the first draft in it."""
    return next(iter(drafts_of(whole)), simplify(whole))
