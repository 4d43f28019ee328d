"""RMS and layer norms over the last axis, with the scale and the bias after them.

As for GELU, arithmetic on one tensor is evaluated, and compared with each norm.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.nn import functional as F

from cudnn_compile.dynamo.formulas import nodes
from cudnn_compile.dynamo.formulas.nodes import example, operator_name
from cudnn_compile.dynamo.whole_ops import are_ordinary

_SUMS = ("mean", "sum", "var")
_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "pow", "square", "sqrt", "rsqrt", "reciprocal", *_SUMS)
_LONGEST_FORMULA = 16
_MAGNITUDES = (1e-6, 1e-3, 1.0, 1e3)  # epsilon shows in the smallest
_MOST_PROBED = 2**20  # elements


def _norm(x: Tensor, is_centred: bool, eps: float, scale: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    if is_centred:
        return F.layer_norm(x, x.shape[-1:], scale, bias, eps)
    return F.rms_norm(x, x.shape[-1:], scale, eps)


def _whole_norm(x: Tensor, dtype: torch.dtype, is_centred: bool, eps: float, *parameters: Tensor) -> Tensor:
    common = functools.reduce(torch.promote_types, (each.dtype for each in (x, *parameters)), dtype)
    with torch._C._DisableAutocast():
        return _norm(x.to(common), is_centred, eps, *(each.to(common) for each in parameters)).to(dtype)


def replace(graph: Graph) -> None:
    for node in reversed(list(graph.nodes)):
        if operator_name(node) not in ("mul", "div", "truediv") or not _has_rows(node):
            continue
        for source, formula in reversed(list(_formulas(node))):  # a layer norm ends in an RMS norm
            if found := _identify(source, formula):
                last, parameters = _with_parameters(node, ("mul", "add") if found[0] else ("mul",))
                if _has_rows(last):
                    nodes.put_in_place_of(last, _whole_norm, source, example(last).dtype, *found, *parameters)
                break


def _has_rows(node: Node) -> bool:
    """As a norm's result has: contiguous, and of a fixed length."""
    x = example(node)
    if not nodes.is_trained(node) or not are_ordinary(x) or not x.ndim:
        return False
    return bool(1 < nodes.fixed_size(x.shape[-1]) <= _MOST_PROBED >> x.ndim and x.is_contiguous())


def _operands(node: Node) -> list[Node] | None:
    """None unless it is arithmetic, or a cast that rounds nothing."""
    if nodes.is_cast(node):
        return (
            [node.all_input_nodes[0]] if example(node).dtype in (torch.float32, example(node.args[0]).dtype) else None
        )
    return node.all_input_nodes if operator_name(node) in _ARITHMETIC else None


def _formulas(result: Node) -> Iterator[tuple[Node, list[Node]]]:
    """Each tensor that the result is a function of alone, with the nodes between them, if one of those is a sum."""
    frontier, formula = {result}, list[Node]()
    while len(formula) < _LONGEST_FORMULA:
        latest = max(frontier)
        operands = _operands(latest)
        if not operands or not all(map(nodes.is_trained, operands)):
            return
        frontier = frontier - {latest} | set(operands)
        formula = [latest, *formula]
        if len(frontier) == 1 and any(operator_name(node) in _SUMS for node in formula):
            yield next(iter(frontier)), formula


def _identify(source: Node, formula: Sequence[Node]) -> tuple[bool, float] | None:
    """Whether the formula subtracts the mean, and its epsilon, if it is a norm."""
    x, generator = example(source), torch.Generator().manual_seed(0)
    if x.ndim != example(formula[-1]).ndim or not (length := nodes.fixed_size(x.shape[-1])):
        return None
    rows = torch.randn(*[2] * (x.ndim - 1), length, dtype=torch.float64, device="cpu", generator=generator) + 1
    probes = [rows * magnitude for magnitude in _MAGNITUDES]
    try:
        results = [_evaluate(formula, source, probe) for probe in probes]
    except (RuntimeError, IndexError):  # its shapes fit only the model's own
        return None
    added = (each for node in formula if operator_name(node) == "add" for each in node.args)
    for eps in (float(each) for each in added if isinstance(each, int | float) and each >= 0):
        for is_centred in (True, False):
            if all(
                _agree(result, _norm(probe, is_centred, eps)) for probe, result in zip(probes, results, strict=True)
            ):
                return is_centred, eps
    return None


def _agree(found: Tensor, wanted: Tensor) -> bool:
    """Closely enough to tell a variance's two divisors apart."""
    return found.shape == wanted.shape and bool(torch.dist(found.double(), wanted) <= 1e-9 * wanted.norm())


def _evaluate(formula: Sequence[Node], source: Node, probe: Tensor) -> Tensor:
    values = {source: probe}
    for node in formula:
        if nodes.is_cast(node):
            values[node] = values[node.all_input_nodes[0]]
        else:
            function: Callable[..., Tensor] = getattr(Tensor, node.target) if node.op == "call_method" else node.target
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = function(*args, **kwargs)
    return values[formula[-1]]


def _with_parameters(normalized: Node, operators: Sequence[str]) -> tuple[Node, list[Node]]:
    """The last node of those that apply a vector to it by each operator in turn, and the vectors."""
    last, parameters = normalized, list[Node]()
    for name in operators:
        node = last
        while (user := nodes.only_user(node)) and nodes.is_cast(user) and user.args[0] is node:
            node = user
        if user is None or operator_name(user) != name or user.kwargs or len(user.all_input_nodes) != 2:
            break
        (vector,) = set(user.all_input_nodes) - {node}
        found = example(vector)
        if not nodes.is_narrow_float(vector) or not are_ordinary(found) or found.shape != example(node).shape[-1:]:
            break
        last, parameters = user, [*parameters, vector]
        if not nodes.is_constant_in_time(vector):  # it cannot be read any later
            break
    return last, parameters
