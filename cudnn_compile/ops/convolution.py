"""CONV_FPROP, CONV_DGRAD and CONV_WGRAD."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Annotated, ClassVar, Literal, NamedTuple

from cudnn_compile.codes import Code
from cudnn_compile.ir import Graph, Node, Shape, Tensor
from cudnn_compile.ops.base import FixedAxes, Inference, Op, Port, Result, Use
from cudnn_compile.ops.matmul import warn_of_float_operand
from cudnn_compile.ops.shapes import channels_last

# Each attribute's least value is also its default.
_LEAST = {"padding": 0, "pre_padding": 0, "post_padding": 0, "stride": 1, "dilation": 1}


class Roles(NamedTuple):
    """The ports that hold the forward convolution's input, filter and result, or their gradients."""

    x: str
    w: str
    y: str


class _Operand(NamedTuple):
    """The dims at a port. As a string, it is how messages name the tensor."""

    port: str
    dim: Shape
    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Convolution(Op):
    """What a convolution and its two gradients share: each computes one of three tensors from the other two."""

    pattern = "contraction"
    roles: ClassVar[Roles]
    needed_dim: ClassVar[str | None] = None  # the form of the output's `dim`, where that cannot be inferred
    shorthands: ClassVar[Mapping[str, object]] = {"padding": Annotated[Shape, "Sets both paddings."]}

    pre_padding: Annotated[Shape, "Zeros before each spatial axis of X; 0 by default."] = ()
    post_padding: Annotated[Shape, "Zeros after each spatial axis of X; 0 by default."] = ()
    stride: Annotated[Shape, "The filter's step along each spatial axis; 1 by default."] = ()
    dilation: Annotated[Shape, "The spacing of the filter's taps along each spatial axis; 1 by default."] = ()
    math_mode: Annotated[
        Literal["CROSS_CORRELATION", "CONVOLUTION"], "CONVOLUTION flips the filter; PyTorch does not."
    ] = "CROSS_CORRELATION"
    allow_tf32: Annotated[bool, "As the graph's `allow_tf32`, for this node alone."] = False

    def tensors(self, node: Node, graph: Graph) -> list[Tensor]:
        """The node's tensors in the order of `roles`."""
        return [graph.tensors[{**node.inputs, **node.outputs}[port]] for port in self.roles]

    def terms(self, dims: Mapping[str, Shape]) -> int:
        """The most products that are added up for one element of the output."""
        raise NotImplementedError

    def exact_operands(self, use: Use) -> Sequence[Tensor]:
        return list(use.inputs.values())

    def check(self, use: Use) -> None:
        for key, least in _LEAST.items():
            if min(use.given.get(key) or [least]) < least:
                use.fault(Code.INVALID_VALUE, key, f"`{key}` is {list(use.given[key])}, but must be at least {least}")
        if use.given.get("padding") and (self.pre_padding or self.post_padding):
            message = "`padding` sets both `pre_padding` and `post_padding`, so neither may stand beside it"
            use.fault(Code.CONFLICTING_KEYS, "padding", message)
        ((port, result),) = use.outputs.items()
        if self.needed_dim and result.dim is None:
            help = f"add `{result.name}: {{dim: {self.needed_dim}}}` under `tensors`"
            use.fault(Code.MISSING_DIM, port, f"{port} `{result.name}` needs a `dim`: it cannot be inferred", help)

    def fixed_axes(self, use: Use) -> Iterable[FixedAxes]:
        images = (FixedAxes(port, slice(1, 2), "an image's channels") for port in self.roles[::2])
        return [*images, FixedAxes(self.roles.w, slice(None), "the filters")]

    def infer(self, use: Use) -> Inference | None:
        ((written, result),) = use.outputs.items()
        dims = {port: tensor.dim for port, tensor in use.inputs.items()}
        if self.needed_dim and result.dim is not None:
            dims[written] = result.dim
        x, w, *given = (
            _Operand(port, dims[port], f"{port} `{use.names[port]}` {list(dims[port])}")
            for port in self.roles
            if port in dims
        )
        _check_ranks(use, x, w, *given)
        if use.failed:
            return None
        zeros, ones = (0,) * (len(x.dim) - 2), (1,) * (len(x.dim) - 2)
        padding = use.given.get("padding") or zeros
        op = replace(
            self,
            pre_padding=self.pre_padding or padding,
            post_padding=self.post_padding or padding,
            stride=self.stride or ones,
            dilation=self.dilation or ones,
        )
        lengths = op._output_size(x.dim, w.dim)
        for y in given:
            _check_result(use, x, w, y)
        _check_groups(use, x, w)
        if given and lengths != given[0].dim[2:]:
            op._report_wrong_output_size(use, x, w, *given)
        elif min(lengths) < 1:
            use.fault(Code.SHAPE_MISMATCH, w.port, op._describe_output_size(x, w))
        warn_of_float_operand(use, *(port.name for port in self.input_ports))
        if w.dim[1] > 1:
            _warn_of_repack(use)
        dim = dims.get(written, (x.dim[0], w.dim[0], *lengths))
        return op, {written: Result(dim, channels_last(dim))}

    def reaches(self, w: Shape) -> Shape:
        """How many pixels of X a filter spans, along each spatial axis."""
        return tuple((taps - 1) * dilation + 1 for taps, dilation in zip(w[2:], self.dilation, strict=True))

    def longest_padded(self, x: Shape) -> int:
        """The longest spatial axis of X with its padding: no filter reaches further from X than that."""
        return max(map(sum, zip(x[2:], self.pre_padding, self.post_padding, strict=True)))

    def _output_size(self, x: Shape, w: Shape) -> Shape:
        axes = zip(x[2:], self.pre_padding, self.post_padding, self.reaches(w), self.stride, strict=True)
        return tuple((size + pre + post - reach) // stride + 1 for size, pre, post, reach, stride in axes)

    def _describe_output_size(self, x: _Operand, w: _Operand) -> str:
        lengths = list(self._output_size(x.dim, w.dim))
        return (
            f"{x} and {w} with padding {list(self.pre_padding)} and {list(self.post_padding)}, "
            f"stride {list(self.stride)} and dilation {list(self.dilation)} give "
            + (str(lengths) if min(lengths) > 0 else "nothing: the filter is larger than the padded input")
        )

    def _report_wrong_output_size(self, use: Use, x: _Operand, w: _Operand, y: _Operand) -> None:
        lengths, fitting_pre, fitting_post = self._output_size(x.dim, w.dim), [], []
        for axis, (pre, post) in enumerate(zip(self.pre_padding, self.post_padding, strict=True)):
            if lengths[axis] != y.dim[2 + axis]:
                needed = (y.dim[2 + axis] - 1) * self.stride[axis] + self.reaches(w.dim)[axis] - x.dim[2 + axis]
                # A stride may leave the end of X unread, so a small excess needs no padding.
                total = 0 if -self.stride[axis] < needed < 0 else needed
                pre = pre if 0 < pre <= total else (total + 1) // 2
                post = total - pre
            fitting_pre.append(pre)
            fitting_post.append(post)
        fits = min(fitting_pre + fitting_post) >= 0
        help = f"`pre_padding: {fitting_pre}` and `post_padding: {fitting_post}` would make DY fit" if fits else None
        message = f"{y} has spatial size {list(y.dim[2:])}, but {self._describe_output_size(x, w)}"
        use.fault(Code.SHAPE_MISMATCH, y.port, message, help)


_X = Port("X", "The convolution's input, [N, C, spatial...].")
_W = Port("W", "The filters, [K, C / groups, filter...].", data="weight", meets_padding=True)


@dataclass(frozen=True)
class ConvFprop(Convolution):
    """A convolution over one to three spatial axes. Groups are X's channels over W's second axis."""

    tag = "CONV_FPROP"
    roles = Roles("X", "W", "Y")
    input_ports = (_X, _W)
    output_ports = (Port("Y", "[N, K, spatial...], channels last."),)

    def terms(self, dims: Mapping[str, Shape]) -> int:
        return prod(dims["W"][1:])


@dataclass(frozen=True)
class ConvDgrad(Convolution):
    """The gradient of a convolution with respect to its input; also called a transposed convolution."""

    tag = "CONV_DGRAD"
    roles = Roles("DX", "W", "DY")
    needed_dim = "[N, C, spatial sizes...]"
    input_ports = (Port("DY", "The gradient of the result, [N, K, spatial...]; checked against DX and W."), _W)
    output_ports = (Port("DX", "[N, C, spatial...], channels last. Its `dim` must be declared."),)

    def terms(self, dims: Mapping[str, Shape]) -> int:
        return prod(dims["W"]) // dims["DX"][1]


@dataclass(frozen=True)
class ConvWgrad(Convolution):
    """The gradient of a convolution with respect to its filter, over one to three spatial axes."""

    tag = "CONV_WGRAD"
    roles = Roles("X", "DW", "DY")
    needed_dim = "[K, C / groups, filter sizes...]"
    input_ports = (
        _X,
        Port(
            "DY",
            "The gradient of its result, [N, K, spatial...]; checked against X, DW and the attributes.",
            data="weight",
            meets_padding=True,
        ),
    )
    output_ports = (Port("DW", "[K, C / groups, filter...], channels last. Its `dim` must be declared."),)

    def terms(self, dims: Mapping[str, Shape]) -> int:
        return prod(dims["DY"]) // dims["DY"][1]


def _check_ranks(use: Use, x: _Operand, *others: _Operand) -> None:
    rank = len(x.dim)
    if not 3 <= rank <= 5:
        use.fault(Code.SHAPE_MISMATCH, x.port, f"{x} must be [N, C] and one to three spatial axes")
        return
    for other in others:
        if len(other.dim) != rank:
            use.fault(Code.SHAPE_MISMATCH, other.port, f"{other} must have the rank of {x}")
    for key in _LEAST:
        if (values := use.given.get(key)) and len(values) != rank - 2:
            message = f"`{key}` is {list(values)}, but needs {rank - 2}: one for each spatial axis of {x}"
            use.fault(Code.SHAPE_MISMATCH, key, message)


def _check_result(use: Use, x: _Operand, w: _Operand, y: _Operand) -> None:
    if x.dim[0] != y.dim[0]:
        message = f"{x} and {y} disagree on the batch size: {x.dim[0]} against {y.dim[0]}"
        use.fault(Code.SHAPE_MISMATCH, y.port, message)
    if y.dim[1] != w.dim[0]:
        use.fault(Code.SHAPE_MISMATCH, y.port, f"{y} has {y.dim[1]} channels, but {w} has {w.dim[0]} filters")


def _check_groups(use: Use, x: _Operand, w: _Operand) -> None:
    groups, left_over = divmod(x.dim[1], w.dim[1])
    if left_over:
        message = f"{w} takes {w.dim[1]} channels a group, which does not divide the {x.dim[1]} of {x}"
        use.fault(Code.SHAPE_MISMATCH, w.port, message)
    elif w.dim[0] % groups:
        message = f"the {w.dim[0]} filters of {w} do not divide among the {groups} groups of {x}"
        use.fault(Code.SHAPE_MISMATCH, w.port, message)


def _warn_of_repack(use: Use) -> None:
    for port, tensor in use.inputs.items():
        if tensor.dtype.size <= 2 and tensor.dim[1] > 1 and tensor.stride[1] != 1 and not tensor.weight:
            message = f"{use.show(port)} has strides {list(tensor.stride)}, not channels last, which forces a repack"
            use.fault(Code.FORCED_REPACK, port, message, f"give `{tensor.name}` `layout: channels_last`")
