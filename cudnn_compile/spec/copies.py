"""Works out which copies of its blocks a graph has at one setting, and holds them to the limits.

Nothing is expanded here. A repeat is a multiplication, and a block is measured once for each set of parameters.
"""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field

from cudnn_compile.codes import Code
from cudnn_compile.sizes import varies
from cudnn_compile.spec import limits
from cudnn_compile.spec.blocks import Block
from cudnn_compile.spec.declarations import BlockNode, Declarations
from cudnn_compile.spec.evaluation import evaluated, report_unknown_parameter
from cudnn_compile.spec.faults import Faults, Where


@dataclass
class Contents:
    """What the graph, or one copy of a block, holds. `copies` lacks each node that a fault keeps from expanding."""

    params: Mapping[str, int]
    copies: dict[Where, "Copies"] = field(default_factory=dict)
    nodes: int = 0
    tensors: int = 0
    values: int = 0
    longest_name: int = 0


@dataclass
class Copies:
    """The copies that one node makes, all alike. `indices` is None without `repeat`."""

    block: Block
    indices: range | None
    each: Contents

    @property
    def count(self) -> int:
        return 1 if self.indices is None else len(self.indices)

    def name(self, stem: str, position: int) -> str:
        return stem if self.indices is None else f"{stem}.{self.indices[position]}"


def count_copies(
    graph: Declarations, blocks: Mapping[str, Block], params: Mapping[str, int], faults: Faults
) -> Contents:
    """Past a limit, the result has no copies, and counts as many nodes as a graph may have."""
    try:
        return _Counter(graph, blocks, params, faults).contents(graph, Contents(params), _Place({}, (), ""))
    except _PastLimit:
        return Contents(params, nodes=limits.NODES)


class _PastLimit(Exception):
    """Ends the count. The fault has been reported."""


@dataclass
class _Place:
    """Inside the blocks of `path`, where `local` hides the graph's parameters. `prefix` names the first such copy."""

    local: dict[str, int]
    path: tuple[str, ...]
    prefix: str


class _Counter:
    def __init__(
        self, graph: Declarations, blocks: Mapping[str, Block], params: Mapping[str, int], faults: Faults
    ) -> None:
        self.graph, self.blocks, self.params, self.faults = graph, blocks, dict(params), faults
        self.measured: dict[object, Contents] = {}

    def contents(self, body: Declarations, total: Contents, place: _Place) -> Contents:
        """Adds the nodes of `body` to `total`."""
        total.nodes += len(body.nodes) - len(body.block_nodes)
        total.tensors += len(body.tensors)
        for written in body.block_nodes:
            node = evaluated(written, total.params, self.faults, subject=f"node `{place.prefix}{written.name}`")
            if copies := self._copies(node, total.params, place):
                total.copies[node.where] = copies
                self._add(node, copies, total)
        return total

    def _copies(self, node: BlockNode, params: Mapping[str, int], place: _Place) -> Copies | None:
        given = [evaluated(entry, params, self.faults, subject=node.subject) for entry in node.params.values()]
        if node.doubted or any(entry.doubted for entry in given) or not self._may_expand(node, place):
            return None
        name, first = node.values["block"], node.values.get("first_index", 0)
        # One copy past the limit is refused as surely as any more.
        count = min(node.values.get("repeat", 1), limits.EXPANDED_VALUES + 1)
        copies = Copies(
            self.blocks[name], range(first, first + count) if "repeat" in node.values else None, Contents({})
        )
        if not count:
            return copies if self._may_be_skipped(node) else None
        local = place.local | {key: value for entry in given for key, value in entry.values.items()}
        inside = _Place(local, (*place.path, name), f"{place.prefix}{copies.name(node.name, 0)}.")
        if not self._add_defaults(copies.block, node, inside):
            return None
        copies.each = self._measure(copies.block, inside)
        return copies

    def _may_expand(self, node: BlockNode, place: _Place) -> bool:
        name = node.values["block"]
        if name in place.path:
            circle = " uses ".join(f"`{each}`" for each in (*place.path[place.path.index(name) :], name))
            message = f"{node.subject}: a block may not use itself, but {circle}"
            self.faults.add(Code.RECURSIVE_BLOCK, (*node.where, "block"), message, "`repeat` makes copies in a row")
            return False
        if len(place.path) == limits.BLOCK_NESTING:
            raise self._past_limit(node, "block", f"blocks nest past the limit of {limits.BLOCK_NESTING} levels")
        for key in (key for key in ("repeat", "first_index") if varies(node.values.get(key))):
            message = f"{node.subject}: `{key}` cannot vary, since a plan's steps are fixed"
            self.faults.add(Code.CANNOT_VARY, (*node.where, key), message)
            return False
        negative = [key for key in ("repeat", "first_index") if node.values.get(key, 0) < 0]
        for key in negative:
            message = f"{node.subject}: `{key}` is {node.values[key]}, but must be 0 or more"
            self.faults.add(Code.INVALID_VALUE, (*node.where, key), message)
        return not negative

    def _may_be_skipped(self, node: BlockNode) -> bool:
        """With no copies, only an output that is carried has a value: that of its input."""
        lost = [port for port in node.outputs if port not in node.values.get("carry", {})]
        for port in lost:
            message = f"{node.subject}: `repeat` is 0, so no copy writes its output `{port}`"
            help = "with no copies, only an output under `carry` has a value"
            self.faults.add(Code.UNDEFINED_TENSOR, node.at(port), message, help)
        return not lost

    def _add_defaults(self, block: Block, node: BlockNode, inside: _Place) -> bool:
        """Gives `inside` each of the block's own parameters that the node does not give. False after a fault."""
        params = ChainMap(inside.local, self.params)
        for name, default in block.defaults.items():
            if name not in node.params:
                self._check_known(default.parameters(), params, inside)
                entry = evaluated(default, params, self.faults, subject=f"copy `{inside.prefix[:-1]}`")
                if entry.doubted:
                    return False
                inside.local |= entry.values
        return True

    def _measure(self, block: Block, inside: _Place) -> Contents:
        key = (inside.path[-1], len(inside.path), *inside.local.items())
        if key not in self.measured:
            params = ChainMap(inside.local, self.params) if inside.local else self.params
            self._check_known({name: use[0] for name, use in block.body.parameters.items()}, params, inside)
            own = Contents(params, values=block.size + len(inside.local), longest_name=block.longest_name)
            self.measured[key] = self.contents(block.body, own, inside)
        return self.measured[key]

    def _check_known(self, used: Mapping[str, Where], params: Mapping[str, int], inside: _Place) -> None:
        for name, where in used.items():
            if name not in params and "params" not in self.graph.top.doubted:
                report_unknown_parameter(name, where, f"copy `{inside.prefix[:-1]}`", params, self.faults)

    def _add(self, node: BlockNode, copies: Copies, total: Contents) -> None:
        if copies.count:
            total.nodes += copies.count * copies.each.nodes
            total.tensors += copies.count * copies.each.tensors
            total.values += copies.count * copies.each.values
            longest = len(copies.name(node.name, -1)) + 1 + copies.each.longest_name
        else:  # a node passes on each output
            total.nodes += len(node.outputs)
            longest = max((len(f"{node.name}.{port}") for port in node.outputs), default=0)
        total.longest_name = max(total.longest_name, longest)
        key = "repeat" if copies.count > 1 else "block"
        if total.nodes > limits.NODES:
            raise self._past_limit(node, key, f"its copies take the graph past the limit of {limits.NODES:,} nodes")
        if total.values > limits.EXPANDED_VALUES:
            raise self._past_limit(node, key, f"blocks expand past the limit of {limits.EXPANDED_VALUES:,} values")
        if longest > limits.NAME_LENGTH:
            problem = f"a name in its copies is over the limit of {limits.NAME_LENGTH} characters"
            raise self._past_limit(node, "name", problem)

    def _past_limit(self, node: BlockNode, key: str, problem: str) -> _PastLimit:
        self.faults.add(Code.LIMIT, (*node.where, key), f"{node.subject}: {problem}")
        return _PastLimit()
