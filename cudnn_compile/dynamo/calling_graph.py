"""The FX graph that calls an arranged graph's plans, with PyTorch's own operators between them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from cudnn_compile.dynamo.arranging import Arranged
from cudnn_compile.dynamo.calls import PlanCall, Setting
from cudnn_compile.dynamo.partition import Piece, is_update
from cudnn_compile.dynamo.symbols import Reader
from cudnn_compile.dynamo.traced import Layout
from cudnn_compile.importing.sizes import Size


def calling_graph(arranged: Arranged, calls: Mapping[Piece, PlanCall]) -> Graph:
    """It takes the graph's inputs, and then the tensors that each call holds."""
    graph, outer = arranged.graph, Graph()
    results = {node: outer.node_copy(node) for node in graph.find_nodes(op="placeholder")}
    held = {piece: [outer.placeholder("held") for _ in range(call.held.count)] for piece, call in calls.items()}
    placeholders = list(outer.nodes)
    for node in placeholders:
        node.target = node.name
    showing = tuple(placeholders[reader.position] for reader in arranged.parameters.values())
    setting = outer.call_function(_setting_reader(arranged.parameters), showing) if showing else ()

    def result(node: Node) -> Node:
        if node not in results:  # a view or a constant, or an update that its piece has done
            results[node] = result(node.args[0]) if is_update(node) else outer.node_copy(node, result)
        return results[node]

    for step in arranged.steps:
        if isinstance(step, Node):
            results[step] = outer.node_copy(step, result)
            continue
        results |= {value: results[target] for value, target in step.written_to.items()}
        if step not in calls:  # none of its results has an element
            for node in step.outputs:
                layout, device = Layout.of(node, arranged.sizes), node.meta["val"].device
                placement = {"dtype": layout.dtype, "device": device}
                results[node] = outer.call_function(torch.empty_strided, (layout.dim, layout.stride), placement)
            continue
        operands = (setting, *map(result, calls[step].inputs), *held[step])
        made = torch.fx.Proxy(outer.call_function(_as_function(calls[step]), operands))
        results |= {node: made[position].node for position, node in enumerate(step.outputs)}
    outer.node_copy(graph.output_node(), result)
    if isinstance(setting, Node):
        _compute_sizes(outer, setting)
    return outer


def _compute_sizes(outer: Graph, setting: Node) -> None:
    """Gives each size that varies, among the nodes' arguments, a node of its own."""
    computed: dict[Any, Node] = {}

    def at_run_time(argument: Any) -> Any:
        if not isinstance(argument, Size):
            return argument
        if argument.expression not in computed:
            with outer.inserting_after(setting):
                computed[argument.expression] = outer.call_function(_size_reader(argument), (setting,))
        return computed[argument.expression]

    for node in list(outer.nodes):
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), at_run_time)


# FX names a call after its target, so each of these gives a plain function.


def _setting_reader(parameters: Mapping[str, Reader]) -> Callable[..., Setting]:
    def read_setting(*arguments: Any) -> Setting:
        return tuple(
            [(name, reader.read(each)) for (name, reader), each in zip(parameters.items(), arguments, strict=True)]
        )

    return read_setting


def _size_reader(size: Size) -> Callable[[Setting], int]:
    def read_size(setting: Setting) -> int:
        return size.expression.evaluate(dict(setting))

    return read_size


def _as_function(call: PlanCall) -> Callable[..., Any]:
    def run_plan(setting: Setting, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return call(tensors, setting)

    return run_plan
