"""The rewrites that every graph gets."""

from dataclasses import replace

from cudnn_compile.ir import Graph, Node
from cudnn_compile.ir.regions import ancestors
from cudnn_compile.ops.base import connected_inputs
from cudnn_compile.ops.pointwise import Pointwise
from cudnn_compile.ops.precision import precision_of, with_fixed_values
from cudnn_compile.passes.broadcasts import shrink_broadcasts
from cudnn_compile.passes.early_operands import compute_operands_early
from cudnn_compile.passes.editing import Editor
from cudnn_compile.passes.exponentials import sum_exponentials_at_once
from cudnn_compile.passes.filter_scales import fold_filter_scales
from cudnn_compile.passes.int4 import widen_int4
from cudnn_compile.passes.layouts import choose_layouts
from cudnn_compile.passes.narrowing import narrow
from cudnn_compile.passes.operand_views import reshape_random_numbers, views_onto_operands
from cudnn_compile.passes.pitches import pad_operands
from cudnn_compile.passes.projections import copy_leaving_views
from cudnn_compile.passes.rules import expand
from cudnn_compile.passes.scales import fold_scales
from cudnn_compile.passes.shuffles import gather_shuffled_rows
from cudnn_compile.passes.sliced_norms import spell_out_sliced_norms
from cudnn_compile.passes.view_chains import nest_concatenations, shorten_chains
from cudnn_compile.passes.view_motion import hoist_views, sink_views
from cudnn_compile.passes.zero_padding import concatenate_padded_terms, fold_into_convolutions
from cudnn_compile.sizes import band_of

# Each of the motions leaves new chains of views behind, and may bring a view up to a product or a GATHER.
_VIEW_PASSES = (
    shorten_chains,
    narrow,
    gather_shuffled_rows,
    views_onto_operands,
    sink_views,
    shorten_chains,
    hoist_views,
    shorten_chains,
    views_onto_operands,
    reshape_random_numbers,
    nest_concatenations,
    spell_out_sliced_norms,
)


def simplify(graph: Graph) -> Graph:
    graph = _store_varying_constants(_drop_dead(graph))
    precision = precision_of(graph)
    graph = fold_scales(_expand(with_fixed_values(graph, precision)), precision.rounded)
    graph = fold_filter_scales(graph, precision.fixed)
    graph = concatenate_padded_terms(fold_into_convolutions(graph))
    graph = _merge_duplicates(_drop_dead(graph))
    if any(node.op.pattern == "view" for node in graph.nodes):
        for motion in _VIEW_PASSES:
            if (moved := motion(graph)) is not graph:
                graph = _merge_duplicates(_drop_dead(moved))
    graph = _merge_duplicates(_drop_dead(sum_exponentials_at_once(shrink_broadcasts(graph))))
    graph = copy_leaving_views(_mark_full_precision(widen_int4(compute_operands_early(graph))))
    return pad_operands(choose_layouts(graph))


def _store_varying_constants(graph: Graph) -> Graph:
    """Only POINTWISE nodes go on reading a constant that varies. The passes of other ops would take it for a number."""
    varying = {tensor.name for tensor in graph.having("constant") if band_of(tensor.value)}
    if not varying:
        return graph
    editor = Editor(graph)
    for node in graph.nodes:
        ports = (port for port, name in node.inputs.items() if name in varying and not isinstance(node.op, Pointwise))
        editor.keep(node, {port: editor.copy(node, node.inputs[port]) for port in ports})
    return editor.result()


def _mark_full_precision(graph: Graph) -> Graph:
    """Marks the contractions that reach an output in 32 bits or more, where tensor cores' truncation would show."""
    reaches_output, nodes = {tensor.name for tensor in graph.having("output")}, []
    for node in reversed(graph.nodes):
        results = (graph.tensors[name].dtype for name in node.outputs.values() if name in reaches_output)
        is_exposed = any(dtype.is_float and dtype.size >= 4 for dtype in results)
        if is_exposed:
            reaches_output.update(node.inputs.values())
        nodes.append(replace(node, needs_full_precision=is_exposed and node.op.pattern == "contraction"))
    return replace(graph, nodes=tuple(reversed(nodes)))


def _drop_dead(graph: Graph) -> Graph:
    live = {id(node) for node in ancestors((t.name for t in graph.having("output")), graph.producers)}
    return replace(graph, nodes=tuple(node for node in graph.nodes if id(node) in live))


def _merge_duplicates(graph: Graph) -> Graph:
    """Common-subexpression elimination: drops a node that repeats an earlier one, unless it writes an output."""
    editor = Editor(graph)
    constants: dict[str, str] = {}
    same = {t.name: constants.setdefault(repr((t.value, t.dtype, t.dim)), t.name) for t in graph.having("constant")}
    seen: dict[str, Node] = {}
    for node in graph.nodes:
        inputs = {port: same.get(name, name) for port, name in node.inputs.items()}
        written = {port: graph.tensors[name] for port, name in sorted(node.outputs.items())}
        results = [(port, tensor.dim, tensor.dtype) for port, tensor in written.items()]
        key = repr((node.op, node.compute, node.rounds_result, sorted(inputs.items()), results))
        first = seen.setdefault(key, node)
        if first is node or any(tensor.role == "output" for tensor in written.values()):
            editor.keep(node, {port: inputs[port] for port, name in node.inputs.items() if name in graph.producers})
        else:
            same.update({name: first.outputs[port] for port, name in node.outputs.items()})
    return editor.result()


def _expand(graph: Graph) -> Graph:
    editor = Editor(graph)
    for node in graph.nodes:
        if node.op.pattern == "contraction":  # it reads its operands from memory
            operands = ((port.name, name) for port, name in connected_inputs(node) if not port.by_value)
            by_value = {p: n for p, n in operands if graph.tensors[n].role in ("constant", "scalar")}
            node = replace(node, inputs={**node.inputs, **{p: editor.copy(node, n) for p, n in by_value.items()}})
        expand(node.op, node, editor)
    return editor.result()
