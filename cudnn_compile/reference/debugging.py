"""Finding where a run went wrong, from the tensors that it stored.

The reference starts again from each stored tensor. So an error shows at the step that makes it, and not at those that
only pass it on, however deep the graph is.
"""

from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cudnn_compile.ir import Graph, Node, Role, Tensor
from cudnn_compile.ir.regions import ancestors, inputs_of
from cudnn_compile.ops.indexing import Scatter
from cudnn_compile.reference.accuracy import wrong_outputs
from cudnn_compile.reference.conversion import Array
from cudnn_compile.reference.evaluation import evaluate, trace


class Stored(NamedTuple):
    """A tensor as a plan held it, which may be in a wider type than the graph's, after the step with this number."""

    tensor: Tensor
    values: Array
    step: int


class Finding(NamedTuple):
    node: Node
    tensor: str
    problem: str


def _count_nan(values: Array) -> int:
    return int(np.count_nonzero(values != values))


class _NonFinite(NamedTuple):
    nans: int
    has_infinity: bool

    @classmethod
    def of(cls, tensor: Tensor, values: Array) -> "_NonFinite":
        if not tensor.dtype.is_float or np.isfinite(values).all():
            return cls(0, False)
        return cls(_count_nan(values), bool(np.isinf(values).any()))


@dataclass(frozen=True)
class Run:
    """A graph, its inputs and what a plan stored. Without `stored`, it is the reference's own run, in float64.

    With `watches_nan`, that run notes where NaN appears, so that `first_nan` need not repeat it.
    """

    graph: Graph
    inputs: Mapping[str, Array]
    stored: Mapping[str, Stored] = field(default_factory=dict)
    watches_nan: bool = False
    _noted: dict[str, _NonFinite] = field(default_factory=dict, init=False, repr=False)  # of the whole graph, or empty

    @cached_property
    def _known(self) -> Mapping[str, Array]:
        return ChainMap({name: each.values for name, each in self.stored.items()}, self.inputs)  # type: ignore[arg-type]

    @cached_property
    def _positions(self) -> Mapping[int, int]:
        return {id(node): position for position, node in enumerate(self.graph.nodes)}

    def _position(self, name: str) -> int:
        return self._positions[id(self.graph.producers[name])]

    def _since_stored(self, names: Collection[str]) -> Graph:
        """The nodes that make these tensors from the nearest stored ones. Those of them that are stored are outputs."""
        graph = self.graph
        unstored = {name: node for name, node in graph.producers.items() if name in names or name not in self.stored}
        nodes = sorted(ancestors(names, unstored), key=lambda node: self._positions[id(node)])
        outside, tensors = inputs_of(nodes), {}
        for name in (name for node in nodes for name in (*node.inputs.values(), *node.outputs.values())):
            tensors[name] = graph.tensors[name]
            if name in self.stored:
                role: Role = "input" if name in outside else "output" if name in names else "virtual"
                tensors[name] = replace(tensors[name], dtype=self.stored[name].tensor.dtype, role=role, alias=None)
        return replace(graph, tensors=tensors, nodes=tuple(nodes))

    def _traced(self, names: Collection[str]) -> tuple[Graph, Iterable[tuple[Tensor, Array]]]:
        part = self._since_stored(names) if self.stored else self.graph
        return part, trace(part, self._known, rounded=bool(self.stored))

    def values_of(self, names: Collection[str]) -> dict[str, Array]:
        """Computed tensors. One that the plan never stored is evaluated from those that it did."""
        found = {name: self.stored[name].values for name in names if name in self.stored}
        if rest := set(names) - found.keys():
            noted = {}
            for tensor, values in self._traced(rest)[1]:
                if tensor.name in rest:
                    found[tensor.name] = values
                if self.watches_nan and not self.stored:
                    noted[tensor.name] = _NonFinite.of(tensor, values)
            self._noted.update(noted)
        return found

    def first_wrong(self) -> Finding | None:
        """The first stored tensor that rounding does not explain."""
        for step in sorted({each.step for each in self.stored.values()}):
            part = self._since_stored([name for name, each in self.stored.items() if each.step == step])
            exact, rounded = (evaluate(part, self._known, rounded=flag) for flag in (False, True))
            if faults := wrong_outputs(part, self._known, exact, rounded):
                name = min(faults, key=self._position)
                return Finding(self.graph.producers[name], name, faults[name])
        return None

    def _stored_source_of_nan(self, name: str) -> str:
        """Goes back from a tensor with NaN, for as long as a stored tensor that it is made from has some too."""
        while sources := [
            tensor.name
            for tensor in self._since_stored([name]).having("input")
            if tensor.name in self.stored and _count_nan(self.stored[tensor.name].values)
        ]:
            name = min(sources, key=self._position)
        return name

    def _has_new_nan(self, name: str, values: Array) -> bool:
        """An output that is updated in place may keep the NaN that its input had, as in a cache's unused rows."""
        alias = self.graph.tensors[name].alias
        if (
            alias
            and self.graph.tensors[alias].dim == values.shape
            and isinstance(self.graph.producers[name].op, Scatter)
        ):
            before = self.inputs[alias]
            values = values[before == before]
        return _count_nan(values) > 0

    def first_nan(self, outputs: Mapping[str, Array]) -> Finding | None:
        """The first node on the way to an output with NaN whose result has some. None if no output has any."""
        if not (spoiled := [name for name, values in outputs.items() if self._has_new_nan(name, values)]):
            return None
        name = self._stored_source_of_nan(min(spoiled, key=self._position))
        part, traced = self._traced([name])
        noted = self._noted or {tensor.name: _NonFinite.of(tensor, values) for tensor, values in traced}
        counts = {name: each.nans for name, each in noted.items()}
        infinite = {name for name, each in noted.items() if each.has_infinity}
        if name in self.stored:
            counts[name] = _count_nan(self.stored[name].values)
        while sources := [n for n in part.producers[name].inputs.values() if n in part.producers and counts[n]]:
            name = min(sources, key=self._position)
        node = part.producers[name]
        notes = [f"{counts[name]} of {part.tensors[name].size} elements are NaN"]
        notes += (f"its input `{each}` holds NaN" for each in node.inputs.values() if counts[each])
        notes += (f"its input `{each}` holds an infinity" for each in node.inputs.values() if each in infinite)
        return Finding(node, name, "; ".join(dict.fromkeys(notes)))
