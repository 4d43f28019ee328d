"""The scales of a product's operand, as cuDNN's BLOCK_SCALE_DEQUANTIZE before it."""

from dataclasses import replace

from cudnn_compile import ir
from cudnn_compile.backends.cudnn.lowering.axes import Frame, Refused
from cudnn_compile.backends.cudnn.lowering.builder import Builder, data_type, reference
from cudnn_compile.backends.cudnn.lowering.dispatch import Frames, reform
from cudnn_compile.dtypes import DType
from cudnn_compile.ops.matmul import BlockScaledMatmul
from cudnn_compile.ops.sensitivity import needs_short_chains


@reform.register
def _(op: BlockScaledMatmul, node: ir.Node, region: ir.Graph) -> ir.Graph:
    """Gives each tensor of scales the axes of its operand."""
    if "B_offset" in node.inputs:
        raise Refused("cuDNN dequantizes with scales alone, not with offsets")
    if needs_short_chains(node, region):
        raise Refused("cuDNN rounds an operand once it is scaled, which a FLOAT result would show")
    tensors = dict(region.tensors)
    for port, blocks in (("A_scale", op.a_blocks), ("B_scale", op.b_blocks)):
        if (name := node.inputs.get(port)) is None:
            continue
        uses = sum(list(reader.inputs.values()).count(name) for reader in region.consumers[name])
        if tensors[name].role != "input" or uses > 1:
            raise Refused(f"cuDNN needs the scales {name!r} in memory, and for one operand alone")
        scale = tensors[name]
        dim = tuple(1 if axis is None else scale.dim[axis] for _, axis in blocks)
        stride = tuple(0 if axis is None else scale.stride[axis] for _, axis in blocks)
        tensors[name] = replace(scale, dim=dim, stride=stride)
    return replace(region, tensors=tensors)


def scale_frame(frame: Frame, operand: ir.Tensor, scale: ir.Tensor) -> Frame:
    """The frame of an operand's scales, given the operand's."""
    shape = (1,) * (len(frame.shape) - len(scale.dim)) + scale.dim
    batch_axes = zip(operand.dim[:-2], scale.dim[:-2], strict=True)
    joins_batch_to_rows = frame.dim[1] != frame.shape[-2]
    if any(size != count for size, count in batch_axes) or (joins_batch_to_rows and shape[-2] != frame.shape[-2]):
        raise Refused(f"cuDNN cannot share the scales {scale.name!r} between batches")
    return replace(frame, shape=shape)


def dequantized(node: ir.Node, port: str, frames: Frames, builder: Builder, dtype: DType) -> int:
    """Adds the operation that scales the operand at `port`, and returns its result."""
    operand, scale = (builder.tensor(node.inputs[each], frames[each]) for each in (port, f"{port}_scale"))
    view = frames[f"{port}_scale"].view(builder.region.tensors[node.inputs[f"{port}_scale"]])
    if view.stride != ir.packed_strides(view.dim, frames[port].order):
        raise Refused("cuDNN is given only scales that are packed in their operand's axis order")
    result = builder.temporary(frames[port], builder.dim(operand), dtype)
    attributes = {
        "XDESC": reference(operand),
        "SCALE_DESC": reference(scale),
        "YDESC": reference(result),
        "MATH_PREC": data_type(DType.FLOAT),
        "BLOCK_SIZE": (
            "INT32",
            [size // count for size, count in zip(builder.dim(operand), view.dim, strict=True)][1:],
        ),
    }
    builder.add("OPERATION_BLOCK_SCALE_DEQUANTIZE", attributes)
    return result
