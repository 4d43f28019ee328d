"""RESHAPE, TRANSPOSE, SLICE and CONCATENATE: the nodes that rearrange elements and compute nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from math import prod
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from cudnn_compile.codes import Code
from cudnn_compile.ir import Shape, Tensor, packed_strides
from cudnn_compile.ops.base import Inference, Op, Port, Ranges, Result, Use
from cudnn_compile.ops.shapes import packed_like
from cudnn_compile.rounding import ceil_div

_X = Port("X", "The tensor to rearrange.")
_TYPE = "It keeps the type, except that an output of floats defaults to `io_data_type`."


@dataclass(frozen=True)
class Rearrangement(Op):
    pattern = "view"

    def exact_operands(self, use: Use) -> Sequence[Tensor]:
        return list(use.inputs.values())


def _result(use: Use, model: Tensor, dim: Shape, stride: Shape) -> dict[str, Result]:
    takes_default = model.dtype.is_float and use.outputs["Y"].is_output
    return {"Y": Result(dim, stride, None if takes_default else model.dtype)}


@dataclass(frozen=True)
class View(Rearrangement):
    """Y is some or all of X's elements. In each method, `dim` is X's."""

    input_ports = (_X,)

    def result_dim(self, dim: Shape) -> Shape:
        raise NotImplementedError

    def locate(self, dim: Shape, stride: Shape) -> tuple[Shape, int] | None:
        """Y's strides and offset in the memory of an X with these strides; None if no strides describe it."""
        raise NotImplementedError

    def inverse(self, dim: Shape) -> "View | None":
        """The view that turns Y back into X, if there is one."""
        return None

    def of_operand(self, dim: Shape, operand: Shape) -> "View | None":
        """For a tensor of X's rank that broadcasts to X: the view of it that broadcasts to Y likewise."""
        return self

    def packed_result(self, x: Tensor) -> Shape:
        """Strides for Y without gaps, in the axis order that it has in X's memory."""
        dim, located = self.result_dim(x.dim), self.locate(x.dim, x.stride)
        return packed_like(replace(x, dim=dim, stride=located[0])) if located else packed_strides(dim)

    def _inferred(self, use: Use) -> Inference:
        x = use.inputs["X"]
        return self, _result(use, x, self.result_dim(x.dim), self.packed_result(x))


@dataclass(frozen=True)
class Reshape(View):
    """The same elements under other dims, in row-major order, as `torch.reshape` takes them."""

    tag = "RESHAPE"
    output_ports = (Port("Y", f"As an output, row-major. {_TYPE}"),)
    shorthands: ClassVar[Mapping[str, object]] = {"stride": Annotated[Shape, "Y's strides, unless Y declares them."]}

    varying_attributes = ("dim", "stride")

    dim: Annotated[Shape, "Y's dims, unless Y declares them. One may be -1, for whatever size is left."] = ()
    reshape_mode: Annotated[
        Literal["LOGICAL", "VIEW_ONLY"],
        "VIEW_ONLY pairs the elements in the order of X's and Y's strides. It is the default in cudnn-frontend's JSON.",
    ] = "LOGICAL"

    @classmethod
    def from_frontend(cls, node: dict[Any, Any], tensors: Mapping[str, dict[Any, Any]]) -> None:
        node.setdefault("reshape_mode", "VIEW_ONLY")
        if "stride" not in node and "Y" in tensors and "stride" not in tensors["Y"]:
            tensors["Y"]["layout"] = "channels_last"

    def check(self, use: Use) -> None:
        y, stride = use.outputs["Y"], use.given.get("stride")
        if not (dim := self.dim or y.dim):
            use.fault(Code.MISSING_DIM, "Y", f"Y `{y.name}` has no dims", "give the node a `dim`")
        elif [size for size in dim if size < 1] not in ([], [-1]):
            use.fault(Code.INVALID_VALUE, "dim", f"`dim` is {list(dim)}, but each size must be 1 or more, or a lone -1")
        elif stride and (len(stride) != len(dim) or min(stride) < 0):
            message = f"`stride` is {list(stride)}, but needs a step of 0 or more for each axis of {list(dim)}"
            use.fault(Code.INVALID_VALUE, "stride", message)

    def infer(self, use: Use) -> Inference | None:
        x, given = use.inputs["X"], self.dim or use.outputs["Y"].dim or ()
        known = prod(size for size in given if size != -1)
        dim = tuple(x.size // known if size == -1 else size for size in given)
        if prod(dim) != x.size:
            message = f"{use.show('X')} has {x.size} elements, which do not make up {list(given)}"
            use.fault(Code.SHAPE_MISMATCH, "dim" if self.dim else "Y", message)
            return None
        op = replace(self, dim=dim)
        if "stride" in use.given or use.outputs["Y"].is_output or self.reshape_mode == "VIEW_ONLY":
            return op, _result(use, x, dim, use.given.get("stride") or packed_strides(dim))
        return op._inferred(use)

    def result_dim(self, dim: Shape) -> Shape:
        return self.dim

    def locate(self, dim: Shape, stride: Shape) -> tuple[Shape, int] | None:
        axes = [(size, step) for size, step in zip(dim, stride, strict=True) if size > 1]
        found, left, step = [], 1, 1  # `left` elements of X, `step` apart, are not yet given to an axis of Y
        for size in reversed(self.dim):
            while left % size:
                outer, outer_step = axes.pop()
                if left == 1:
                    step = outer_step
                elif outer_step != left * step:
                    return None
                left *= outer
            found.append(step)
            left, step = left // size, step * size
        return tuple(reversed(found)), 0

    def inverse(self, dim: Shape) -> View:
        return Reshape(dim)

    def of_operand(self, dim: Shape, operand: Shape) -> View | None:
        steps = tuple(step if size > 1 else 0 for size, step in zip(operand, packed_strides(operand), strict=True))
        located = self.locate(dim, steps)
        if located is None:
            return None
        return Reshape(tuple(size if step else 1 for size, step in zip(self.dim, located[0], strict=True)))


@dataclass(frozen=True)
class Transpose(View):
    """X with its axes in another order."""

    tag = "TRANSPOSE"
    output_ports = (Port("Y", f"Packed in X's order in memory. {_TYPE}"),)

    permutation: Annotated[Shape, "Y's axis i is X's axis `permutation[i]`, from the end if negative."]

    def infer(self, use: Use) -> Inference | None:
        rank = len(use.inputs["X"].dim)
        axes = tuple(axis + rank if axis < 0 else axis for axis in self.permutation)
        if sorted(axes) != list(range(rank)):
            message = f"`permutation` is {list(self.permutation)}, but must list each axis of {use.show('X')} once"
            use.fault(Code.INVALID_VALUE, "permutation", message, f"the axes are 0 to {rank - 1}, or {-rank} to -1")
            return None
        return Transpose(axes)._inferred(use)

    def result_dim(self, dim: Shape) -> Shape:
        return tuple(dim[axis] for axis in self.permutation)

    def locate(self, dim: Shape, stride: Shape) -> tuple[Shape, int]:
        return self.result_dim(stride), 0

    def inverse(self, dim: Shape) -> View:
        return Transpose(tuple(map(self.permutation.index, range(len(dim)))))


class Taken(NamedTuple):
    """Evenly spaced positions along one axis: a `range` whose ends may vary. With `of`, equal ones compare equal."""

    first: int
    length: int
    step: int

    @classmethod
    def of(cls, start: int, stop: int, step: int = 1) -> "Taken":
        length = ceil_div(stop - start, step)
        return cls(start, length, step if length > 1 else 1)

    @property
    def last(self) -> int:
        return self.first + (self.length - 1) * self.step


def _are_steps(value: object) -> bool:
    return isinstance(value, list) and all(type(step) is int and step > 0 for step in value)


@dataclass(frozen=True)
class Slice(View):
    """A range of X along each axis."""

    tag = "SLICE"
    output_ports = (Port("Y", f"Packed in X's axis order. {_TYPE}"),)
    varying_attributes = ("slices",)

    slices: Annotated[Ranges, "`[start, stop]` for every axis, with 0 <= start < stop <= its size."]
    slice_strides: Annotated[Shape, "The step along each axis; 1 for those left out at the end."] = ()

    @classmethod
    def from_frontend(cls, node: dict[Any, Any], tensors: Mapping[str, dict[Any, Any]]) -> None:
        """The frontend's Y has the strides of a window on X."""
        outer, steps = tensors.get("X", {}).get("stride", []), node.get("slice_strides", [])
        if "Y" in tensors and outer and _are_steps(outer) and _are_steps(steps):
            window = [stride * step for stride, step in zip_longest(outer, steps, fillvalue=1)]
            tensors["Y"].setdefault("stride", window)

    @classmethod
    def along(cls, dim: Shape, axis: int, start: int, stop: int) -> "Slice":
        return cls(tuple((start, stop) if i == axis else (0, size) for i, size in enumerate(dim)), (1,) * len(dim))

    def infer(self, use: Use) -> Inference | None:
        dim, steps = use.inputs["X"].dim, self.slice_strides
        if len(self.slices) != len(dim):
            message = f"`slices` has {len(self.slices)} ranges, but needs one for each axis of {use.show('X')}"
            use.fault(Code.SHAPE_MISMATCH, "slices", message, "`[0, SIZE]` keeps a whole axis")
            return None
        for axis, ((start, stop), size) in enumerate(zip(self.slices, dim, strict=True)):
            if not 0 <= start < stop <= size:
                message = f"[{start}, {stop}] is not a range of one or more elements on axis {axis} of {use.show('X')}"
                use.fault(Code.SHAPE_MISMATCH, "slices", message, f"it needs 0 <= start < stop <= {size}")
        if len(steps) > len(dim) or min(steps, default=1) < 1:
            message = f"`slice_strides` is {list(steps)}, but needs at most {len(dim)} steps, each 1 or more"
            use.fault(Code.INVALID_VALUE, "slice_strides", message)
        if use.failed:
            return None
        return Slice(self.slices, steps + (1,) * (len(dim) - len(steps)))._inferred(use)

    @property
    def ranges(self) -> list[Taken]:
        return [Taken.of(*ends, step) for ends, step in zip(self.slices, self.slice_strides, strict=True)]

    def result_dim(self, dim: Shape) -> Shape:
        return tuple(taken.length for taken in self.ranges)

    def locate(self, dim: Shape, stride: Shape) -> tuple[Shape, int]:
        axes = list(zip(self.ranges, stride, strict=True))
        strides = tuple(step * taken.step for taken, step in axes)
        return strides, sum(step * taken.first for taken, step in axes)

    def of_operand(self, dim: Shape, operand: Shape) -> View:
        kept = tuple(ends if size > 1 else (0, 1) for ends, size in zip(self.slices, operand, strict=True))
        return replace(self, slices=kept)


@dataclass(frozen=True)
class Concatenate(Rearrangement):
    """The inputs, joined along one axis."""

    tag = "CONCATENATE"
    input_ports = (Port("0", "The first part; `1` is the next, and so on. `inputs` may also be a list.", repeats=True),)
    output_ports = (Port("Y", f"Packed in the first part's axis order. {_TYPE}"),)
    frontend_unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"in_place_index": ()}

    axis: Annotated[int, "The axis to join along, from the end if negative."]

    def infer(self, use: Use) -> Inference | None:
        first = use.inputs["0"]
        if not -len(first.dim) <= self.axis < len(first.dim):
            use.fault(Code.INVALID_VALUE, "axis", f"`axis` is {self.axis}, but {use.show('0')} has no such axis")
            return None
        axis = self.axis % len(first.dim)
        before, after = first.dim[:axis], first.dim[axis + 1 :]
        for port, part in use.inputs.items():
            if (len(part.dim), part.dim[:axis], part.dim[axis + 1 :]) != (len(first.dim), before, after):
                message = f"{use.show(port)} and {use.show('0')} must agree on every axis but {axis}"
                use.fault(Code.SHAPE_MISMATCH, port, message)
                return None
        dim = (*before, sum(part.dim[axis] for part in use.inputs.values()), *after)
        widest = max(use.inputs.values(), key=lambda part: (part.dtype.is_float, part.dtype.bits))
        return Concatenate(axis), _result(use, widest, dim, packed_like(first, dim))

    def parts(self, dims: Sequence[Shape]) -> list[Slice]:
        """The slice of Y that each input fills, given their dims in order."""
        slices, start = [], 0
        for dim in dims:
            slices.append(Slice.along(dim, self.axis, start, start + dim[self.axis]))
            start += dim[self.axis]
        return slices
