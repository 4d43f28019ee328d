"""Gives views their memory.

A view is its source's buffer under other strides, and the parts of a concatenation are windows on its buffer. An
element is copied only where no strides can put it in its place.
"""

from dataclasses import dataclass, replace

from cudnn_compile.ir import Graph, Node, Shape, Tensor, packed_strides
from cudnn_compile.ops.quantized import UnpackInt4
from cudnn_compile.ops.views import Concatenate, View
from cudnn_compile.passes.editing import Editor
from cudnn_compile.sizes import gcd


def window_alignment(base: Tensor, offset: int) -> int:
    """That of a tensor which starts so many bytes into another."""
    return min(16 if base.role == "virtual" else base.alignment, gcd(offset, 16))


@dataclass(frozen=True)
class _Place:
    """Elements in the memory of the tensor `base`."""

    base: str
    dim: Shape
    stride: Shape
    offset: int = 0

    def through(self, view: View | None) -> "_Place | None":
        """The place of a view of these elements. None if there is no view, or no strides describe it."""
        if view is None or (located := view.locate(self.dim, self.stride)) is None:
            return None
        return _Place(self.base, view.result_dim(self.dim), located[0], self.offset + located[1])

    def is_at(self, other: "_Place | None") -> bool:
        return (
            other is not None
            and (self.base, self.offset) == (other.base, other.offset)
            and all(size == 1 or a == b for size, a, b in zip(self.dim, self.stride, other.stride, strict=True))
        )


class _Placer(Editor):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.requested: dict[str, _Place] = {}  # where a tensor must be written for a later view to need no copy
        self.places: dict[str, _Place] = {}

    def own(self, name: str) -> _Place:
        """The tensor in its own buffer, with its declared strides."""
        return _Place(name, self.tensors[name].dim, self.tensors[name].stride)

    def target(self, name: str) -> _Place:
        """Where the tensor is to be written."""
        return self.requested.get(name) or self.own(name)

    def place(self, name: str) -> _Place:
        """Where the tensor's readers find it."""
        return self.places.get(name) or self.target(name)

    def _input_places(self, node: Node) -> dict[str, _Place | None]:
        """Where each input must lie for the node's result to be at its target."""
        dims = [self.tensors[name].dim for name in node.inputs.values()]
        assert isinstance(node.op, View | Concatenate)
        views = [node.op.inverse(dims[0])] if isinstance(node.op, View) else node.op.parts(dims)
        return dict(zip(node.inputs, map(self.target(node.outputs["Y"]).through, views), strict=True))

    def request_in_place(self, node: Node) -> None:
        """Asks for the inputs to be written in place, unless a view of them as they are will do."""
        y = self.tensors[node.outputs["Y"]]
        is_free = y.role == "virtual" and y.name not in self.requested
        if isinstance(node.op, View) and is_free and self.own(node.inputs["X"]).through(node.op):
            return
        for port, place in self._input_places(node).items():
            part = self.tensors[node.inputs[port]]
            if place and part.role == "virtual" and part.dtype is y.dtype:
                self.requested.setdefault(part.name, place)

    def _copy(self, node: Node, name: str, place: _Place) -> str:
        copy = self.copy(node, name, dtype=self.tensors[place.base].dtype)
        self.places[copy] = place
        return copy

    def place_inputs(self, node: Node) -> None:
        """Keeps the node, and copies each input that does not already lie in its part of the result."""
        copies = {}
        for port, place in self._input_places(node).items():
            if place and not self.place(node.inputs[port]).is_at(place):
                copies[port] = self._copy(node, node.inputs[port], place)
        self.keep(node, copies)

    def place_view(self, view: View, node: Node) -> None:
        """Makes the view's result a window on its source, with a copy before or after where that is not enough."""
        x, y = self.tensors[node.inputs["X"]], self.tensors[node.outputs["Y"]]
        source, found = x.name, self.place(x.name).through(view)
        if found is None:
            if self._input_places(node)["X"]:
                self.place_inputs(node)
                return
            source = self.copy(node, x.name, stride=packed_strides(x.dim))
            found = self.own(source).through(view)
        assert found
        if x.dtype is y.dtype and (y.role == "virtual" or found.is_at(self.own(y.name))):
            self.places[y.name] = found
            self.keep(node, {"X": source})
        else:
            window = self.tensor_like(y.name, dtype=x.dtype)
            self.places[window] = found
            self.keep(node, {"X": source}, {"Y": window})
            self.pointwise(node, "IDENTITY", y.name, window)

    def place_nibbles(self, node: Node) -> None:
        """Makes the INT4 result a window on the bytes, or on a row-major copy of them. Its place counts nibbles."""
        x, y = self.tensors[node.inputs["X"]], self.tensors[node.outputs["Y"]]
        source, place = x.name, self.place(x.name)
        if not place.is_at(replace(place, stride=packed_strides(x.dim))):
            source = self.copy(node, x.name, stride=packed_strides(x.dim))
            place = self.own(source)
        self.places[y.name] = _Place(place.base, y.dim, y.stride, 2 * place.offset)
        self.keep(node, {"X": source})

    def result(self) -> Graph:
        windows = {}
        for name, place in (self.requested | self.places).items():
            if place.base != name:
                base = self.tensors[place.base]
                offset = self.tensors[name].dtype.bytes_of(place.offset)
                alignment = window_alignment(base, offset)
                self.tensors[name] = replace(self.tensors[name], stride=place.stride, alignment=alignment)
                windows[name] = base.name, offset
        return replace(super().result(), windows=windows)


def place_views(graph: Graph) -> Graph:
    """The graph with `windows`, and with the copies that it needs. Its view nodes then only order the others."""
    placer = _Placer(graph)
    for node in reversed(graph.nodes):
        if isinstance(node.op, View | Concatenate):
            placer.request_in_place(node)
    for node in graph.nodes:
        if isinstance(node.op, View):
            placer.place_view(node.op, node)
        elif isinstance(node.op, Concatenate):
            placer.place_inputs(node)
        elif isinstance(node.op, UnpackInt4):
            placer.place_nibbles(node)
        else:
            placer.keep(node)
    return placer.result()
