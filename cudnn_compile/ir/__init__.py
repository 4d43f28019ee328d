"""The typed graph: every tensor has dims, strides and a type, and the nodes are in dependency order."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import ClassVar, Literal

from cudnn_compile import sizes
from cudnn_compile.dtypes import DType

Shape = tuple[int, ...]  # in a graph with `ranges`, some are `sizes.Size`s
Role = Literal["input", "output", "virtual", "constant", "scalar"]
Pattern = Literal["elementwise", "rows", "contraction", "view", "standalone"]


def packed_strides(dim: Sequence[int], order: Iterable[int] | None = None) -> Shape:
    """Strides without gaps. `order` lists the axes from outermost to innermost; the default is row-major."""
    stride, step = [0] * len(dim), 1
    for axis in reversed(list(range(len(dim)) if order is None else order)):
        stride[axis] = step
        step *= dim[axis]
    return tuple(stride)


@dataclass(frozen=True)
class Tensor:
    """A `constant` holds `value`; a `scalar` is a host value given at each call. Both have one element.

    A `weight` does not change between calls: it is such an input or, once `passes.weights` has marked them, a virtual
    tensor that is computed from such inputs once.
    """

    name: str
    dim: Shape
    stride: Shape
    dtype: DType
    role: Role
    alignment: int = 16
    uid: int | None = None
    value: int | float | None = None
    alias: str | None = None
    weight: bool = False
    has_room: bool = False  # in a region: its sizes vary, and it lies in the workspace, with memory for its largest

    @property
    def size(self) -> int:
        return prod(self.dim)

    @property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        return 1 + sum((d - 1) * s for d, s in zip(self.dim, self.stride, strict=True))

    @property
    def nbytes(self) -> int:
        return self.dtype.bytes_of(self.span)

    @property
    def has_whole_bytes(self) -> bool:
        """What INT4 needs: elements pair up along an axis of stride 1, and every other stride is even."""
        *outer, inner = self.axis_order
        is_paired = self.stride[inner] == 1 and self.dim[inner] % 2 == 0
        return is_paired and all(self.dim[axis] == 1 or self.stride[axis] % 2 == 0 for axis in outer)

    @property
    def as_passed(self) -> "Tensor":
        """The array that a caller passes. For INT4 it holds bytes, so that the axis of stride 1 is half as long."""
        if self.dtype is not DType.INT4:
            return self
        inner = self.axis_order[-1]
        dim = tuple(size // 2 if axis == inner else size for axis, size in enumerate(self.dim))
        return replace(self, dim=dim, stride=tuple((step + 1) // 2 for step in self.stride), dtype=DType.UINT8)

    @property
    def axis_order(self) -> Shape:
        """The axes from outermost to innermost. Size-1 and broadcast axes come first: their strides say nothing."""
        moving = [a for a, d in enumerate(self.dim) if d > 1 and self.stride[a]]
        rest = [a for a in range(len(self.dim)) if a not in moving]
        return (*rest, *sorted(moving, key=self.stride.__getitem__, reverse=True))

    def strides_over(self, dim: Sequence[int]) -> Shape:
        """This tensor's strides when it is broadcast to `dim`: 0 on each axis that it lacks or has size 1 on."""
        own = tuple(s if d > 1 else 0 for d, s in zip(self.dim, self.stride, strict=True))
        return ((0,) * len(dim) + own)[len(own) :]


@dataclass(frozen=True)
class Operation:
    """What a node does. Each subclass in `ops` is one tag, and its fields are the attributes."""

    tag: ClassVar[str]
    # How it fuses. `elementwise`: with anything of its shape. `rows`: around its sums over rows. `contraction`: as a
    # product with an epilogue. `view`: by sharing memory. `standalone`: with nothing.
    pattern: ClassVar[Pattern] = "elementwise"
    # A contraction of several stages, as attention is. It fuses only with elementwise work on its first output.
    is_staged: ClassVar[bool] = False
    int4_ports: ClassVar[tuple[str, ...]] = ()  # where its kernels read INT4 as it is stored


@dataclass(frozen=True)
class Node:
    """`inputs` and `outputs` map ports to tensor names. `compute` is INT64 for exact integer arithmetic."""

    name: str
    op: Operation
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    compute: DType = DType.FLOAT
    # Its result reaches an output without passing through fewer than 32 bits. `simplify` sets it on contractions.
    needs_full_precision: bool = False
    rounds_result: bool = False  # its readers get no more bits than its type has; see ops/precision.py


@dataclass(frozen=True)
class Options:
    """The settings that limit which engines may run a graph."""

    allow_tf32: bool = False
    deterministic: bool = False
    max_workspace: int | None = None


@dataclass(frozen=True)
class Graph:
    """A valid graph, or a region of one. `params` records the values that its dims were computed from.

    Once views are placed, `windows` maps each tensor that lies in another's memory to that tensor and a byte offset.
    """

    name: str
    tensors: Mapping[str, Tensor]
    nodes: tuple[Node, ...]
    options: Options = Options()
    params: Mapping[str, int] = field(default_factory=dict)
    windows: Mapping[str, tuple[str, int]] = field(default_factory=dict)

    def having(self, *roles: Role) -> list[Tensor]:
        """The tensors that have one of these roles."""
        return [t for t in self.tensors.values() if t.role in roles]

    @cached_property
    def band(self) -> sizes.Band | None:
        """The settings over which its sizes vary. None if they are all numbers."""
        return sizes.band_of((self.tensors, [node.op for node in self.nodes], self.windows))

    def at(self, setting: Mapping[str, int]) -> "Graph":
        """The graph with fixed sizes, at these values of its varying parameters."""
        if self.band is None:
            return self
        return replace(sizes.at(self, setting), params={**self.params, **setting} if self.params else {})

    @cached_property
    def typical(self) -> "Graph":
        """The graph at the sizes that it is timed at."""
        return self.at(self.band.typical) if self.band else self

    def allows_tf32(self, node: Node) -> bool:
        """By the graph's option, or by a convolution's attribute of the same name."""
        return self.options.allow_tf32 or getattr(node.op, "allow_tf32", False)

    def dims_at(self, node: Node) -> dict[str, Shape]:
        """The dims at each of a node's ports."""
        return {port: self.tensors[name].dim for port, name in (*node.inputs.items(), *node.outputs.items())}

    @cached_property
    def contractions(self) -> tuple[Node, ...]:
        """The matrix products, convolutions and attention nodes."""
        return tuple(node for node in self.nodes if node.op.pattern == "contraction")

    @property
    def contraction(self) -> Node | None:
        """The first contraction, if there is one."""
        return self.contractions[0] if self.contractions else None

    @property
    def standalone(self) -> Node | None:
        """The first node that fuses with nothing, if there is one. In a region it is the only node."""
        return next((node for node in self.nodes if node.op.pattern == "standalone"), None)

    @cached_property
    def producers(self) -> Mapping[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs.values()}

    @cached_property
    def consumers(self) -> Mapping[str, Sequence[Node]]:
        """The nodes that read each tensor, in order, each once."""
        readers: dict[str, list[Node]] = {name: [] for name in self.tensors}
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs.values()):
                readers[name].append(node)
        return readers
