"""Questions about the nodes of Dynamo's graph, where an operator may be a function, a method or Python's own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int

_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16")
_LIBRARIES = ("torch", "torch.nn.functional", "_operator")


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def operator_name(node: Node) -> str | None:
    if node.op == "call_method":
        return str(node.target)
    is_known = node.op == "call_function" and getattr(node.target, "__module__", None) in _LIBRARIES
    return getattr(node.target, "__name__", None) if is_known else None


def argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def fixed_size(size: Any) -> int:
    """0 if it varies."""
    return int(size) if is_concrete_int(size) else 0


def is_narrow_float(node: Any) -> bool:
    found = example(node)
    return isinstance(found, Tensor) and found.dtype in (torch.float16, torch.bfloat16, torch.float32)


def is_constant_in_time(node: Any) -> bool:
    """It is a tensor that is never written in place, so it may be read later than the model reads it."""
    found = example(node)
    return isinstance(found, Tensor) and not found.is_inference() and found._version == 0


def is_trained(node: Any) -> bool:
    """A gradient passes through it, as none does through what was computed under `no_grad`."""
    return is_narrow_float(node) and example(node).requires_grad and is_constant_in_time(node)


def is_cast(node: Node) -> bool:
    if operator_name(node) not in _CASTS or not is_narrow_float(node) or not is_narrow_float(node.args[0]):
        return False
    return bool(example(node).device == example(node.args[0]).device)


def only_user(node: Node) -> Node | None:
    """Its one reader, if that is trained and has its rank."""
    user, *others = node.users or [node]
    is_alike = user is not node and is_trained(user) and example(user).ndim == example(node).ndim
    return user if is_alike and not others else None


def put_in_place_of(node: Node, function: Callable[..., Tensor], *arguments: Any) -> None:
    with node.graph.inserting_after(node):
        whole = node.graph.call_function(function, arguments)
    node.replace_all_uses_with(whole, propagate_meta=True)
