"""A draft of attention whose sizes vary, as the one of fixed sizes that cuDNN is built for.

`passes.ops.attention_layouts` has seen to it that only the lengths and the ragged offsets differ between settings.
"""

from dataclasses import replace

from cudnn_compile import ir
from cudnn_compile.backends.cudnn.lowering.axes import Refused
from cudnn_compile.backends.cudnn.lowering.dispatch import with_fixed_sizes
from cudnn_compile.ops.attention import Attention
from cudnn_compile.ops.attention_drafts import Draft, RaggedRows, ragged_port
from cudnn_compile.ops.attention_extents import SIDES
from cudnn_compile.sizes import most, with_each_size


def _as_packed(tensor: ir.Tensor) -> ir.Tensor:
    """Its sequences as rows of one batch, with any that lie between them."""
    (batches, heads, rows, width), (batch_stride, row_stride) = tensor.dim, RaggedRows.of(tensor)
    all_rows = (batches - 1) * (batch_stride // row_stride) + rows
    return replace(tensor, dim=(1, heads, all_rows, width), stride=(0, tensor.stride[1], row_stride, tensor.stride[3]))


@with_fixed_sizes.register
def _(op: Attention, node: ir.Node, region: ir.Graph) -> ir.Graph:
    if not isinstance(op, Draft):
        raise Refused("its engines are built for fixed sizes, so it runs attention only as a draft")
    *_, queries, keys = op.extents(region.dims_at(node)).scores
    names, tensors, inputs = {**node.inputs, **node.outputs}, dict(region.tensors), dict(node.inputs)
    for side in SIDES:
        for port in (port for port in side.tensors if ragged_port(port) in names):
            tensors[names[port]] = _as_packed(region.tensors[names[port]])
            inputs[side.offsets] = names[ragged_port(port)]  # this port only tells that the side is packed
    packed = replace(node, op=replace(op, max_seq_len_q=queries, max_seq_len_kv=keys), inputs=inputs)
    return with_each_size(replace(region, tensors=tensors, nodes=(packed,)), most)
