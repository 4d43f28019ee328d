"""Which computed floats must be rounded to their type, so that a tensor has one value however the graph is cut.

A kernel keeps a HALF or BFLOAT16 result in a FLOAT register, and NVRTC contracts a FLOAT product and the sum that reads
it into an FMA. Either way a reader sees more bits than the type has, while a reader in another step sees the stored
value. docs/numbers.md gives the rules that prevent that.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Node
from cudnn_compile.ir.disjoint_sets import DisjointSets
from cudnn_compile.ops.modes import MODES
from cudnn_compile.ops.pointwise import Pointwise
from cudnn_compile.ops.resample import Windowed

_STEP_FUNCTIONS = ("FLOOR", "CEIL", "MOD", "FLOOR_MOD")


@dataclass(frozen=True)
class Precision:
    """Sets of computed float tensors. The views of a tensor are in the same sets as it is."""

    rounded: frozenset[str]  # every evaluation rounds these before they are read, the float64 one included
    widened: frozenset[str]  # 16-bit tensors that plans carry and store as FLOAT
    fixed: frozenset[str]  # plans round these to the type they are carried in; a superset of the other two


def _mode(node: Node) -> str | None:
    return node.op.mode if isinstance(node.op, Pointwise) else None


def _is_comparison(node: Node) -> bool:
    return (_mode(node) or "").startswith("CMP_")


class _Analysis:
    """A *value* is a tensor together with its views, and goes by the name of one of them."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.values = DisjointSets()
        for node in graph.nodes:
            if node.op.pattern == "view":
                self.values.join([*node.outputs.values(), *self._viewed(node)])
        self.floats = {name for name in graph.producers if graph.tensors[name].dtype.is_float}

    def _viewed(self, node: Node) -> list[str]:
        """The inputs that a view node passes on without converting them."""
        tensors = self.graph.tensors
        return [name for name in node.inputs.values() if tensors[name].dtype is tensors[node.outputs["Y"]].dtype]

    def _read_by(self, node: Node) -> set[str]:
        """The tensors whose elements the node computes from."""
        if _mode(node) == "GEN_INDEX":
            return set()
        return set(node.inputs.values()) - set(self._viewed(node) if node.op.pattern == "view" else ())

    def _is_cast(self, node: Node) -> bool:
        return _mode(node) == "IDENTITY" or (node.op.pattern == "view" and bool(self._read_by(node)))

    def _is_discontinuous(self, node: Node) -> bool:
        """Whether the last bit of an operand can change the result by a whole unit."""
        mode = _mode(node)
        results = (name for port, name in node.outputs.items() if port != "Index")  # see `_pooled_with_index`
        to_integer = any(not self.graph.tensors[name].dtype.is_float for name in results)
        return to_integer or mode in _STEP_FUNCTIONS or (mode is not None and MODES[mode].boolean)

    def _feeding(self, is_wanted: Callable[[Node], bool]) -> tuple[set[str], DisjointSets]:
        """The floats that feed the wanted nodes, back to the nearest contractions, and which are connected."""
        found: set[str] = set()
        connected = DisjointSets()
        for node in reversed(self.graph.nodes):
            fed = [name for name in node.outputs.values() if name in found]
            if node.op.pattern != "contraction" and _mode(node) != "GEN_INDEX" and (fed or is_wanted(node)):
                operands = [name for name in node.inputs.values() if name in self.floats]
                found.update(operands)
                connected.join(map(self.values.root, [*fed, *operands]))
        return self._values_of(found), connected

    def _pooled_with_index(self) -> list[str]:
        """The images whose maxima are located. They are large, so they are rounded, where others are widened."""
        nodes = self.graph.nodes
        return [node.inputs["X"] for node in nodes if isinstance(node.op, Windowed) and node.op.locates_maxima(node)]

    def _values_of(self, names: Iterable[str]) -> set[str]:
        return set(map(self.values.root, names))

    def _tensors_of(self, values: set[str]) -> frozenset[str]:
        return frozenset(name for name in self.floats if self.values.root(name) in values)

    def _held_in_memory(self) -> set[str]:
        """The 16-bit values that cannot be widened: tensor cores read them, or they lie in an input's memory."""
        names = [tensor.name for tensor in self.graph.having("input", "scalar", "constant")]
        for node in self.graph.nodes:
            if node.op.pattern == "contraction":
                names += [*node.inputs.values(), *(node.outputs.values() if node.op.is_staged else ())]
        return self._values_of(name for name in names if self.graph.tensors[name].dtype.is_16bit)

    def result(self) -> Precision:
        graph = self.graph
        readers = Counter(self.values.root(name) for node in graph.nodes for name in self._read_by(node))
        casts = (name for node in graph.nodes if self._is_cast(node) for name in node.outputs.values())
        declared = self._values_of(
            [*casts, *self._pooled_with_index(), *(tensor.name for tensor in graph.having("output"))]
        )
        pinned = declared | self._held_in_memory()

        # The two sides of a comparison must be equally precise: if one has to be rounded, all that feeds them is.
        compared, connected = self._feeding(_is_comparison)
        sides = defaultdict(set)
        for value in compared:
            sides[connected.root(value)].add(value)
        rounded_alike = {value for side in sides.values() if not pinned.isdisjoint(side) for value in side}

        decisive, _ = self._feeding(self._is_discontinuous)
        rounded = rounded_alike | {value for value in declared if readers[value]}
        shared = {value for value, count in readers.items() if count > 1}
        unpinned = self._tensors_of(decisive - rounded_alike - pinned)
        return Precision(
            rounded=self._tensors_of(rounded),
            widened=frozenset(name for name in unpinned if graph.tensors[name].dtype.is_16bit),
            fixed=self._tensors_of(rounded | decisive | shared),
        )


def precision_of(graph: Graph) -> Precision:
    return _Analysis(graph).result()


def with_fixed_values(graph: Graph, precision: Precision) -> Graph:
    """The graph with its widened tensors as FLOAT, and `rounds_result` on each node whose result is fixed."""
    widened = {name: replace(graph.tensors[name], dtype=DType.FLOAT) for name in precision.widened}
    nodes = tuple(
        node if precision.fixed.isdisjoint(node.outputs.values()) else replace(node, rounds_result=True)
        for node in graph.nodes
    )
    return replace(graph, tensors={**graph.tensors, **widened}, nodes=nodes)
