"""The norms and their gradients."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from cudnn_compile.ir import Shape
from cudnn_compile.ops.group_norm import Grouping
from cudnn_compile.ops.norm import Norm, NormBackward, NormForward
from cudnn_compile.ops.shapes import collapsed_axes
from cudnn_compile.reference.conversion import Array
from cudnn_compile.reference.evaluation import Ports, apply, summed_terms


def _mean(values: Array, op: Norm, ports: Ports) -> Array:
    return np.asarray(np.mean(values, op.axes(ports.dims), keepdims=True))


def _scaled(values: Array, ports: Ports) -> Array:
    return values * ports["SCALE"] if "SCALE" in ports else values


@apply.register
def forward(op: NormForward, ports: Ports) -> dict[str, Array]:
    """The results include VARIANCE, which is no port."""
    mean = _mean(ports["X"], op, ports)
    x = ports["X"] - mean if op.centred else ports["X"]
    if op.centred and x.dtype == np.float64:  # takes out the mean's own rounding, so that a constant row gives 0
        x = x - _mean(x, op, ports)
    variance = _mean(x * x, op, ports)
    inverse = 1 / np.sqrt(variance + ports["EPSILON"].item())
    y = _scaled(x * inverse, ports)
    y = y + ports["BIAS"] if "BIAS" in ports else y
    return {"Y": y, "MEAN": mean, "VARIANCE": variance, "INV_VARIANCE": inverse}


@apply.register
def backward(op: NormBackward, ports: Ports) -> dict[str, Array]:
    dy, inverse = ports["DY"], ports["INV_VARIANCE"]
    shared = collapsed_axes(dy.shape, ports.dims.get("SCALE", dy.shape))
    x = ports["X"] - ports["MEAN"] if op.centred else ports["X"]
    normalized, scaled = x * inverse, _scaled(dy, ports)
    rest = scaled - normalized * _mean(scaled * normalized, op, ports)
    return {
        "DX": inverse * (rest - _mean(scaled, op, ports) if op.centred else rest),
        "DSCALE": np.sum(dy * normalized, shared, keepdims=True),
        "DBIAS": np.sum(dy, shared, keepdims=True),
    }


@apply.register
def _in_groups(op: Grouping, ports: Ports) -> dict[str, Array]:
    dims = ports.dims
    split = {port: values.reshape(op.split_dim(port, dims)) for port, values in ports.stored.items()}
    results = apply(op.of_groups, replace(ports, stored=split, outputs={}))
    return {port: results[port].reshape(dims[port]) for port in ports.outputs}


@summed_terms.register
def _terms(op: Norm, dims: Mapping[str, Shape]) -> int:
    return op.terms(dims)
