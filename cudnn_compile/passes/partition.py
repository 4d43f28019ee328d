"""Cutting a graph into regions: first into the largest that could be one step, then each in the plausible ways."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from cudnn_compile.ir import Graph, Node
from cudnn_compile.ir.regions import ancestors, extract, inputs_of
from cudnn_compile.ops.base import main_output
from cudnn_compile.ops.indexed import is_costly
from cudnn_compile.passes.chains import chain_parts, is_chain, join_chains
from cudnn_compile.passes.coefficients import coefficient_work
from cudnn_compile.passes.deferral import deferred_nodes
from cudnn_compile.passes.grouping import MOST_FUSED, Partitioner
from cudnn_compile.passes.joins import join_prologues, join_siblings, join_small_maps
from cudnn_compile.passes.ordering import freeing_first
from cudnn_compile.passes.padding import padding_of
from cudnn_compile.passes.placement import place_views
from cudnn_compile.passes.projections import projections
from cudnn_compile.passes.rules import repackings
from cudnn_compile.passes.siblings import branches_of, reads_through_views
from cudnn_compile.passes.weights import calls_of, is_preparation, mark_preparation, preparations_of, prepares


def partition(graph: Graph, *, ambitious: bool = True, leading_norms: bool = True) -> list[Graph]:
    """Regions in an order that runs, each with one contraction and its siblings at most, and sums over one kind of row.

    Only an `ambitious` region has work before its contraction, a norm after it, sibling products, views, a
    chain of convolutions, or elementwise work of several shapes. Generated kernels take any other. With
    `leading_norms`, the work before may be a norm. The preparation of a marked graph's weights has regions of its own.
    """
    if not is_preparation(graph) and (calls := calls_of(graph)) is not graph:
        return _with_preparation(graph, partition(calls, ambitious=ambitious, leading_norms=leading_norms))
    if not ambitious:
        return _joined(graph, [], ambitious, leading_norms)
    return freeing_first(graph, _joined(graph, projections(graph), ambitious, leading_norms))


def _joined(graph: Graph, projections: list[list[Node]], ambitious: bool, leading_norms: bool) -> list[Graph]:
    regions = Partitioner(graph, ambitious, ambitious, projections).regions()
    if ambitious:
        regions = join_chains(graph, join_siblings(graph, regions, MOST_FUSED), MOST_FUSED)
    if ambitious and leading_norms:
        regions = join_prologues(graph, regions, MOST_FUSED)
    return join_small_maps(graph, regions, MOST_FUSED) if ambitious else regions


def _with_preparation(graph: Graph, regions: list[Graph]) -> list[Graph]:
    """Each comes just before its first reader, so a plan that is given its weights at each call holds few at once."""
    readers = {t.name: number for number, region in reversed(list(enumerate(regions))) for t in region.having("input")}
    before: list[list[Graph]] = [[] for _ in regions]
    for part in preparations_of(graph):
        first = min(readers.get(tensor.name, 0) for tensor in part.having("output"))
        before[first] += partition(part, ambitious=False)
    return [each for earlier, region in zip(before, regions, strict=True) for each in (*earlier, region)]


@dataclass(frozen=True)
class Cut:
    """A region as several. `graph` is the region, with the tensors of any repacking added."""

    graph: Graph
    parts: list[Graph]
    is_padded: bool = False  # it takes as long at any sizes: see `passes.padding`
    copies: tuple[tuple[str, str], ...] = ()  # the destination and source of each part that shared memory would spare

    @property
    def timed_parts(self) -> list[Graph]:
        """Those that take the region's time: not the repacking of a weight, which is done once."""
        return [part for part in self.parts if not is_preparation(part)] or self.parts


def split(region: Graph, *stages: Collection[Node]) -> list[Graph]:
    """The regions of the nodes of each stage in turn, then those of the rest."""
    outputs = {tensor.name for tensor in region.having("output")}
    parts, rest = [], list(region.nodes)
    for stage in (*stages, region.nodes):
        chosen = set(map(id, stage))
        nodes, rest = [node for node in rest if id(node) in chosen], [node for node in rest if id(node) not in chosen]
        if nodes:
            piece = extract(region, nodes, outputs | inputs_of(rest))
            parts += join_siblings(piece, Partitioner(piece, prologues=False, norms=True).regions(), MOST_FUSED)
    return parts


def _epilogue_before(norm: Node, region: Graph) -> list[Node]:
    """The product, and the work between it and the norm that leaves the fewest bytes to store."""
    deferred, before = deferred_nodes(region), ancestors(norm.inputs.values(), region.producers)
    results = (name for node in before if id(node) not in deferred for name in node.outputs.values())
    return ancestors(results, region.producers)


def _cuts_of_projection(region: Graph) -> Iterator[Cut]:
    """Without its prologue, if it has one; and with its products stored, so that the views are windows on them."""
    operands = [name for node in region.contractions for name in node.inputs.values()]
    if prologue := set(map(id, ancestors(operands, region.producers))):
        before, rest = ([node for node in region.nodes if (id(node) in prologue) == first] for first in (True, False))
        outputs = {tensor.name for tensor in region.having("output")}
        yield Cut(region, [extract(region, before, outputs | inputs_of(rest)), extract(region, rest, outputs)])
    placed = place_views(region)
    yield Cut(placed, _joined(placed, [], ambitious=True, leading_norms=True))


def cuts(region: Graph) -> Iterator[Cut]:
    """The plausible ways to run the region as several. Each part may be cut again."""
    if (node := region.contraction) is None:
        is_elementwise = all(other.op.pattern == "elementwise" for other in region.nodes)
        has_several_sums = sum(other.op.pattern == "rows" for other in region.nodes) > 1
        if (is_elementwise or has_several_sums) and len(parts := partition(region, ambitious=False)) > 1:
            yield Cut(region, parts)
        elif len(region.nodes) > 1 and (costly := [each for each in region.nodes if is_costly(each.op)]):
            yield Cut(region, split(region, costly))  # cuDNN fuses nothing with some of its pooling
        return
    if is_chain(region):
        yield from (Cut(region, parts) for parts in chain_parts(region))
        return
    if reads_through_views(region):
        yield from _cuts_of_projection(region)
        return
    operands = (name for each in region.contractions for name in each.inputs.values())
    if prologue := ancestors(operands, region.producers):
        yield Cut(region, split(region, prologue))
        return
    if len(region.contractions) > 1:
        branches = branches_of(region)
        yield Cut(region, branches if len(branches) > 1 else partition(region, ambitious=False))
        return
    for editor in repackings(node.op, node, region):
        at = next(i for i, each in enumerate(editor.nodes) if each.op.pattern == "contraction")
        copies, repacked = editor.nodes[:at], editor.nodes[at]
        editor.nodes += [other for other in region.nodes if other is not node]
        graph = mark_preparation(editor.result())
        once = [copy for copy in copies if prepares(copy, graph)]
        # Attention is repacked for cuDNN, which fuses nothing with it.
        takes_epilogue = copies and not node.op.is_staged
        yield Cut(graph, split(graph, once, copies) if takes_epilogue else split(graph, once, copies, [repacked]))
    size = region.tensors[node.outputs[main_output(node)]].size
    if not node.op.is_staged and (coefficients := coefficient_work(region, size)):  # cuDNN fuses the rest alone
        yield Cut(region, split(region, coefficients))
    norm = next((other for other in region.nodes if other.op.pattern == "rows"), None)
    if norm and len(before := _epilogue_before(norm, region)) > 1:
        yield Cut(region, split(region, before))
    if len(region.nodes) > 1:
        yield Cut(region, split(region, [node]))
    if padding := padding_of(region):
        yield Cut(padding.graph, padding.parts, is_padded=True, copies=padding.copies)


def with_workspace_limit(region: Graph, limit: int | None) -> Graph:
    return replace(region, options=replace(region.options, max_workspace=limit))
