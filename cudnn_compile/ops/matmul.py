"""MATMUL."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from cudnn_compile.codes import Code
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Shape, Tensor, packed_strides
from cudnn_compile.ops.base import Inference, Op, Port, Result, Use
from cudnn_compile.ops.shapes import broadcast

K_AXIS = {"A": -1, "B": -2}  # by port: the axis that a product sums over

_OVERRIDES = {
    "M_override": "The number of rows of C to compute, one value a batch.",
    "N_override": "The number of columns of C to compute, one value a batch.",
    "K_override": "The number of terms to sum, one value a batch.",
}


def warn_of_float_operand(use: Use, first: str, second: str) -> None:
    """Warns of a FLOAT operand beside a 16-bit one, which is probably an oversight.

    On tensor cores a FLOAT operand takes six times as long, or else needs TF32.
    """
    for port, other in ((first, second), (second, first)):
        wide, narrow = use.inputs[port], use.inputs[other]
        if wide.dtype is DType.FLOAT and narrow.dtype.is_16bit and not use.options.allow_tf32:
            use.fault(
                Code.NO_TENSOR_CORES,
                port,
                f"{port} `{wide.name}` is FLOAT while {other} `{narrow.name}` is {narrow.dtype}, "
                "which makes the product several times slower",
                f"give `{wide.name}` `data_type: {narrow.dtype}`, or set `allow_tf32: true`",
            )


@dataclass(frozen=True)
class Matmul(Op):
    """C = A @ B over the last two axes; the batch axes broadcast."""

    tag = "MATMUL"
    pattern = "contraction"
    int4_ports = ("A", "B")
    input_ports = (
        Port("A", "[batch..., M, K]."),
        Port("B", "[batch..., K, N].", data="weight"),
        *(Port(name, text, optional=True, default_type=DType.INT32) for name, text in _OVERRIDES.items()),
    )
    output_ports = (Port("C", "[batch..., M, N], row-major. A virtual result of FP8 operands defaults to FLOAT."),)

    padding_value: Annotated[float, "What C holds in the rows and columns past `M_override` and `N_override`."] = 0.0

    def exact_operands(self, use: Use) -> Sequence[Tensor]:
        return use.inputs["A"], use.inputs["B"]

    def infer(self, use: Use) -> Inference | None:
        a, b = use.inputs["A"], use.inputs["B"]
        for port in "AB":
            if len(use.inputs[port].dim) < 2:
                help = "a vector is [1, K] as A and [K, 1] as B"
                use.fault(Code.SHAPE_MISMATCH, port, f"{use.show(port)} must have rank 2 or more", help)
        if use.failed:
            return None
        both = f"{use.show('A')} and {use.show('B')}"
        if a.dim[-1] != b.dim[-2]:
            swapped = [*b.dim[:-2], b.dim[-1], b.dim[-2]]
            fix = f"if `{b.name}` is stored transposed, give it `dim: {swapped}` and `layout: column_major`"
            message = f"{both} disagree on K: {a.dim[-1]} against {b.dim[-2]}"
            use.fault(Code.SHAPE_MISMATCH, "B", message, fix if a.dim[-1] == b.dim[-1] else None)
        batch = broadcast(a.dim[:-2], b.dim[:-2])
        if batch is None:
            use.fault(Code.SHAPE_MISMATCH, "B", f"the batch axes of {both} do not broadcast")
            return None
        self._check_overrides(use, (*batch, 1, 1))
        warn_of_float_operand(use, "A", "B")
        for port in "AB":
            _warn_of_repack(use, port)
        dim = (*batch, a.dim[-2], b.dim[-1])
        widened = (a.dtype.is_fp8 or b.dtype.is_fp8) and not use.outputs["C"].is_output
        return self, {"C": Result(dim, packed_strides(dim), DType.FLOAT if widened else None)}

    def _check_overrides(self, use: Use, per_batch: Shape) -> None:
        for port in _OVERRIDES:
            if port in use.inputs:
                use.expect_type(port, DType.INT32, DType.INT64)
                if broadcast(use.inputs[port].dim, per_batch) != per_batch:
                    message = f"{use.show(port)} must broadcast to {list(per_batch)}: one value a batch"
                    use.fault(Code.SHAPE_MISMATCH, port, message)
        if not (float(self.padding_value).is_integer() or any(t.dtype.is_float for t in self.exact_operands(use))):
            message = f"`padding_value` is {self.padding_value}, but the product of integers is an integer"
            use.fault(Code.TYPE_MISMATCH, "padding_value", message)


def _warn_of_repack(use: Use, port: str) -> None:
    tensor = use.inputs[port]
    if tensor.dtype.size <= 2 and min(tensor.dim[-2:]) > 1 and 1 not in tensor.stride[-2:]:
        use.fault(
            Code.FORCED_REPACK,
            port,
            f"{use.show(port)} has strides {list(tensor.stride)}: neither its rows nor its columns are contiguous, "
            "which forces a repack",
            f"give `{tensor.name}` `layout: row_major` or `layout: column_major`",
        )


# For each axis of an operand: how many neighbours share a scale, and the axis of the scale tensor that counts those
# blocks, or None if the whole axis shares one.
ScaleBlocks = tuple[tuple[int, int | None], ...]


@dataclass(frozen=True)
class BlockScaledMatmul(Matmul):
    """MATMUL of 8-bit operands that have a scale for each block along K. Only `passes/scales.py` makes this node."""

    input_ports = (
        *Matmul.input_ports[:2],
        *(Port(f"{port}_scale", f"The scales of {port}.", optional=True, data="positive") for port in "AB"),
    )

    a_blocks: ScaleBlocks = ()
    b_blocks: ScaleBlocks = ()


@dataclass(frozen=True)
class OffsetMatmul(BlockScaledMatmul):
    """The same for few rows, where B is `values * B_scale + B_offset`, or `(values - B_offset) * B_scale`."""

    input_ports = (
        *BlockScaledMatmul.input_ports,
        Port("B_offset", "The offsets of B, with the dims of its scales.", optional=True, data="positive"),
    )

    has_zero_points: bool = False  # the second form
