"""RESHAPE, TRANSPOSE, SLICE and CONCATENATE."""

import numpy as np

from cudnn_compile.dtypes import DType
from cudnn_compile.ops.views import Concatenate, Reshape, Slice, Transpose
from cudnn_compile.reference.conversion import Array, to_storage
from cudnn_compile.reference.evaluation import Ports, apply


@apply.register
def _reshape(op: Reshape, ports: Ports) -> dict[str, Array]:
    x = ports.stored["X"]
    if op.reshape_mode == "LOGICAL":
        return {"Y": x.reshape(op.dim)}
    order = ports.outputs["Y"].axis_order
    in_memory = x.transpose(ports.inputs["X"].axis_order).reshape([op.dim[axis] for axis in order])
    return {"Y": in_memory.transpose(np.argsort(order))}


@apply.register
def _transpose(op: Transpose, ports: Ports) -> dict[str, Array]:
    return {"Y": ports.stored["X"].transpose(op.permutation)}


@apply.register
def _slice(op: Slice, ports: Ports) -> dict[str, Array]:
    return {"Y": ports.stored["X"][tuple(slice(taken.first, taken.last + 1, taken.step) for taken in op.ranges)]}


@apply.register
def _concatenate(op: Concatenate, ports: Ports) -> dict[str, Array]:
    dtype = ports.outputs["Y"].dtype
    parts = [to_storage(part, DType.DOUBLE if dtype.is_float else dtype) for part in ports.stored.values()]
    return {"Y": np.concatenate(parts, op.axis)}
