"""Quantized tensors in PyTorch, and the calls that its users multiply them with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from benchmarks.pytorch_ops import Function, Ports, torch_type, translate
from benchmarks.rewriting import private_producer
from cudnn_compile import ir
from cudnn_compile.dtypes import DType
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.ops.quantized import BlockScaleDequantize, BlockScaleQuantize, MatmulFp8, UnpackInt4


def unpacked(tensor: ir.Tensor, data: Tensor) -> Tensor:
    """An INT4 tensor's values in int8, from its bytes."""
    signed = data.view(torch.int8)
    return torch.stack([signed << 4 >> 4, signed >> 4], tensor.axis_order[-1] + 1).reshape(tensor.dim)


@translate.register
def _unpack_int4(op: UnpackInt4, ports: Ports) -> Function:
    row_major = replace(ports["Y"], stride=ir.packed_strides(ports["Y"].dim))
    return lambda given: {"Y": unpacked(row_major, given["X"].to(torch.uint8))}


def _arithmetic(values: Tensor) -> Tensor:
    """The values in float32, unless they are in float64."""
    return values if values.dtype is torch.float64 else values.float()


def _takes_scaled_mm(a: Tensor, b: Tensor) -> bool:
    return a.is_cuda and a.dtype is b.dtype is torch.float8_e4m3fn and b.stride(-2) == 1


@translate.register
def _matmul_fp8(op: MatmulFp8, ports: Ports) -> Function:
    multiply, (k, n) = translate(Matmul(), ports), ports["B"].dim[-2:]
    is_plain = ports["B"].size == k * n and not any("override" in port for port in ports)

    def matmul(given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        a, b = given["A"], given["B"]
        if is_plain and _takes_scaled_mm(a, b):
            one = torch.ones((), device=a.device)
            product = torch._scaled_mm(a.reshape(-1, k), b.reshape(k, n), one, one, out_dtype=torch.float32)
        else:
            product = multiply({**given, "A": _arithmetic(a), "B": _arithmetic(b)})["C"]
        product = product.reshape(ports["C"].dim) * given.get("Descale_A", 1) * given.get("Descale_B", 1)
        return {"C": product * given.get("Scale_C", 1), "Amax_C": product.abs().amax().reshape([1] * product.ndim)}

    return matmul


def _rounded_up(scales: Tensor, dtype: DType) -> Tensor:
    scales = scales.clamp(max=dtype.largest) if dtype.is_fp8 else scales
    nearest = scales.to(torch_type(dtype))
    if dtype.size > 2:
        return nearest.to(scales.dtype)
    successor = (nearest.view(torch.int8 if dtype.is_fp8 else torch.int16) + 1).view(nearest.dtype)
    return torch.where(nearest.to(scales.dtype) < scales, successor.to(scales.dtype), nearest.to(scales.dtype))


@translate.register
def _quantize(op: BlockScaleQuantize, ports: Ports) -> Function:
    dtype, axis = ports["Y"].dtype, op.axis

    def quantize(given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        blocks = _arithmetic(given["X"]).unflatten(axis, (-1, op.block_size))
        scales = _rounded_up(blocks.abs().amax(axis + 1, keepdim=True) / dtype.largest, ports["scale"].dtype)
        values = torch.where(scales == 0, 0, blocks / scales).flatten(axis, axis + 1)
        if dtype.is_fp8:
            values = values.clamp(-dtype.largest, dtype.largest)
        stored = (values if dtype.is_fp8 else values.round().clamp(-128, 127)).to(torch_type(dtype))
        return {"Y": values if values.dtype is torch.float64 else stored, "scale": scales.squeeze(axis + 1)}

    return quantize


@translate.register
def _dequantize(op: BlockScaleDequantize, ports: Ports) -> Function:
    dim, dtype = ports["X"].dim, torch_type(ports["Y"].dtype)

    def dequantize(given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        x, scales = _arithmetic(given["X"]), _arithmetic(given["scale"])
        for axis in range(-scales.ndim, 0):
            if 1 < scales.shape[axis] < dim[axis]:
                scales = scales.repeat_interleave(op.block_size[axis], axis).narrow(axis, 0, dim[axis])
        return {"Y": x * scales if x.dtype is torch.float64 else (x * scales).to(dtype)}

    return dequantize


def _dequantizer(graph: ir.Graph, product: ir.Node, port: str) -> ir.Node | None:
    """The node that makes an operand of a plain product of two matrices, for that product alone."""
    if product.op != Matmul() or len(product.inputs) > 2 or len(graph.tensors[product.outputs["C"]].dim) > 2:
        return None
    node = private_producer(graph, product.inputs[port])
    return node if node and isinstance(node.op, BlockScaleDequantize) else None


@dataclass(frozen=True)
class _ScaledMatmul(ir.Operation):
    """FP8 operands, with a scale for each row of A and each column of B."""

    tag = "SCALED_MM"


@translate.register
def _scaled_matmul(op: _ScaledMatmul, ports: Ports) -> Function:
    dtype = torch_type(ports["C"].dtype)

    def matmul(given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        a, b, a_scale, b_scale = (given[port] for port in ("A", "B", "A_scale", "B_scale"))
        if _takes_scaled_mm(a, b):
            return {"C": torch._scaled_mm(a, b, a_scale, b_scale, out_dtype=dtype)}
        return {"C": (a.float() @ b.float() * a_scale * b_scale).to(dtype)}

    return matmul


def as_scaled_matmul(graph: ir.Graph, node: ir.Node) -> ir.Node | None:
    a, b = _dequantizer(graph, node, "A"), _dequantizer(graph, node, "B")
    if not (a and b):
        return None
    inputs = {"A": a.inputs["X"], "B": b.inputs["X"], "A_scale": a.inputs["scale"], "B_scale": b.inputs["scale"]}
    m, n = graph.tensors[node.outputs["C"]].dim
    forms = [(graph.tensors[inputs[port]].dim, graph.tensors[inputs[port]].dtype) for port in ("A_scale", "B_scale")]
    fits = forms == [((m, 1), DType.FLOAT), ((1, n), DType.FLOAT)]
    return ir.Node(node.name, _ScaledMatmul(), inputs, node.outputs) if fits else None


@dataclass(frozen=True)
class _Int4Linear(ir.Operation):
    """PyTorch's product with INT4 weights, which it takes shuffled, and with their scales and zeros side by side."""

    tag = "INT4_LINEAR"
    group: int


@translate.register
def _int4_linear(op: _Int4Linear, ports: Ports) -> Function:
    return lambda given: {"C": torch._weight_int4pack_mm(given["A"], given["SHUFFLED"], op.group, given["SCALES"])}


def _shuffled(data: Tensor) -> Tensor:
    """PyTorch wants each value plus 8, and the first of a pair in the high bits."""
    rows = data.T.contiguous()
    return torch._convert_weight_to_int4pack((rows << 4 | rows >> 4) ^ 0x88, 8)


def as_int4_linear(graph: ir.Graph, node: ir.Node, prepared: dict[str, Callable[[Tensor], Tensor]]) -> ir.Node | None:
    """It runs on a GPU only. `prepared` gains what must be done to its weights ahead of time, by their names."""
    if (b := _dequantizer(graph, node, "B")) is None:
        return None
    weights, scales, (group, columns) = graph.tensors[b.inputs["X"]], graph.tensors[b.inputs["scale"]], b.op.block_size
    types = weights.dtype, scales.dtype, graph.tensors[node.inputs["A"]].dtype
    is_given = all(each.role == "input" and len(graph.consumers[each.name]) == 1 for each in (weights, scales))
    has_groups = columns == 1 and group in (32, 64, 128, 256) and weights.stride[0] == 1
    if not (is_given and has_groups and types == (DType.INT4, DType.BFLOAT16, DType.BFLOAT16)):
        return None
    prepared[weights.name] = _shuffled
    prepared[scales.name] = lambda given: torch.stack([given, torch.zeros_like(given)], -1).contiguous()
    inputs = {"A": node.inputs["A"], "SHUFFLED": weights.name, "SCALES": scales.name}
    return ir.Node(node.name, _Int4Linear(group), inputs, node.outputs)
