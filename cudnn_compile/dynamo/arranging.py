"""A traced graph at some sizes, as the graph documents of its plans and the nodes that are left to PyTorch."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from torch.fx import Graph, Node

from cudnn_compile.diagnostics import UnsupportedError
from cudnn_compile.dynamo import cuts
from cudnn_compile.dynamo.leaving import Left, left_to_pytorch
from cudnn_compile.dynamo.partition import Piece, Step, partition
from cudnn_compile.dynamo.symbols import Reader, with_numbers
from cudnn_compile.dynamo.traced import Traced, device_of, tensors_in, written_inputs
from cudnn_compile.dynamo.translating import NodesRefused, Translation, translate
from cudnn_compile.importing.aten.sizes import Sizes
from cudnn_compile.importing.sizes import varies


@dataclass(frozen=True)
class Arranged:
    """`graph` is the traced one, with `sizes` for its symbols. Those that vary are the documents' `parameters`."""

    traced: Traced
    graph: Graph
    sizes: Sizes
    starts: Collection[str]  # the names of the nodes that begin a plan
    left: Left
    steps: Sequence[Step]
    translations: Mapping[Piece, Translation]
    parameters: Mapping[str, Reader] = field(default_factory=dict)


def arrange(
    traced: Traced, sizes: Sizes, failed: Mapping[str, str] | None = None, like: Arranged | None = None
) -> Arranged:
    """`failed` has, by name, the nodes whose plan did not compile, and why. It is cut where `like` is."""
    graph = with_numbers(traced.module.graph, sizes)
    device, frozen = device_of(graph), _frozen(traced, graph, sizes)
    starts = (
        cuts.choose(traced, graph, sizes)
        if like is None
        else {node for node in graph.nodes if node.name in like.starts}
    )
    refused = {node: failed[node.name] for node in graph.nodes if failed and node.name in failed}
    while True:  # each round leaves more to PyTorch, and nearly every graph takes one or two
        left = left_to_pytorch(graph, refused, device, sizes)
        steps = partition(graph, left, starts, sizes)
        translations, newly_refused = _translate_all(steps, traced, sizes, frozen)
        if not newly_refused:
            return Arranged(traced, graph, sizes, {node.name for node in starts}, left, steps, translations)
        assert not newly_refused.keys() <= refused.keys()
        refused |= newly_refused


def static_inputs(traced: Traced, graph: Graph) -> set[Node]:
    placeholders = graph.find_nodes(op="placeholder")
    return {placeholders[position] for position in traced.static}


def _frozen(traced: Traced, graph: Graph, sizes: Sizes) -> set[Node]:
    """With `freeze`, the parameters and buffers of an inference graph, but for those that it writes or that vary."""
    if not traced.options.freeze or traced.name != "inference":
        return set()
    unwritten = static_inputs(traced, graph) - written_inputs(graph)
    return {node for node in unwritten if not any(varies(sizes.of(each.shape)) for each in tensors_in(node))}


def _translate_all(
    steps: Sequence[Step], traced: Traced, sizes: Sizes, frozen: set[Node]
) -> tuple[dict[Piece, Translation], dict[Node, str]]:
    translations, refused = {}, dict[Node, str]()
    for piece in steps:
        if isinstance(piece, Piece):
            try:
                if translation := translate(piece, traced, sizes, frozen):
                    translations[piece] = translation
            except NodesRefused as error:
                refused |= error.reasons
            except UnsupportedError as error:
                refused |= dict.fromkeys(piece.nodes, str(error))
    return translations, refused
