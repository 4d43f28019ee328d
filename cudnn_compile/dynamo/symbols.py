"""The symbols of a traced graph: where a call shows their values, and the graph with those in their place."""

from typing import Any, Literal, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from cudnn_compile.importing.aten.sizes import Sizes
from cudnn_compile.importing.sizes import comparing_values, fixed

Symbol = Any  # SymPy's

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)


class Reader(NamedTuple):
    """The argument at `position` is the symbol, or has it as the size or the stride of an axis."""

    example: torch.SymInt
    position: int
    part: Literal["size", "stride"] | None = None
    axis: int = 0

    def read(self, argument: Any) -> int:
        value: int = getattr(argument, self.part)(self.axis) if self.part else argument
        return value


def places_of_symbols(graph: Graph) -> dict[Symbol, list[Reader]]:
    """Where the arguments show each symbol, the quickest to read first. One that depends on data has no place."""
    examples = list(enumerate(node.meta.get("val") for node in graph.find_nodes(op="placeholder")))
    readers = [Reader(example, position) for position, example in examples]
    for position, example in examples:
        if isinstance(example, torch.Tensor) and example.layout == torch.strided:
            readers += (Reader(size, position, "size", axis) for axis, size in enumerate(example.shape))
            readers += (Reader(step, position, "stride", axis) for axis, step in enumerate(example.stride()))
    places: dict[Symbol, list[Reader]] = {}
    for reader in readers:
        size = reader.example
        if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and not free_unbacked_symbols(size):
            places.setdefault(size.node.expr, []).append(reader)
    return places


def with_numbers(graph: Graph, sizes: Sizes) -> Graph:
    """A copy of the graph, with numbers in place of the nodes that compute from its sizes alone."""
    copy = Graph()
    results: dict[Node, Any] = {}
    for node in graph.nodes:
        number = _number(node, results, sizes)
        if number is None or node.op == "placeholder":
            results[node] = copy.node_copy(node, results.__getitem__)
        if number is not None:
            results[node] = number
    return copy


def _number(node: Node, results: dict[Node, Any], sizes: Sizes) -> Any:
    example = node.meta.get("val")
    if isinstance(example, torch.SymInt) and example.node.expr.free_symbols <= sizes.symbols.keys():
        return sizes.one(example)
    if node.op != "call_function" or not isinstance(example, _NUMBERS):
        return None
    if any(isinstance(results[operand], Node) for operand in node.all_input_nodes):
        return example if isinstance(example, int) else None  # such as a size that was static after all
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), results.__getitem__)
    if isinstance(example, bool | torch.SymBool):
        with comparing_values(args):
            return node.target(*args, **kwargs)
    return node.target(*fixed(args), **kwargs)
