"""Gives every tensor its dims, strides and type at one setting of the parameters."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cudnn_compile.codes import Code
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Node, Options, Role, Tensor, packed_strides
from cudnn_compile.ir.regions import fresh_names
from cudnn_compile.ops.base import Op, Port, Result, Target, Use
from cudnn_compile.ops.quantized import UnpackInt4
from cudnn_compile.ops.shapes import packed_like
from cudnn_compile.ops.views import View
from cudnn_compile.sizes import band_of, varies
from cudnn_compile.spec import constants, tensors
from cudnn_compile.spec.declarations import Declarations, Entry, NodeEntry
from cudnn_compile.spec.evaluation import evaluated
from cudnn_compile.spec.faults import Faults, Where
from cudnn_compile.spec.integer_types import with_exact_integers
from cudnn_compile.spec.models import attributes
from cudnn_compile.spec.ranges import check_fixed_axes, check_varying_attributes
from cudnn_compile.spec.wiring import Wiring

_ABOUT_TYPES = (Code.TYPE_MISMATCH, Code.NO_TENSOR_CORES)

_INT4_VIEWS = (View, UnpackInt4)


def _is_wide_float(dtype: DType) -> bool:
    return dtype.is_float and dtype.size >= 2


class Resolver:
    """One pass over the nodes. A tensor that a fault leaves unknown is None, and its readers are skipped.

    A type that a fault leaves unknown is guessed, and its `data_type` doubted, so that shapes are still checked.
    """

    def __init__(self, graph: Declarations, wiring: Wiring, params: Mapping[str, int], faults: Faults) -> None:
        self.graph, self.wiring, self.params, self.faults = graph, wiring, params, faults
        self.has_ranges = varies(*params.values())
        top = graph.top.values
        self.options = Options(**{key: top[key] for key in vars(Options()) if key in top})
        self.io: DType | None = top.get("io_data_type")
        self.intermediate: DType = top.get("intermediate_data_type") or (
            self.io if self.io and _is_wide_float(self.io) else DType.FLOAT
        )
        self.usual_compute = DType.DOUBLE if self.io is DType.DOUBLE else DType.FLOAT
        self.entries = {name: evaluated(entry, params, faults) for name, entry in graph.tensors.items()}
        self.tensors: dict[str, Tensor | None] = {}
        self.port_types = {
            node.inputs[port.name]: dtype
            for node in reversed(graph.nodes)
            for port in (node.op.input_ports if node.op else ())
            if port.name in node.inputs and (dtype := self._port_type(node, port))
        }
        self.read_in_double = {
            name for node in graph.nodes if self._float_compute(node) is DType.DOUBLE for name in node.inputs.values()
        }
        self.taken_names = {*graph.tensors, *wiring.writers}
        self.reported: set[str] = set()
        self.constants: dict[str, dict[DType, Tensor]] = {}  # each that declares no type, in the types it is read in

    def resolve(self, name: str) -> Graph:
        """The graph, which is whole only if no error has been reported."""
        for entry in self.entries.values():
            tensors.check_entry(entry, self.faults)
        tensors.check_uids(self.entries.values(), self.faults)
        nodes = [node for entry in self.wiring.order if (node := self._node(entry))]
        if "outputs" not in self.graph.top.doubted:
            tensors.check_aliases(self.entries, self.tensors, self.faults)
        inputs = (name for name in self.entries if name not in self.wiring.writers)
        virtual = (name for name in self.tensors if name not in self.wiring.outputs)
        found = {name: t for name in (*inputs, *virtual, *self.wiring.outputs) if (t := self.tensors.get(name))}
        graph = Graph(name, found, tuple(nodes), self.options, dict(self.params))
        if len(nodes) < len(self.wiring.order) or not found.keys() >= graph.producers.keys():
            return graph
        return with_exact_integers(graph, {name for name in found if "data_type" not in self.entries[name].values})

    def _entry(self, name: str, where: Where) -> Entry:
        """A tensor with no entry under `tensors` gets an empty one, placed at `where`."""
        if name not in self.entries:
            doubted = {"dim", "data_type"} if "tensors" in self.graph.top.doubted else ()
            self.entries[name] = Entry(where, f"tensor `{name}`", {}, frozenset(doubted))
        return self.entries[name]

    def _report_once(self, code: Code, key: str, where: Where, message: str, help: str) -> None:
        """Reports a fault of the top-level `key` at the first place that it matters."""
        if key not in self.reported and key not in self.graph.top.doubted:
            self.reported.add(key)
            self.faults.add(code, where, message, help)

    def _type(self, entry: Entry, default: DType | None) -> DType:
        declared: DType | None = entry.values.get("data_type")
        if declared is None and default is None and "data_type" not in entry.doubted:
            help = "set `io_data_type` at the top of the file"
            self._report_once(Code.MISSING_TYPE, "io_data_type", entry.where, f"{entry.subject} has no data type", help)
            entry.doubted |= {"data_type"}
        return declared or default or DType.FLOAT

    def _port_type(self, node: NodeEntry, port: Port) -> DType | None:
        return self._float_compute(node) if port.default_type == "compute" else port.default_type

    def _declared_compute(self, node: NodeEntry) -> DType:
        declared: DType | None = node.values.get("compute_data_type") or self.graph.top.values.get("compute_data_type")
        return declared or self.usual_compute

    def _float_compute(self, node: NodeEntry) -> DType:
        declared = self._declared_compute(node)
        return declared if _is_wide_float(declared) else self.usual_compute

    def _read(self, name: str, where: Where) -> Tensor | None:
        if name not in self.tensors and name not in self.wiring.writers:
            self.tensors[name] = None
            self.tensors[name] = self._input(name, self._entry(name, where))
        return self.tensors.get(name)

    def _input(self, name: str, entry: Entry) -> Tensor | None:
        given = entry.values
        role: Role = "input"
        if "value" in given:
            role = "constant"
        elif given.get("is_pass_by_value"):
            role = "scalar"
        dim, stride = given.get("dim", None if role == "input" else (1,)), None
        if "dim" in entry.doubted or (dim is None and entry.doubted & {"value", "is_pass_by_value"}):
            return None
        if dim is None:
            if (source := self._dims_source(name, entry)) is None:
                return None
            dim, stride = source.dim, packed_like(source)
        default = self.port_types.get(name) or (self.io if role == "input" else DType.FLOAT)
        if role != "input" and default and default.is_float and "data_type" not in given:
            default = DType.DOUBLE if role == "constant" or name in self.read_in_double else default
            if role == "constant":  # DOUBLE holds it until a node gives it a type
                self.constants[name] = {}
        dtype = self._type(entry, default)
        tensor = tensors.build(name, entry, role, dim, stride or packed_strides(dim), dtype, self.faults)
        return None if "dim" in entry.doubted else tensor

    def _constant_as(self, name: str, dtype: DType) -> Tensor:
        """A constant that declares no type. In each further type that it is read in, it is a tensor of its own."""
        forms, entry, untyped = self.constants[name], self.entries[name], self.tensors[name]
        assert untyped
        if dtype not in forms:
            tensor = tensors.build(name, entry, "constant", untyped.dim, untyped.stride, dtype, self.faults)
            if forms:
                tensor = replace(tensor, name=next(fresh_names(f"{name}_", self.taken_names)), uid=None)
                self.taken_names.add(tensor.name)
                self.entries[tensor.name] = entry
            forms[dtype] = self.tensors[tensor.name] = tensor
        return forms[dtype]

    def _with_typed_constants(self, node: NodeEntry, op: Op, use: Use) -> Use:
        entries = {port: self.entries[t.name].values for port, t in use.inputs.items() if t.name in self.constants}
        untyped = {port: values["value"] for port, values in entries.items() if "value" in values}
        if not untyped:
            return use
        types = constants.types_at(op, use, untyped, self._float_compute(node))
        typed = {port: self._constant_as(node.inputs[port], dtype) for port, dtype in types.items()}
        return replace(use, inputs={**use.inputs, **typed})

    def _dims_source(self, name: str, entry: Entry) -> Tensor | None:
        """The tensor that an input without dims takes them from. If there is none, that is a fault."""
        source = self.wiring.dims_sources.get(name, name)
        if source != name and source in self.tensors:
            return self.tensors[source]
        if source not in self.wiring.dims_sources and source not in self.wiring.writers and source != name:
            return self._read(source, entry.where)
        is_reported = name not in self.graph.tensors and name not in self.wiring.dims_sources
        if self.graph.all_writers_known and not is_reported and name not in self.wiring.outputs:
            message = f"{entry.subject} is an input, since no node writes it, but has no `dim`"
            help = "give it a `dim`; a scalar has a `value` or `is_pass_by_value: true`"
            self.faults.add(Code.MISSING_DIM, entry.where, message, help)
        return None

    def _node(self, node: NodeEntry) -> Node | None:
        node = evaluated(node, self.params, self.faults)
        read = {port: self._read(name, node.at(port)) for port, name in node.inputs.items()}
        targets = {port: self._target(name, node.at(port)) for port, name in node.outputs.items()}
        if node.op is None or node.doubted - {"name", "compute_data_type"}:
            return None
        if any("dim" in self.entries[name].doubted for name in node.outputs.values()):
            return None
        inputs = {port: tensor for port, tensor in read.items() if tensor}
        guessed = any("data_type" in self.entries[tensor.name].doubted for tensor in inputs.values())

        def report(code: Code, at: str | None, message: str, help: str | None) -> None:
            if not (guessed and code in _ABOUT_TYPES):
                self.faults.add(code, node.at(at), f"{node.subject}: {message}", help)

        known = attributes(node.op.tag)
        given: dict[str, Any] = {key: value for key, value in node.values.items() if key in known}
        op = node.op(**{key: value for key, value in given.items() if not known[key].is_shorthand})
        use = Use(node.inputs | node.outputs, given, inputs, targets, self.options, report)
        if self.has_ranges:
            check_varying_attributes(op, use)
            if not use.failed and len(inputs) == len(read):
                check_fixed_axes(op, use)
        if not use.failed:
            op.check(use)
        if use.failed or len(inputs) < len(read):
            return None
        use = self._with_typed_constants(node, op, use)
        if self.has_ranges:  # a value that varies is checked at the corners of the ranges
            unknown = {port: replace(t, value=None) for port, t in use.inputs.items() if band_of(t.value)}
            use = replace(use, inputs={**use.inputs, **unknown})
        inference = op.infer(use)
        if inference is None or use.failed:
            return None
        op, results = inference
        integer = _integer_result(op, use)
        for port in op.output_ports:
            if port.name in targets:
                self._write(node, port, results[port.name], integer, guessed)
        if not (integer or guessed):
            self._check_compute(node, results)
        names = {port: tensor.name for port, tensor in use.inputs.items()}
        return Node(node.name, op, names, node.outputs, DType.INT64 if integer else self._float_compute(node))

    def _target(self, name: str, where: Where) -> Target:
        entry = self._entry(name, where)
        self.tensors.setdefault(name, None)
        for key in ("value", "is_pass_by_value"):
            if entry.values.get(key, False) is not False:
                message = f"`{key}` makes it a scalar from the host, but a node writes it"
                tensors.refuse(entry, self.faults, Code.CONFLICTING_KEYS, key, message)
        return Target(name, entry.values.get("dim"), name in self.wiring.outputs)

    def _write(self, node: NodeEntry, port: Port, result: Result, integer: DType | None, guessed: bool) -> None:
        name = node.outputs[port.name]
        entry, is_output = self.entries[name], name in self.wiring.outputs
        if entry.values.get("dim", result.dim) != result.dim:
            message = f"`dim` is {list(entry.values['dim'])}, but {node.subject} writes {list(result.dim)}"
            tensors.refuse(entry, self.faults, Code.DIM_CONFLICT, "dim", message, "leave `dim` out to have it inferred")
            return
        if "data_type" not in entry.values and (guessed or "intermediate_data_type" in self.graph.top.doubted):
            entry.doubted |= {"data_type"}
        usual = self.io if is_output else self.intermediate
        if integer and not (is_output and usual and usual.kind in ("int", "uint")):
            usual = integer
        default = result.dtype or self._port_type(node, port) or usual
        is_int4_view = (
            result.dtype is DType.INT4 and not is_output and bool(node.op and issubclass(node.op, _INT4_VIEWS))
        )
        dtype = self._type(entry, DType.INT8 if default is DType.INT4 and not is_int4_view else default)
        if dtype is DType.INT4 and not is_int4_view:
            message = f"only an input can be INT4, but {node.subject} writes it"
            tensors.refuse(entry, self.faults, Code.TYPE_MISMATCH, "data_type", message, "give it `data_type: INT8`")
            dtype = DType.INT8
        if result.types and dtype not in result.types and "data_type" not in entry.doubted:
            message = f"it is {dtype}, but {port.name} of {node.subject} must be {' or '.join(map(str, result.types))}"
            tensors.refuse(entry, self.faults, Code.TYPE_MISMATCH, "data_type", message)
        if result.float_only and not dtype.is_float and "data_type" not in entry.doubted:
            message = f"it is {dtype}, but {port.name} of {node.subject} must be a float"
            help = "give it a float `data_type`; a POINTWISE node of mode IDENTITY converts it"
            tensors.refuse(entry, self.faults, Code.TYPE_MISMATCH, "data_type", message, help)
        role: Role = "output" if is_output else "virtual"
        tensor = tensors.build(name, entry, role, result.dim, result.stride, dtype, self.faults)
        self.tensors[name] = None if "dim" in entry.doubted else tensor

    def _check_compute(self, node: NodeEntry, results: Mapping[str, Result]) -> None:
        declared, key = self._declared_compute(node), "compute_data_type"
        # Graphs made with cudnn-frontend give a comparison the compute type BOOLEAN, whatever it compares.
        if _is_wide_float(declared) or all(result.dtype is declared is DType.BOOLEAN for result in results.values()):
            return
        message = f"{node.subject} does float arithmetic, which cannot be done in {declared}"
        help = "use FLOAT, DOUBLE, HALF or BFLOAT16; arithmetic on integers alone is exact whatever the compute type"
        if key in node.values:
            self.faults.add(Code.TYPE_MISMATCH, node.at(key), message, help)
        else:
            self._report_once(Code.TYPE_MISMATCH, key, (key,), message, help)


def _integer_result(op: Op, use: Use) -> DType | None:
    """The default type of the result, if the node does integer arithmetic alone."""
    operands = op.exact_operands(use)
    if operands is None or any(tensor.dtype.is_float for tensor in operands):
        return None
    return DType.INT64 if any(tensor.dtype is DType.INT64 for tensor in operands) else DType.INT32
