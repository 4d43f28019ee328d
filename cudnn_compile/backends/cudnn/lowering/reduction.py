"""REDUCTION, after any pointwise nodes, as channels-last images whose channels are the innermost axes."""

from itertools import groupby

from cudnn_compile import ir
from cudnn_compile.backends.cudnn.lowering.axes import Frame, Refused, Sides, memory_order
from cudnn_compile.backends.cudnn.lowering.builder import Builder, compute_type, data_type, reference
from cudnn_compile.backends.cudnn.lowering.dispatch import Frames, choose_frames, describe
from cudnn_compile.dtypes import DType
from cudnn_compile.ops.reduction import Reduction
from cudnn_compile.ops.shapes import collapsed_axes


@choose_frames.register
def _(op: Reduction, sides: Sides) -> Frames:
    # cuDNN has no AVG or NORM2. In a MIN or a MAX, an output that it failed to initialize could pass verification.
    if op.mode != "ADD":
        raise Refused(f"cuDNN is given no {op.mode} reductions")
    if sides.region.consumers[sides.at("Y").name]:
        raise Refused("cuDNN fuses nothing after a reduction")
    shape = sides.at("X").dim
    reduced, axes = collapsed_axes(shape, sides.at("Y").dim), memory_order(sides.tensors("X"), shape, range(len(shape)))
    runs = [tuple(run) for _, run in groupby(axes, reduced.__contains__)]
    if not reduced or len(runs) > 2:
        raise Refused("cuDNN sums the rows or the columns of a matrix, or all of it")
    rows, columns = runs if len(runs) == 2 else (axes[:-1], axes[-1:])
    return sides.everywhere(Frame(shape, (rows, columns, (), ()), (0, 2, 3, 1)))


@describe.register
def _(op: Reduction, node: ir.Node, frames: Frames, builder: Builder) -> None:
    region = builder.region
    x, y = region.tensors[node.inputs["X"]], region.tensors[node.outputs["Y"]]
    if not (compute_type(node) is y.dtype is DType.FLOAT):
        raise Refused("cuDNN's reductions add into their result, which must be FLOAT like the arithmetic")
    if frames["X"].view(x).dim != frames["X"].dim:
        raise Refused(f"cuDNN's reductions take no broadcast operand, which {x.name!r} is")
    builder.require_contiguous_axis(node, frames)
    reduction = builder.add(
        "REDUCTION",
        {
            "OPERATOR": ("REDUCTION_OPERATOR_TYPE", [op.mode]),
            "COMP_TYPE": data_type(DType.FLOAT),
            "IS_DETERMINISTIC": ("BOOLEAN", [op.is_deterministic or region.options.deterministic]),
        },
    )
    ports = builder.ports(node, frames, {"X": "XDESC", "Y": "YDESC"})
    builder.add("OPERATION_REDUCTION", {**ports, "DESC": reference(reduction)})
