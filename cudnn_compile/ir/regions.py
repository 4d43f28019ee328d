"""Parts of a graph as graphs of their own."""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, starmap

from cudnn_compile.ir import Graph, Node, Pattern, Tensor
from cudnn_compile.sizes import varies


def fresh_names(stem: str, taken: Container[str]) -> Iterator[str]:
    return (name for number in count() if (name := f"{stem}{number}") not in taken)


def inputs_of(nodes: Collection[Node]) -> set[str]:
    """The tensors that these nodes read and do not write."""
    written = {name for node in nodes for name in node.outputs.values()}
    return {name for node in nodes for name in node.inputs.values()} - written


def ancestors(names: Iterable[str], producers: Mapping[str, Node]) -> list[Node]:
    """The nodes among `producers` that these tensors depend on, in no order."""
    found: dict[int, Node] = {}
    waiting = list(names)
    while waiting:
        node = producers.get(waiting.pop())
        if node and id(node) not in found:
            found[id(node)] = node
            waiting.extend(node.inputs.values())
    return list(found.values())


def last_needed(graph: Graph, *patterns: Pattern) -> Mapping[str, int]:
    """For each tensor, the position of the last node with one of these patterns that it depends on; or -1."""
    found: dict[str, int] = defaultdict(lambda: -1)
    for position, node in enumerate(graph.nodes):
        inherited = max((found[name] for name in node.inputs.values()), default=-1)
        found.update(dict.fromkeys(node.outputs.values(), position if node.op.pattern in patterns else inherited))
    return found


def _is_in_workspace(name: str, graph: Graph) -> bool:
    owner = graph.tensors.get(graph.windows[name][0] if name in graph.windows else name)
    return owner is not None and owner.role == "virtual"


def extract(graph: Graph, nodes: Sequence[Node], outputs: Container[str]) -> Graph:
    """The region of `nodes`, in which `outputs` and whatever comes from outside are in memory."""
    outside, tensors = inputs_of(nodes), {}
    for name in (name for node in nodes for name in (*node.inputs.values(), *node.outputs.values())):
        tensor = graph.tensors[name]
        if tensor.role not in ("constant", "scalar"):
            alignment = 16 if tensor.role == "virtual" and name not in graph.windows else tensor.alignment
            has_room = tensor.has_room or (varies(*tensor.dim, *tensor.stride) and _is_in_workspace(name, graph))
            tensor = replace(tensor, alignment=alignment, alias=None, role="virtual", has_room=has_room)
            if name in outside or name in outputs:
                tensor = replace(tensor, role="input" if name in outside else "output")
        tensors[name] = tensor
    return Graph(graph.name, tensors, tuple(nodes), graph.options)


@dataclass(frozen=True)
class Anonymous:
    """A region with numbers for names, so that equal regions have one `key`. The maps give the original names."""

    region: Graph
    tensor_names: Mapping[str, str]
    node_names: Mapping[str, str]

    @property
    def key(self) -> str:
        return repr(self.region) + (repr(self.region.band) if self.region.band else "")


def anonymize(region: Graph) -> Anonymous:
    numbers = {name: f"t{i}" for i, name in enumerate(region.tensors)}

    def ports(names: Mapping[str, str]) -> dict[str, str]:
        return {port: numbers[name] for port, name in sorted(names.items())}

    def canonical(tensor: Tensor) -> Tensor:
        stride = tuple(step if size > 1 else 1 for size, step in zip(tensor.dim, tensor.stride, strict=True))
        return replace(tensor, name=numbers[tensor.name], stride=stride, uid=None, alignment=min(tensor.alignment, 16))

    def numbered(number: int, node: Node) -> Node:
        rounds = node.rounds_result and any(region.consumers[name] for name in node.outputs.values())  # a store rounds
        inputs, outputs = ports(node.inputs), ports(node.outputs)
        return replace(node, name=f"n{number}", inputs=inputs, outputs=outputs, rounds_result=rounds)

    nodes = tuple(starmap(numbered, enumerate(region.nodes)))
    return Anonymous(
        Graph("", {numbers[name]: canonical(tensor) for name, tensor in region.tensors.items()}, nodes, region.options),
        {number: name for name, number in numbers.items()},
        {new.name: old.name for new, old in zip(nodes, region.nodes, strict=True)},
    )
