"""SDPA."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from math import inf, sqrt

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Node, packed_strides
from cudnn_compile.ops.attention import LENGTHS, GuardedSdpa, Sdpa, half_type, has_dense_rows
from cudnn_compile.ops.views import Reshape
from cudnn_compile.passes.editing import Editor
from cudnn_compile.passes.rules import expand, lengths_in_use, multiplications, repackings, softmax_roundoff, sum_length


@sum_length.register
def _length(op: Sdpa, node: Node, graph: Graph) -> int:
    return sum(graph.tensors[node.inputs["K"]].dim[2:])


@multiplications.register
def _multiplications(op: Sdpa, node: Node, graph: Graph) -> int:
    """Counts the unmasked pairs of a query and a key, with every sequence at its full length."""
    q, v = (graph.tensors[node.inputs[port]].dim for port in "QV")
    pairs = q[2] * v[2]
    if op.right_bound is not None:
        shift = v[2] - q[2] if op.is_bottom_right else 0
        first = op.right_bound + 1 + shift  # the keys that the first query sees

        def triangle(side: int) -> int:
            return max(side, 0) * (side + 1) // 2

        pairs -= triangle(v[2] - first) - triangle(v[2] - first - q[2]) - triangle(-first)
    return q[0] * q[1] * pairs * (q[3] + v[3])


@lengths_in_use.register
def _lengths(op: Sdpa, node: Node, port: str, graph: Graph) -> tuple[int, int]:
    """Long enough to time the real work. Guarded attention has no defined result for a query that sees no key."""
    queries, keys = (graph.tensors[node.inputs[each]].dim[2] for each in "QK")
    most = queries if port == "SEQ_LEN_Q" else keys
    least = most - most // 8
    if isinstance(op, GuardedSdpa) and (port == "SEQ_LEN_Q" or op.is_bottom_right):
        least = min(max(least, queries), most)
    return least, most


@softmax_roundoff.register
def _roundoff(op: Sdpa, node: Node, graph: Graph) -> float:
    """The reference rounds its weights as tensor cores need, so most of that error is already expected."""
    tensors = {port: graph.tensors[name] for port, name in node.inputs.items()}
    narrow = half_type(tensors)
    score_error = 4 * sqrt(tensors["Q"].dim[3]) * min(node.compute.roundoff, DType.FLOAT.roundoff)
    return score_error + narrow.roundoff / 16 if narrow else score_error


@expand.register
def _expand(op: Sdpa, node: Node, editor: Editor) -> None:
    """Gives Bias and the lengths rank 4, and makes a constant scale the attribute.

    Drops a mask that hides nothing, and Stats that nothing reads.
    """
    inputs = dict(node.inputs)
    if "Attn_scale" in inputs and (scale := editor.tensors[inputs["Attn_scale"]]).dtype is DType.FLOAT and scale.value:
        op = replace(op, attn_scale_value=scale.value)
        del inputs["Attn_scale"]
    for port in LENGTHS:  # narrowing is safe: the conversion saturates, and a length is clamped
        if port in inputs and editor.tensors[inputs[port]].dtype is DType.INT64:
            inputs[port] = editor.copy(node, inputs[port], dtype=DType.INT32)
    for port in (port for port in ("Bias", *LENGTHS) if port in inputs):
        tensor = editor.tensors[inputs[port]]
        dim = (tensor.size, 1, 1, 1) if port in LENGTHS else (1, 1, 1, *tensor.dim)[-4:]
        if dim != tensor.dim and tensor.role not in ("constant", "scalar"):
            inputs[port] = editor.view(node, Reshape(dim), tensor.name)
    queries, keys = (editor.tensors[inputs[port]].dim[2] for port in "QK")
    if op.right_bound is not None and op.right_bound + 1 >= (queries if op.is_bottom_right else keys):
        op = replace(op, right_bound=None, diagonal_alignment=None)
    stats = node.outputs.get("Stats")
    is_unread = stats and editor.tensors[stats].role == "virtual" and not editor.graph.consumers[stats]
    editor.add(replace(node, op=op, inputs=inputs, outputs={"O": node.outputs["O"]} if is_unread else node.outputs))


@repackings.register
def _repack(op: Sdpa, node: Node, region: Graph) -> Iterator[Editor]:
    """Copies tensors into contiguous rows; or, with sequence lengths, wraps the node as a GuardedSdpa."""
    tensors = {port: region.tensors[name] for port, name in (*node.inputs.items(), *node.outputs.items())}
    if not half_type(tensors) or node.compute is DType.DOUBLE or tensors["Q"].dim[3] % 8 or tensors["V"].dim[3] % 8:
        return
    editor = Editor(region)
    copies = {
        port: editor.copy(node, tensors[port].name, stride=packed_strides(tensors[port].dim))
        for port in "QKV"
        if not has_dense_rows(tensors[port])
    }
    o = tensors["O"]
    if copies:
        editor.keep(node, copies)
    elif LENGTHS.keys() & tensors.keys() and not isinstance(op, GuardedSdpa):
        _guard(op, node, editor)
    elif o.dtype is half_type(tensors) and not has_dense_rows(o):
        staged = editor.tensor_like(o.name, stride=packed_strides(o.dim))
        editor.keep(node, outputs={"O": staged})
        editor.pointwise(node, "IDENTITY", o.name, staged)
    if editor.nodes:
        yield editor


def _guard(op: Sdpa, node: Node, editor: Editor) -> None:
    """Adds the node as a GuardedSdpa, with masks before and after it.

    cuDNN multiplies whatever lies past V's length by 0, and may leave the rows that see no key unwritten.
    """
    q = editor.tensors[node.inputs["Q"]]

    def number(value: int) -> str:
        return editor.constant(value, DType.INT32, q.name)

    def per_batch(mode: str, *operands: str) -> str:
        result = editor.tensor_like(q.name, dim=(q.dim[0], 1, 1, 1), stride=(1, 1, 1, 1), dtype=DType.INT32)
        return editor.pointwise(node, mode, result, *operands)

    def filler(value: float, model: str) -> str:
        return editor.constant(value, DType.FLOAT, model)

    lengths, inputs = [], dict(node.inputs)
    for port, counted in LENGTHS.items():
        most = number(editor.tensors[node.inputs[counted]].dim[2])
        lengths.append(per_batch("MAX", per_batch("MIN", node.inputs.get(port, most), most), number(0)))
        inputs[port] = per_batch("MAX", lengths[-1], number(1))
    queries, keys = lengths
    if "SEQ_LEN_KV" in node.inputs:
        inputs |= {port: editor.masked(node, inputs[port], -2, keys, filler(0, q.name)) for port in "KV"}
    results = {
        port: editor.tensor_like(n, stride=packed_strides(editor.tensors[n].dim)) for port, n in node.outputs.items()
    }
    editor.add(replace(node, op=GuardedSdpa(**asdict(op)), inputs=inputs, outputs=results))
    stop = per_batch("BINARY_SELECT", queries, number(0), keys)
    for port, name in results.items():
        empty = filler(0 if port == "O" else -inf, name)
        if op.right_bound is not None and op.is_bottom_right:
            start = per_batch("SUB", per_batch("SUB", queries, keys), number(op.right_bound))
            name = editor.masked(node, name, -2, start, empty, kept="CMP_GE")
        editor.masked(node, name, -2, stop, empty, node.outputs[port])
