"""MOE_GROUPED_MATMUL and its gradient."""

from collections.abc import Iterable

from cudnn_compile import ir
from cudnn_compile.backends.cudnn.lowering.axes import Frame, Refused, Sides
from cudnn_compile.backends.cudnn.lowering.builder import Builder, compute_type, data_type
from cudnn_compile.backends.cudnn.lowering.dispatch import (
    Frames,
    check_capability,
    choose_frames,
    describe,
    tensor_core_operands,
)
from cudnn_compile.cuda import cudnn
from cudnn_compile.dtypes import DType
from cudnn_compile.ops.experts import GroupedMatmul, GroupedWgrad

_ROUTES = {"Offsets": "FIRST_TOKEN_OFFSET_DESC", "TokenIndex": "TOKEN_INDEX_DESC", "TokenKs": "TOKEN_KS_DESC"}


def _cudnn_is_before(major: int, minor: int) -> bool:
    return tuple(map(int, cudnn.version().split("."))) < (major, minor)


@check_capability.register
def _(op: GroupedMatmul, node: ir.Node, region: ir.Graph, capability: int) -> None:
    if op.mode == "GATHER" and capability == 90 and _cudnn_is_before(9, 20):
        raise Refused("on this GPU, cuDNN 9.19's grouped matmul reads outside its tensors when it gathers")


def _frame(port: str, tensor: ir.Tensor) -> Frame:
    axes = tuple(range(len(tensor.dim)))
    if port in _ROUTES:
        return Frame(tensor.dim, (axes, (), ()) if port == "Offsets" else ((), axes, ()))
    is_column_major = tensor.stride[-2] < tensor.stride[-1] and tensor.dim[-2] > 1
    return Frame(tensor.dim, (axes[:-2], axes[-2:-1], axes[-1:]), (0, 2, 1) if is_column_major else (0, 1, 2))


@choose_frames.register(GroupedMatmul)
@choose_frames.register(GroupedWgrad)
def _(op: GroupedMatmul | GroupedWgrad, sides: Sides) -> Frames:
    node, a, b = sides.anchor, sides.at("A"), sides.at("B")
    if any(port.endswith("_scale") for port in node.inputs):
        raise Refused("cuDNN's grouped matmul is not offered scales")
    if not op.has_valid_routes:
        raise Refused(
            "cuDNN follows a wrong offset or index out of its tensor, so it runs after a step that checks them"
        )
    if not sides.region.producers.keys().isdisjoint(node.inputs.values()):
        raise Refused("cuDNN's grouped matmul is offered only operands that are in memory")
    if any(sides.at(port).span != sides.at(port).size for port in _ROUTES if port in node.inputs):
        raise Refused("cuDNN needs offsets and indices without gaps")
    if not (a.dtype.is_float and (a.dtype is b.dtype or (a.dtype.is_fp8 and b.dtype.is_fp8))):
        raise Refused("cuDNN's grouped matmul is offered only two operands of one float type")
    if a.dtype is DType.FLOAT and not sides.region.options.allow_tf32:
        raise Refused("cuDNN multiplies FLOAT matrices in TF32, which needs allow_tf32")
    return {port: _frame(port, sides.at(port)) for port in sides.of(node)}


@describe.register
def _(op: GroupedMatmul, node: ir.Node, frames: Frames, builder: Builder) -> None:
    builder.require_contiguous_axis(node, frames)
    attributes = {
        "MODE": ("MOE_GROUPED_MATMUL_MODE", [op.mode]),
        "MATH_PREC": data_type(compute_type(node)),
        **builder.ports(node, frames, {"A": "TOKEN_DESC", "B": "WEIGHT_DESC", "C": "OUTPUT_DESC", **_ROUTES}),
        **({"TOP_K": ("INT32", [op.top_k])} if op.top_k else {}),
    }
    _refuse_broadcasts(node, builder.region)
    builder.add("OPERATION_MOE_GROUPED_MATMUL", attributes)


@describe.register
def _(op: GroupedWgrad, node: ir.Node, frames: Frames, builder: Builder) -> None:
    if _cudnn_is_before(9, 22):
        raise Refused("cuDNN has the gradient of a grouped matmul from 9.22 on")
    builder.require_contiguous_axis(node, frames)
    _refuse_broadcasts(node, builder.region)
    ports = builder.ports(node, frames, {"A": "TOKEN_DESC", "B": "DOUTPUT_DESC", "C": "DWEIGHT_DESC", **_ROUTES})
    builder.add("OPERATION_MOE_GROUPED_MATMUL_BWD", {"MATH_PREC": data_type(compute_type(node)), **ports})


def _refuse_broadcasts(node: ir.Node, region: ir.Graph) -> None:
    for tensor in (region.tensors[node.inputs[port]] for port in "AB"):
        if any(size > 1 and step == 0 for size, step in zip(tensor.dim, tensor.stride, strict=True)):
            raise Refused(f"cuDNN cannot broadcast {tensor.name!r} in a grouped matmul")


@tensor_core_operands.register(GroupedMatmul)
@tensor_core_operands.register(GroupedWgrad)
def _(op: GroupedMatmul | GroupedWgrad, node: ir.Node) -> Iterable[str]:
    return node.inputs["A"], node.inputs["B"]
