"""Views in PyTorch."""

import torch

from benchmarks.pytorch_ops import Function, Ports, translate
from cudnn_compile.ops.views import Concatenate, Reshape, Slice, Transpose


@translate.register
def _reshape(op: Reshape, ports: Ports) -> Function:
    if op.reshape_mode == "LOGICAL":
        return lambda given: {"Y": given["X"].reshape(op.dim)}
    source, order = ports["X"].axis_order, ports["Y"].axis_order
    dim, back = [op.dim[axis] for axis in order], [order.index(axis) for axis in range(len(order))]
    return lambda given: {"Y": given["X"].permute(source).reshape(dim).permute(back)}


@translate.register
def _transpose(op: Transpose, ports: Ports) -> Function:
    return lambda given: {"Y": given["X"].permute(op.permutation)}


@translate.register
def _slice(op: Slice, ports: Ports) -> Function:
    index = tuple(slice(taken.first, taken.last + 1, taken.step) for taken in op.ranges)
    return lambda given: {"Y": given["X"][index]}


@translate.register
def _concatenate(op: Concatenate, ports: Ports) -> Function:
    parts = [port for port in ports if port != "Y"]
    return lambda given: {"Y": torch.cat([given[port] for port in parts], op.axis)}
