"""The norms and their gradients. Those over rows are packed, with dims [rows, columns, 1, 1]."""

from collections.abc import Mapping
from math import prod

from cudnn_compile import ir
from cudnn_compile.backends.cudnn.lowering.axes import Frame, Refused, Sides, memory_order
from cudnn_compile.backends.cudnn.lowering.builder import Attribute, Builder
from cudnn_compile.backends.cudnn.lowering.dispatch import Frames, choose_frames, describe, reform
from cudnn_compile.backends.cudnn.lowering.widening import widened
from cudnn_compile.dtypes import DType
from cudnn_compile.ops.ada_layer_norm import Adaptive
from cudnn_compile.ops.batch_norm import OverBatch
from cudnn_compile.ops.group_norm import SplitNorm, SplitNormBprop
from cudnn_compile.ops.instance_norm import OverSpace
from cudnn_compile.ops.norm import Norm, NormBackward, NormForward, PhasedNorm

_SHARED_PORTS = {"X": "XDESC", "SCALE": "SCALE_DESC", "MEAN": "MEAN_DESC", "INV_VARIANCE": "INV_VARIANCE_DESC"}
_FORWARD_PORTS = {
    **_SHARED_PORTS,
    "BIAS": "BIAS_DESC",
    "EPSILON": "EPSILON_DESC",
    "Y": "YDESC",
    "MOMENTUM": "EXP_AVG_FACTOR_DESC",
    "PREV_RUNNING_MEAN": "INPUT_RUNNING_MEAN_DESC",
    "PREV_RUNNING_VAR": "INPUT_RUNNING_VAR_DESC",
    "NEXT_RUNNING_MEAN": "OUTPUT_RUNNING_MEAN_DESC",
    "NEXT_RUNNING_VAR": "OUTPUT_RUNNING_VAR_DESC",
}
_BACKWARD_PORTS = {**_SHARED_PORTS, "DY": "DYDESC", "DX": "DXDESC", "DSCALE": "DSCALE_DESC", "DBIAS": "DBIAS_DESC"}


@reform.register
def _(op: NormForward, node: ir.Node, region: ir.Graph) -> ir.Graph:
    """cuDNN refuses a virtual X of 16 bits."""
    return widened(region, [node.inputs["X"]])


def packed_everywhere(sides: Sides, frame: Frame, layout: str) -> Frames:
    """The frame for every port, if every tensor is packed in its order. `layout` says what that is."""
    for tensor in sides.region.tensors.values():
        view = frame.view(tensor)
        if view.stride != ir.packed_strides(view.dim, frame.order or None):
            raise Refused(f"cuDNN's norms need {tensor.name!r} packed, {layout}")
    return sides.everywhere(frame)


def _mode(op: Norm, dims: Mapping[str, ir.Shape]) -> str:
    if isinstance(op, OverBatch):
        return "BATCH_NORM"
    if isinstance(op, OverSpace):
        return "INSTANCE_NORM"
    if isinstance(op, Adaptive) and dims["SCALE"][0] > 1:  # with one SCALE it is a layer norm, which has more engines
        return "ADA_LAYER_NORM"
    return "LAYER_NORM" if op.centred else "RMS_NORM"


@choose_frames.register
def _(op: Norm, sides: Sides) -> Frames:
    dims = sides.region.dims_at(sides.anchor)
    shape, normalized = dims["X"], op.axes(dims)
    if not normalized or "SCALE" not in dims:
        raise Refused("cuDNN finds a norm's axes from SCALE, which is absent or has one element")
    if isinstance(op, NormBackward) and sides.at("DX").role == "virtual":
        raise Refused("cuDNN's gradients of a norm always store DX, and to a null pointer if it is virtual")
    tensors = sides.region.tensors.values()
    rows = memory_order(tensors, shape, (axis for axis in range(len(shape)) if axis not in normalized))
    columns = memory_order(tensors, shape, normalized)
    groups: tuple[ir.Shape, ...] = rows, columns, (), ()
    if _mode(op, dims) == "ADA_LAYER_NORM":
        groups = (0,), tuple(axis for axis in rows if axis), columns
    return packed_everywhere(sides, Frame(shape, groups), "with the normalized axes innermost")


@choose_frames.register
def _(op: SplitNorm | SplitNormBprop, sides: Sides) -> Frames:
    raise Refused(f"cuDNN has no engine for {op.tag}")


def require_float(node: ir.Node) -> None:
    if node.compute is DType.DOUBLE:
        raise Refused("cuDNN's norms compute in FLOAT, not DOUBLE")


def _common_attributes(
    mode: str, node: ir.Node, frames: Frames, builder: Builder, names: Mapping[str, str]
) -> dict[str, Attribute]:
    require_float(node)
    for port, name in node.inputs.items():
        tensor = builder.region.tensors[name]
        if prod(frames[port].view(tensor).dim) != tensor.size:
            raise Refused(f"cuDNN's norms take no broadcast strides, which {name!r} has")
    return {"MODE": ("NORM_MODE", [mode]), **builder.ports(node, frames, names)}


def add_forward(mode: str, phase: str, node: ir.Node, frames: Frames, builder: Builder) -> None:
    attributes = {
        **_common_attributes(mode, node, frames, builder, _FORWARD_PORTS),
        "PHASE": ("NORM_FWD_PHASE", [phase]),
    }
    builder.add("OPERATION_NORM_FORWARD", attributes, "OPERATION_NORM_FWD")


@describe.register
def _(op: PhasedNorm, node: ir.Node, frames: Frames, builder: Builder) -> None:
    add_forward(_mode(op, builder.region.dims_at(node)), op.forward_phase, node, frames, builder)


@describe.register
def _(op: NormBackward, node: ir.Node, frames: Frames, builder: Builder) -> None:
    attributes = _common_attributes(_mode(op, builder.region.dims_at(node)), node, frames, builder, _BACKWARD_PORTS)
    builder.add("OPERATION_NORM_BACKWARD", attributes, "OPERATION_NORM_BWD")
