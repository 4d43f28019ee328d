"""A graph as AOTAutograd hands it over, and what its nodes' fake tensors say about them."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils import _pytree as pytree

from cudnn_compile.dynamo import gpu
from cudnn_compile.dynamo.options import Options
from cudnn_compile.importing.aten.sizes import Sizes
from cudnn_compile.importing.sizes import evaluated, varies
from cudnn_compile.importing.values import Refused
from cudnn_compile.ir import Shape

Boxed = Callable[[list[Any]], Any]  # it takes its arguments in a list, which it empties so that they can be freed
COPY = torch.ops.aten.copy_.default  # how a graph, functional but for these, updates its inputs


@dataclass(frozen=True)
class Traced:
    """`names` has the user's names for some placeholders. The inputs at `static`, such as weights, seldom move."""

    name: str
    module: GraphModule
    names: Mapping[str, str]
    static: frozenset[int]
    options: Options


@dataclass(frozen=True)
class Layout:
    dim: Shape
    stride: Shape
    dtype: torch.dtype

    @classmethod
    def of(cls, node: Node, sizes: Sizes) -> "Layout":
        example = node.meta["val"]
        return cls(sizes.of(example.shape), sizes.of(example.stride()), example.dtype)

    @property
    def varies(self) -> bool:
        return varies((self.dim, self.stride))

    def at(self, values: Mapping[str, int]) -> "Layout":
        return Layout(evaluated(self.dim, values), evaluated(self.stride, values), self.dtype)

    def _moving_axes(self) -> list[tuple[int, int]]:
        return sorted((step, size) for step, size in zip(self.stride, self.dim, strict=True) if size > 1)

    @property
    def span(self) -> int:
        return 1 + sum((size - 1) * step for step, size in self._moving_axes())

    @property
    def may_overlap(self) -> bool:
        reach = 1
        for step, size in self._moving_axes():
            if step < reach:
                return True
            reach += (size - 1) * step
        return False

    @property
    def is_dense(self) -> bool:
        return not self.may_overlap and self.span == math.prod(self.dim)

    def has_strides(self, stride: Shape) -> bool:
        return all(size == 1 or have == want for size, have, want in zip(self.dim, stride, self.stride, strict=True))


def tensors_in(node: Node) -> list[Any]:
    """The fake tensors among a node's results."""
    return [leaf for leaf in pytree.tree_leaves(node.meta.get("val")) if isinstance(leaf, torch.Tensor)]


def bytes_of(node: Node, sizes: Sizes) -> int:
    """Those of its results, or 0 if they depend on data."""
    try:
        return sum(math.prod(sizes.of(tensor.shape)) * tensor.dtype.itemsize for tensor in tensors_in(node))
    except Refused:
        return 0


def device_of(graph: Graph) -> torch.device | None:
    """The first GPU that the graph uses."""
    return next(filter(gpu.is_gpu, (tensor.device for node in graph.nodes for tensor in tensors_in(node))), None)


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return node.target is torch.ops.aten._unsafe_view.default or getattr(node.target, "is_view", False)


def written_inputs(graph: Graph) -> set[Node]:
    mutating = (node for node in graph.nodes if getattr(getattr(node.target, "_schema", None), "is_mutable", False))
    return {owner_of(target) for node in mutating for target in pytree.tree_leaves(node.args[0])}


def owner_of(node: Node) -> Node:
    """The node whose memory this one's result lies in."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node
