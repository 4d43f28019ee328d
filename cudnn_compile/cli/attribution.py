"""What kind of work each step of a plan is, and which block of the model it belongs to."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import takewhile

from cudnn_compile.cli.drawing.picture import heading
from cudnn_compile.ir import Graph, Node, Shape
from cudnn_compile.ops.convolution import Convolution
from cudnn_compile.ops.resample import Windowed
from cudnn_compile.plan.steps import Step
from cudnn_compile.tune.settings import family_of

Scope = tuple[str, ...]  # the parts of a block's name: ("layers", "3", "mlp")

_SEARCHES_AND_SCANS = ("SCAN", "TOP_K", "MOE_ROUTE")
_COPYING_FAMILIES = ("map", "transpose")
_MOST_NAMED = 4


class Kind(StrEnum):
    """A step is of the first kind that any of its nodes is."""

    ATTENTION = "attention"
    CONVOLUTIONS = "convolutions"
    PRODUCTS = "products"
    SUMS = "norms and sums"
    ELEMENTWISE = "elementwise and copies"

    @property
    def is_matrix_work(self) -> bool:
        return self in (Kind.ATTENTION, Kind.CONVOLUTIONS, Kind.PRODUCTS)


@dataclass(frozen=True)
class Attributed:
    """`work` lists a step's operations, and `dim` is the result's of the one that gives it its kind."""

    step: Step
    number: int  # counted from 1
    kind: Kind
    scope: Scope
    work: str
    dim: Shape


def _kind(node: Node) -> Kind:
    op = node.op
    if op.pattern == "contraction":
        return Kind.ATTENTION if op.is_staged else Kind.CONVOLUTIONS if isinstance(op, Convolution) else Kind.PRODUCTS
    is_pooling = isinstance(op, Windowed) and op.is_pooling
    return Kind.SUMS if op.pattern == "rows" or op.tag in _SEARCHES_AND_SCANS or is_pooling else Kind.ELEMENTWISE


def _scope_of(name: str) -> Scope:
    return tuple(name.split(".")[:-1])


def _common(scopes: Iterable[Scope]) -> Scope:
    return tuple(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*scopes, strict=False)))


def _own_input(graph: Graph, name: str) -> str | None:
    """The graph's input that a tensor is, or is a view of, unless other nodes read it too."""
    while len(graph.consumers[name]) == 1:
        producer = graph.producers.get(name)
        if producer is None:
            return name if graph.tensors[name].role == "input" else None
        if producer.op.pattern != "view" or "X" not in producer.inputs:
            break
        name = producer.inputs["X"]
    return None


def _named_scope(graph: Graph, node: Node) -> Scope:
    """The node's own. An imported graph names modules in its tensors, so its results and weights may narrow that."""
    scope = _scope_of(node.name)
    weights = (name for operand in node.inputs.values() if (name := _own_input(graph, operand)))
    for name in (*node.outputs.values(), *weights):
        is_list_item = name.rpartition(".")[2].isdigit()  # such as `inputs.0`
        if not is_list_item and (narrower := _scope_of(name))[: len(scope)] == scope:
            scope = narrower
    return scope


def _scopes(graph: Graph) -> dict[str, Scope]:
    """By node. One that names no block is in the block that the named nodes before and after it share."""
    scopes: dict[str, Scope] = {}
    waiting: list[str] = []
    before: Scope = ()
    for node in graph.nodes:
        scope = scopes[node.name] = _named_scope(graph, node)
        if scope:
            scopes |= dict.fromkeys(waiting, _common([before, scope]))
            waiting, before = [], scope
        else:
            waiting.append(node.name)
    return scopes


def _work(nodes: Sequence[Node]) -> str:
    counts = Counter(map(heading, nodes))
    named = [name if count == 1 else f"{count} {name}" for name, count in counts.items()]
    return ", ".join(named[:_MOST_NAMED]) + ", ..." * (len(named) > _MOST_NAMED)


def _attributed(graph: Graph, step: Step, number: int, nodes: list[Node], scopes: Mapping[str, Scope]) -> Attributed:
    nodes = [node for node in nodes if node.op.pattern != "view"] or nodes
    if not nodes:
        return Attributed(step, number, Kind.ELEMENTWISE, (), "", ())
    kind = min(map(_kind, nodes), key=list(Kind).index)
    leaders = [node for node in nodes if _kind(node) is kind]
    if kind is Kind.ELEMENTWISE:
        leaders = leaders[-1:]
    elif kind.is_matrix_work and family_of(step.engine) in _COPYING_FAMILIES:  # it only repacks an operand or a result
        kind = Kind.ELEMENTWISE
    result = graph.tensors[next(iter(leaders[0].outputs.values()))]
    return Attributed(step, number, kind, _common(scopes[node.name] for node in leaders), _work(nodes), result.dim)


def attribute(graph: Graph, steps: Sequence[Step]) -> list[Attributed]:
    """The steps of a call: those that prepare weights are left out."""
    nodes, scopes = {node.name: node for node in graph.nodes}, _scopes(graph)
    return [
        _attributed(graph, step, number, [nodes[name] for name in step.nodes if name in nodes], scopes)
        for number, step in enumerate(steps, 1)
        if not step.once
    ]
