"""Writes the layers that a flat graph repeats once, as `blocks`. Inputs, weights and outputs keep their names."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cudnn_compile.importing.layering import Layering, Node, operands_of, stacks_in
from cudnn_compile.importing.names import Names

_SMALLEST = 4  # the fewest nodes that are worth a block


@dataclass
class Layer:
    """The tensors of equal layers correspond by their positions in these lists."""

    stack: str
    index: int
    positions: list[int]  # of its nodes
    own: list[str] = field(default_factory=list)  # the weights and inputs that are named after it
    written: list[str] = field(default_factory=list)
    read: list[str] = field(default_factory=list)  # all other operands

    @property
    def prefix(self) -> str:
        return f"{self.stack}.{self.index}.".removeprefix(".")


def with_blocks(document: Mapping[str, Any], places: Mapping[str, str]) -> dict[str, Any]:
    """`places` has the model's name for the operator that writes each output."""
    folding = _Folding(document, places)
    for stack in folding.layering.stacks():
        alike: dict[str, list[Layer]] = defaultdict(list)
        for index, positions in folding.layering.layers(stack).items():
            if len(positions) >= _SMALLEST and folding.replaced.keys().isdisjoint(positions):
                layer = folding.layer(stack, index, positions)
                alike[folding.signature(layer)].append(layer)
        for layers in alike.values():
            if len(layers) > 1:
                folding.fold(layers)
    return folding.result()


def _renamed(node: Node, rename: Callable[[str], object]) -> Node:
    def each(ports: dict[str, str] | list[str]) -> Any:
        return (
            {port: rename(name) for port, name in ports.items()} if isinstance(ports, dict) else [*map(rename, ports)]
        )

    return node | {side: each(node[side]) for side in ("inputs", "outputs") if side in node}


class _Folding:
    def __init__(self, document: Mapping[str, Any], places: Mapping[str, str]) -> None:
        self.document, self.places = document, places
        self.nodes: Sequence[Node] = document["nodes"]
        self.tensors: dict[str, dict[str, Any]] = dict(document["tensors"])
        self.outputs = set(document["outputs"])
        results = [next(iter(node["outputs"].values())) for node in self.nodes]
        self.weights = {name for name, entry in self.tensors.items() if entry.get("weight")}
        self.layering = Layering(self.nodes, [places.get(name, name) for name in results], self.weights)
        self.blocks: dict[str, dict[str, Any]] = {}
        self.replaced: dict[int, Node | None] = {}  # by position: a block's node takes the place of its last node
        self.renames: dict[str, str] = {}
        self._shared: dict[str, set[str]] = {}  # by block: the graph's tensors that it reads
        self._block_names, self._names = Names(), Names([*self.tensors, *self.layering.writers])

    def layer(self, stack: str, index: int, positions: list[int]) -> Layer:
        layer = Layer(stack, index, positions)
        layer.written = [name for position in positions for name in self.nodes[position]["outputs"].values()]
        operands = dict.fromkeys(name for position in positions for name in operands_of(self.nodes[position]))
        written = set(layer.written)
        for name in operands:
            if name not in written:
                is_own = name.startswith(layer.prefix) and name not in self.layering.writers
                (layer.own if is_own else layer.read).append(name)
        return layer

    def _kept_names(self, layer: Layer) -> dict[str, str]:
        """The tensors whose names the block must make as they are, and their names inside it."""
        outputs = (name for name in layer.written if name in self.outputs and name.startswith(layer.prefix))
        return {name: name.removeprefix(layer.prefix) for name in (*layer.own, *outputs)}

    def _body(self, layer: Layer, names: Mapping[str, str]) -> dict[str, Any]:
        entries = {name: self.document["tensors"].get(name) for name in (*layer.own, *layer.written)}
        tensors = {
            names[name]: {key: names.get(each, each) if key == "alias" else each for key, each in entry.items()}
            for name, entry in entries.items()
            if entry
        }
        nodes = [_renamed(self.nodes[position], names.__getitem__) for position in layer.positions]
        return {"tensors": tensors, "nodes": nodes} if tensors else {"nodes": nodes}

    def signature(self, layer: Layer) -> str:
        numbered = {name: f"\n{slot}" for slot, name in enumerate([*layer.written, *layer.read])}
        scalars = {name: f"\t{name}" for name in layer.read if "value" in self.tensors.get(name, {})}
        return repr(self._body(layer, numbered | scalars | self._kept_names(layer)))

    def _leaves(self, layer: Layer) -> set[int]:
        """The slots of the written tensors that other nodes read, or that are outputs with names of their own."""
        inside, kept = set(layer.positions), self._kept_names(layer)
        return {
            slot
            for slot, name in enumerate(layer.written)
            if (name in self.outputs and name not in kept) or not inside.issuperset(self.layering.readers[name])
        }

    def fold(self, layers: list[Layer]) -> None:
        """Makes one block of equal layers."""
        model = layers[0]
        names = self._kept_names(model)
        differing = [slot for slot, name in enumerate(model.read) if any(each.read[slot] != name for each in layers)]
        # The block sees the graph's tensors, unless one of its own has the same name.
        passed = sorted({*differing, *(slot for slot, name in enumerate(model.read) if name in names.values())})
        self._rename_shared(model)
        shared = {name for slot, name in enumerate(model.read) if slot not in passed}
        names |= {name: name for name in shared}
        local = Names(names.values())
        leaving = sorted(set().union(*map(self._leaves, layers)))
        for slot in passed:
            names[model.read[slot]] = local.fresh(self._input_name(model, model.read[slot]))
        for slot, name in enumerate(model.written):
            wanted = "y" if leaving == [slot] else self.places.get(name, name).removeprefix(model.prefix)
            names[name] = names.get(name) or local.fresh(wanted)
        inputs = {names[model.read[slot]]: slot for slot in passed}
        outputs = {names[model.written[slot]]: slot for slot in leaving}
        block = self._block_names.fresh(model.stack.rpartition(".")[2].removesuffix("s") or "layer")
        self.blocks[block] = {"inputs": list(inputs), "outputs": list(outputs), **self._body(model, names)}
        self._shared[block] = shared
        for layer in layers:
            for name, counterpart in zip((*layer.own, *layer.written), (*model.own, *model.written), strict=True):
                self.tensors.pop(name, None)
                if name not in self.outputs:
                    self.renames[name] = layer.prefix + names[counterpart]
            self.replaced |= dict.fromkeys(layer.positions)
        for run, carry in self._runs(layers, inputs, outputs):
            self.replaced[run[-1].positions[-1]] = self._use(block, run, carry, inputs, outputs)

    def _rename_shared(self, first: Layer) -> None:
        """What all the layers read should not be named after the first."""
        inside = set(first.positions)
        for name, writer in self.layering.writers.items():
            if name.startswith(first.prefix) and writer not in inside and name not in self.outputs:
                self.renames[name] = self._names.fresh(f"{first.stack or 'shared'}.{name.rpartition('.')[2]}")

    def _input_name(self, layer: Layer, name: str) -> str:
        """`x`; or `key` for `past.0.key`; or, for a weight whose own name says nothing, its reader's."""
        if name not in self.weights:
            has_a_role = name not in self.layering.writers and any(stacks_in(name))
            return name.rpartition(".")[2] if has_a_role else "x"
        reader = next(position for position in self.layering.readers[name] if position in layer.positions)
        result = next(iter(self.nodes[reader]["outputs"].values()))
        return f"{result.removeprefix(layer.prefix).removesuffix('.matmul')}.weight"

    def _runs(
        self, layers: list[Layer], inputs: Mapping[str, int], outputs: Mapping[str, int]
    ) -> Iterator[tuple[list[Layer], dict[str, str]]]:
        """The layers in rows that one `repeat` can make, each with its `carry`."""
        run, carry = layers[:1], dict[str, str]()
        for layer in layers[1:]:
            link = self._link(run[-1], layer, inputs, outputs)
            if link is not None and (len(run) == 1 or link == carry):
                run, carry = [*run, layer], link
            else:
                yield run, carry
                run, carry = [layer], {}
        yield run, carry

    def _link(
        self, before: Layer, after: Layer, inputs: Mapping[str, int], outputs: Mapping[str, int]
    ) -> dict[str, str] | None:
        """The `carry` between two layers. None if they cannot be copies of one node."""
        if not before.stack or after.index != before.index + 1 or self._named_outputs(before):
            return None
        results = {before.written[slot]: port for port, slot in outputs.items()}
        carry: dict[str, str] = {}
        for port, slot in inputs.items():
            if (name := after.read[slot]) in results:
                if carry.setdefault(results[name], port) != port:
                    return None
            elif name != before.read[slot]:
                return None
        return carry

    def _named_outputs(self, layer: Layer) -> Collection[str]:
        return {name for name in layer.written if name in self.outputs} - self._kept_names(layer).keys()

    def _use(
        self, block: str, run: list[Layer], carry: dict[str, str], inputs: Mapping[str, int], outputs: Mapping[str, int]
    ) -> Node:
        first, last = run[0], run[-1]
        node: Node = {"block": block, "name": first.prefix.removesuffix(".")}
        if len(run) > 1:
            node |= {"name": first.stack, "repeat": len(run), "first_index": first.index, "carry": carry}
        results = {port: last.written[slot] for port, slot in outputs.items()}
        for port in carry:  # so that what follows does not depend on the number of copies
            if results[port] not in self.outputs:
                self.renames[results[port]] = self._names.fresh(f"{first.stack}.{port}")
        connected = {port: name for port, name in results.items() if name not in self._kept_names(last)}
        node |= {"inputs": {port: first.read[slot] for port, slot in inputs.items()}, "outputs": connected}
        return {key: each for key, each in node.items() if each}

    def _finished(self, name: str) -> dict[str, Any]:
        block = self.blocks[name]
        renames = {old: new for old, new in self.renames.items() if old in self._shared[name]}
        nodes = [_renamed(node, lambda tensor: renames.get(tensor, tensor)) for node in block["nodes"]]
        return {key: each for key, each in (block | {"nodes": nodes}).items() if each}

    def result(self) -> dict[str, Any]:
        if not self.blocks:
            return dict(self.document)
        nodes = [self.replaced.get(position, node) for position, node in enumerate(self.nodes)]
        return {
            **{key: each for key, each in self.document.items() if key not in ("tensors", "nodes", "outputs")},
            "tensors": {self.renames.get(name, name): entry for name, entry in self.tensors.items()},
            "blocks": {name: self._finished(name) for name in self.blocks},
            "nodes": [_renamed(node, lambda name: self.renames.get(name, name)) for node in nodes if node],
            "outputs": self.document["outputs"],
        }
