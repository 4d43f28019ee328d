"""GATHER, SCATTER, PAD, TOP_K and SCAN in PyTorch.

Its calls fault on an index out of range, and leave repeats and ties open. So each node has a second form, which first
settles those as the graph format does. That one is for checking; the peers are timed on the bare calls.
"""

from collections.abc import Mapping
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.pytorch_ops import Function, Ports, translate, translate_for_timing
from cudnn_compile.ir import Shape
from cudnn_compile.ops.indexing import AlongAxis, Gather, Pad, Scatter
from cudnn_compile.ops.scan import Scan
from cudnn_compile.ops.top_k import TopK


def _grouped(op: AlongAxis, values: Tensor, dim: Shape) -> Tensor:
    """As [batches, axes before, picked axes, axes after], given X's dims."""
    return values.reshape(prod(dim[: op.batch_dims]), prod(dim[op.batch_dims : op.axis]), -1, prod(dim[op.axis + 1 :]))


def _slots(op: AlongAxis, index: Tensor, dim: Shape) -> Tensor:
    """The indices as [batches, 1, indices, 1], counted from the start. One out of range names a spare slice."""
    count = dim[op.axis]
    index = index.clamp(-count - 1, count).long().reshape(prod(dim[: op.batch_dims]), 1, -1, 1)
    return torch.where((index >= -count) & (index < count), index % count, count)


def _spread(slots: Tensor, grouped: Tensor) -> Tensor:
    return slots.expand(-1, grouped.shape[1], -1, grouped.shape[3])


@translate.register
def _gather(op: Gather, ports: Ports) -> Function:
    dim, y = ports["X"].dim, ports["Y"]

    def gather(given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        x = _grouped(op, given["X"].double() if y.dtype.is_float and not ports["X"].dtype.is_float else given["X"], dim)
        x = F.pad(x, (0, 0, 0, 1), value=torch.nan if y.dtype.is_float else 0)
        return {"Y": x.gather(2, _spread(_slots(op, given["INDEX"], dim), x)).reshape(y.dim)}

    return gather


@translate_for_timing.register
def _bare_gather(op: Gather, ports: Ports) -> Function:
    dim = ports["Y"].dim
    if op.batch_dims:
        return translate(op, ports)
    return lambda given: {"Y": given["X"].index_select(op.axis, given["INDEX"].flatten()).view(dim)}


def _updates(op: Scatter, ports: Ports, given: Mapping[str, Tensor]) -> Tensor:
    picked = op.picked_dim(ports["Y"].dim, ports["INDEX"].dim)
    return given["UPDATES"].reshape(given["UPDATES"].shape[-len(picked) :]).expand(picked)


@translate.register
def _scatter(op: Scatter, ports: Ports) -> Function:
    dim = ports["Y"].dim

    def scatter(given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        x = given["X"].reshape(dim if given["X"].numel() > 1 else ()).expand(dim)
        x, updates = F.pad(_grouped(op, x, dim), (0, 0, 0, 1)), _grouped(op, _updates(op, ports, given), dim)
        slots = _slots(op, given["INDEX"], dim)
        if op.mode == "ADD":
            return {"Y": x.scatter_add(2, _spread(slots, x), updates)[:, :, :-1].reshape(dim)}
        order = torch.arange(slots.shape[2], device=x.device).view(-1, 1).expand_as(slots)
        last = slots.new_full((len(x), 1, x.shape[2], 1), -1).scatter_reduce(2, slots, order, "amax")
        return {"Y": torch.where(last < 0, x, updates.gather(2, _spread(last.clamp(min=0), x)))[:, :, :-1].reshape(dim)}

    return scatter


@translate_for_timing.register
def _bare_scatter(op: Scatter, ports: Ports) -> Function:
    if op.batch_dims:
        return translate(op, ports)
    dim, is_in_place = ports["Y"].dim, ports["Y"].alias == ports["X"].name
    flat = (*dim[: op.axis], -1, *dim[op.axis + 1 :])

    def scatter(given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        x, index, updates = given["X"], given["INDEX"].flatten().long(), _updates(op, ports, given).reshape(flat)
        if not is_in_place:
            x = x.clone() if x.numel() > 1 else x.to(updates.dtype).expand(dim).contiguous()
        return {"Y": (x.index_add_ if op.mode == "ADD" else x.index_copy_)(op.axis, index, updates.to(x.dtype))}

    return scatter


@translate.register
def _pad(op: Pad, ports: Ports) -> Function:
    widths = [width for pair in reversed(list(zip(op.pre_padding, op.post_padding, strict=True))) for width in pair]
    widens = ports["Y"].dtype.is_float and not ports["X"].dtype.is_float
    value = op.value if ports["Y"].dtype.is_float else round(op.value)
    return lambda given: {"Y": F.pad(given["X"].double() if widens else given["X"], widths, value=value)}


@translate.register
def _top_k(op: TopK, ports: Ports) -> Function:
    def top_k(given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        ordered = given["X"].sort(dim=op.axis, descending=True, stable=True)
        return {port: each.narrow(op.axis, 0, op.k) for port, each in zip(("Y", "INDEX"), ordered, strict=True)}

    return top_k


@translate_for_timing.register
def _bare_top_k(op: TopK, ports: Ports) -> Function:
    return lambda given: dict(zip(("Y", "INDEX"), given["X"].topk(op.k, op.axis), strict=True))


@translate.register
def _scan(op: Scan, ports: Ports) -> Function:
    def scan(given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        function = {"ADD": torch.cumsum, "MUL": torch.cumprod, "MIN": torch.cummin, "MAX": torch.cummax}[op.mode]
        result = function(given["X"], op.axis)
        return {"Y": result if isinstance(result, Tensor) else result.values}

    return scan
