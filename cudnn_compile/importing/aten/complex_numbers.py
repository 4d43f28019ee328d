"""Rewrites complex arithmetic between real tensors, as a rotary embedding has it, into real arithmetic."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from cudnn_compile.importing.aten.editing import example_of, insert, replace

aten = torch.ops.aten
Parts = tuple[Any, Any]  # the real and the imaginary one

# Each of these does the same to both parts of its first operand.
_REARRANGEMENTS = {
    **{each: each for each in (aten.alias.default, aten.detach.default, aten.clone.default, aten.neg.default)},
    **{each: each for each in (aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.expand.default)},
    **{each: each for each in (aten.permute.default, aten.slice.Tensor, aten.select.int, aten.index_select.default)},
    **{each: each for each in (aten.index.Tensor, aten.repeat.default, aten.sum.dim_IntList)},
    aten.view.default: aten.reshape.default,
}


def _product(a: Tensor, b: Tensor, c: Any, d: Any) -> Parts:
    return (a * c, b * c) if d is None else (a * c - b * d, a * d + b * c)


def _is_complex(argument: Any) -> bool:
    example = argument.meta.get("val") if isinstance(argument, Node) else None
    return isinstance(example, Tensor) and example.is_complex()


def _joined(real: Tensor, imaginary: Tensor, order: list[int]) -> Tensor:
    """With its axes in memory in the order that the nodes after it count on."""
    pairs = torch.stack([real.permute(order), imaginary.permute(order)], -1)
    return pairs.permute(*(order.index(axis) for axis in range(len(order))), len(order))


def _parts_of(node: Node, parts: dict[Node, Parts]) -> Parts | None:
    """None if it has no rewrite."""
    write: Callable[..., Parts] = partial(insert, node)
    arguments: list[Any] = [*node.args]
    first, *others = arguments or [None]
    if node.target is aten.view_as_complex.default:
        return write(lambda pairs: (pairs[..., 0], pairs[..., 1]), first)
    if node.target is aten.polar.default:
        return write(lambda size, angle: (size * angle.cos(), size * angle.sin()), *node.args)
    if node.target is aten.complex.default:
        return write(lambda real, imaginary: tuple(torch.broadcast_tensors(real, imaginary)), *node.args)
    if node.target is aten.mul.Tensor and any(factor in parts for factor in node.all_input_nodes):
        left, right = sorted(arguments, key=lambda factor: factor not in parts)
        if _is_complex(right) and right not in parts and not example_of(right).is_conj():  # such as a stored table
            return write(_product, *parts[left], *write(lambda table: torch.view_as_real(table).unbind(-1), right))
        if right in parts or not (_is_complex(right) or isinstance(right, complex)):
            return write(_product, *parts[left], *parts.get(right, (right, None)))
        return None
    if not (isinstance(first, Node) and first in parts) or node.kwargs.get("dtype") is not None:
        return None
    if node.target in (aten._conj.default, aten.conj_physical.default):
        return write(lambda real, imaginary: (real, -imaginary), *parts[first])
    if node.target in _REARRANGEMENTS:
        real, imaginary = (insert(node, _REARRANGEMENTS[node.target], part, *others) for part in parts[first])
        return real, imaginary
    return None


def take_as_pairs(placeholder: Node) -> None:
    """Makes a complex input the real tensor that `view_as_real` gives."""
    readers = set(placeholder.users)
    placeholder.meta["val"] = torch.view_as_real(example_of(placeholder).resolve_conj())
    first_call = next(node for node in placeholder.graph.nodes if node.op != "placeholder")
    placeholder.replace_all_uses_with(insert(first_call, torch.view_as_complex, placeholder), readers.__contains__)


def rewrite_complex(module: GraphModule) -> None:
    """Changes the module in place. What still needs a complex tensor keeps it."""
    parts: dict[Node, Parts] = {}
    before = list(module.graph.nodes)
    for node in before:
        if _is_complex(node) and (found := _parts_of(node, parts)):
            parts[node] = found
        elif node.target is aten.view_as_real.default and (operand := node.all_input_nodes[0]) in parts:
            replace(node, insert(node, _joined, *parts[operand], list(example_of(operand).dim_order())))
        elif node.target is aten._assert_tensor_metadata.default and node.args[0] in parts:
            module.graph.erase_node(node)
    if parts:
        kept = set(before) - parts.keys()
        module.graph.eliminate_dead_code(is_impure_node=kept.__contains__)
        module.recompile()
