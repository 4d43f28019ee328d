"""Puts `F.gelu` in the place of its formula in Dynamo's graph. After autograd, the gradient would be 20 operators.

Models order the formula in many ways. So each run of arithmetic on one tensor is evaluated, and compared with GELU.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node, map_arg
from torch.nn import functional as F

_METHODS = ("add", "sub", "mul", "div", "pow", "tanh", "erf")
_FUNCTIONS = (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow)
_SMOOTH: dict[Any, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _METHODS},
    **{each: each for each in (*_FUNCTIONS, *(getattr(torch, name) for name in _METHODS))},
}
_TOLERANCE = 1e-7  # what FLOAT's constants may be rounded by; the two forms of GELU differ by 5e-4


def _gelu(x: Tensor, dtype: torch.dtype, approximate: str) -> Tensor:
    return F.gelu(x.to(dtype), approximate=approximate)


def _is_narrow_float(node: Node) -> bool:
    example = node.meta.get("example_value")
    return isinstance(example, Tensor) and example.dtype in (torch.float16, torch.bfloat16, torch.float32)


def _is_smooth(node: Node) -> bool:
    is_call = node.op in ("call_function", "call_method") and node.all_input_nodes and not node.kwargs
    return bool(is_call) and node.target in _SMOOTH and all(map(_is_narrow_float, (node, *node.all_input_nodes)))


@unset_fake_temporarily()  # type: ignore[untyped-decorator]
def replace_formulas(graph: Graph) -> None:
    """What is left of a formula has no reader, and is dropped later."""
    outward = torch.logspace(-2, 4, 61, dtype=torch.float64, device="cpu")
    points = torch.cat([-outward, outward])
    forms = {approximate: F.gelu(points, approximate=approximate) for approximate in ("none", "tanh")}
    sources: dict[Node, Node] = {}  # the one tensor that each node of the present run is a function of
    values: dict[Node, Tensor] = {}
    for node in list(graph.nodes):
        if not _is_smooth(node):  # it might change a source in place
            sources.clear()
            continue
        source, *others = {sources.get(operand, operand) for operand in node.all_input_nodes}
        if others:
            continue
        operands = map_arg(node.args, lambda operand: values[operand] if operand in sources else points)
        sources[node], values[node] = source, _SMOOTH[node.target](*operands)
        for approximate, wanted in forms.items():
            if ((values[node] - wanted).abs() <= _TOLERANCE * points.abs()).all():
                example = node.meta["example_value"]
                with graph.inserting_after(node):
                    whole = graph.call_function(_gelu, (source, example.dtype, approximate))
                node.replace_all_uses_with(whole, propagate_meta=True)
