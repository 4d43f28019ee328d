"""Lowers a region to cuDNN descriptors, in a form that cuDNN runs correctly and fast. One module per op family."""

from cudnn_compile import ir
from cudnn_compile.backends.cudnn.lowering.axes import Refused, Sides
from cudnn_compile.backends.cudnn.lowering.builder import Builder, Lowered
from cudnn_compile.backends.cudnn.lowering.dispatch import (
    check_capability,
    choose_frames,
    describe,
    known_fault,
    reform,
    tensor_core_operands,
    with_fixed_sizes,
)
from cudnn_compile.backends.cudnn.lowering.saturation import with_saturation
from cudnn_compile.discovery import import_submodules
from cudnn_compile.dtypes import DType
from cudnn_compile.ops.modes import MODES
from cudnn_compile.ops.pointwise import Pointwise

__all__ = ["Lowered", "Refused", "check_capability", "forbidden", "lower", "with_fixed_sizes"]

import_submodules(__name__)

# Far more than any useful fusion. It bounds the time that cuDNN spends matching and compiling.
_MOST_NODES = 250


def lower(region: ir.Graph) -> Lowered:
    """Describes a region to cuDNN, or raises `Refused`. Whether an engine takes the result is for cuDNN to say."""
    if len(region.nodes) > _MOST_NODES:
        raise Refused(f"more than {_MOST_NODES} nodes are not offered to cuDNN as one")
    for node in region.nodes:
        _check_booleans(node, region)
        _check_int4(node, region)
    region = with_saturation(region)
    anchor = Sides(region).anchor
    region = reform(anchor.op, anchor, region)
    sides = Sides(region)
    frames = choose_frames(sides.anchor.op, sides)
    builder = Builder(region)
    for node in region.nodes:
        describe(node.op, node, {port: frames[side] for port, side in sides.of(node).items()}, builder)
    return builder.result()


def _check_booleans(node: ir.Node, region: ir.Graph) -> None:
    """A virtual BOOLEAN is carried as a FLOAT, so it must be 0 or 1 before any conversion."""
    if isinstance(node.op, Pointwise) and MODES[node.op.mode].boolean:
        return
    for name in node.outputs.values():
        if region.tensors[name].dtype is DType.BOOLEAN:
            raise Refused(f"cuDNN cannot convert {name!r} to BOOLEAN")


def _check_int4(node: ir.Node, region: ir.Graph) -> None:
    if node.op.pattern != "contraction" and any(region.tensors[n].dtype is DType.INT4 for n in node.inputs.values()):
        raise Refused("cuDNN is given INT4 only as the operand of a product")


def forbidden(engine_notes: frozenset[str], region: ir.Graph) -> str | None:
    """Why a known fault or the region's options rule out an engine with these notes, if they do."""
    for node in region.nodes:
        if fault := known_fault(node.op, node, region, engine_notes):
            return fault
    if region.options.deterministic and "NONDETERMINISTIC" in engine_notes:
        return "its results vary from run to run, and deterministic is set"
    if all(map(region.allows_tf32, region.contractions or region.nodes)):
        return None
    if "DOWN_CONVERT_INPUTS" in engine_notes:
        return "it rounds its inputs to a narrower type, which needs allow_tf32"
    if "REDUCED_PRECISION_REDUCTION" in engine_notes:
        return "it sums in a narrower type than the compute type, which needs allow_tf32"
    operands = (name for node in region.nodes for name in tensor_core_operands(node.op, node))
    if "TENSOR_CORE" in engine_notes and any(region.tensors[name].dtype is DType.FLOAT for name in operands):
        return "it computes FLOAT products in TF32, which needs allow_tf32"
    return None
