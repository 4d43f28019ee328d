"""Cuts the joint graph into a forward and a backward pass, and so chooses what is saved between them."""

import operator
from typing import Any
from unittest import mock

import torch
from torch._functorch import compile_utils
from torch._functorch.partitioners import min_cut_rematerialization_partition, must_recompute
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from cudnn_compile.dynamo.repeating import repeated_nodes
from cudnn_compile.importing.aten.joint import rewrite_joint

aten = torch.ops.aten
# The partitioner saves a node after all if a `checkpoint` block with a higher number reads it. None has one above this.
_LAST_BLOCK = 2**31


def split_passes(joint: GraphModule, *arguments: Any, **named: Any) -> Any:
    rewrite_joint(joint)
    random = [
        node for node in joint.graph.nodes if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    ]
    for node in filter(must_recompute, random):
        _save_what_is_random(node)
    for node in repeated_nodes(joint.graph):
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
        node.meta.setdefault("ac_graph_id", _LAST_BLOCK)
    # The partitioner merges equal nodes, but for those of a list that lacks many random operators.
    never_merged = [*compile_utils.rand_ops, *(node.target.overloadpacket for node in random)]
    with mock.patch.object(compile_utils, "rand_ops", never_merged):
        return min_cut_rematerialization_partition(joint, *arguments, **named)


def _save_what_is_random(node: Node) -> None:
    """Under `checkpoint`, PyTorch would rewind its generator to draw the numbers again, which no plan can follow."""
    results = {user.args[1]: user for user in node.users if user.target is operator.getitem}
    if node.target is aten.native_dropout.default and results.keys() == {0, 1} and node.args[1] < 1:
        dropped, mask = results.pop(0), results[1]
        with node.graph.inserting_after(max(dropped, mask)):  # from the mask, so that only the mask is saved
            scale = 1 / (1 - node.args[1])
            masked = node.graph.call_function(aten.native_dropout_backward.default, (node.args[0], mask, scale))
        dropped.replace_all_uses_with(masked, propagate_meta=True)
        node.graph.erase_node(dropped)
    for each in results.values() or [node]:
        each.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    if results:
        del node.meta["recompute"]
