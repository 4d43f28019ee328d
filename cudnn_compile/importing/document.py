"""Writes values as a graph document. Only what the outputs need is written."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from cudnn_compile.dtypes import DType
from cudnn_compile.importing.names import Names
from cudnn_compile.importing.sizes import Size, written
from cudnn_compile.importing.values import Source, Value, known, upstream
from cudnn_compile.ops.base import Op
from cudnn_compile.ops.modes import MODES
from cudnn_compile.reference.conversion import Array

# The ports whose type says nothing of the result's, and the results that have no default type of their own.
_UNTYPED_PORTS = ("IN_2", "INDEX", "EPSILON", "FREQS", "Bias", "MEAN", "INV_VARIANCE")
_USUAL_RESULTS = ("OUT_0", "Y", "C", "O", "DX", "OUTPUT")
_VIEWS = ("RESHAPE", "TRANSPOSE", "SLICE")


def write_document(
    inputs: Iterable[Value], outputs: Mapping[str, Value], allow_tf32: bool
) -> tuple[dict[str, Any], dict[str, Array], dict[str, str]]:
    """The document, its weights, and each output's name in it, which differs only if an input or weight has it."""
    values = upstream(outputs.values())
    used = set(values)
    writer = _Writer(_usual_type(values))
    for value in (*(each for each in inputs if each in used), *values):
        if value.source is None and not value.is_literal and value not in writer.names:
            writer.declare(value)
    names = {name: writer.fresh(name) for name in outputs}
    copies = {}
    for name, value in outputs.items():
        if value.source is None or value in writer.names:
            copies[names[name]] = value
        else:
            writer.names[value] = names[name]
    for value in values:
        if value.source:
            writer.write(value, value.source)
        elif value.is_literal:
            writer.write_constant(value)
    writer.write_unread_results()
    for name, value in outputs.items():
        if names[name] not in copies and value.dtype is not writer.usual:
            writer.tensors.setdefault(names[name], {})["data_type"] = value.dtype.name
    for name, value in copies.items():
        writer.copy(value, name)
    document = {
        "io_data_type": writer.usual.name,
        **({"allow_tf32": True} if allow_tf32 else {}),
        "tensors": writer.tensors,
        "nodes": writer.nodes,
        "outputs": list(names.values()),
    }
    return written(document), writer.weights, names


def _usual_type(values: Iterable[Value]) -> DType:
    """The float type that most tensors have. DOUBLE is left out, since it would change what nodes compute in."""
    counts = Counter(value.dtype for value in values if value.dtype.is_16bit or value.dtype is DType.FLOAT)
    return max(counts, key=counts.__getitem__, default=DType.FLOAT)


class _Writer:
    def __init__(self, usual: DType) -> None:
        self.usual = usual
        self.tensors: dict[str, dict[str, Any]] = {}
        self.nodes: list[dict[str, Any]] = []
        self.weights: dict[str, Array] = {}
        self.names: dict[Value, str] = {}
        self.fresh = Names().fresh
        self._scalars: dict[tuple[object, ...], str] = {}
        self._written: dict[Source, dict[str, Any]] = {}

    def declare(self, value: Value) -> None:
        """An input, a weight, or a constant that becomes a weight."""
        name = self.names[value] = self.fresh(value.name or "constant")
        self.tensors[name] = {"dim": list(value.graph_dim)}
        if value.dtype is not self.usual:
            self.tensors[name]["data_type"] = value.dtype.name
        if value.data is not None:
            self.tensors[name]["weight"] = True
            self.weights[name] = value.data.reshape(value.graph_dim)

    def write_constant(self, value: Value) -> None:
        elements = known(value)
        if value.size == 1:
            self.names[value] = self._scalar(elements.reshape(())[()], value.dtype, value.graph_dim)
        elif value.varies:
            self._write_sizes(value)
        else:
            self.declare(value)

    def _scalar(self, element: Any, dtype: DType, dim: tuple[int, ...] = (1,)) -> str:
        """A constant that is named after its value, such as `float_0.5`."""
        number = element if isinstance(element, Size) else float(element) if dtype.is_float else int(element)
        if dtype is DType.FLOAT and not isinstance(number, Size):
            shortest = float(str(element))  # the shortest decimal with these bits
            number = shortest if abs(shortest) <= DType.FLOAT.largest else number
        key = (str(written(number)), dtype, dim)
        if key not in self._scalars:
            shown = f"{number:.4g}" if isinstance(number, float) else key[0].replace(" ", "")
            name = self._scalars[key] = self.fresh(f"{dtype.name.lower()}_{shown}")
            self.tensors[name] = {"value": number, **({"dim": list(dim)} if dim[1:] else {}), "data_type": dtype.name}
        return self._scalars[key]

    def _write_sizes(self, value: Value) -> None:
        """A shape that the model computes with."""
        parts = [self._scalar(element, value.dtype) for element in known(value).ravel()]
        name = self.fresh(value.name or "shape")
        self.nodes.append({"tag": "CONCATENATE", "axis": 0, "inputs": parts, "outputs": {"Y": name}})
        if value.rank > 1:
            vector, name = name, self.fresh(name)
            self.nodes.append(
                {"tag": "RESHAPE", "dim": list(value.dim), "inputs": {"X": vector}, "outputs": {"Y": name}}
            )
        self.names[value] = name

    def write(self, value: Value, source: Source) -> None:
        operands = {port: self.names[operand] for port, operand in source.inputs.items()}
        if value not in self.names:
            if source.tag == "RESHAPE" and source.inputs["X"].graph_dim == value.graph_dim:
                self.names[value] = operands["X"]
                return
            self.names[value] = self.fresh(value.name or source.attributes.get("mode", source.tag).lower())
        name = self.names[value]
        if source not in self._written:
            inputs = list(operands.values()) if source.tag == "CONCATENATE" else operands
            self._written[source] = {"tag": source.tag, **source.attributes, "inputs": inputs, "outputs": {}}
            self.nodes.append(self._written[source])
            self._type_ports(source)
        self._written[source]["outputs"][value.port] = name
        if source.declares_dim:
            self.tensors[name] = {"dim": list(value.dim)}
        if not self._has_default_type(value, source):
            self.tensors.setdefault(name, {})["data_type"] = value.dtype.name

    def write_unread_results(self) -> None:
        """Connects the ports that a node must write although nothing reads them."""
        for source, entry in self._written.items():
            (checked,) = source.graph.nodes
            for port in checked.op.output_ports if isinstance(checked.op, Op) else ():
                if not port.optional and port.name not in entry["outputs"] and port.name in checked.outputs:
                    name = entry["outputs"][port.name] = self.fresh(f"unused_{port.name.lower()}")
                    self.tensors[name] = {"data_type": source.graph.tensors[checked.outputs[port.name]].dtype.name}

    def copy(self, value: Value, name: str) -> None:
        """An output that no node of its own writes."""
        ports = {"inputs": {"IN_0": self.names[value]}, "outputs": {"OUT_0": name}}
        compute = {"compute_data_type": "DOUBLE"} if value.dtype is DType.DOUBLE else {}
        self.nodes.append({"tag": "POINTWISE", "mode": "IDENTITY", **compute, **ports})
        self.tensors[name] = {"data_type": value.dtype.name}

    def _type_ports(self, source: Source) -> None:
        """An input at a port with a default type of its own must declare even the usual one."""
        op = source.graph.nodes[0].op
        for port in op.input_ports if isinstance(op, Op) else ():
            is_usual = port.default_type == "compute" and self.usual is source.graph.nodes[0].compute
            if port.default_type and not is_usual and (operand := source.inputs.get(port.name)) and not operand.source:
                self.tensors[self.names[operand]]["data_type"] = operand.dtype.name

    def _has_default_type(self, value: Value, source: Source) -> bool:
        if source.tag == "UNPACK_INT4":  # the builder counts its INT4 as INT8
            return True
        if source.tag in _VIEWS:
            return value.dtype is source.inputs["X"].dtype
        if source.tag == "POINTWISE" and MODES[source.attributes["mode"]].boolean:
            return value.dtype is DType.BOOLEAN
        types = {operand.dtype for port, operand in source.inputs.items() if port not in _UNTYPED_PORTS}
        return value.port in _USUAL_RESULTS and types == {value.dtype} == {self.usual}
