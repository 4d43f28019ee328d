"""Rewrites complex arithmetic between real tensors, as a rotary embedding has it, into real arithmetic."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.utils._pytree import tree_leaves

from cudnn_compile.importing.aten.complex_formulas import FORMULAS, REAL_RESULTS, Parts, polar
from cudnn_compile.importing.aten.editing import example_of, insert, replace

aten = torch.ops.aten

# Each of these does the same to both parts of its complex operands.
_REARRANGEMENTS = {
    **{each: each for each in (aten.alias.default, aten.detach.default, aten.clone.default, aten.neg.default)},
    **{each: each for each in (aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.expand.default)},
    **{each: each for each in (aten.permute.default, aten.slice.Tensor, aten.select.int, aten.index_select.default)},
    **{each: each for each in (aten.index.Tensor, aten.repeat.default, aten.sum.dim_IntList, aten.mean.dim)},
    **{
        each: each for each in (aten.flip.default, aten.roll.default, aten.gather.default, aten.constant_pad_nd.default)
    },
    **{each: each for each in (aten.cat.default, aten.slice_scatter.default, aten.select_scatter.default)},
    **{each: each for each in (aten.copy.default, aten.where.self, aten.constant_pad_nd.default)},
    **dict.fromkeys((aten.view.default, aten._unsafe_view.default), aten.reshape.default),
}


def _is_complex(argument: Any) -> bool:
    example = argument.meta.get("val") if isinstance(argument, Node) else None
    return isinstance(example, Tensor) and example.is_complex()


def _laid_out(formula: Callable[..., Tensor], order: tuple[int, ...], real: Tensor, imaginary: Tensor) -> Tensor:
    """The formula's result, with its axes in memory in the order that the nodes after it count on."""
    packed = formula(real.permute(order), imaginary.permute(order)).contiguous()
    return packed.permute([*(order.index(axis) for axis in range(len(order))), *range(len(order), packed.ndim)])


def _parts_of(node: Node, parts: dict[Node, Parts]) -> Parts | None:
    """None if it has no rewrite."""
    write: Callable[..., Parts] = partial(insert, node)
    arguments: list[Any] = [*node.args]
    if node.target is aten.view_as_complex.default:
        return write(lambda pairs: (pairs[..., 0], pairs[..., 1]), *arguments)
    if node.target is aten.polar.default:
        return write(polar, *arguments)
    if node.target is aten.complex.default:
        return write(lambda real, imaginary: tuple(torch.broadcast_tensors(real, imaginary)), *arguments)
    if node.target is aten.full.default and not isinstance(arguments[1], Node):
        fill, number = partial(torch.full, **_real_placement(node)), complex(arguments[1])
        return write(lambda dim: (fill(dim, number.real), fill(dim, number.imag)), arguments[0])
    operands = [each for each in node.all_input_nodes if _is_complex(each)]
    if operands and not any(each in parts for each in operands):
        return None
    if any(each not in parts and example_of(each).is_conj() for each in operands):
        return None
    if node.target is aten._to_copy.default:
        return write(partial(_converted, _real_placement(node)), *_split(node, arguments[0], parts))
    if node.target in FORMULAS and not node.kwargs:
        return write(FORMULAS[node.target], *(part for each in arguments for part in _split(node, each, parts)))
    if node.target in _REARRANGEMENTS and node.kwargs.get("dtype") is None and _moves_only_complex_numbers(node):
        split = {each: _split(node, each, parts) for each in operands}
        real, imaginary = (_rearranged(node, {each: split[each][side] for each in split}) for side in (0, 1))
        return real, imaginary
    return None


def _split(place: Node, operand: Any, parts: dict[Node, Parts]) -> Parts:
    """The parts of any tensor or number. A real one has None for the second."""
    if isinstance(operand, complex):
        return operand.real, operand.imag
    if not _is_complex(operand):
        return operand, None
    return parts.get(operand) or insert(place, lambda table: torch.view_as_real(table).unbind(-1), operand)


def _real_placement(node: Node) -> dict[str, Any]:
    return {"dtype": example_of(node).dtype.to_real(), "device": example_of(node).device}


def _converted(placement: dict[str, Any], real: Tensor, imaginary: Tensor | None) -> Parts:
    real = real.to(**placement)
    return real, torch.zeros_like(real) if imaginary is None else imaginary.to(**placement)


def _moves_only_complex_numbers(node: Node) -> bool:
    """Else a real operand, or the padding, would become the imaginary part as well."""
    if node.target is aten.constant_pad_nd.default:
        return not any(node.args[2:])
    data = {aten.cat.default: node.args[0], aten.where.self: node.args[1:]}.get(node.target)
    is_written = node.target in (aten.copy.default, aten.slice_scatter.default, aten.select_scatter.default)
    return all(map(_is_complex, tree_leaves(data or node.args[: 1 + is_written])))


def _rearranged(node: Node, part_of: dict[Node, Node]) -> Any:
    return insert(node, _REARRANGEMENTS[node.target], *map_arg(node.args, lambda each: part_of.get(each, each)))


def _conjugate_numbers(graph: Graph) -> None:
    """The gradient of `1j * x` takes a view of the number itself, which is no tensor."""
    for node in graph.find_nodes(op="call_function", target=aten._conj.default):
        if isinstance(number := node.args[0], complex):
            for user in list(node.users):
                user.args = tuple(number.conjugate() if each is node else each for each in user.args)
            graph.erase_node(node)


def take_as_pairs(placeholder: Node) -> None:
    """Makes a complex input the real tensor that `view_as_real` gives."""
    readers = set(placeholder.users)
    placeholder.meta["val"] = torch.view_as_real(example_of(placeholder).resolve_conj())
    first_call = next(node for node in placeholder.graph.nodes if node.op != "placeholder")
    placeholder.replace_all_uses_with(insert(first_call, torch.view_as_complex, placeholder), readers.__contains__)


def rewrite_complex(module: GraphModule) -> None:
    """Changes the module in place. What still needs a complex tensor keeps it."""
    parts: dict[Node, Parts] = {}
    _conjugate_numbers(module.graph)
    before = list(module.graph.nodes)
    for node in before:
        if _is_complex(node) and (found := _parts_of(node, parts)):
            parts[node] = found
        elif node.target in REAL_RESULTS and (operand := node.all_input_nodes[0]) in parts:
            order = example_of(operand if node.target is aten.view_as_real.default else node).dim_order()
            replace(node, insert(node, partial(_laid_out, REAL_RESULTS[node.target], order), *parts[operand]))
        elif node.target is aten._assert_tensor_metadata.default and node.args[0] in parts:
            module.graph.erase_node(node)
    if parts:
        kept = set(before) - parts.keys()
        module.graph.eliminate_dead_code(is_impure_node=kept.__contains__)
    module.recompile()
