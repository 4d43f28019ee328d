"""MATMUL_FP8, BLOCK_SCALE_QUANTIZE, BLOCK_SCALE_DEQUANTIZE and UNPACK_INT4."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Shape, packed_strides
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.ops.quantized import BlockScaleDequantize, BlockScaleQuantize, MatmulFp8, UnpackInt4
from cudnn_compile.reference.conversion import Array, to_storage
from cudnn_compile.reference.evaluation import Ports, apply, summed_terms
from cudnn_compile.reference.packing import unpacked


@apply.register
def _matmul_fp8(op: MatmulFp8, ports: Ports) -> dict[str, Array]:
    product = apply(Matmul(), ports)["C"]
    for port in ("Descale_A", "Descale_B"):
        product = product * ports[port] if port in ports else product
    return {"C": product * ports["Scale_C"] if "Scale_C" in ports else product, "Amax_C": abs(product).max()}


@summed_terms.register
def _terms(op: MatmulFp8, dims: Mapping[str, Shape]) -> int:
    return dims["A"][-1]


def _rounded_up(scales: Array, dtype: DType) -> Array:
    """Values that are not negative, in `dtype`. FLOAT and DOUBLE round to nearest, and FP8 saturates."""
    nearest = to_storage(scales, dtype)
    if dtype.size > 2:
        return nearest
    successor = (nearest.view(f"u{dtype.size}") + 1).view(nearest.dtype)
    is_below = nearest.astype(scales.dtype) < (np.minimum(scales, dtype.largest) if dtype.is_fp8 else scales)
    return np.where(is_below, successor, nearest)


@apply.register
def _quantize(op: BlockScaleQuantize, ports: Ports) -> dict[str, Array]:
    x, axis = ports["X"], op.axis
    blocks = x.reshape(*x.shape[:axis], -1, op.block_size, *x.shape[axis + 1 :])
    wanted = abs(blocks).max(axis + 1, keepdims=True) / x.dtype.type(ports.outputs["Y"].dtype.largest)
    scales = _rounded_up(wanted, ports.outputs["scale"].dtype).astype(x.dtype)
    return {"Y": np.where(scales == 0, 0, blocks / scales).reshape(x.shape), "scale": scales.squeeze(axis + 1)}


@apply.register
def _dequantize(op: BlockScaleDequantize, ports: Ports) -> dict[str, Array]:
    x, scales = ports["X"], ports["scale"]
    for axis in range(-scales.ndim, 0):
        if scales.shape[axis] > 1:
            scales = scales.take(np.arange(x.shape[axis]) // op.block_size[axis], axis)
    return {"Y": x * scales}


@apply.register
def _unpack_int4(op: UnpackInt4, ports: Ports) -> dict[str, Array]:
    y = ports.outputs["Y"]
    return {"Y": unpacked(replace(y, stride=packed_strides(y.dim)), ports.stored["X"]).astype(np.int8)}
