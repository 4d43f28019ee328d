"""Rewriting a graph, node by node."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Node, Operation, Tensor, packed_strides
from cudnn_compile.ir.regions import fresh_names
from cudnn_compile.ops.pointwise import Pointwise
from cudnn_compile.ops.shapes import broadcast, crowded_axis, packed_like
from cudnn_compile.ops.views import View


class Editor:
    """Builds a new graph from an old one's tensors and none of its nodes.

    A method that takes `served` adds nodes on behalf of that node of the old graph, and gives them its name.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.tensors = dict(graph.tensors)
        self.nodes: list[Node] = []
        self._names = fresh_names("added", self.tensors)

    def tensor_like(self, model: str, **changes: Any) -> str:
        """Adds a tensor, virtual unless `changes` say otherwise. It can be written, though its model's axes overlap."""
        name = next(self._names)
        like = self.tensors[model]
        stride = packed_like(like) if like.role == "input" and crowded_axis(like.dim, like.stride) else like.stride
        self.tensors[name] = replace(Tensor(name, like.dim, stride, like.dtype, "virtual"), **changes)
        return name

    def constant(self, value: float, dtype: DType, model: str) -> str:
        return self.tensor_like(model, dim=(1,), stride=(1,), dtype=dtype, role="constant", value=value)

    def add(self, node: Node) -> None:
        self.nodes.append(node)

    def keep(
        self, node: Node, inputs: Mapping[str, str] | None = None, outputs: Mapping[str, str] | None = None
    ) -> None:
        """Adds `node`, with some ports connected elsewhere."""
        self.add(replace(node, inputs={**node.inputs, **(inputs or {})}, outputs={**node.outputs, **(outputs or {})}))

    def pointwise(self, served: Node, op: Operation | str, output: str, *inputs: str) -> str:
        """Adds a node whose arithmetic loses nothing of its first two inputs, and returns `output`."""
        values = [self.tensors[name].dtype for name in inputs[:2]]
        compute = DType.DOUBLE if DType.DOUBLE in values else DType.FLOAT
        if getattr(op, "mode", op) == "GEN_INDEX" or not any(dtype.is_float for dtype in values):
            compute = DType.INT64
        ports = {f"IN_{i}": name for i, name in enumerate(inputs)}
        function = Pointwise(op) if isinstance(op, str) else op
        self.add(Node(served.name, function, ports, {"OUT_0": output}, compute, rounds_result=served.rounds_result))
        return output

    def view(self, served: Node, op: View, name: str, output: str | None = None) -> str:
        """Adds a view of a tensor, and returns its result, which is by default a new tensor."""
        source = self.tensors[name]
        output = output or self.tensor_like(name, dim=op.result_dim(source.dim), stride=op.packed_result(source))
        self.add(Node(served.name, op, {"X": name}, {"Y": output}))
        return output

    def copy(self, served: Node, name: str, **changes: Any) -> str:
        """Adds a copy of a tensor, in another layout or type."""
        return self.pointwise(served, "IDENTITY", self.tensor_like(name, **changes), name)

    def in_memory(self, served: Node, name: str) -> str:
        """The tensor or, if it is a constant or a host scalar, a copy of it."""
        return self.copy(served, name) if self.tensors[name].role in ("constant", "scalar") else name

    def is_needed(self, name: str) -> bool:
        """Whether a tensor of the old graph is an output, or is read."""
        return self.tensors[name].role == "output" or bool(self.graph.consumers[name])

    def masked(
        self, served: Node, name: str, axis: int, limit: str, filler: str, into: str | None = None, kept: str = "CMP_LT"
    ) -> str:
        """The tensor `name`, with `filler` wherever the index along `axis` fails the test `kept` against `limit`.

        `axis` is negative, counting from the end. The result is `into`, or else a new tensor.
        """
        tensor = self.tensors[name]
        dim = broadcast(tensor.dim, self.tensors[limit].dim) or ()
        order = range(len(dim)) if dim != tensor.dim else tensor.axis_order
        shape = {"dim": dim, "stride": packed_strides(dim, order)}
        index = self.tensor_like(name, dtype=DType.INT64, stride=packed_strides(tensor.dim))
        self.pointwise(served, Pointwise("GEN_INDEX", axis=len(tensor.dim) + axis), index, name)
        inside = self.pointwise(served, kept, self.tensor_like(name, dtype=DType.BOOLEAN, **shape), index, limit)
        return self.pointwise(served, "BINARY_SELECT", into or self.tensor_like(name, **shape), name, filler, inside)

    def result(self) -> Graph:
        used = {name for node in self.nodes for name in (*node.inputs.values(), *node.outputs.values())}
        tensors: dict[str, Tensor] = {
            n: t for n, t in self.tensors.items() if n in used or t.role in ("input", "scalar")
        }
        return replace(self.graph, tensors=tensors, nodes=tuple(self.nodes))
