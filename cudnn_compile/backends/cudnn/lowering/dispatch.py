"""What an op family registers to be lowered. Each function dispatches on the op's class."""

from collections.abc import Iterable, Mapping
from functools import singledispatch

from cudnn_compile import ir
from cudnn_compile.backends.cudnn.lowering.axes import Frame, Refused, Sides
from cudnn_compile.backends.cudnn.lowering.builder import Builder

Frames = Mapping[str, Frame]


@singledispatch
def with_fixed_sizes(op: ir.Operation, node: ir.Node, region: ir.Graph) -> ir.Graph:
    """For a region whose sizes vary, and whose first node is `node`: one of fixed sizes that serves them all."""
    raise Refused("its engines are built for fixed sizes")


@singledispatch
def reform(op: ir.Operation, node: ir.Node, region: ir.Graph) -> ir.Graph:
    """Rewrites the region, whose anchor is `node`, into nodes or types that get it faster engines."""
    return region


@singledispatch
def choose_frames(op: ir.Operation, sides: Sides) -> Frames:
    """How the axes are relabelled at each port of the region's anchor. `op` is the anchor's."""
    raise Refused(f"cuDNN has no engine for {op.tag}")


@singledispatch
def describe(op: ir.Operation, node: ir.Node, frames: Frames, builder: Builder) -> None:
    """Adds a node's descriptors. `frames` has the frame of each of its ports."""
    raise Refused(f"cuDNN has no engine for {op.tag}")


@singledispatch
def tensor_core_operands(op: ir.Operation, node: ir.Node) -> Iterable[str]:
    """The tensors that an engine with the TENSOR_CORE note would multiply on tensor cores."""
    return ()


@singledispatch
def known_fault(op: ir.Operation, node: ir.Node, region: ir.Graph, engine_notes: frozenset[str]) -> str | None:
    """Why an engine with these notes must never run the node, even to be verified."""
    return None


@singledispatch
def check_capability(op: ir.Operation, node: ir.Node, region: ir.Graph, capability: int) -> None:
    """Raises `Refused` if no engine for a GPU of this compute capability may run the node, even to be verified."""
