"""Where one plan ends and the next begins, though nothing between them is left to PyTorch."""

import operator
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cudnn_compile.dynamo.traced import Traced, bytes_of, is_view, owner_of
from cudnn_compile.importing.aten.graphs import may_use_tf32
from cudnn_compile.importing.aten.sizes import Sizes

_WEIGHT_POSITIONS = {torch.ops.aten.convolution.default: 1, torch.ops.aten.convolution_backward.default: 2}
_BACKWARD_PLANS = 4
_LEAST_SAVED_BYTES = 2**29  # a backward pass that holds fewer stays whole


def choose(traced: Traced, graph: Graph, sizes: Sizes) -> set[Node]:
    """The nodes that begin a plan."""
    work = [node for node in graph.nodes if node.op == "call_function" and not is_view(node)]
    cuts: set[Node] = set()
    if traced.name == "backward":
        cuts.update(_to_free_saved_tensors(work, sizes))
    if "allow_tf32" not in traced.options.of_compile:
        cuts.update(_where_tf32_changes(work))
    return cuts


def _where_tf32_changes(work: Sequence[Node]) -> Iterator[Node]:
    """By default PyTorch allows TF32 in convolutions and not in products, and a plan has one setting for both."""
    products = [node for node in work if may_use_tf32(node) is not None and not _is_depthwise(node)]
    return (later for earlier, later in pairwise(products) if may_use_tf32(earlier) != may_use_tf32(later))


def _is_depthwise(node: Node) -> bool:
    """It runs on no tensor core, so it is not worth a plan of its own."""
    weight = _WEIGHT_POSITIONS.get(node.target)
    return weight is not None and statically_known_true(node.args[weight].meta["val"].shape[1] == 1)


def _to_free_saved_tensors(work: Sequence[Node], sizes: Sizes) -> Iterator[Node]:
    """A plan holds all of its inputs and outputs at once. In several, the saved tensors make room for the gradients.

    Each plan frees about the same share, and ends where the least is handed on to the next.
    """
    positions = {node: position for position, node in enumerate(work)}
    last_reads = {owner_of(operand): positions[node] for node in work for operand in node.all_input_nodes}
    freed, handed_on = [0] * (len(work) + 1), [0] * (len(work) + 1)  # the changes, ahead of each node
    for owner, last_read in last_reads.items():
        size = bytes_of(owner, sizes)
        if owner in positions:
            handed_on[positions[owner] + 1] += size
            handed_on[last_read + 1] -= size
        elif not owner.name.startswith("primals"):  # the forward pass's inputs outlive both passes
            freed[last_read + 1] += size
    freed, handed_on = list(accumulate(freed)), list(accumulate(handed_on))
    if freed[-1] < _LEAST_SAVED_BYTES:
        return
    share = freed[-1] / _BACKWARD_PLANS
    for plan in range(1, _BACKWARD_PLANS):
        near = [
            position
            for position, node in enumerate(work)
            if abs(freed[position] - plan * share) < share / 3 and node.target is not operator.getitem
        ]
        if near:
            yield work[min(near, key=handed_on.__getitem__)]
