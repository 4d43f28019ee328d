"""The nodes that stay in PyTorch whether or not they have a translation, and those that must stay with them."""

import operator
from collections.abc import Mapping

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from cudnn_compile.dynamo.partition import is_update
from cudnn_compile.dynamo.traced import Layout, is_view, tensors_in
from cudnn_compile.importing.aten.calls import our_dtype
from cudnn_compile.importing.aten.ordering import BAG_MAX
from cudnn_compile.importing.aten.sizes import Sizes
from cudnn_compile.importing.values import Refused

aten = torch.ops.aten
Left = dict[Node, str | None]  # with the reason to report; None for a node that costs no work on the GPU


def left_to_pytorch(graph: Graph, refused: Mapping[Node, str], device: torch.device | None, sizes: Sizes) -> Left:
    """`refused` has the nodes that could not be translated or compiled. Plans run on `device`."""
    left: Left = {}
    for node in graph.nodes:
        if node.op == "call_function" and (reason := refused.get(node) or _obstacle(node, device, sizes)):
            leaves = node.all_input_nodes[0] if node.target is operator.getitem else node
            left.setdefault(leaves, reason if _is_work(leaves) else None)
    for node in reversed(graph.nodes):
        # A plan may do work on the host's tensors itself, as long as nothing wants the result on the host.
        is_wanted = any(user.op == "output" or user in left or is_update(user) for user in node.users)
        if node.op == "call_function" and is_wanted and any(each.device != device for each in tensors_in(node)):
            left.setdefault(node, "its result is not on the GPU" if _is_work(node) else None)
    for node in graph.nodes:
        if node.target is operator.getitem and node.all_input_nodes[0] in left:
            left[node] = None
    return {node: left[node] for node in graph.nodes if node in left}


def _is_work(node: Node) -> bool:
    """Not a view, and not arithmetic on the host's numbers."""
    tensors = [tensor for each in (node, *node.all_input_nodes) for tensor in tensors_in(each)]
    has_data = any(tensor.ndim or tensor.device.type != "cpu" for tensor in tensors)
    return has_data and not is_view(node) and node.target not in (operator.getitem, aten.sym_size.int)


def _obstacle(node: Node, device: torch.device | None, sizes: Sizes) -> str | None:
    if device is None:
        return "the graph has no tensor on a GPU"
    for each in (node, *node.all_input_nodes):
        if each is not node and not tensors_in(each):
            return "an operand is not a tensor, and is known only when the graph runs"
        for tensor in tensors_in(each):
            if reason := _unusable(tensor, device, sizes):
                return reason
    if _is_faster_in_pytorch(node):
        return "its translation would do far more work than PyTorch's kernel"
    example = node.meta.get("val")
    if node.users and not tensors_in(node):
        return "its result is not a tensor"
    owns_memory = isinstance(example, torch.Tensor) and not is_view(node) and not is_update(node)
    if owns_memory and Layout.of(node, sizes).may_overlap:
        return "its result has overlapping strides"
    return None


def _is_faster_in_pytorch(node: Node) -> bool:
    """Extremes are scattered by sorting, and a running log-sum-exp takes a pass for each doubling of its length."""
    if node.target is aten.scatter_reduce.two:
        return node.args[4] in ("amax", "amin")
    if node.target in (aten._embedding_bag.default, aten._embedding_bag_forward_only.default):
        return BAG_MAX in node.args[4:5]
    return node.target is aten.logcumsumexp.default


def _unusable(tensor: torch.Tensor, device: torch.device, sizes: Sizes) -> str | None:
    if tensor.layout != torch.strided:
        return f"a tensor's layout is {tensor.layout}"
    if tensor.device != device and tensor.device.type != "cpu":
        return f"a tensor is on {tensor.device}, and the graph's plans are on {device}"
    if not free_symbols([*tensor.shape, *tensor.stride()]) <= sizes.symbols.keys():
        return "a size depends on a tensor's values"
    try:
        our_dtype(tensor.dtype)
    except Refused as refusal:
        return str(refusal)
    return None
