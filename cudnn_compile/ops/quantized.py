"""MATMUL_FP8, BLOCK_SCALE_QUANTIZE, BLOCK_SCALE_DEQUANTIZE and UNPACK_INT4."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated

from cudnn_compile.codes import Code
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Shape, packed_strides
from cudnn_compile.ops.base import FixedAxes, Inference, Op, Port, Result, Use
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.ops.shapes import broadcast, packed_like
from cudnn_compile.ops.views import Rearrangement
from cudnn_compile.rounding import ceil_div

_FACTORS = {
    "Descale_A": "Multiplies the product, to which it broadcasts: one element, or one for each row.",
    "Descale_B": "Multiplies the product too: one element, or one for each column.",
    "Scale_C": "Multiplies C, but not Amax_C.",
}


@dataclass(frozen=True)
class MatmulFp8(Op):
    """C = (A @ B) * Descale_A * Descale_B * Scale_C, as MATMUL takes A and B."""

    tag = "MATMUL_FP8"
    pattern = "contraction"
    input_ports = (
        *Matmul.input_ports[:2],
        *(
            Port(name, text, optional=True, default_type=DType.FLOAT, data="positive", by_value=True)
            for name, text in _FACTORS.items()
        ),
        *Matmul.input_ports[2:],
    )
    output_ports = (
        Port("C", "[batch..., M, N], row-major."),
        Port(
            "Amax_C",
            "The largest magnitude before Scale_C is applied, with 1 on each of C's axes.",
            optional=True,
            default_type=DType.FLOAT,
        ),
    )
    frontend_io_typed = (*_FACTORS, "Amax_C")

    def infer(self, use: Use) -> Inference | None:
        if (product := Matmul().infer(use)) is None:
            return None
        c = product[1]["C"]
        for port in _FACTORS:
            if port in use.inputs and broadcast(use.inputs[port].dim, c.dim) != c.dim:
                use.fault(Code.SHAPE_MISMATCH, port, f"{use.show(port)} must broadcast to the product, {list(c.dim)}")
        ones = (1,) * len(c.dim)
        return self, {"C": c, "Amax_C": Result(ones, ones, float_only=True)}


@dataclass(frozen=True)
class BlockScaleQuantize(Op):
    """Splits an axis into blocks, and divides each by the scale that makes its largest magnitude Y's largest value."""

    tag = "BLOCK_SCALE_QUANTIZE"
    pattern = "rows"
    input_ports = (Port("X", "The tensor to quantize."),)
    output_ports = (
        Port(
            "Y",
            "X / scale, in FP8 or INT8, packed in X's axis order. A block whose scale is 0 gives 0.",
            default_type=DType.FP8_E4M3,
        ),
        Port(
            "scale",
            "X's dims, with the number of blocks on `axis`. In a type narrower than FLOAT, it is rounded up.",
            default_type=DType.FLOAT,
        ),
    )
    frontend_io_typed = ("Y", "scale")

    block_size: Annotated[int, "The elements of a block. It divides the size of `axis`."]
    axis: Annotated[int, "The axis that blocks run along, from the end if negative."] = -1

    def check(self, use: Use) -> None:
        if self.block_size < 1:
            use.fault(Code.INVALID_VALUE, "block_size", f"`block_size` is {self.block_size}, but must be 1 or more")

    def infer(self, use: Use) -> Inference | None:
        x = use.inputs["X"]
        if not -len(x.dim) <= self.axis < len(x.dim):
            use.fault(Code.INVALID_VALUE, "axis", f"`axis` is {self.axis}, but {use.show('X')} has no such axis")
            return None
        axis = self.axis % len(x.dim)
        if x.dim[axis] % self.block_size:
            message = f"`block_size` is {self.block_size}, which does not divide axis {axis} of {use.show('X')}"
            use.fault(Code.SHAPE_MISMATCH, "block_size", message)
            return None
        counts = (*x.dim[:axis], x.dim[axis] // self.block_size, *x.dim[axis + 1 :])
        return replace(self, axis=axis), {
            "Y": Result(x.dim, packed_like(x), types=(DType.FP8_E4M3, DType.FP8_E5M2, DType.INT8)),
            "scale": Result(counts, packed_like(x, counts), float_only=True),
        }

    def block_sizes(self, rank: int) -> Shape:
        return tuple(self.block_size if axis == self.axis else 1 for axis in range(rank))


@dataclass(frozen=True)
class BlockScaleDequantize(Op):
    """Multiplies each block of X by its scale."""

    tag = "BLOCK_SCALE_DEQUANTIZE"
    input_ports = (
        Port("X", "The quantized values: usually FP8, INT8 or INT4."),
        Port(
            "scale",
            "The number of blocks along each axis of X, or 1 where they share a scale. The last block may be short.",
            data="positive",
        ),
    )
    output_ports = (Port("Y", "Has X's dims, packed in its axis order."),)

    block_size: Annotated[
        Shape,
        "A block's size along each of X's last axes. A lone size is for the one axis on which `scale` is shorter.",
    ]
    is_negative_scale: Annotated[bool, "Has no effect: a scale's sign always counts."] = False

    def check(self, use: Use) -> None:
        if min(self.block_size, default=0) < 1:
            message = f"`block_size` is {list(self.block_size)}, but needs one or more sizes, each 1 or more"
            use.fault(Code.INVALID_VALUE, "block_size", message)

    def fixed_axes(self, use: Use) -> Iterable[FixedAxes]:
        dim, counts = use.inputs["X"].dim, use.inputs["scale"].dim
        for axis, block in enumerate(self._along_every_axis(dim, counts), -len(dim)):
            if dim[axis] % block and -axis <= len(counts) and counts[axis] > 1:
                yield FixedAxes("X", slice(axis, axis + 1 or None), "an axis whose last block may be short")

    def _along_every_axis(self, dim: Shape, scale_dim: Shape) -> Shape:
        sizes = (1,) * (len(dim) - len(self.block_size)) + self.block_size
        if len(self.block_size) > 1:
            return sizes
        forms = (sizes[turn:] + sizes[:turn] for turn in range(len(dim)))  # the last axis is tried first
        return next((form for form in forms if _covers(scale_dim, _counts(dim, form))), sizes)

    def infer(self, use: Use) -> Inference | None:
        x, scale = use.inputs["X"], use.inputs["scale"]
        if len(self.block_size) > len(x.dim):
            message = f"`block_size` has {len(self.block_size)} sizes, but {use.show('X')} has rank {len(x.dim)}"
            use.fault(Code.SHAPE_MISMATCH, "block_size", message)
            return None
        sizes = self._along_every_axis(x.dim, scale.dim)
        if not _covers(scale.dim, counts := _counts(x.dim, sizes)):
            message = f"{use.show('scale')} must be {list(counts)}: one for each {list(sizes)} of {use.show('X')}"
            use.fault(Code.SHAPE_MISMATCH, "scale", message)
            return None
        return BlockScaleDequantize(sizes), {"Y": Result(x.dim, packed_like(x), float_only=True)}


def _counts(dim: Shape, block_sizes: Shape) -> Shape:
    return tuple(map(ceil_div, dim, block_sizes))


def _covers(scale_dim: Shape, counts: Shape) -> bool:
    return broadcast(scale_dim, counts) == counts


@dataclass(frozen=True)
class UnpackInt4(Rearrangement):
    """Each byte as two INT4 elements, the first in the low bits. It is a view: they stay packed in memory."""

    tag = "UNPACK_INT4"
    input_ports = (Port("X", "The bytes.", default_type=DType.UINT8),)
    output_ports = (Port("Y", "X's dims, with the last one doubled. Row-major; as an output, INT8."),)

    def fixed_axes(self, use: Use) -> Iterable[FixedAxes]:
        return [FixedAxes("X", slice(None), "the dims of an INT4 tensor")]

    def infer(self, use: Use) -> Inference | None:
        use.expect_type("X", DType.UINT8)
        *outer, count = use.inputs["X"].dim
        dim = (*outer, 2 * count)
        return self, {"Y": Result(dim, packed_strides(dim), DType.INT4)}
