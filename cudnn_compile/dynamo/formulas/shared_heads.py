"""Attention over K and V whose heads the model has repeated, as transformers' `repeat_kv` does.

Grouped-query attention needs no copies, and sums their gradients itself.
"""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from cudnn_compile.dynamo import whole_ops
from cudnn_compile.dynamo.formulas import nodes
from cudnn_compile.dynamo.formulas.nodes import argument, example, operator_name

_HEADS, _TOKENS = 1, 2  # axes of an operand


def replace(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=torch._C._nn.scaled_dot_product_attention):
        operands = node.args[:3]
        if len(operands) < 3 or not whole_ops.are_ordinary(*map(example, operands)) or not nodes.is_trained(node):
            continue
        keys, values = (_before_repeating(each, _HEADS) for each in operands[1:])
        if keys and values and _heads(*keys) == _heads(*values) > 0 and example(node).ndim == 4:
            with graph.inserting_before(node):
                node.update_arg(1, graph.call_function(_as_operand, keys))
                node.update_arg(2, graph.call_function(_as_operand, values))
            node.update_kwarg("enable_gqa", True)


def _heads(source: Node, axis: int) -> int:
    return nodes.fixed_size(example(source).shape[axis])


def _as_operand(source: torch.Tensor, axis: int) -> torch.Tensor:
    return (source.squeeze(axis + 1) if source.ndim == 5 else source).transpose(_HEADS, axis)


def _before_repeating(node: Any, axis: int) -> tuple[Node, int] | None:
    """The tensor whose heads were repeated, and their axis. It may have an axis of 1 after them, for the copies."""
    if not (nodes.is_constant_in_time(node) and example(node).ndim == 4 and node.args):
        return None
    name, operand = operator_name(node), node.args[0]
    if not nodes.is_constant_in_time(operand) or example(operand).requires_grad != example(node).requires_grad:
        return None
    if name == "contiguous":
        return _before_repeating(operand, axis)
    if name == "transpose" and set(node.args[1:]) == {_HEADS, _TOKENS}:
        return _before_repeating(operand, _HEADS + _TOKENS - axis)
    if name == "repeat_interleave" and isinstance(argument(node, 1, "repeats"), int):
        return (operand, axis) if argument(node, 2, "dim") in (axis, axis - 4) else None
    if name in ("reshape", "flatten") and operator_name(operand) == "expand" and _joins_copies(node, axis):
        return operand.args[0], axis
    return None


def _joins_copies(node: Node, axis: int) -> bool:
    """Whether it joins the heads with the axis after them, which alone was expanded."""
    expanded: Any = node.args[0]
    joined, copies, source = (example(each) for each in (node, expanded, expanded.args[0]))
    if not (source.ndim == copies.ndim == 5 and source.requires_grad == copies.requires_grad):
        return False
    before, (heads, count), after = copies.shape[:axis], copies.shape[axis : axis + 2], copies.shape[axis + 2 :]
    expected = (*before, heads, 1, *after), (*before, heads * count, *after)
    return bool(statically_known_true(sym_eq((tuple(source.shape), tuple(joined.shape)), expected)))
