"""Regions that are one step together: sibling products, a norm with the thin products after it, and small maps."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from functools import partial

from cudnn_compile.ir import Graph, Role
from cudnn_compile.ir.regions import extract
from cudnn_compile.ops.indexed import indexed_inputs, is_costly
from cudnn_compile.ops.indexing import Scatter
from cudnn_compile.passes.assembly import owners
from cudnn_compile.passes.cost import moved_bytes
from cudnn_compile.passes.prologues import recomputable_prologue, streams_its_weights
from cudnn_compile.passes.siblings import MOST_PRODUCTS, MOST_SIDES, branches_of, have_one_layout, kinship

_FARTHEST = 8  # regions that one may move past to join another
_MOST_SHARING_BYTES = 2**21


def _names(region: Graph, role: Role) -> set[str]:
    return {tensor.name for tensor in region.having(role)}


def _memory(graph: Graph, names: Iterable[str]) -> set[str]:
    return {tensor.name for tensor in owners(graph, names)}


def _repeated_nodes(regions: list[Graph]) -> set[int]:
    """The ids of the small nodes that several regions each compute. What those read must stay in memory."""
    counts = Counter(id(node) for region in regions for node in region.nodes)
    return {node for node, count in counts.items() if count > 1}


def _union(graph: Graph, repeated: Container[int], first: Graph, second: Graph) -> Graph | None:
    """The two as one region. None if `second` reads another thread's part of what `first` writes, as through a view."""
    written = _names(first, "output")
    if _memory(graph, written) & _memory(graph, _names(second, "input") - written):
        return None
    nodes = {id(node): node for node in (*first.nodes, *second.nodes)}
    made = first.producers.keys() | second.producers.keys()
    if made & indexed_inputs(nodes.values()) or any(isinstance(node.op, Scatter) for node in first.nodes):
        return None
    private = {
        name
        for name in written & second.tensors.keys()
        if graph.tensors[name].role == "virtual"
        and all(id(user) in nodes and id(user) not in repeated for user in graph.consumers[name])
    }
    return extract(graph, list(nodes.values()), (written | _names(second, "output")) - private)


def _as_sides(graph: Graph, repeated: Container[int], first: Graph, second: Graph) -> Graph | None:
    """Products that meet in an epilogue, as in a gated MLP: none of their results is then stored."""
    both = _union(graph, repeated, first, second) if _names(first, "output") & _names(second, "input") else None
    if both is None or len(both.contractions) > MOST_SIDES or len(branches_of(both)) > 1:
        return None
    return both if have_one_layout(both) else None


def _as_branches(graph: Graph, repeated: Container[int], first: Graph, second: Graph) -> Graph | None:
    """Products that only share a launch, as Q, K and V do. All the branches of a kernel have as many sides."""
    both = None if _names(first, "output") & _names(second, "input") else _union(graph, repeated, first, second)
    if both is None or len(both.contractions) > MOST_PRODUCTS:
        return None
    return both if len({len(branch.contractions) for branch in branches_of(both)}) == 1 else None


def _around(graph: Graph, first: Graph, between: list[Graph], second: Graph) -> tuple[list[Graph], list[Graph]] | None:
    """The regions `between` as those that run before the two and those that run after, if the two can be neighbours."""
    before, after = [], []
    own, downstream = _memory(graph, _names(first, "output")), set[str]()
    for region in between:
        if _memory(graph, _names(region, "input")) & (own | downstream):
            after.append(region)
            downstream |= _memory(graph, _names(region, "output"))
        else:
            before.append(region)
    operands = (name for node in second.contractions for name in node.inputs.values())
    if _memory(graph, _names(second, "input")) & downstream or _memory(graph, operands) & own:
        return None
    return before, after


def _join_kin(
    graph: Graph, regions: list[Graph], join: Callable[[Graph, Graph], Graph | None], most_nodes: int
) -> list[Graph]:
    """Joins each region with the earlier siblings that `join` accepts, whatever lies between them."""
    joined: list[Graph] = []
    kin: dict[Hashable, list[Graph]] = defaultdict(list)
    for region in regions:
        key = kinship(region)
        for earlier in reversed(kin[key][-MOST_PRODUCTS:] if key else []):
            both = join(earlier, region)
            if both is None or len(both.nodes) > most_nodes:
                continue
            place = next(i for i in reversed(range(len(joined))) if joined[i] is earlier)
            order = _around(graph, earlier, joined[place + 1 :], region)
            if order is None:
                continue
            kin[key] = [each for each in kin[key] if each is not earlier]
            before, after = order
            if after:  # it is no longer the last region, so it takes no more from before it
                joined[place:] = [*before, both, *after]
                kin[key].append(both)
                break
            joined[place:], region = before, both
        else:
            joined.append(region)
            kin[key].append(region)
    return joined


def join_siblings(graph: Graph, regions: list[Graph], most_nodes: int) -> list[Graph]:
    repeated = _repeated_nodes(regions)
    for join in (_as_sides, _as_branches):
        regions = _join_kin(graph, regions, partial(join, graph, repeated), most_nodes)
    return regions


def _as_prologue(graph: Graph, repeated: Container[int], first: Graph, second: Graph) -> Graph | None:
    """The work that makes a small A, and the products that stream their weights past it."""
    node = second.contraction
    if first.contraction or not (node and streams_its_weights(node, second) and node.inputs["A"] in first.producers):
        return None
    # Every block reads the prologue's inputs, so writing over one of them would take a copy, and save no launch.
    if any(graph.tensors[name].alias in first.tensors for name in (*first.producers, *second.producers)):
        return None
    both = _union(graph, repeated, first, second)
    return both if both and len(recomputable_prologue(both)) == len(both.nodes) - len(second.nodes) else None


def _postponable(graph: Graph, earlier: list[Graph]) -> Iterator[int]:
    """The places, from the last, of those regions that could as well run after all the `earlier` ones."""
    read, overwritten = set[str](), set[str | None]()
    for place in range(len(earlier))[: -_FARTHEST - 1 : -1]:
        inputs, outputs = (_memory(graph, _names(earlier[place], role)) for role in ("input", "output"))
        if not (outputs & read or inputs & overwritten):
            yield place
        read |= inputs
        overwritten |= {graph.tensors[name].alias for name in outputs}


def _join_earlier(
    graph: Graph, regions: list[Graph], join: Callable[[Graph, Graph], Graph | None], most_nodes: int
) -> list[Graph]:
    """Moves an earlier region into each one, if `join` accepts the two."""
    joined: list[Graph] = []
    for region in regions:
        for place in _postponable(graph, joined):
            if (both := join(joined[place], region)) and len(both.nodes) <= most_nodes:
                del joined[place]
                region = both
                break
        joined.append(region)
    return joined


def join_prologues(graph: Graph, regions: list[Graph], most_nodes: int) -> list[Graph]:
    return _join_earlier(graph, regions, partial(_as_prologue, graph, _repeated_nodes(regions)), most_nodes)


def _is_small_map(region: Graph) -> bool:
    is_elementwise = all(node.op.pattern == "elementwise" and not is_costly(node.op) for node in region.nodes)
    return is_elementwise and moved_bytes(region) <= _MOST_SHARING_BYTES


def _side_by_side(graph: Graph, repeated: Container[int], first: Graph, second: Graph) -> Graph | None:
    """Independent elementwise work that takes less time than its launch."""
    if not (_is_small_map(second) and _is_small_map(first)):
        return None
    for writer, reader in ((first, second), (second, first)):
        written = _memory(graph, _names(writer, "output"))
        if _memory(graph, _names(reader, "input")) & {*written, *(graph.tensors[name].alias for name in written)}:
            return None
    return _union(graph, repeated, first, second)


def join_small_maps(graph: Graph, regions: list[Graph], most_nodes: int) -> list[Graph]:
    return _join_earlier(graph, regions, partial(_side_by_side, graph, _repeated_nodes(regions)), most_nodes)
