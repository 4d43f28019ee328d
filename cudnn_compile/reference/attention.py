"""SDPA."""

from collections.abc import Mapping

import numpy as np

from cudnn_compile.ir import Shape
from cudnn_compile.ops.attention import LENGTHS, Sdpa, half_type
from cudnn_compile.reference.conversion import Array, to_storage
from cudnn_compile.reference.evaluation import Ports, apply, summed_terms


@apply.register
def _attention(op: Sdpa, ports: Ports) -> dict[str, Array]:
    """One head at a time, on the queries and keys in use, so that it holds one matrix of scores."""
    q, k, v = (ports[port] for port in "QKV")
    batches, heads, rows, _ = q.shape
    scale = ports["Attn_scale"].item() if "Attn_scale" in ports else op.attn_scale_value
    bias = np.broadcast_to(ports["Bias"] if "Bias" in ports else ports.compute(0), (*q.shape[:3], k.shape[2]))
    narrow = half_type(ports.inputs) if ports.compute is np.float32 else None
    lengths = [_lengths(ports, port, batches) for port in LENGTHS]
    o = np.zeros((batches, heads, rows, v.shape[3]), ports.compute)
    stats = np.full((batches, heads, rows, 1), -np.inf, ports.compute)
    for batch, head in np.ndindex(batches, heads):
        queries, keys = (int(each[batch]) for each in lengths)
        own_k, own_v = (each[batch, head * each.shape[1] // heads, :keys] for each in (k, v))
        scores = q[batch, head, :queries] @ own_k.T * scale + bias[batch, head, :queries, :keys]
        if op.right_bound is not None:
            shift = keys - queries if op.is_bottom_right else 0
            diagonal = min(op.right_bound + shift, keys)
            scores = np.where(np.tri(queries, keys, diagonal, bool), scores, -np.inf)
        row_max = scores.max(axis=1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - np.where(row_max == -np.inf, 0, row_max))
        row_sum = weights.sum(axis=1, keepdims=True)
        if narrow:
            weights = to_storage(weights, narrow).astype(ports.compute)
        o[batch, head, :queries] = np.where(row_sum == 0, 0, weights @ own_v / row_sum)
        stats[batch, head, :queries] = row_max + np.log(row_sum)
    return {"O": o, "Stats": stats}


def _lengths(ports: Ports, port: str, batches: int) -> Array:
    most = ports.stored[LENGTHS[port]].shape[2]
    return np.broadcast_to(np.clip(np.ravel(ports.stored.get(port, most)), 0, most), batches)


@summed_terms.register
def _terms(op: Sdpa, dims: Mapping[str, Shape]) -> int:
    """The keys, plus the scores' share: a score's error, tens of roundoffs, is a relative one in the result."""
    return dims["K"][2] + 16 * dims["K"][3]
