"""The work that makes an epilogue's vectors from other small inputs, as a batch norm's factor and shift are made."""

from cudnn_compile.ir import Graph, Node
from cudnn_compile.ir.regions import ancestors
from cudnn_compile.ops.pointwise import Pointwise
from cudnn_compile.ops.views import View

_LONGEST = 8192  # elements of a vector
_FEWEST_SHARING = 8  # vectors, from which they repay a launch
_FEWEST_USES = 16  # of each element


def coefficient_work(graph: Graph, size: int) -> list[Node]:
    """The nodes that make floats of fewer than `size` elements from inputs alone, and the views on the way."""
    found: dict[str, Node] = {}
    for node in (node for node in graph.nodes if isinstance(node.op, Pointwise | View)):
        (result,) = (graph.tensors[name] for name in node.outputs.values())
        is_independent = all(name in found or name not in graph.producers for name in node.inputs.values())
        if is_independent and result.dtype.is_float and 1 < result.size < size:
            found[result.name] = node
    return list(found.values())


def shared_coefficient_work(graph: Graph) -> list[Node]:
    """That of a model with many such vectors, which a few launches then make for all its layers.

    Otherwise each thread of each epilogue repeats the work. A vector that is only converted costs it next to nothing.
    """
    work = {name: node for node in coefficient_work(graph, _LONGEST + 1) for name in node.outputs.values()}

    def is_repeated(name: str) -> bool:
        readers = (reader for reader in graph.consumers[name] if isinstance(reader.op, Pointwise))
        sizes = (graph.tensors[reader.outputs["OUT_0"]].size for reader in readers)
        return any(size >= _FEWEST_USES * graph.tensors[name].size for size in sizes)

    def is_computed(name: str) -> bool:
        return any(isinstance(node.op, Pointwise) and node.op.mode != "IDENTITY" for node in ancestors([name], work))

    vectors = [name for name in work if is_repeated(name) and is_computed(name)]
    needed = set(map(id, ancestors(vectors, work))) if len(vectors) >= _FEWEST_SHARING else set()
    return [node for node in work.values() if id(node) in needed]
