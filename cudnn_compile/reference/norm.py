"""RMS_NORM, LAYER_NORM and their gradients."""

from collections.abc import Mapping

import numpy as np

from cudnn_compile.ir import Shape
from cudnn_compile.ops.norm import Norm, NormBackward, NormForward, normalized_axes
from cudnn_compile.reference.conversion import Array
from cudnn_compile.reference.evaluation import Ports, apply, summed_terms


def _mean(values: Array, ports: Ports) -> Array:
    return np.asarray(np.mean(values, normalized_axes(ports.dims), keepdims=True))


def _scaled(values: Array, ports: Ports) -> Array:
    return values * ports["SCALE"] if "SCALE" in ports else values


@apply.register
def _forward(op: NormForward, ports: Ports) -> dict[str, Array]:
    mean = _mean(ports["X"], ports)
    x = ports["X"] - mean if op.centred else ports["X"]
    inverse = 1 / np.sqrt(_mean(x * x, ports) + ports["EPSILON"].item())
    y = _scaled(x * inverse, ports)
    return {"Y": y + ports["BIAS"] if "BIAS" in ports else y, "MEAN": mean, "INV_VARIANCE": inverse}


@apply.register
def _backward(op: NormBackward, ports: Ports) -> dict[str, Array]:
    dy, inverse = ports["DY"], ports["INV_VARIANCE"]
    others = tuple(axis for axis in range(dy.ndim) if axis not in normalized_axes(ports.dims))
    x = ports["X"] - ports["MEAN"] if op.centred else ports["X"]
    normalized, scaled = x * inverse, _scaled(dy, ports)
    rest = scaled - normalized * _mean(scaled * normalized, ports)
    return {
        "DX": inverse * (rest - _mean(scaled, ports) if op.centred else rest),
        "DSCALE": np.sum(dy * normalized, others, keepdims=True),
        "DBIAS": np.sum(dy, others, keepdims=True),
    }


@summed_terms.register
def _terms(op: Norm, dims: Mapping[str, Shape]) -> int:
    return op.terms(dims)
