"""Walks an FX graph of functional ATen operators. It knows nothing of where the graph came from."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx import Node

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import values, views
from cudnn_compile.importing.aten import folding
from cudnn_compile.importing.aten.calls import Call, Walk, as_value, our_dtype
from cudnn_compile.importing.aten.converters import converter_of
from cudnn_compile.importing.aten.sizes import Sizes
from cudnn_compile.importing.builder import Builder
from cudnn_compile.importing.sizes import comparing_values, largest, present, smallest
from cudnn_compile.importing.values import Refused, Value

LOST = object()  # the result of a refused operator, where not even its shape is known
_NUMBERS = (int, float, bool, torch.SymInt, torch.SymFloat, torch.SymBool)
_ON_SIZES: dict[Any, Any] = {torch.sym_max: largest, torch.sym_min: smallest}
_ASSERTIONS = {"_assert_scalar", "_assert_async", "_assert_tensor_metadata", "sym_constrain_range_for_size"}
_CONVOLUTIONS = {"convolution", "_convolution", "convolution_backward"}
_MATMULS = {"mm", "bmm", "mv", "dot", "matmul", "linear", "addmm", "addmv", "addbmm", "baddbmm"}
_MATMULS |= {"_grouped_mm", "grouped_mm_fallback", "grouped_mm_fallback_backward", "linalg_solve_triangular"}
_MATMULS |= {"_trilinear"}


def convert(
    graph: torch.fx.Graph,
    inputs: Mapping[Node, Any],
    builder: Builder,
    sizes: Sizes,
    seed: Value | None = None,
    refused: dict[Node, str] | None = None,
) -> list[Any]:
    """The graph's results, given what each placeholder, and any other node in `inputs`, holds.

    Random operators need `seed`, an INT64 of one element. The builder records each refusal, and so does `refused`.
    """
    results, walk, optional = dict(inputs), Walk(sizes, seed), _only_asserted(graph)
    for node in graph.nodes:
        if node in results:
            continue
        results[node] = LOST
        if node.op != "call_function" or (node.target is operator.getitem and not node.users):
            continue
        with builder.operator(_operator_name(node), _place(node)):
            try:
                results[node] = _convert_node(node, results, walk)
            except Refused as refusal:
                if node in optional:
                    continue
                if refused is not None:
                    refused[node] = str(refusal)
                raise
        if results[node] is LOST:
            results[node] = _stand_in(node.meta.get("val"), builder, walk.sizes)
        elif isinstance(results[node], Value):
            builder.label(results[node], ".".join(filter(None, [_module_path(node), _short_name(node)])))
    return list(torch.fx.node.map_arg(graph.output_node().args[0], results.__getitem__))


def _only_asserted(graph: torch.fx.Graph) -> set[Node]:
    """The nodes that nothing but assertions depend on. If one cannot be translated, they go unchecked."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        is_checked = bool(node.users) or isinstance(node.meta.get("val"), _NUMBERS)  # PyTorch may have proved its check
        if is_checked and all(user in found or _short_name(user) in _ASSERTIONS for user in node.users):
            found.add(node)
    return found


def allows_tf32(graph: torch.fx.Graph) -> bool:
    """Whether PyTorch's settings allow TF32 in all of the graph's FLOAT products, since we have one switch for them."""
    return set(map(_may_use_tf32, graph.nodes)) - {None} == {True}


def _may_use_tf32(node: Node) -> bool | None:
    """What PyTorch's settings say of a FLOAT product or convolution. None for any other node."""
    operands = (getattr(each.meta.get("val"), "dtype", None) for each in node.all_input_nodes)
    if node.target is operator.getitem or next(operands, None) != torch.float32:
        return None
    if _short_name(node) in ("fourier", "real_signal"):  # products here, but not to PyTorch
        return False
    if _short_name(node) in _CONVOLUTIONS:
        return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")
    if _short_name(node) in _MATMULS or "attention" in _short_name(node):
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
    return None


def _convert_node(node: Node, results: Mapping[Node, Any], walk: Walk) -> Any:
    converter, example = converter_of(node.target), node.meta.get("val")
    on_numbers = isinstance(example, _NUMBERS) and not isinstance(node.target, torch._ops.OpOverload)
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), results.__getitem__)
    is_lost = any(results[operand] is LOST for operand in node.all_input_nodes)
    is_unknown = converter is None and not on_numbers and node.target is not operator.getitem
    if is_unknown and (is_lost or not folding.is_foldable(node.target, (args, kwargs))):
        raise Refused("it has no translation")
    if is_lost:
        return LOST
    if is_unknown:
        result = folding.fold(node.target, args, kwargs)
    elif converter is not None:
        result = converter(Call(node, walk), *_in_schema_order(node.target, args, kwargs))
    elif node.target is operator.getitem:
        result = args[0][args[1]]
        if result is None:
            raise Refused(f"result {args[1]} of {_operator_name(node.all_input_nodes[0])} has no translation")
        result = result() if callable(result) else result
    else:
        with comparing_values(args):  # arithmetic on sizes, which are Python's own numbers here
            is_whole = all(isinstance(each, int) for each in args)
            return (_ON_SIZES.get(node.target, node.target) if is_whole else node.target)(*args, **kwargs)
    if isinstance(example, torch.SymInt):
        walk.sizes = walk.sizes.knowing([example], [result])
    if not isinstance(result, Value):
        return result
    walk.sizes = walk.sizes.knowing(example.shape, result.dim)
    expected = walk.sizes.of(example.shape)
    if present(tuple(result.dim)) != present(expected):
        raise Refused(f"its translation has the shape {list(result.dim)}, where PyTorch has {list(expected)}")
    return _in_type(result, our_dtype(example.dtype))


def _in_type(result: Value, dtype: DType) -> Value:
    """A converter may compute in FLOAT. Its last node then writes the narrower type: the model has no cast there."""
    source = result.source
    is_own = source is not None and result.name is None and result.kind != "IDENTITY" and not result.unexpanded
    if (
        source
        and is_own
        and source.tag in ("POINTWISE", "REDUCTION")
        and result.dtype is DType.FLOAT
        and dtype.is_16bit
    ):
        return views.reshape(
            values.node(source.tag, source.inputs, {result.port: dtype}, **source.attributes)[0], result.dim
        )
    return as_value(result, dtype)


def _in_schema_order(target: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Iterator[Any]:
    yield from args
    for argument in target._schema.arguments[len(args) :]:
        yield kwargs.get(argument.name, argument.default_value)


def _stand_in(example: Any, builder: Builder, sizes: Sizes) -> Any:
    """What takes the place of a refused result, so that the operators after it are still tried."""
    if isinstance(example, list | tuple):
        return [_stand_in(item, builder, sizes) for item in example]
    if not isinstance(example, torch.Tensor):
        return LOST
    try:
        return builder.unknown(sizes.of(example.shape), our_dtype(example.dtype))
    except Refused:
        return LOST


def _operator_name(node: Node) -> str:
    return str(node.target) if isinstance(node.target, torch._ops.OpOverload) else _short_name(node)


def _short_name(node: Node) -> str:
    if node.target is operator.getitem:
        return _short_name(node.all_input_nodes[0])
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0]


def _module_path(node: Node) -> str:
    """The innermost module that the node was traced in, such as `encoder.layer.0.attention`."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return paths[-1].partition("@")[0] if paths else ""


def _place(node: Node) -> str:
    return f"{_module_path(node) or 'the top module'} (node {node.name})"
