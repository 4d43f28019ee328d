"""Checks each entry of a document against its model, and keeps whatever can still be used.

A key whose value is faulty, or which a misspelled key was probably meant to be, is `doubted`. Later checks say nothing
that depends on a doubted key, so that one mistake gives one diagnostic.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from pydantic import ValidationError

from cudnn_compile import ops
from cudnn_compile.codes import Code
from cudnn_compile.ops.base import Op, Port
from cudnn_compile.ops.modes import MODES
from cudnn_compile.spec import limits, spelling
from cudnn_compile.spec.expressions import Expression
from cudnn_compile.spec.faults import Faults, Refusal, Where, describe, did_you_mean
from cudnn_compile.spec.models import BlockNodeModel, GraphModel, Model, NodeModel, TensorModel, node_model
from cudnn_compile.spec.values import read_name

_NOTHING: frozenset[str] = frozenset()


@dataclass(slots=True)
class Entry:
    """The usable keys of one mapping. `subject` is how messages name it.

    A tensor may have an entry in the graph and one in a block. `merged` then has the entry of each key taken over.
    """

    where: Where
    subject: str
    values: dict[str, Any] = field(default_factory=dict)
    doubted: frozenset[str] = _NOTHING
    merged: Mapping[str, "Entry"] = field(default_factory=dict)

    def at(self, key: str) -> Where:
        return (*self.merged.get(key, self).where, key)

    def parameters(self) -> dict[str, Where]:
        """The parameters that its expressions use, each with the first place that does."""
        used: dict[str, Where] = {}
        for where, expression in self.expressions():
            for name in expression.names:
                used.setdefault(name, where)
        return used

    def expressions(self) -> Iterator[tuple[Where, Expression]]:
        for key, value in self.values.items():
            if type(value) is Expression:
                yield (*self.where, key), value
            elif type(value) is tuple:
                yield from _expressions((*self.where, key), value)


def _expressions(where: Where, items: tuple[Any, ...]) -> Iterator[tuple[Where, Expression]]:
    for i, item in enumerate(items):
        if type(item) is Expression:
            yield (*where, i), item
        elif type(item) is tuple:
            yield from _expressions((*where, i), item)


@dataclass(slots=True)
class NodeEntry(Entry):
    """`op` is None for an unknown tag. Known ports have their usual spelling, and `spelled` has the file's."""

    name: str = ""
    op: type[Op] | None = None
    inputs: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)
    spelled: dict[str, str] = field(default_factory=dict)

    def at(self, key: str | None) -> Where:
        """The place of a port or an attribute."""
        if key is None:
            return self.where
        spelled = self.spelled.get(key, key)
        if key in self.inputs:
            return (*self.where, "inputs", spelled)
        if key in self.outputs:
            return (*self.where, "outputs", spelled)
        return (*self.where, spelled)


@dataclass(slots=True)
class BlockNode(NodeEntry):
    """A node that makes copies of a block. Each of its `params` is an entry with that one key."""

    params: Mapping[str, Entry] = field(default_factory=dict)


@dataclass
class Declarations:
    """A graph, or the body of a block.

    `all_writers_known` is false if a faulty entry may have been meant to write some tensor. The fields after it are set
    as blocks are expanded.
    """

    top: Entry
    tensors: dict[str, Entry]
    nodes: list[NodeEntry]
    all_writers_known: bool
    aliased_outputs: list[str] = field(default_factory=list)  # the outputs that an `alias` in a block makes
    has_skipped_copies: bool = False  # whether some `repeat` is 0
    connected: dict[str, str] = field(default_factory=dict)  # the tensor at each `COPY.PORT`, which names none itself
    # Each node that makes several copies and has no `carry`, with the tensors that its first copy writes.
    uncarried: list[tuple[BlockNode, list[str]]] = field(default_factory=list)

    def entries(self) -> Iterator[Entry]:
        yield from self.tensors.values()
        yield from self.nodes
        for node in self.block_nodes:
            yield from node.params.values()

    @cached_property
    def block_nodes(self) -> list[BlockNode]:
        return [node for node in self.nodes if isinstance(node, BlockNode)]

    @cached_property
    def block_node_names(self) -> Collection[str]:
        return {node.name for node in self.block_nodes}

    @cached_property
    def tensor_names(self) -> Collection[str]:
        """The tensors that it declares or writes."""
        return dict.fromkeys([*self.tensors, *(name for node in self.nodes for name in node.outputs.values())])

    @cached_property
    def parameters(self) -> Mapping[str, tuple[Where, str]]:
        """The parameters that its expressions use, each with the place and the subject of its first use."""
        used: dict[str, tuple[Where, str]] = {}
        for entry in self.entries():
            for name, where in entry.parameters().items():
                used.setdefault(name, (where, entry.subject))
        return used


def declare(document: Mapping[Any, Any], faults: Faults) -> Declarations:
    top = Entry((), "graph")
    _validate(top, GraphModel, {key: value for key, value in document.items() if key != "$schema"}, faults)
    graph = declare_body(top, faults)
    _require_items(top, "outputs", faults)
    return graph


def declare_body(top: Entry, faults: Faults, owner: str = "") -> Declarations:
    """Takes the tensors and the nodes out of `top`, the graph's entry or a block's. `owner` ends their subjects."""
    _require_items(top, "nodes", faults)
    listed, where = top.values.pop("nodes", ()), top.at("nodes")
    if len(listed) > limits.NODES:
        faults.add(Code.LIMIT, where, f"{len(listed):,} nodes are over the limit of {limits.NODES:,}")
        listed, top.doubted = (), top.doubted | {"nodes"}
    tensors = named_entries(top.values.pop("tensors", {}), top.at("tensors"), "tensor", TensorModel, faults, owner)
    nodes: list[NodeEntry] = []
    for index, (data, name) in enumerate(_named(listed, where, faults)):
        declare_node = _declare_block_node if _uses_block(data) else _declare_node
        nodes.append(declare_node((*where, index), name, f"node `{name}`{owner}", data, faults))
    complete = "nodes" not in top.doubted and all(map(_has_known_outputs, nodes))
    return Declarations(top, tensors, nodes, complete)


def _has_known_outputs(node: NodeEntry) -> bool:
    return "outputs" not in node.doubted and (bool(node.outputs) or isinstance(node, BlockNode))


def _require_items(top: Entry, key: str, faults: Faults) -> None:
    if key in top.values and not top.values[key]:
        faults.add(Code.INVALID_VALUE, top.at(key), f"`{key}` is empty, so the {top.subject} does nothing")
        top.doubted |= {key}


def take_params(entry: Entry) -> dict[str, Entry]:
    """Takes `params` out of a block's entry or a node's, as an entry for each parameter."""
    params = entry.values.pop("params", {})
    return {name: Entry((*entry.where, "params"), entry.subject, {name: value}) for name, value in params.items()}


def _validate(entry: Entry, model: type[Model], data: Any, faults: Faults) -> None:
    """Fills `entry` with the good keys of `data`, and reports the others."""
    if not isinstance(data, Mapping):
        faults.add(Code.INVALID_VALUE, entry.where, f"{entry.subject}: expected a mapping, found {describe(data)}")
        entry.doubted = frozenset(model.model_fields)
        return
    try:
        valid = model.model_validate(data)
    except ValidationError as error:
        for detail in error.errors(include_url=False):
            _report(entry, model, data, detail, faults)
        good = model.model_fields.keys() - entry.doubted
        valid = model.model_validate({key: value for key, value in data.items() if key in good})
    entry.values = {key: value for key, value in vars(valid).items() if value is not None}
    for key in model.required:
        if key not in entry.values and key not in entry.doubted:
            help = model.model_fields[key].description
            faults.add(Code.MISSING_KEY, entry.where, f"{entry.subject}: `{key}` is missing", help)
            entry.doubted |= {key}


def _report(entry: Entry, model: type[Model], data: Mapping[Any, Any], detail: Any, faults: Faults) -> None:
    key, *inner = detail["loc"] or ["?"]
    if key not in model.model_fields:
        absent = [name for name in model.model_fields if name not in data]
        meant = spelling.intended(str(key), absent)
        help = did_you_mean(meant, f"the keys are {', '.join(model.model_fields)}")
        is_unsupported = spelling.is_among(key, spelling.UNSUPPORTED_KEYS)
        problem = f"{describe(key)} is not supported" if is_unsupported else f"unknown key {describe(key)}"
        faults.add(Code.UNKNOWN_KEY, (*entry.where, key), f"{entry.subject}: {problem}", help, on_key=True)
        # A guess that is too loose for a hint is still a reason not to report that key as missing.
        if guess := meant or faults.nearest(str(key), absent):
            entry.doubted |= {guess}
        return
    refusal = detail.get("ctx", {}).get("error")
    if not isinstance(refusal, Refusal):
        refusal = Refusal(Code.INVALID_VALUE, detail["msg"])
    message = f"{entry.subject}, `{key}`: {refusal.message}"
    faults.add(refusal.code, (*entry.where, key, *inner), message, refusal.help, on_key="[key]" in inner)
    entry.doubted |= {key}


def named_entries(
    listed: Mapping[Any, Any], where: Where, kind: str, model: type[Model], faults: Faults, owner: str = ""
) -> dict[str, Entry]:
    """The entries of `tensors` or of `blocks`."""
    entries = {}
    for key, data in listed.items():
        try:
            name = read_name(key)
        except Refusal as refusal:
            faults.add(refusal.code, (*where, key), f"a {kind}'s name: {refusal.message}", on_key=True)
            continue
        if name in entries:
            faults.add(Code.DUPLICATE_KEY, (*where, name), f"{kind} `{name}` is declared twice")
        entries[name] = Entry((*where, name), f"{kind} `{name}`{owner}")
        _validate(entries[name], model, {} if data is None else data, faults)
    return entries


def _uses_block(data: Any) -> bool:
    return isinstance(data, Mapping) and data.get("block") is not None


def _name_stem(data: Any) -> str:
    if _uses_block(data):
        try:
            return read_name(data["block"])
        except Refusal:
            return "node"
    return op.tag.lower() if (op := _op_of(data)) else "node"


def _op_of(data: Any) -> type[Op] | None:
    tag = data.get("tag") if isinstance(data, Mapping) else None
    return ops.by_tag().get(tag.upper()) if isinstance(tag, str) else None


def _named(listed: Any, where: Where, faults: Faults) -> Iterator[tuple[Any, str]]:
    """Each node with its own name, or else its tag or block and a count: `matmul_1`."""
    own: dict[int, str] = {}
    taken_by_ops: set[str] = set()
    for index, data in enumerate(listed):
        try:
            own[index] = name = read_name(data.get("name") if isinstance(data, Mapping) else None)
        except Refusal:
            continue  # unnamed, or reported with the node's other keys
        # Nodes with blocks may share a name if their copies' indices differ, which shows as they are expanded.
        if _uses_block(data):
            continue
        if name in taken_by_ops:
            faults.add(Code.DUPLICATE_NAME, (*where, index, "name"), f"an earlier node is also named `{name}`")
        taken_by_ops.add(name)
    taken = set(own.values())
    counts: Counter[str] = Counter()
    for index, data in enumerate(listed):
        stem = _name_stem(data)
        counts[stem] += 1
        while index not in own and f"{stem}_{counts[stem]}" in taken:
            counts[stem] += 1
        yield data, own.get(index, f"{stem}_{counts[stem]}")


def _declare_block_node(where: Where, name: str, subject: str, data: Any, faults: Faults) -> NodeEntry:
    node = BlockNode(where, subject, name=name)
    if data.get("tag") is not None:
        faults.add(Code.CONFLICTING_KEYS, (*where, "block"), f"{subject}: it has both `tag` and `block`: keep one")
        node.doubted |= {"block"}
        data = {key: data.get(key) for key in ("inputs", "outputs")}
    _validate(node, BlockNodeModel, {key: value for key, value in data.items() if key != "tag"}, faults)
    node.inputs = _connect(node, "inputs", None, faults)
    node.outputs = _connect(node, "outputs", None, faults)
    node.params = take_params(node)
    return node


def _declare_node(where: Where, name: str, subject: str, data: Any, faults: Faults) -> NodeEntry:
    op = _op_of(data)
    node = NodeEntry(where, subject, name=name, op=op)
    if op is None and isinstance(data, Mapping):
        _report_tag(node, data.get("tag"), faults)
        data = {key: value for key, value in data.items() if key in NodeModel.model_fields}
    is_numbered = op is not None and any(port.repeats for port in op.input_ports)
    if is_numbered and isinstance(data.get("inputs"), list | tuple):
        data = {**data, "inputs": dict(enumerate(data["inputs"]))}
    _validate(node, node_model(op.tag) if op else NodeModel, data, faults)
    ports = op.input_ports if op else None
    if is_numbered:
        ports = _numbered_ports(node, faults)
    node.inputs = _connect(node, "inputs", ports, faults)
    node.outputs = _connect(node, "outputs", op.output_ports if op else None, faults)
    return node


def _numbered_ports(node: NodeEntry, faults: Faults) -> tuple[Port, ...] | None:
    """A port for each input. None, after a fault, if they are not numbered from 0."""
    given = node.values.get("inputs", {})
    ports = {str(number): Port(str(number), "") for number in range(max(1, len(given)))}
    for key in (key for key in given if str(key) not in ports):
        message = f"{node.subject}: {describe(key)} is not one of its inputs"
        help = f"write `inputs` as a list, or number them from 0 to {len(given) - 1}"
        faults.add(Code.UNKNOWN_PORT, (*node.where, "inputs", key), message, help, on_key=True)
        node.doubted |= {"inputs"}
        return None
    return tuple(ports.values())


def _report_tag(node: NodeEntry, tag: object, faults: Faults) -> None:
    tags = f"the tags are {', '.join(ops.by_tag())}"
    if tag is None:
        faults.add(Code.MISSING_KEY, node.where, f"{node.subject}: `tag` is missing", f"{tags}; or name a `block`")
        return
    word = tag.upper() if isinstance(tag, str) else ""
    mode = next((mode for mode in (word, f"{word}_FWD") if mode in MODES), None)
    meant = spelling.intended(word, ops.by_tag())
    help = f"write `tag: POINTWISE` and `mode: {mode}`" if mode else did_you_mean(meant)
    help = spelling.UNSUPPORTED_TAGS.get(word, help)
    message = f"{node.subject}: the tag {describe(tag)} is not supported"
    faults.add(Code.UNKNOWN_TAG, (*node.where, "tag"), message, help or tags)


@lru_cache
def _by_upper_case(ports: tuple[Port, ...]) -> dict[str, str]:
    return {port.name.upper(): port.name for port in ports}


def _connect(node: NodeEntry, side: str, ports: tuple[Port, ...] | None, faults: Faults) -> dict[str, str]:
    """The tensors on one side of a node, in the op's port order. Those on unknown ports follow."""
    known = _by_upper_case(ports or ())
    connected: dict[str, str] = {}
    unknown = []
    for key, value in node.values.pop(side, {}).items():
        where, port = (*node.where, side, key), known.get(str(key).upper(), str(key))
        if port != key:
            node.spelled[port] = key
        if port in connected:
            faults.add(Code.DUPLICATE_KEY, where, f"{node.subject}: {port} is connected twice", on_key=True)
            node.doubted |= {side}
            continue
        if ports is not None and port.upper() not in known:
            unknown.append(key)
        try:
            if value is not None:
                connected[port] = read_name(value)
        except Refusal as refusal:
            faults.add(refusal.code, where, f"{node.subject}, {describe(port)}: {refusal.message}")
            node.doubted |= {side}
    for key in unknown:
        free = [port for port in known.values() if port not in connected]
        help = did_you_mean(spelling.intended(str(key), free), f"its {side} are {', '.join(known.values())}")
        is_unsupported = spelling.is_among(key, spelling.UNSUPPORTED_PORTS)
        problem = "is not supported as one" if is_unsupported else "is not one"
        message = f"{node.subject}: {describe(key)} {problem} of its {side}"
        faults.add(Code.UNKNOWN_PORT, (*node.where, side, key), message, help, on_key=True)
        node.doubted |= {side}
    missing = [port.name for port in ports or () if not port.optional and port.name not in connected]
    if missing and side not in node.doubted:
        faults.add(Code.MISSING_PORT, (*node.where, side), f"{node.subject}: its {side} lack {', '.join(missing)}")
        node.doubted |= {side}
    return {port: connected[port] for port in known.values() if port in connected} | connected
