"""Writes out every copy of every block, which gives the declarations of a flat graph.

Each entry keeps its place in the file, so a later check marks the block's line. Its subject names the copy.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from cudnn_compile.codes import Code
from cudnn_compile.ops.pointwise import Pointwise
from cudnn_compile.spec.copies import Contents, Copies
from cudnn_compile.spec.declarations import BlockNode, Declarations, Entry, NodeEntry
from cudnn_compile.spec.evaluation import evaluated
from cudnn_compile.spec.faults import Faults, Where, did_you_mean


def expand(graph: Declarations, contents: Contents, faults: Faults) -> Declarations:
    expander = _Expander(graph, faults)
    expander.add(_Scope(graph, contents, "", {}))
    return expander.flat


@dataclass
class _Scope:
    """The graph itself, or one copy. `ports` has the flat name of each of the copy's connected inputs and outputs."""

    body: Declarations
    contents: Contents
    prefix: str
    ports: Mapping[str, str]

    @cached_property
    def visible(self) -> Collection[str]:
        return [*self.ports, *self.body.tensor_names]

    def flat_name(self, name: str) -> str | None:
        """None if the tensor is not one of this scope's."""
        if name in self.ports:
            return self.ports[name]
        return self.prefix + name if name in self.body.tensor_names or self._is_in_inner_copy(name) else None

    def _is_in_inner_copy(self, name: str) -> bool:
        return any(letter == "." and name[:at] in self.body.block_node_names for at, letter in enumerate(name))


class _Expander:
    def __init__(self, graph: Declarations, faults: Faults) -> None:
        self.graph, self.faults = graph, faults
        self.flat = Declarations(graph.top, {}, [], all_writers_known=True)
        self.undefined: set[str] = set()
        self.taken = set(_names(_Scope(graph, Contents({}), "", {})))

    def add(self, scope: _Scope) -> None:
        self.flat.all_writers_known &= scope.body.all_writers_known
        self.flat.connected.update((scope.prefix + port, tensor) for port, tensor in scope.ports.items())
        for name, entry in scope.body.tensors.items():
            self._add_tensor(name, entry, scope)
        for node in scope.body.nodes:
            name = scope.prefix + node.name
            inputs = {port: self._read(tensor, node, port, scope) for port, tensor in node.inputs.items()}
            outputs = {port: scope.ports.get(tensor) or scope.prefix + tensor for port, tensor in node.outputs.items()}
            renamed = replace(node, name=name, subject=f"node `{name}`", inputs=inputs, outputs=outputs)
            if isinstance(renamed, BlockNode):
                self._add_block_node(renamed, scope.contents.copies.get(node.where))
            else:
                self.flat.nodes.append(evaluated(renamed, scope.contents.params, self.faults))

    def _read(self, name: str, node: NodeEntry, port: str, scope: _Scope) -> str:
        if not scope.prefix and not isinstance(node, BlockNode):
            return name  # `wiring` checks it
        return self._find(name, node.at(port), f"node `{scope.prefix}{node.name}`", scope)

    def _find(self, name: str, where: Where, subject: str, scope: _Scope) -> str:
        """The flat name of a tensor that `scope` refers to: its own, or else the graph's."""
        if flat_name := scope.flat_name(name):
            return flat_name
        if name not in self.graph.tensor_names and name not in self.undefined:
            self.undefined.add(name)
            # An entry that is all in doubt keeps the later checks silent about this name.
            self.flat.tensors.setdefault(name, Entry(where, f"tensor `{name}`", {}, frozenset({"dim", "data_type"})))
            self._report_undefined(name, where, subject, scope)
        return name

    def _report_undefined(self, name: str, where: Where, subject: str, scope: _Scope) -> None:
        if not (scope.body.all_writers_known and self.graph.all_writers_known) or "tensors" in self.graph.top.doubted:
            return  # a faulty entry may have been meant to define it
        meant = self.faults.nearest(name, scope.visible) or self.faults.nearest(name, self.graph.tensor_names)
        help = did_you_mean(meant, f"add `{name}: {{dim: [...]}}` under `tensors`")
        listed = "the block's `inputs` or `tensors`" if scope.prefix else "`tensors`"
        message = f"{subject}: `{name}` is not under {listed}, and no node writes it"
        self.faults.add(Code.UNDEFINED_TENSOR, where, message, help)

    def _add_tensor(self, name: str, written: Entry, scope: _Scope) -> None:
        flat_name, subject = scope.prefix + name, f"tensor `{scope.prefix}{name}`"
        if name in scope.ports:
            flat_name = scope.ports[name]
            subject = f"tensor `{flat_name}` (`{name}` in `{scope.prefix[:-1]}`)"
        entry = evaluated(written, scope.contents.params, self.faults, subject=subject)
        if scope.prefix and "alias" in entry.values:
            alias = self._find(entry.values.pop("alias"), entry.at("alias"), subject, scope)
            if alias not in self.undefined:
                entry.values["alias"] = alias
            self.flat.aliased_outputs.append(flat_name)
        if (earlier := self.flat.tensors.setdefault(flat_name, entry)) is not entry:
            self._merge(earlier, entry)

    def _merge(self, earlier: Entry, entry: Entry) -> None:
        """Adds a block's entry for one of its ports to the entry that the connected tensor has."""
        earlier.doubted |= entry.doubted
        for key, value in entry.values.items():
            if key not in earlier.values:
                earlier.values[key] = value
                earlier.merged = {**earlier.merged, key: entry}
            elif earlier.values[key] != value:
                ours, theirs = (list(each) if type(each) is tuple else each for each in (value, earlier.values[key]))
                message = f"{entry.subject}: `{key}` is {ours}, but its other entry says {theirs}"
                self.faults.add(Code.CONFLICTING_KEYS, entry.at(key), message, "make them agree, or keep one")

    def _add_block_node(self, node: BlockNode, copies: Copies | None) -> None:
        if copies and not copies.count:
            self.flat.has_skipped_copies = True
            self._pass_on(node)
            return
        scopes = list(_scopes(node, copies)) if copies else []
        if scopes and all(self._take(node, kind, name) for scope in scopes for kind, name in _names(scope)):
            self._add_copies(node, scopes)
        else:
            # A node of no known type stands in, so that what it reads is checked and what it writes is excused.
            self.flat.nodes.append(replace(node, values={}))
            self.flat.all_writers_known = False

    def _add_copies(self, node: BlockNode, scopes: Sequence[_Scope]) -> None:
        first, *others = scopes
        start = len(self.flat.nodes)
        self.add(first)
        if others and not node.values.get("carry"):
            written = [name for each in self.flat.nodes[start:] for name in each.outputs.values()]
            self.flat.uncarried.append((node, written))
        for scope in others:
            self.add(scope)

    def _pass_on(self, node: BlockNode) -> None:
        """With no copies, each carried output is its input."""
        for port, tensor in node.outputs.items():
            name = f"{node.name}.{port}"
            self._take(node, "node", name)
            identity = NodeEntry(node.where, f"node `{name}`", {"mode": "IDENTITY"}, name=name, op=Pointwise)
            identity.inputs, identity.outputs = {"IN_0": node.inputs[node.values["carry"][port]]}, {"OUT_0": tensor}
            self.flat.nodes.append(identity)

    def _take(self, node: BlockNode, kind: str, name: str) -> bool:
        """Claims a name for something that `node` makes. False, after a fault, if it is not free."""
        if (kind, name) in self.taken:
            message = f"{node.subject} makes a {kind} named `{name}`, but the graph has another"
            self.faults.add(Code.DUPLICATE_NAME, (*node.where, "name"), message, "give one of them another name")
            return False
        self.taken.add((kind, name))
        return True


def _scopes(node: BlockNode, copies: Copies) -> Iterator[_Scope]:
    """The copies in order. The last writes the node's outputs, and each other keeps its own."""
    inputs = node.inputs
    for position in range(copies.count):
        prefix = f"{copies.name(node.name, position)}."
        is_last = position == copies.count - 1
        yield _Scope(copies.block.body, copies.each, prefix, inputs | node.outputs if is_last else inputs)
        inputs = inputs | {into: prefix + output for output, into in node.values.get("carry", {}).items()}


def _names(scope: _Scope) -> Iterator[tuple[str, str]]:
    """The kind and the flat name of the scope and of all that it owns, without the copies inside it."""
    yield "copy", scope.prefix[:-1]
    yield from (("tensor", scope.prefix + name) for name in scope.body.tensor_names if name not in scope.ports)
    nodes = dict.fromkeys(node.name for node in scope.body.nodes if not isinstance(node, BlockNode))
    yield from (("node", scope.prefix + name) for name in nodes)
