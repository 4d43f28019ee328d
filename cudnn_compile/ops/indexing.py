"""GATHER, SCATTER and PAD."""

from dataclasses import dataclass, replace
from math import prod
from typing import Annotated, ClassVar, Literal

from cudnn_compile.codes import Code
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Pattern, Shape, Tensor, packed_strides
from cudnn_compile.ops.base import Inference, Port, Result, Use
from cudnn_compile.ops.indexed import KEEPS_TYPE, Indexed, checked_axis, expect_positions, kept_type
from cudnn_compile.ops.shapes import broadcast, crowded_axis, packed_like, trimmed

_MOST_AXES = 8
_MOST_INDICES = 2**31 - 1  # that SCATTER orders

_INDEX = Port(
    "INDEX", "Positions along `axis`. A negative one counts from the end.", default_type=DType.INT32, data="integers"
)


@dataclass(frozen=True)
class AlongAxis(Indexed):
    """An op on the slices of X that INDEX picks."""

    position_ports: ClassVar[tuple[str, ...]] = ("INDEX",)

    axis: Annotated[int, "The axis of X that INDEX picks from, from the end if negative."] = 0
    batch_dims: Annotated[
        int, "So many of INDEX's first axes are X's too: each of their elements has indices of its own."
    ] = 0

    def picked_dim(self, x: Shape, index: Shape) -> Shape:
        """The dims of the picked elements."""
        return (*x[: self.axis], *index[self.batch_dims :], *x[self.axis + 1 :])

    def picked_strides(self, x: Tensor, index: Shape) -> Shape:
        """Strides without gaps for the picked elements, in X's axis order."""
        added = len(index) - self.batch_dims
        steps = packed_like(x)
        stride = (*steps[: self.axis], *(steps[self.axis],) * added, *steps[self.axis + 1 :])
        source = (*x.dim[: self.axis], *(x.dim[self.axis],) * added, *x.dim[self.axis + 1 :])
        order = sorted(range(len(stride)), key=lambda axis: (stride[axis], source[axis] != 1), reverse=True)
        return packed_strides(self.picked_dim(x.dim, index), order)

    def indices_in_batch(self, index: Shape) -> int:
        """How many indices pick from the same slices."""
        return prod(index[self.batch_dims :])

    def share_picked(self, x: Shape, index: Shape) -> float:
        """The share of X's elements that are picked, if no index repeats that need not."""
        return min(1.0, self.indices_in_batch(index) / x[self.axis])

    def _checked_axis(self, use: Use, dim: Shape, subject: str) -> int | None:
        """`axis` counted from the first, if it and INDEX suit a tensor of these dims."""
        index, batch = use.inputs["INDEX"].dim, self.batch_dims
        expect_positions(use, "INDEX")
        if (axis := checked_axis(use, self.axis, len(dim), subject)) is None:
            return None
        if not 0 <= batch <= min(axis, len(index)):
            message = f"`batch_dims` is {batch}, but must lie between 0 and {min(axis, len(index))}"
            use.fault(
                Code.INVALID_VALUE, "batch_dims", message, "the batch axes come before `axis`, and INDEX has them"
            )
        elif index[:batch] != dim[:batch]:
            message = f"{use.show('INDEX')} must start with the {batch} batch axes of {subject}"
            use.fault(Code.SHAPE_MISMATCH, "INDEX", message)
        elif (rank := len(dim) - 1 + len(index) - batch) > _MOST_AXES:
            message = f"{use.show('INDEX')} picks {rank} axes from {subject}, over the limit of {_MOST_AXES}"
            use.fault(Code.LIMIT, "INDEX", message)
        return None if use.failed else axis


@dataclass(frozen=True)
class Gather(AlongAxis):
    """The slices of X that INDEX picks, as NumPy's `take`. An index out of range gives NaN, or 0 in an integer type."""

    tag = "GATHER"
    indexed_ports = ("X", "INDEX")
    int4_ports = ("X",)
    input_ports = (Port("X", "The tensor to pick from."), _INDEX)
    output_ports = (Port("Y", f"X's dims with INDEX's in place of `axis`, in X's axis order. {KEEPS_TYPE}"),)

    def infer(self, use: Use) -> Inference | None:
        x, index = use.inputs["X"], use.inputs["INDEX"].dim
        if (axis := self._checked_axis(use, x.dim, use.show("X"))) is None:
            return None
        op = replace(self, axis=axis)
        return op, {"Y": Result(op.picked_dim(x.dim, index), op.picked_strides(x, index), kept_type(use))}


@dataclass(frozen=True)
class Scatter(AlongAxis):
    """X with UPDATES put where GATHER would read them. An index out of range is skipped.

    If Y has `alias: X`, only those elements are touched.
    """

    tag = "SCATTER"
    pattern: ClassVar[Pattern] = "standalone"
    indexed_ports: ClassVar[tuple[str, ...]] = ("X", "INDEX", "UPDATES")
    input_ports: ClassVar[tuple[Port, ...]] = (
        Port("X", "The tensor to update. If Y declares its `dim`, one element, such as a constant 0, may fill it."),
        _INDEX,
        Port("UPDATES", "Broadcasts to the dims that GATHER would give."),
    )
    output_ports = (Port("Y", "X's dims, strides and type. If one element fills it, row-major and as UPDATES."),)

    mode: Annotated[
        Literal["REPLACE", "ADD"], "Where an index repeats, REPLACE keeps the last update and ADD sums them all."
    ] = "REPLACE"

    @property
    def only_selects(self) -> bool:
        return self.mode == "REPLACE"

    def terms(self, index: Shape) -> int:
        """The most terms that make up an element of Y."""
        return 1 + self.indices_in_batch(index) if self.mode == "ADD" else 1

    def infer(self, use: Use) -> Inference | None:
        x, index, updates, y = use.inputs["X"], use.inputs["INDEX"], use.inputs["UPDATES"], use.outputs["Y"]
        if x.size == 1 and y.dim and y.dim != x.dim:
            dtype = None if x.dtype.is_float or updates.dtype.is_float else updates.dtype
            result, subject = Result(y.dim, packed_strides(y.dim), dtype), f"Y `{y.name}` {list(y.dim)}"
        else:
            stride = packed_like(x) if crowded_axis(x.dim, x.stride) else x.stride
            result, subject = Result(x.dim, stride, x.dtype), use.show("X")
        if (axis := self._checked_axis(use, result.dim, subject)) is None:
            return None
        op = replace(self, axis=axis)
        picked = op.picked_dim(result.dim, index.dim)
        if broadcast(picked, trimmed(updates.dim)) != picked:
            message = f"{use.show('UPDATES')} must broadcast to {list(picked)}, which {use.show('INDEX')} picks"
            use.fault(Code.SHAPE_MISMATCH, "UPDATES", f"{message} from {subject}")
        if max(index.size, result.dim[axis]) > _MOST_INDICES:
            message = f"{use.show('INDEX')} and axis {axis} of {subject} may each have at most {_MOST_INDICES} elements"
            use.fault(Code.LIMIT, "INDEX", message)
        return op, {"Y": result}


@dataclass(frozen=True)
class Update(Scatter):
    """A SCATTER as the passes leave it. It is `in_place` if Y lies in an output whose alias X lies in."""

    in_place: bool = False


@dataclass(frozen=True)
class Overwrite(Update):
    """REPLACE, where no index of a batch repeats. Its kernel stores each element of UPDATES at its place in Y."""

    pattern = "elementwise"
    indexed_ports = ("X", "INDEX")


@dataclass(frozen=True)
class LastIndices(Scatter):
    """The part of REPLACE that settles repeats. Y is INDEX, with `count` for each index that its batch has again later.

    `count` is the length of the axis that INDEX picks from.
    """

    input_ports = (_INDEX,)
    position_ports = ("INDEX", "Y")

    count: int = 0


@dataclass(frozen=True)
class Pad(Indexed):
    """X with `value` before and after it along each axis."""

    tag = "PAD"
    input_ports = (Port("X", "The tensor to pad."),)
    output_ports = (Port("Y", f"Packed in X's axis order. {KEEPS_TYPE}"),)

    varying_attributes = ("pre_padding", "post_padding")

    pre_padding: Annotated[
        Shape, "The elements before each axis; 0 by default. A shorter list is for the last axes. Negative crops."
    ] = ()
    post_padding: Annotated[Shape, "Likewise, the elements after each axis."] = ()
    value: Annotated[float, "What the padding holds. It is converted to Y's type."] = 0.0

    def infer(self, use: Use) -> Inference | None:
        x, rank = use.inputs["X"], len(use.inputs["X"].dim)
        for key in ("pre_padding", "post_padding"):
            if len(given := getattr(self, key)) > rank:
                use.fault(Code.SHAPE_MISMATCH, key, f"`{key}` is {list(given)}, but {use.show('X')} has {rank} axes")
                return None
        pre, post = ((0,) * (rank - len(given)) + given for given in (self.pre_padding, self.post_padding))
        dim = tuple(map(sum, zip(pre, x.dim, post, strict=True)))
        if min(dim) < 1:
            message = f"padding {use.show('X')} by {list(pre)} and {list(post)} leaves nothing: {list(dim)}"
            use.fault(Code.SHAPE_MISMATCH, "pre_padding" if min(pre) < 0 else "post_padding", message)
            return None
        op = replace(self, pre_padding=pre, post_padding=post)
        return op, {"Y": Result(dim, packed_like(x, dim), kept_type(use))}
