"""Where one plan ends and the next begins, though nothing between them is left to PyTorch."""

import operator
from collections.abc import Container, Iterator, Sequence
from itertools import accumulate

from torch.fx import Graph, Node

from cudnn_compile.dynamo.repeating import repeated_nodes
from cudnn_compile.dynamo.traced import Traced, bytes_of, is_view, owner_of
from cudnn_compile.importing.aten.sizes import Sizes

_BACKWARD_PLANS = 4
_LEAST_SAVED_BYTES = 2**29  # a backward pass that holds fewer stays whole


def choose(traced: Traced, graph: Graph, sizes: Sizes) -> set[Node]:
    """The nodes that begin a plan."""
    if traced.name != "backward":
        return set()
    work = [node for node in graph.nodes if node.op == "call_function" and not is_view(node)]
    return set(_to_free_saved_tensors(work, repeated_nodes(graph), sizes))


def _to_free_saved_tensors(work: Sequence[Node], repeated: Container[Node], sizes: Sizes) -> Iterator[Node]:
    """A plan holds all of its inputs and outputs at once. In several, the saved tensors make room for the gradients.

    Each plan frees about the same share, and ends where the least is handed on to the next.
    """
    positions = {node: position for position, node in enumerate(work)}
    last_reads = {owner_of(operand): positions[node] for node in work for operand in node.all_input_nodes}
    freed, handed_on = [0] * (len(work) + 1), [0] * (len(work) + 1)  # the changes, ahead of each node
    for owner, last_read in last_reads.items():
        size = 0 if owner in repeated else bytes_of(owner, sizes)
        if owner in positions:
            handed_on[positions[owner] + 1] += size
            handed_on[last_read + 1] -= size
        elif not owner.name.startswith("primals"):  # the forward pass's inputs outlive both passes
            freed[last_read + 1] += size
    freed, handed_on = list(accumulate(freed)), list(accumulate(handed_on))
    if freed[-1] < _LEAST_SAVED_BYTES:
        return
    share = freed[-1] / _BACKWARD_PLANS
    leeway = share / 3  # a cut may miss its share by so many bytes; each further one counts as a byte handed on
    places = [
        position
        for position, node in enumerate(work)
        if leeway < freed[position] < freed[-1] - leeway and node.target is not operator.getitem
    ]
    if not places:
        return
    for plan in range(1, _BACKWARD_PLANS):
        costs = {at: handed_on[at] + max(0, abs(freed[at] - plan * share) - leeway) for at in places}
        yield work[min(costs, key=costs.__getitem__)]
