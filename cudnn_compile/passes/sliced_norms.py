"""A norm whose rows are read in equal parts, as a rotary embedding reads the halves of a head.

Spelled out over the parts, it has their shape, and so shares a kernel with their readers.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from cudnn_compile.ir import Graph, Node
from cudnn_compile.ops.indexed import indexed_inputs
from cudnn_compile.ops.norm import Norm
from cudnn_compile.ops.reduction import Reduction
from cudnn_compile.ops.shapes import packed_like
from cudnn_compile.ops.views import Reshape, Slice, Transpose, View
from cudnn_compile.passes.composing import Composition
from cudnn_compile.passes.editing import Editor
from cudnn_compile.passes.whole_rows import moves_whole_rows, normalizes_rows
from cudnn_compile.sizes import varies

_LONGEST_ROW = 1024  # which a warp holds in registers
_PARTS = 2


class _Reading(NamedTuple):
    """The `views` that lead from a norm's result to the `slices` of its rows, which are in order."""

    views: list[View]
    slices: list[Node]


def _reading_of(norm: Node, graph: Graph) -> _Reading | None:
    name, views = norm.outputs["Y"], list[View]()
    while len(readers := graph.consumers[name]) == 1 and isinstance(view := readers[0].op, Reshape | Transpose):
        name = readers[0].outputs["Y"]
        if not moves_whole_rows(readers[0], graph) or graph.tensors[name].role != "virtual":
            return None
        views.append(view)
    dim = graph.tensors[name].dim
    if varies(dim[-1]) or dim[-1] > _LONGEST_ROW or dim[-1] % _PARTS or len(readers) != _PARTS:
        return None
    length = dim[-1] // _PARTS
    wanted = [Slice.along(dim, len(dim) - 1, start, start + length) for start in range(0, dim[-1], length)]
    slices = [reader for each in wanted for reader in readers if reader.op == each]
    parts = [graph.tensors[each.outputs["Y"]] for each in slices]
    users = [user for part in parts for user in graph.consumers[part.name]]
    are_private = all(part.role == "virtual" and part.name not in indexed_inputs(users) for part in parts)
    fuse = all(user.op.pattern == "elementwise" for user in users)
    return _Reading(views, slices) if len({each.op for each in slices}) == _PARTS and are_private and fuse else None


def _mean(nodes: Composition, parts: Sequence[str]) -> str:
    """That of each whole row."""
    editor, terms = nodes.editor, reduce(partial(nodes.apply, "ADD"), parts)
    *rows, length = editor.tensors[terms].dim
    total = editor.tensor_like(terms, dim=(*rows, 1), stride=packed_like(editor.tensors[terms], (*rows, 1)))
    editor.add(replace(nodes.node, op=Reduction("ADD"), inputs={"X": terms}, outputs={"Y": total}, rounds_result=False))
    return nodes.apply("DIV", total, nodes.constant(length * len(parts)))


def _spell_out(norm: Node, reading: _Reading, editor: Editor) -> None:
    assert isinstance(norm.op, Norm)
    nodes, x = Composition(editor, norm), norm.inputs["X"]
    for view in reading.views:
        x = nodes.view(view, x)
    cuts = [each.op for each in reading.slices if isinstance(each.op, Slice)]
    parts = [nodes.view(cut, x) for cut in cuts]
    if norm.op.centred:
        mean = _mean(nodes, parts)
        parts = [nodes.apply("SUB", part, mean) for part in parts]
    variance = _mean(nodes, [nodes.apply("MUL", part, part) for part in parts])
    inverse = nodes.apply("RSQRT", nodes.apply("ADD", variance, norm.inputs["EPSILON"]))

    row = editor.tensors[x].dim[-1:]
    vectors = {
        mode: nodes.reshaped(norm.inputs[port], row)
        for mode, port in (("MUL", "SCALE"), ("ADD", "BIAS"))
        if port in norm.inputs
    }
    for part, cut, reader in zip(parts, cuts, reading.slices, strict=True):
        columns = Slice.along(row, 0, *cut.slices[-1])
        *steps, last = [("MUL", inverse), *((mode, nodes.view(columns, name)) for mode, name in vectors.items())]
        for mode, operand in steps:
            part = nodes.apply(mode, part, operand)
        nodes.apply(last[0], part, last[1], into=reader.outputs["Y"])


def spell_out_sliced_norms(graph: Graph) -> Graph:
    """It leaves dead nodes behind."""
    editor, replaced = Editor(graph), set[int]()
    for node in graph.nodes:
        is_plain = normalizes_rows(node, graph) and node.compute.size <= 4  # DOUBLE centres its rows twice
        if is_plain and (reading := _reading_of(node, graph)):
            _spell_out(node, reading, editor)
            replaced.update(map(id, reading.slices))
        if id(node) not in replaced:
            editor.add(node)
    return editor.result() if replaced else graph
