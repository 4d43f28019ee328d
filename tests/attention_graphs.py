"""Attention graphs, and inputs that try their edges."""

import numpy as np

from tests.lowering.graphs import graph
from tests.random_graphs import random_inputs

TOP_LEFT = {"right_bound": 0, "diagonal_alignment": "TOP_LEFT"}
BOTTOM_RIGHT = {"right_bound": 0, "diagonal_alignment": "BOTTOM_RIGHT"}
BOTH_LENGTHS = ("SEQ_LEN_Q", "SEQ_LEN_KV")


def attention(queries, keys, *ports, batch=2, heads=(4, 2), size=64, io="BFLOAT16", tensors=None, **attributes):
    """`ports` are the optional ones to connect. Each tensor has its port's name."""
    dims = {
        "Q": [batch, heads[0], queries, size],
        **dict.fromkeys("KV", (batch, heads[1], keys, size)),
        "Bias": [1, heads[0], queries, keys],
        "Attn_scale": {"is_pass_by_value": True},
        **dict.fromkeys(BOTH_LENGTHS, (batch, 1, 1, 1)),
    }
    inputs = {port: port for port in dims if port in ("Q", "K", "V", *ports)}
    outputs = {port: port for port in ("O", "Stats") if port in ("O", *ports)}
    scale = {} if "Attn_scale" in ports else {"attn_scale_value": size**-0.5}
    node = {"tag": "SDPA", "inputs": inputs, "outputs": outputs, **scale, **attributes}
    return graph({port: dims[port] for port in inputs} | (tensors or {}), node, outputs=outputs, io=io)


def edge_inputs(whole, seed=0):
    """The batches have, in turn: short lengths, no keys, lengths past the end, and fewer keys than queries. NaN fills
    Q, K and V past the lengths, and Bias hides one whole row."""
    inputs = random_inputs(whole, seed)
    (batches, _, queries, _), keys = whole.tensors["Q"].dim, whole.tensors["K"].dim[2]
    cases = {
        "SEQ_LEN_Q": ([queries - queries // 3, queries, queries + 5, queries], "Q"),
        "SEQ_LEN_KV": ([keys * 2 // 3 + 1, 0, keys + 5, min(keys, queries // 2 + 1)], "KV"),
    }
    for port, (lengths, padded) in cases.items():
        if port in inputs:
            inputs[port] = np.resize(np.int32(lengths), inputs[port].shape)
            for batch, name in np.ndindex(batches, len(padded)):
                inputs[padded[name]][batch, :, inputs[port].flat[batch] :] = np.nan
    if "Bias" in inputs:
        inputs["Bias"][..., 0, :] = inputs["Bias"][..., 1::3] = -np.inf
    return inputs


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
