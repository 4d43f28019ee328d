"""Walks a model's nodes, into its functions and subgraphs, and hands each to its converter."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import onnx

from cudnn_compile.diagnostics import UnsupportedError, UsageError
from cudnn_compile.importing.builder import Builder, Imported
from cudnn_compile.importing.onnx import loading, nodes, schemas
from cudnn_compile.importing.onnx.calls import CONVERTERS, Call, Converter
from cudnn_compile.importing.onnx.extensions import EXTENSIONS
from cudnn_compile.importing.onnx.files import Model
from cudnn_compile.importing.values import Refused, Value, constant, empty

OPERATORS = 200_000  # the most in a model, with its functions and loops written out
NESTING = 32  # of functions and subgraphs
SHAPE_LIKE_ELEMENTS = 16  # an initializer of so few integers is a constant and no weight, as is one of a lone float


class Skipped(Exception):
    """An operand is the result of an operator that was refused, and is already listed."""


@dataclass(frozen=True)
class Scope:
    """What the nodes of one graph or function see. A value is None if its operator was refused."""

    opsets: Mapping[str, int]
    values: ChainMap[str, Value | None] = field(default_factory=ChainMap)
    attributes: schemas.Attributes = field(default_factory=dict)  # of the call, inside a function
    callers: tuple[str, ...] = ()  # their places, innermost first
    prefix: str = ""  # of labels

    def __getitem__(self, name: str) -> Value:
        if name not in self.values:
            raise UsageError(f"the ONNX model is invalid: it reads {name!r} before anything writes it")
        if (value := self.values[name]) is None:
            raise Skipped
        return value


def translate(model: Model, sizes: Mapping[str, int]) -> Imported:
    """The model as a graph, at these values of its named dimensions."""
    graph = model.proto.graph
    if missing := [name for name in loading.named_sizes(graph) if name not in sizes]:
        raise UsageError(f"the model's inputs need a size for {', '.join(missing)}")
    walk = Walk(model)
    builder, scope = walk.builder, Scope(schemas.opsets_of(model.proto))
    for declared in loading.inputs_of(graph):
        scope.values[declared.name] = None
        with builder.operator("input", declared.name):
            dim, dtype = loading.declared_type(declared, sizes)
            scope.values[declared.name] = empty(dim, dtype) if 0 in dim else builder.input(declared.name, dim, dtype)
    walk.graph(graph, scope)
    for declared in graph.output:
        with builder.operator("output", declared.name), suppress(Skipped):
            builder.output(declared.name, scope[declared.name])
    return builder.finish()


class Walk:
    def __init__(self, model: Model) -> None:
        self.builder, self._model = Builder(), model
        self._functions = {(each.domain, each.name, each.overload): each for each in model.proto.functions}
        self._operators = 0

    def graph(self, graph: onnx.GraphProto, scope: Scope) -> None:
        for position, tensor in enumerate(graph.initializer):
            scope.values[tensor.name] = None
            with self.builder.operator("initializer", tensor.name):
                scope.values[tensor.name] = self._initializer(tensor, None if scope.callers else position)
        for sparse in graph.sparse_initializer:
            scope.values[sparse.values.name] = None
            with self.builder.operator("initializer", sparse.values.name):
                raise Refused("sparse tensors are not supported")
        self._nodes(graph.node, scope)

    def _initializer(self, tensor: onnx.TensorProto, position: int | None) -> Value:
        """A subgraph's has no `position`. It is a constant, since it may be translated many times under one name."""
        array = self._model.array(tensor, position)
        is_small = array.size <= (1 if loading.element_type(tensor.data_type).is_float else SHAPE_LIKE_ELEMENTS)
        if position is None or (is_small and not tensor.name.endswith(("weight", "bias"))):
            return constant(array)
        return self.builder.weight(tensor.name, array)

    def _nodes(self, listed: Iterable[onnx.NodeProto], scope: Scope) -> None:
        if len(scope.callers) > NESTING:
            raise UnsupportedError(f"the model's functions and subgraphs nest more than {NESTING} deep")
        for node in listed:
            self._operators += 1
            if self._operators > OPERATORS:
                raise UnsupportedError(f"the model has over {OPERATORS:,} operators, with its functions written out")
            operator, name, place = nodes.operator_of(node), nodes.name_of(node), nodes.place_of(node)
            path = nodes.module_and_operator(node)
            label = scope.prefix + (path or name)
            inner = replace(scope, callers=(f"{operator} ({place})", *scope.callers), prefix=f"{label}.")
            results: dict[str, Value | None] = dict.fromkeys(filter(None, node.output))
            with self.builder.operator(operator, " in ".join((place, *scope.callers))), suppress(Skipped):
                try:
                    self._node(node, inner, results)
                except (Refused, Skipped):
                    self._list_unsupported(node, inner)
                    raise
            for written, value in results.items():
                if value is not None:
                    is_own = not (path or scope.prefix)
                    self.builder.label(value, written if is_own and not written.isdigit() else label, is_own)
            scope.values.update(results)

    def _list_unsupported(self, owner: onnx.NodeProto, scope: Scope) -> None:
        """Goes by name through the subgraphs of a node that was not translated, so that one run lists everything."""
        for node in (node for attribute in owner.attribute for node in attribute.g.node):
            operator, place = nodes.operator_of(node), nodes.place_of(node)
            with self.builder.operator(operator, " in ".join((place, *scope.callers))):
                if (node.domain, node.op_type, node.overload) not in self._functions and operator not in EXTENSIONS:
                    _supported_schema(node, scope)
            self._list_unsupported(node, replace(scope, callers=(f"{operator} ({place})", *scope.callers)))

    def _node(self, node: onnx.NodeProto, scope: Scope, results: dict[str, Value | None]) -> None:
        """Fills in `results`: after a refusal with stand-ins, where their dims are known, so that readers are tried."""
        node = nodes.bound(node, scope.attributes)
        given = {attribute.name: attribute for attribute in node.attribute}
        if (function := self._functions.get((node.domain, node.op_type, node.overload))) is not None:
            operands = {
                formal: scope.values.get(name) for formal, name in zip(function.input, node.input, strict=False) if name
            }
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            _assign(results, node, self._function(function, operands, defaults | given, scope))
            return
        if extension := EXTENSIONS.get(nodes.operator_of(node)):
            call = Call(extension.checked_attributes(self._python_values(given)), 1, node.output)
            _assign(
                results, node, _converted(extension.converter, call, extension.checked_inputs(_inputs(node, scope)))
            )
            return
        schema = schemas.schema_of(node, scope.opsets)
        try:
            schemas.check_arity(_supported_schema(node, scope), node)
            _assign(results, node, self._standard(node, schema, schemas.with_defaults(schema, given), scope))
        except Refused:
            with suppress(Skipped):
                for declared in schemas.result_types(schema, node, _inputs(node, scope)):
                    results[declared.name] = self.builder.unknown(*loading.declared_type(declared, {}))
            raise

    def _standard(
        self, node: onnx.NodeProto, schema: onnx.defs.OpSchema, attributes: schemas.Attributes, scope: Scope
    ) -> Sequence[Value | None]:
        inputs = _inputs(node, scope)

        def expand() -> Sequence[Value | None]:
            function = schemas.definition(schema, node, inputs)
            operands = {name: value for name, value in zip(function.input, inputs, strict=False) if value is not None}
            return self._function(function, operands, attributes, scope)

        def run(graph: onnx.GraphProto, operands: Sequence[Value]) -> list[Value]:
            inner = replace(scope, values=scope.values.new_child())
            inner.values.update(zip((declared.name for declared in graph.input), operands, strict=True))
            self.graph(graph, inner)
            return [inner[declared.name] for declared in graph.output]

        call = Call(self._python_values(attributes), schema.since_version, node.output, expand, run)
        converter = None if schema.domain else CONVERTERS.get(node.op_type)
        return _converted(converter or (lambda *_: expand()), call, inputs)

    def _python_values(self, attributes: schemas.Attributes) -> dict[str, Any]:
        return {
            name: self._model.array(each.t) if each.type == each.TENSOR else schemas.python_value(each)
            for name, each in attributes.items()
        }

    def _function(
        self,
        function: onnx.FunctionProto,
        operands: Mapping[str, Value | None],
        attributes: schemas.Attributes,
        caller: Scope,
    ) -> list[Value | None]:
        opsets = {**caller.opsets, **schemas.opsets_of(function)}
        scope = replace(caller, opsets=opsets, values=ChainMap(dict(operands)), attributes=attributes)
        omitted = set(function.input) - set(operands)
        self._nodes((nodes.without(node, omitted) for node in function.node), scope)
        if any(name in scope.values and scope.values[name] is None for name in function.output):
            raise Skipped
        return [scope.values.get(name) for name in function.output]


def _supported_schema(node: onnx.NodeProto, scope: Scope) -> onnx.defs.OpSchema:
    schema = schemas.schema_of(node, scope.opsets)
    if (schema.domain or node.op_type not in CONVERTERS) and not schemas.is_function(schema):
        raise Refused("the operator is not supported")
    return schema


def _converted(converter: Converter, call: Call, inputs: Sequence[Value | None]) -> Sequence[Value | None]:
    try:
        found = converter(call, *inputs)
    except UsageError:
        raise
    except (ValueError, IndexError, ArithmeticError, TypeError) as error:  # such as a list of the wrong length
        raise Refused(f"its operands and attributes do not fit together ({error})") from error
    return [found] if isinstance(found, Value) else found


def _inputs(node: onnx.NodeProto, scope: Scope) -> list[Value | None]:
    return [scope[name] if name else None for name in node.input]


def _assign(results: dict[str, Value | None], node: onnx.NodeProto, values: Sequence[Value | None]) -> None:
    for position, name in enumerate(node.output):
        if name:
            if position >= len(values) or values[position] is None:
                raise Refused(f"its output {position} is not supported")
            results[name] = values[position]
