"""SOFTMAX."""

from collections.abc import Mapping

import numpy as np

from cudnn_compile.ir import Shape
from cudnn_compile.ops.shapes import collapsed_axes
from cudnn_compile.ops.softmax import ExponentialSum, Softmax
from cudnn_compile.reference.conversion import Array
from cudnn_compile.reference.evaluation import Ports, apply, summed_terms


@apply.register
def _softmax(op: Softmax, ports: Ports) -> dict[str, Array]:
    below = ports["X"] - np.max(ports["X"], op.axis, keepdims=True)
    total = np.sum(np.exp(below), op.axis, keepdims=True)
    return {"Y": below - np.log(total) if op.log else np.exp(below) / total}


@summed_terms.register
def _terms(op: Softmax, dims: Mapping[str, Shape]) -> int:
    return dims["X"][op.axis]


@apply.register
def _exponential_sum(op: ExponentialSum, ports: Ports) -> dict[str, Array]:
    axes = collapsed_axes(ports["X"].shape, ports.dims["Y"])
    top = ports["TOP"]
    shift = np.where(np.isinf(top), 0, top) if op.is_guarded else top
    return {"Y": np.sum(np.exp(ports["X"] - shift), axes, keepdims=True)}
