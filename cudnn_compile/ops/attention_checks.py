"""The checks of attention's tensors."""

from cudnn_compile.codes import Code
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Shape
from cudnn_compile.ops.attention_extents import KEY_SIDE, PAGE_TABLES, SIDES, Extents
from cudnn_compile.ops.base import Use
from cudnn_compile.ops.matmul import warn_of_float_operand
from cudnn_compile.ops.shapes import broadcast
from cudnn_compile.sizes import least, varies

_ONE_ELEMENT = ("Seed", "Offset", "Dropout_scale", "Dropout_scale_inv")
_INTEGERS = (
    *(port for side in SIDES for port in (side.lengths, side.offsets)),
    *PAGE_TABLES.values(),
    "Seed",
    "Offset",
)


def check_ranks(use: Use) -> None:
    """What must hold before the extents can be worked out."""
    for port in "QKV":
        if len(use.inputs[port].dim) != 4:
            use.fault(Code.SHAPE_MISMATCH, port, f"{use.show(port)} must be [batch, heads, sequence, size]")
    for port in (side.offsets for side in SIDES if side.offsets in use.inputs):
        if use.inputs[port].size < 2:
            help = "it holds the start of each sequence, and then the end of the last"
            use.fault(Code.SHAPE_MISMATCH, port, f"{use.show(port)} must have at least two elements", help)
    for port in (port for port in PAGE_TABLES.values() if port in use.inputs):
        dim = use.inputs[port].dim
        if len(dim) != 2 and (len(dim) != 4 or dim[1::2] != (1, 1)):
            use.fault(Code.SHAPE_MISMATCH, port, f"{use.show(port)} must be [batch, pages] or [batch, 1, pages, 1]")


def check_varying_layout(use: Use, extents: Extents) -> None:
    """No setting of the ranges may change how the sequences lie, or which size the scores take their dims from."""
    is_paged = not use.inputs.keys().isdisjoint(PAGE_TABLES.values())
    for axis, side in enumerate(SIDES, -2):
        port, limits = side.tensors[0], extents.of(side).limits
        batch, may_be_packed = (
            use.inputs[port].dim[0],
            side.offsets in use.inputs and not (is_paged and side is KEY_SIDE),
        )
        if may_be_packed and varies(batch) and least(batch) == 1:
            message = f"with {side.offsets}, {use.show(port)} would be packed at a batch of 1, and padded at any other"
            use.fault(Code.CANNOT_VARY, port, message, f"connect {side.lengths} in its place, or pack the sequences")
        masks = (use.inputs[each].dim for each in ("Bias", "Dropout_mask") if each in use.inputs)
        if len(limits) > 1 and ("RNG_DUMP" in use.names or any((1, 1, *dim)[axis] != 1 for dim in masks)):
            message = f"the scores' dims would hold the least of {list(limits)}, which no one expression gives"
            use.fault(Code.CANNOT_VARY, port, message, "make one of them the least throughout the ranges")


def check_operands(use: Use, extents: Extents) -> None:
    q, k, v = (use.inputs[port].dim for port in "QKV")
    is_paged = {port: table in use.inputs for port, table in PAGE_TABLES.items()}
    batch = 1 if extents.keys.is_packed else extents.batches
    if extents.queries.is_packed and not (extents.keys.is_packed or is_paged["K"]) and k[0] == 1 < batch:
        message = f"{use.show('K')} has a batch of 1, but CU_SEQ_LEN_Q counts {batch} sequences"
        use.fault(Code.SHAPE_MISMATCH, "K", message, "if K and V are packed too, connect CU_SEQ_LEN_KV")
        return
    reason = f"with the batch and head size of {use.show('Q')}"
    use.expect_dim("K", (k[0] if is_paged["K"] else batch, *k[1:3], q[3]), reason)
    if not (use.failed or is_paged["V"]):
        rows = v[2] if is_paged["K"] else k[2]
        use.expect_dim("V", (batch, v[1], rows, v[3]), f"with the batch and sequence length of {use.show('K')}")
    for port, table in PAGE_TABLES.items():
        if q[1] % use.inputs[port].dim[1]:
            message = f"the heads of {use.show(port)} must divide those of {use.show('Q')}"
            use.fault(Code.SHAPE_MISMATCH, port, message, "the axes are batch, heads, sequence and size")
        if is_paged[port] and use.inputs[table].dim[0] != batch:
            use.fault(Code.SHAPE_MISMATCH, table, f"{use.show(table)} must have a row for each of {batch} sequences")
        warn_of_float_operand(use, "Q", port)


def check_optional_inputs(use: Use, extents: Extents) -> None:
    for port in (port for port in _INTEGERS if port in use.inputs):
        use.expect_type(port, DType.INT32, DType.INT64)
    for port in (port for port in _ONE_ELEMENT if port in use.inputs):
        use.expect_scalar(port)
    for port in (port for port in ("Bias", "Dropout_mask") if port in use.inputs):
        if broadcast(use.inputs[port].dim, extents.scores) != extents.scores:
            message = f"{use.show(port)} must broadcast to the scores, {list(extents.scores)}"
            use.fault(Code.SHAPE_MISMATCH, port, message)
    if (bias := use.inputs.get("Bias")) and bias.dtype is DType.BOOLEAN:
        help = "Bias is added to the scores: turn a mask into 0 and -inf with BINARY_SELECT"
        use.fault(Code.TYPE_MISMATCH, "Bias", f"Bias `{bias.name}` is BOOLEAN", help)
    batches, heads = extents.batches, extents.heads
    for side in SIDES:
        if side.lengths in use.inputs and use.inputs[side.lengths].size > 1:
            _expect_vector(use, side.lengths, (batches, 1, 1, 1), "one value a batch")
        if side.offsets in use.inputs:
            _expect_vector(use, side.offsets, (batches + 1, 1, 1, 1), "one more value than there are sequences")
    if "SINK_TOKEN" in use.inputs:
        _expect_vector(use, "SINK_TOKEN", (1, heads, 1, 1), "one value a head")


def _expect_vector(use: Use, port: str, dim: Shape, reason: str) -> None:
    """The tensor must have these dims, or their one long axis alone."""
    if use.inputs[port].dim not in (dim, (max(dim),)):
        use.fault(Code.SHAPE_MISMATCH, port, f"{use.show(port)} must be [{max(dim)}] or {list(dim)}: {reason}")
