"""SDPA, SDPA_FP8_FWD and SDPA_BWD."""

from collections.abc import Iterator
from dataclasses import replace
from math import sqrt
from typing import TypeVar

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Node, Shape, Tensor, packed_strides
from cudnn_compile.ops.attention import LENGTHS, Attention, Sdpa, has_dense_rows, is_row_major
from cudnn_compile.ops.attention_backward import SdpaBackward
from cudnn_compile.ops.attention_drafts import Draft, DraftInputs, Mend, draft_port, needs_draft, why_not_cudnn
from cudnn_compile.ops.attention_extents import PAGE_TABLES, SIDES, side_of
from cudnn_compile.ops.integers import Indices, Integers, Offsets
from cudnn_compile.ops.rng import Rng
from cudnn_compile.ops.views import Reshape, Taken
from cudnn_compile.passes import rules
from cudnn_compile.passes.boxes import Box, all_of, of_operand, whole, whole_along
from cudnn_compile.passes.editing import Editor
from cudnn_compile.passes.ops.attention_drafts import add_draft
from cudnn_compile.passes.ops.attention_layouts import layouts

_Op = TypeVar("_Op", bound=Attention)
_ROW_INPUTS, _ROW_OUTPUTS = ("Q", "K", "V", "O", "dO"), ("O", "dQ", "dK", "dV")


def _tensors(node: Node, graph: Graph) -> dict[str, Tensor]:
    return {port: graph.tensors[name] for port, name in (*node.inputs.items(), *node.outputs.items())}


def _typical_lengths(op: Attention, node: Node, graph: Graph) -> tuple[int, int]:
    extents = op.extents(graph.dims_at(node))
    return extents.queries.typical(extents.batches), extents.keys.typical(extents.batches)


@rules.sum_length.register
def _length(op: Attention, node: Node, graph: Graph) -> int:
    (_, _, queries, keys), dims = op.extents(graph.dims_at(node)).scores, graph.dims_at(node)
    sharing_queries = queries * dims["Q"][1] // dims["K"][1] if isinstance(op, SdpaBackward) else 0
    return max(keys, sharing_queries) + dims["K"][3]


def _pairs_up_to(offset: int, queries: int, keys: int) -> int:
    """How many pairs of a query i and a key j have j <= i + offset."""

    def triangle(side: int) -> int:
        return max(side, 0) * (side + 1) // 2

    return triangle(queries + offset) - triangle(offset) - triangle(queries + offset - keys) + triangle(offset - keys)


@rules.multiplications.register
def _multiplications(op: Attention, node: Node, graph: Graph) -> int:
    """Counts the unmasked pairs of a query and a key, with every row in use and packed sequences of one length."""
    if isinstance(op, Mend | DraftInputs):
        return 0
    dims, (queries, keys) = graph.dims_at(node), _typical_lengths(op, node, graph)
    shift = keys - queries if op.is_bottom_right else 0
    pairs = queries * keys if op.right_bound is None else _pairs_up_to(shift + op.right_bound, queries, keys)
    if op.left_bound is not None:
        pairs -= _pairs_up_to(shift - op.left_bound, queries, keys)
    d, dv = dims["Q"][3], dims["V"][3]
    for_each_pair = 3 * d + 2 * dv if isinstance(op, SdpaBackward) else d + dv
    return op.extents(dims).batches * dims["Q"][1] * pairs * for_each_pair


@rules.share_read.register
def _share_read(op: Attention, node: Node, graph: Graph, port: str) -> float:
    """A window or a page table leaves most of a cache unread."""
    if isinstance(op, Mend | DraftInputs):
        return float(port.startswith(draft_port("")))
    if port not in PAGE_TABLES:
        return 1.0
    dims, (queries, keys) = graph.dims_at(node), _typical_lengths(op, node, graph)
    if op.left_bound is not None and op.is_bottom_right:
        keys = min(keys, op.left_bound + queries - 1)
    return min(1.0, op.extents(dims).batches * keys / (dims[port][0] * dims[port][2]))


@rules.lengths_in_use.register
def _lengths(op: Attention, node: Node, port: str, graph: Graph) -> tuple[int, int]:
    """Long enough to time the real work."""
    most = op.extents(graph.dims_at(node)).of(side_of(port)).longest
    return most - most // 8, most


@rules.integers_in_use.register
def _integers(op: Attention, node: Node, port: str, graph: Graph) -> Integers:
    dims = graph.dims_at(node)
    for paged, table in PAGE_TABLES.items():
        if port == table:
            return Indices(dims[paged][0], distinct=True, takes_strays=True)
    extents = op.extents(dims)
    extent = extents.of(side_of(port))
    total = extent.packed_rows or extents.batches * (extent.longest - extent.longest // 16)
    return Offsets(total, closed=True, longest=extent.longest, takes_empty_parts=True, takes_late_start=True)


@rules.softmax_roundoff.register
def _roundoff(op: Attention, node: Node, graph: Graph) -> float:
    """The reference rounds its weights as tensor cores need, so most of that error is already expected."""
    tensors = _tensors(node, graph)
    narrow = op.weight_type(tensors)
    score_error = 4 * sqrt(tensors["Q"].dim[3]) * min(node.compute.roundoff, DType.FLOAT.roundoff)
    return score_error + narrow.roundoff / 16 if narrow else score_error


@rules.is_provisional.register
def _is_provisional(op: Attention) -> bool:
    return isinstance(op, Draft | DraftInputs)


def _at_rank_4(port: str, tensor: Tensor) -> Shape:
    if port in ("Bias", "Dropout_mask"):
        return (1, 1, 1, *tensor.dim)[-4:]
    if port in PAGE_TABLES.values():
        return tensor.dim[0], 1, tensor.size // tensor.dim[0], 1
    if any(port in (side.lengths, side.offsets) for side in SIDES):
        return tensor.size, 1, 1, 1
    return (1, tensor.size, 1, 1) if port == "SINK_TOKEN" else tensor.dim


def _without_idle_bounds(op: _Op, queries: int, keys: int) -> _Op:
    """Drops a bound that hides nothing at any length."""
    ahead, behind = (queries, keys) if op.is_bottom_right else (keys, queries)
    if op.right_bound is not None and op.right_bound + 1 >= ahead:
        op = replace(op, right_bound=None)
    if op.left_bound is not None and op.left_bound >= behind:
        op = replace(op, left_bound=None)
    return op if op.has_diagonal else replace(op, diagonal_alignment=None)


@rules.expand.register
def _expand(op: Attention, node: Node, editor: Editor) -> None:
    """Gives the small inputs rank 4, makes a constant scale the attribute, and has an RNG node write RNG_DUMP.

    Drops the bounds, inputs and optional outputs that have no effect.
    """
    graph, inputs, optional = editor.graph, dict(node.inputs), {port.name for port in op.output_ports if port.optional}
    outputs = {
        port: name
        for port, name in node.outputs.items()
        if port not in optional or editor.tensors[name].role != "virtual" or graph.consumers[name]
    }
    if dump := outputs.pop("RNG_DUMP", None):
        stream = {port: inputs[port] for port in ("Seed", "Offset")}
        editor.add(replace(node, op=Rng("BERNOULLI", op.keep_probability), inputs=stream, outputs={"Y": dump}))
    unread = ["Dropout_scale_inv"]
    if op.keep_probability == 1:
        op, unread = replace(op, dropout_probability=None), [*unread, "Seed", "Offset"]
    if isinstance(op, SdpaBackward) and "DSINK_TOKEN" not in outputs:
        unread.append("SINK_TOKEN")  # Stats has its share
    if "Attn_scale" in inputs and (scale := editor.tensors[inputs["Attn_scale"]]).dtype is DType.FLOAT and scale.value:
        op, unread = replace(op, attn_scale_value=scale.value), [*unread, "Attn_scale"]
    inputs = {port: name for port, name in inputs.items() if port not in unread}
    for port in LENGTHS:  # narrowing is safe: the conversion saturates, and a length is clamped
        if port in inputs and editor.tensors[inputs[port]].dtype is DType.INT64:
            inputs[port] = editor.copy(node, inputs[port], dtype=DType.INT32)
    for port, name in inputs.items():
        tensor = editor.tensors[name]
        if (dim := _at_rank_4(port, tensor)) != tensor.dim and tensor.role not in ("constant", "scalar"):
            inputs[port] = editor.view(node, Reshape(dim), name)
    *_, queries, keys = op.extents({port: editor.tensors[name].dim for port, name in inputs.items()}).scores
    editor.add(replace(node, op=_without_idle_bounds(op, queries, keys), inputs=inputs, outputs=outputs))


@rules.narrowed.register
def _narrowed(op: Sdpa, node: Node, graph: Graph, box: Box) -> rules.Narrowed | None:
    """Some of the queries. Under a mask along the diagonal they must be the last ones, which it then runs through."""
    dims = graph.dims_at(node)
    if not node.inputs.keys() <= {"Q", "K", "V", "Bias"}:
        return None
    queries, keys, taken = dims["Q"][2], dims["K"][2], box[2]
    if op.has_diagonal:
        if not (op.is_bottom_right or queries == keys):
            return None
        taken = Taken.of(taken.first, queries)
        op = _without_idle_bounds(replace(op, diagonal_alignment="BOTTOM_RIGHT"), taken.length, keys)
    rows = (all_of(1), all_of(1), taken, all_of(1))
    boxes = {port: whole(dims[port]) for port in "KV"} | {"Q": whole_along(rows, dims["Q"], (0, 1, 3))}
    if "Bias" in dims:
        boxes["Bias"] = of_operand(whole_along(rows, dims["Bias"], (0, 1, 3)), dims["Bias"])
    return rules.Narrowed(op, whole_along(rows, dims["O"], (0, 1, 3)), boxes)


@rules.repackings.register
def _repack(op: Attention, node: Node, region: Graph) -> Iterator[Editor]:
    """Copies tensors into the layouts and types that the fast engines need; or has cuDNN write a draft."""
    tensors, editor = _tensors(node, region), Editor(region)
    if isinstance(op, Draft | Mend | DraftInputs) or node.compute is DType.DOUBLE:
        return
    narrow = op.weight_type(tensors)
    if not narrow or any(tensors[port].dim[3] * narrow.size % 16 for port in "QV"):
        return

    def packed(port: str) -> Shape:
        return packed_strides(tensors[port].dim)

    copies = [port for port in _ROW_INPUTS if port in node.inputs and not has_dense_rows(tensors[port])]
    is_packed = op.extents(region.dims_at(node)).queries.is_packed
    if "Stats" in node.inputs and not (is_packed or region.band or is_row_major(tensors["Stats"])):
        copies.append("Stats")
    scattered = [port for port in _ROW_OUTPUTS if port in node.outputs and not has_dense_rows(tensors[port])]
    if copies:
        editor.keep(node, {port: editor.copy(node, node.inputs[port], stride=packed(port)) for port in copies})
    elif why_not_cudnn(op, tensors):
        return
    elif needs_draft(op, tensors):
        for layout in layouts(op, tensors):
            drafting = Editor(region)
            add_draft(op, node, tensors, layout, drafting)
            yield drafting
    elif scattered and all(tensors[port].dtype is narrow for port in scattered):
        staged = {port: editor.tensor_like(node.outputs[port], stride=packed(port)) for port in scattered}
        editor.keep(node, outputs=staged)
        for port, name in staged.items():
            editor.pointwise(node, "IDENTITY", node.outputs[port], name)
    if editor.nodes:
        yield editor
