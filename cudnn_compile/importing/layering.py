"""Finds which nodes of a flat graph belong to which layer, such as `encoder.layer.3`."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

Node = dict[str, Any]

_INDEX = re.compile(r"(?:^|(?<=.)\.)(0|[1-9][0-9]{0,8})(?=\.)")


def operands_of(node: Node) -> list[str]:
    inputs = node["inputs"]
    return list(inputs.values() if isinstance(inputs, dict) else inputs)


def stacks_in(name: str) -> Iterator[tuple[str, int]]:
    """`stages.1.layers.2.weight` is in layer 1 of the stack `stages`, and in layer 2 of `stages.1.layers`."""
    return ((name[: found.start()], int(found[1])) for found in _INDEX.finditer(name))


class Layering:
    """A node goes by its position in `nodes`, which has operands first. `places` are the model's names for them."""

    def __init__(self, nodes: Sequence[Node], places: Sequence[str], weights: Container[str]) -> None:
        self._reads_a_weight = [any(name in weights for name in operands_of(node)) for node in nodes]
        self.nodes = nodes
        self.writers = {name: position for position, node in enumerate(nodes) for name in node["outputs"].values()}
        self.readers: dict[str, list[int]] = defaultdict(list)
        self._named: dict[str, dict[int, int]] = defaultdict(dict)  # by stack: the layer of each node, by its name
        self._weighted: dict[str, dict[int, int]] = defaultdict(dict)  # the same, by the name of a weight that it reads
        for position, (node, place) in enumerate(zip(nodes, places, strict=True)):
            for stack, index in stacks_in(place):
                self._named[stack][position] = index
            for name in operands_of(node):
                self.readers[name].append(position)
                for stack, index in stacks_in(name) if name not in self.writers else ():
                    self._weighted[stack][position] = index

    def stacks(self) -> list[str]:
        """The outermost first."""
        return sorted(
            {*self._named, *self._weighted}, key=lambda stack: (len(list(stacks_in(f"{stack}."))), bool(stack), stack)
        )

    def layers(self, stack: str) -> dict[int, list[int]]:
        """Each layer's nodes: those that are named after it or read its weights, and what leads on to the next."""
        anchors = self._weighted[stack] | self._named[stack]
        if len(set(anchors.values())) < 2:
            return {}
        shared = self._shared(stack, anchors)
        latest = self._latest({position: index for position, index in anchors.items() if position not in shared})
        leading = self._with_operands(set(anchors), within=set(latest))
        layers: dict[int, list[int]] = defaultdict(list)
        for position in sorted(leading & set(latest)):
            layers[anchors.get(position, latest[position])].append(position)
        if len(layers) > 1:  # nothing marks the end of the last layer, but it is as long as the one before it
            *_, before, last = sorted(layers)
            after = [position for position, index in latest.items() if index == last and position not in leading]
            layers[last] = sorted(layers[last] + after[: max(len(layers[before]) - len(layers[last]), 0)])
        return dict(sorted(layers.items()))

    def _latest(self, anchors: Mapping[int, int]) -> dict[int, int]:
        """For each node that depends on a layer, the last such layer."""
        latest: dict[int, int] = {}
        for position in range(min(anchors, default=len(self.nodes)), len(self.nodes)):
            indices = [latest[each] for each in self._operands(position) if each in latest]
            if position in anchors or indices:
                latest[position] = anchors[position] if position in anchors else max(indices)
        return latest

    def _shared(self, stack: str, anchors: Mapping[int, int]) -> set[int]:
        """Work, such as a mask, that is named after the first layer to need it, but needs no layer's weights."""
        weighted = {position: index for position, index in anchors.items() if self._reads_a_weight[position]}
        unweighted = set(anchors) - set(self._latest(self._weighted[stack] | weighted))
        read_by_others = {
            position
            for position in unweighted
            for name in self.nodes[position]["outputs"].values()
            if any(anchors.get(reader, anchors[position]) != anchors[position] for reader in self.readers[name])
        }
        return self._with_operands(read_by_others, within=unweighted)

    def _operands(self, position: int) -> list[int]:
        return [self.writers[name] for name in operands_of(self.nodes[position]) if name in self.writers]

    def _with_operands(self, positions: set[int], within: set[int]) -> set[int]:
        found = set(positions)
        for position in sorted(within, reverse=True):
            if position in found:
                found.update(each for each in self._operands(position) if each in within)
        return found
