"""Cutting attention into a draft by cuDNN and the steps around it, which `ops.attention_drafts` describes."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import TypeVar

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Node, Shape, Tensor, packed_strides
from cudnn_compile.ops.attention import LENGTHS, Attention, has_dense_rows
from cudnn_compile.ops.attention_drafts import (
    STAGES,
    DraftInputs,
    RaggedRows,
    draft_port,
    has_lengths,
    needs_mending,
    prepared_port,
    ragged_port,
)
from cudnn_compile.ops.attention_extents import LENGTH_PORTS, PAGE_TABLES, SIDES
from cudnn_compile.ops.base import main_output
from cudnn_compile.passes.editing import Editor
from cudnn_compile.passes.ops.attention_layouts import Layout
from cudnn_compile.passes.padding import add_zeros, largest
from cudnn_compile.rounding import ceil_div
from cudnn_compile.sizes import band_of, most

_Op = TypeVar("_Op", bound=Attention)


def _as(kind: type[_Op], op: Attention) -> _Op:
    """An op of another class, with the same attributes."""
    return kind(**{each.name: getattr(op, each.name) for each in fields(kind) if hasattr(op, each.name)})


def add_draft(op: Attention, node: Node, tensors: Mapping[str, Tensor], layout: Layout, editor: Editor) -> None:
    """Adds cuDNN's draft, with a node that prepares its inputs before it and, if it needs one, a mending one after."""
    draft_kind, mend_kind = STAGES[op.tag]
    is_mended, drafts = needs_mending(op, tensors), dict(node.outputs)
    if is_mended:
        drafts = _draft_tensors(node, tensors, layout, editor)
    copies = {port: _add_copy(node, port, layout, editor) for port in layout.moved if port in node.inputs}
    drafted = {**tensors, **{port: editor.tensors[name] for port, name in (drafts | copies).items()}}
    prepared = _add_draft_inputs(op, node, tensors, {port: drafted[port] for port in layout.ragged}, editor)
    if band_of(tensors):  # the copies may all have fixed sizes, so these ports tell that the draft has lengths
        prepared = prepared | {port: prepared[prepared_port(port)] for port in LENGTHS}
    editor.add(replace(node, op=_as(draft_kind, op), inputs={**node.inputs, **copies, **prepared}, outputs=drafts))
    if is_mended:
        inputs = {**node.inputs, **{draft_port(port): name for port, name in drafts.items()}}
        editor.add(replace(node, op=_as(mend_kind, op), inputs=inputs))


def _add_copy(node: Node, port: str, layout: Layout, editor: Editor) -> str:
    name, stride = node.inputs[port], layout.strides[port]
    if port not in layout.needing_zeros:
        return editor.copy(node, name, stride=stride)
    batch, *inner = editor.tensors[name].dim
    return add_zeros(editor, node, name, (batch, *largest(tuple(inner))), stride)


def _draft_tensors(node: Node, tensors: Mapping[str, Tensor], layout: Layout, editor: Editor) -> dict[str, str]:
    """By output port. Each lies in its result's memory, if that is all that the region writes and suits cuDNN."""
    results = {port: tensors[port] for port in node.outputs if port in ("O", "Stats", "dQ", "dK", "dV")}
    is_dense = all(each.alignment >= 16 if port == "Stats" else has_dense_rows(each) for port, each in results.items())
    # cuDNN writes the gradients of packed sequences token by token.
    by_token = [port for port in results if port.startswith("d") and port in layout.ragged]
    is_ordered = all(
        results[port].dim[1] == 1 or results[port].stride[1] < results[port].stride[2] for port in by_token
    )
    if is_dense and is_ordered and results.keys().isdisjoint(layout.moved) and len(editor.graph.nodes) == 1:
        return {port: editor.tensor_like(each.name, alias=each.name) for port, each in results.items()}

    def dense_strides(port: str) -> Shape:
        outer_axes = (0, 2, 1) if port in by_token else (axis for axis in results[port].axis_order if axis != 3)
        return layout.strides.get(port) or packed_strides(results[port].dim, (*outer_axes, 3))

    return {port: editor.tensor_like(each.name, stride=dense_strides(port)) for port, each in results.items()}


def _add_draft_inputs(
    op: Attention, node: Node, tensors: Mapping[str, Tensor], ragged: Mapping[str, Tensor], editor: Editor
) -> dict[str, str]:
    """`ragged` are the tensors that cuDNN reads or writes at offsets. Returns the results by port."""
    batches, heads, _, keys = map(most, op.extents(editor.graph.dims_at(node)).scores)
    dims = {prepared_port(side.lengths): (batches, 1, 1, 1) for side in SIDES}
    for port, table in PAGE_TABLES.items():
        if table in tensors:
            dims[prepared_port(table)] = (batches, 1, ceil_div(keys, tensors[port].dim[2]), 1)
    dims |= dict.fromkeys(map(ragged_port, ragged), (batches + 1, 1, 1, 1))
    if op.alibi_mask:
        dims["Slopes"] = (1, heads, 1, 1)
    if len(dims) == len(SIDES) and not has_lengths(tensors):
        return {}
    model = node.outputs[main_output(node)]
    results = {
        port: editor.tensor_like(model, dim=dim, stride=packed_strides(dim), dtype=_prepared_type(port))
        for port, dim in dims.items()
    }
    preparing = replace(
        _as(DraftInputs, op), ragged=tuple((port, RaggedRows.of(each)) for port, each in ragged.items())
    )
    read = (*"QKV", *LENGTH_PORTS, *PAGE_TABLES.values())
    inputs = {port: name for port, name in node.inputs.items() if port in read}
    editor.add(replace(node, op=preparing, inputs=inputs, outputs=results))
    return results


def _prepared_type(port: str) -> DType:
    return DType.FLOAT if port == "Slopes" else DType.INT32
