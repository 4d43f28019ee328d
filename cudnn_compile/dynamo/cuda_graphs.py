"""`mode="reduce-overhead"`: PyTorch's own trees of CUDA graphs, which share one pool of memory, around our calls."""

import logging
import sys
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from cudnn_compile.dynamo.operands import ALIGNMENT
from cudnn_compile.dynamo.traced import Boxed, Traced, tensors_in, written_inputs

_log = logging.getLogger(__name__)


def reset() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


class Replays:
    """Wraps the graphs that come from one of Dynamo's. A backward pass is replayed only if its forward pass is."""

    def __init__(self) -> None:
        self._forward_device: torch.device | None = None

    def wrap(self, traced: Traced, graph: Graph, module: GraphModule, device: torch.device | None) -> Boxed:
        """`module` runs `graph`. It may take more inputs, which stay in place."""
        from torch._inductor.cudagraph_trees import cudagraphify_impl
        from torch._inductor.cudagraph_utils import get_placeholder_info

        if traced.name == "backward" and self._forward_device is None:
            return self.skip(traced, module.forward)
        if device is None:
            return self.skip(traced, module.forward)
        if reason := _obstacle(module, device):
            _log.warning("cudnn_compile uses no CUDA graph for the %s graph: %s", traced.name, reason)
            return self.skip(traced, module.forward)
        self._forward_device = device
        placeholders, written = graph.find_nodes(op="placeholder"), written_inputs(graph)
        every = module.graph.find_nodes(op="placeholder")
        static = [*sorted(traced.static), *range(len(placeholders), len(every))]
        mutated = tuple(position for position, node in enumerate(placeholders) if node in written)
        replay = None

        def run(arguments: list[Any]) -> Any:
            nonlocal replay
            if any(arguments[position].data_ptr() % ALIGNMENT for position in mutated):  # the trees would write a copy
                return module.forward(arguments)
            replay = replay or cudagraphify_impl(
                module.forward,
                arguments,
                static,
                device_index=device.index,
                is_backward=traced.name == "backward",
                is_inference=traced.name == "inference",
                stack_traces=[getattr(node, "stack_trace", None) for node in graph.output_node().args[0]],
                placeholders=tuple(get_placeholder_info(module.graph)),
                mutated_input_idxs=mutated,
            )
            return replay(arguments)

        return run

    def skip(self, traced: Traced, run: Boxed) -> Boxed:
        """Runs without a CUDA graph. The trees must still learn of a backward pass, to reuse the forward's memory."""

        def backward(arguments: list[Any]) -> Any:
            from torch._inductor.cudagraph_trees import get_manager

            device = self._forward_device
            if device and (manager := get_manager(device.index, create_if_none_exists=False)):
                manager.set_to_running_backward()
            return run(arguments)

        return backward if traced.name == "backward" else run


def _obstacle(module: GraphModule, device: torch.device) -> str | None:
    from torch._inductor.utils import get_first_incompatible_cudagraph_node

    for node in module.graph.nodes:
        if node.users and any(tensor.device != device for tensor in tensors_in(node)):
            return f"`{node.name}` is not on {device}"
    if any(isinstance(result, float) for result in module.graph.output_node().args[0]):
        return "it returns a Python float"
    node = get_first_incompatible_cudagraph_node(module)
    return None if node is None else f"`{node.name}` cannot be captured"
