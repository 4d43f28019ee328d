"""Edits an FX graph whose nodes have fake tensors as examples."""

from collections.abc import Callable
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.fx import Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from cudnn_compile.importing.aten.converters import decompositions


def example_of(node: Any) -> Any:
    return node.meta["val"] if isinstance(node, Node) else node


def insert(place: Node, function: Callable[..., Any], *arguments: Any) -> Any:
    """Traces `function(*arguments)` into the graph, before `place`, and returns the nodes of its results."""
    nodes = list(dict.fromkeys(leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Node)))

    def of_nodes(*examples: Any) -> Any:
        return function(*map_arg(arguments, lambda node: examples[nodes.index(node)]))

    examples = [example_of(node) for node in nodes]
    mode = detect_fake_mode(examples) or detect_fake_mode([place.meta.get("val")]) or torch._subclasses.FakeTensorMode()
    with mode, torch.no_grad(), torch._C._DisableAutocast():
        traced = make_fx(of_nodes, decomposition_table=decompositions())(*examples).graph
    traced.eliminate_dead_code()
    copies = dict(zip(traced.find_nodes(op="placeholder"), nodes, strict=True))
    with place.graph.inserting_before(place):
        results = place.graph.graph_copy(traced, copies)
    inherited = {key: value for key, value in place.meta.items() if key in ("partitioner_tag", "nn_module_stack")}
    for copy in set(copies.values()) - set(nodes):
        copy.meta |= inherited
    return results


def replace(node: Node, replacement: Node) -> None:
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)
