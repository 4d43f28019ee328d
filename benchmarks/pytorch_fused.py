"""The faster forms that an expert would try in eager PyTorch. torch.compile makes such choices itself."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.pytorch_idioms import as_linear
from benchmarks.pytorch_ops import Function, Ports, norm_axes, normalizes_rows, ports_of, translate
from benchmarks.rewriting import feeders, is_per_channel, private_producer, rewritten
from cudnn_compile import ir
from cudnn_compile.ops.pointwise import Pointwise

_RELU = Pointwise("RELU_FWD")
_GELUS = (Pointwise("GELU_FWD"), Pointwise("GELU_APPROX_TANH_FWD"))


def with_fused_calls(graph: ir.Graph) -> ir.Graph:
    return rewritten(graph, _as_convolution_relu, _as_linear_activation, _as_patch_embedding, _as_norm_of_rows)


def _is_plain_convolution(node: ir.Node) -> bool:
    """Whether it is what PyTorch's convolution layers compute."""
    op = node.op
    return op.tag == "CONV_FPROP" and op.pre_padding == op.post_padding and op.math_mode != "CONVOLUTION"


@dataclass(frozen=True)
class _ConvolutionRelu(ir.Operation):
    """cuDNN's fused relu(convolution(X, W) + BIAS + RESIDUAL). The residual is optional."""

    tag = "CONV_RELU"
    stride: ir.Shape
    padding: ir.Shape
    dilation: ir.Shape


@translate.register
def _convolution_relu(op: _ConvolutionRelu, ports: Ports) -> Function:
    settings = op.stride, op.padding, op.dilation, ports["X"].dim[1] // ports["W"].dim[1]

    def convolution(given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        x, w, bias = given["X"], given["W"], given["BIAS"].flatten()
        if "RESIDUAL" in given:
            return {"Y": torch.cudnn_convolution_add_relu(x, w, given["RESIDUAL"], 1.0, bias, *settings)}
        return {"Y": torch.cudnn_convolution_relu(x, w, bias, *settings)}

    return convolution


def _as_convolution_relu(graph: ir.Graph, node: ir.Node) -> ir.Node | None:
    if node.op != _RELU:
        return None
    result = graph.tensors[node.outputs["OUT_0"]]
    last_sum = private_producer(graph, node.inputs["IN_0"])
    # The bias is added by the last sum or, if that adds a residual, by the one before it.
    bias_sums = [(last_sum, {})]
    for earlier_sum, residual in feeders(graph, last_sum, "ADD"):
        if residual.dim == result.dim:
            bias_sums.append((earlier_sum, {"RESIDUAL": residual.name}))
    for bias_sum, residual_port in bias_sums:
        for convolution, bias in feeders(graph, bias_sum, "ADD"):
            if _is_plain_convolution(convolution) and len(result.dim) == 4 and is_per_channel(bias, result):
                op = _ConvolutionRelu(convolution.op.stride, convolution.op.pre_padding, convolution.op.dilation)
                inputs = {**convolution.inputs, "BIAS": bias.name, **residual_port}
                return ir.Node(node.name, op, inputs, {"Y": result.name})
    return None


@dataclass(frozen=True)
class _LinearActivation(ir.Operation):
    """cuBLASLt's product with a bias and an activation as its epilogue. Its GELU is always the tanh form."""

    tag = "LINEAR_ACTIVATION"
    is_gelu: bool


@translate.register
def _linear_activation(op: _LinearActivation, ports: Ports) -> Function:
    (k, n), dim = ports["B"].dim[-2:], ports["C"].dim

    def linear(given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        bias, a, b = given["BIAS"].flatten(), given["A"].reshape(-1, k), given["B"].reshape(k, n)
        return {"C": torch._addmm_activation(bias, a, b, use_gelu=op.is_gelu).view(dim)}

    return linear


def _as_linear_activation(graph: ir.Graph, node: ir.Node) -> ir.Node | None:
    if node.op not in (_RELU, *_GELUS):
        return None
    linear = as_linear(graph, private_producer(graph, node.inputs["IN_0"]))
    if linear is None:
        return None
    return replace(linear, op=_LinearActivation(node.op in _GELUS), outputs={"C": node.outputs["OUT_0"]})


@dataclass(frozen=True)
class _PatchEmbedding(ir.Operation):
    """A convolution whose windows tile the image, as a linear layer on the patches."""

    tag = "PATCH_EMBEDDING"


@translate.register
def _patch_embedding(op: _PatchEmbedding, ports: Ports) -> Function:
    (filters, channels, *window), (batch, _, *counts) = ports["W"].dim, ports["Y"].dim
    tiled = batch, channels, *chain.from_iterable(zip(counts, window, strict=True))
    # A patch takes the order that the weights have in memory, so that they need no copy.
    order = [axis for axis in ports["W"].axis_order if axis]
    by_patch = 0, *range(2, len(tiled), 2), *(2 * axis - 1 for axis in order)

    def embedding(given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        patches = given["X"].reshape(tiled).permute(by_patch).reshape(batch, *counts, -1)
        weights = given["W"].permute(0, *order).reshape(filters, -1)
        return {"Y": F.linear(patches, weights).movedim(-1, 1)}

    return embedding


def _as_patch_embedding(graph: ir.Graph, node: ir.Node) -> ir.Node | None:
    if not _is_plain_convolution(node) or any(node.op.pre_padding) or max(node.op.dilation) > 1:
        return None
    dims = graph.dims_at(node)
    window = dims["W"][2:]
    covered = tuple(count * size for count, size in zip(dims["Y"][2:], window, strict=True))
    tiles_the_image = tuple(node.op.stride) == window and covered == dims["X"][2:]
    has_one_group = dims["X"][1] == dims["W"][1]
    return replace(node, op=_PatchEmbedding()) if tiles_the_image and has_one_group else None


@dataclass(frozen=True)
class _NormOfRows(ir.Operation):
    """An RMS norm over inner axes, as F.rms_norm of a copy in which they come last."""

    tag = "NORM_OF_ROWS"


@translate.register
def _norm_of_rows(op: _NormOfRows, ports: Ports) -> Function:
    axes, width = norm_axes(ports), prod(ports["SCALE"].dim)
    last = tuple(range(-len(axes), 0))

    def norm(given: Mapping[str, Any]) -> dict[str, Tensor]:
        moved = given["X"].movedim(axes, last)
        rows = F.rms_norm(moved.reshape(-1, width), [width], given["SCALE"].flatten(), given["EPSILON"])
        return {"Y": rows.reshape(moved.shape).movedim(last, axes)}

    return norm


def _as_norm_of_rows(graph: ir.Graph, node: ir.Node) -> ir.Node | None:
    ports = ports_of(graph, node)
    if node.op.tag != "RMS_NORM" or ports.keys() != {"X", "SCALE", "EPSILON", "Y"}:
        return None
    applies = ports["EPSILON"].role == "constant" and norm_axes(ports) and not normalizes_rows(ports)
    return replace(node, op=_NormOfRows()) if applies else None
