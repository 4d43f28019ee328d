"""CUDA graphs built node by node. Stream capture would be shorter, but fails other threads' calls while it lasts."""

import ctypes
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from cuda.bindings import driver as cu

from cudnn_compile.cuda import driver
from cudnn_compile.cuda.driver import check
from cudnn_compile.diagnostics import DeviceError


def chain(context: driver.Context, calls: Sequence[driver.KernelCall]) -> driver.Replay:
    """A graph that runs the kernels in order, with the arguments that they have now. `context` must be current."""
    with driver.capture_exempt():
        graph = check(cu.cuGraphCreate(0))
        try:
            if context.has_dependent_launch:
                nodes = [_add_kernel(graph, call, after=[]) for call in calls]
                for earlier, later in pairwise(nodes):
                    _add_programmatic_edge(graph, earlier, later)
            else:
                previous: list[Any] = []
                for call in calls:
                    previous = [_add_kernel(graph, call, after=previous)]
            return driver.Replay(context, check(cu.cuGraphInstantiate(graph, 0)))
        finally:
            cu.cuGraphDestroy(graph)


def _add_kernel(graph: Any, call: driver.KernelCall, after: list[Any]) -> Any:
    node = cu.CUDA_KERNEL_NODE_PARAMS()
    node.func = call.kernel.function
    node.gridDimX, node.blockDimX, node.sharedMemBytes = (
        call.config.gridDimX,
        call.config.blockDimX,
        call.kernel.shared_bytes,
    )
    node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
    node.kernelParams = ctypes.addressof(call.pointers)
    return check(cu.cuGraphAddKernelNode(graph, after, len(after), node))


def _add_programmatic_edge(graph: Any, earlier: Any, later: Any) -> None:
    """The edge that stands for programmatic dependent launch in a graph."""
    edge = cu.CUgraphEdgeData()
    edge.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.value
    edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
    # The form that takes edge data has a suffix in the CUDA 12 bindings, and none in those of CUDA 13.
    add_dependencies = getattr(cu, "cuGraphAddDependencies_v2", cu.cuGraphAddDependencies)
    try:
        check(add_dependencies(graph, [earlier], [later], [edge], 1))
    except RuntimeError as error:  # how the bindings report a function that the driver lacks
        raise DeviceError(f"programmatic edges need a driver for CUDA 12.3 or later ({error})") from None
