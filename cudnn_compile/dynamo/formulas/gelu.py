"""GELU, whose formula's gradient would be 20 operators.

Models order the formula in many ways. So each run of arithmetic on one tensor is evaluated, and compared with GELU.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.nn import functional as F

from cudnn_compile.dynamo.formulas.nodes import example, is_narrow_float, put_in_place_of

_METHODS = ("add", "sub", "mul", "div", "pow", "tanh", "erf")
_FUNCTIONS = (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow)
_SMOOTH: dict[Any, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _METHODS},
    **{each: each for each in (*_FUNCTIONS, *(getattr(torch, name) for name in _METHODS))},
}
_TOLERANCE = 1e-7  # what FLOAT's constants may be rounded by; the two forms of GELU differ by 5e-4


def _gelu(x: Tensor, dtype: torch.dtype, approximate: str) -> Tensor:
    return F.gelu(x.to(dtype), approximate=approximate)


def _is_smooth(node: Node) -> bool:
    is_call = node.op in ("call_function", "call_method") and node.all_input_nodes and not node.kwargs
    return bool(is_call) and node.target in _SMOOTH and all(map(is_narrow_float, (node, *node.all_input_nodes)))


def replace(graph: Graph) -> None:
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
                put_in_place_of(node, _gelu, source, example(node).dtype, approximate)
