"""Moving a view of a node's result onto one of its operands, which is in memory anyway, so that its readers fuse."""

from dataclasses import replace
from itertools import pairwise

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Node, Shape, packed_strides
from cudnn_compile.ops.experts import GroupedMatmul
from cudnn_compile.ops.indexing import Gather
from cudnn_compile.ops.views import Reshape, Slice
from cudnn_compile.passes.editing import Editor
from cudnn_compile.passes.siblings import MOST_SIDES


def _index_dim(gather: Node, dim: Shape, graph: Graph) -> Shape | None:
    """The dims of an index with which the node would give these, if a reshape to them changes only the index's axes."""
    if not isinstance(gather.op, Gather) or gather.op.batch_dims:
        return None
    x, axis = graph.tensors[gather.inputs["X"]].dim, gather.op.axis
    index = dim[axis : len(dim) - len(x[axis + 1 :])]
    is_in_memory = graph.tensors[gather.inputs["INDEX"]].role not in ("constant", "scalar")
    return index if index and is_in_memory and gather.op.picked_dim(x, index) == dim else None


def _is_read_in_sides(product: Node, graph: Graph) -> bool:
    """Whether the result of a grouped product is read only as equal ranges of columns, as a gate and its value are."""
    if not isinstance(product.op, GroupedMatmul) or any(port.endswith("_scale") for port in product.inputs):
        return False
    result, b = graph.tensors[product.outputs["C"]], graph.tensors[product.inputs["B"]]
    readers = graph.consumers[result.name]
    ranges = sorted(each.op.slices[-1] for each in readers if isinstance(each.op, Slice))
    are_columns = len(ranges) == len(readers) and all(
        each.op == Slice.along(result.dim, len(result.dim) - 1, *each.op.slices[-1])
        for each in readers
        if isinstance(each.op, Slice)
    )
    are_apart = all(first[1] <= second[0] for first, second in pairwise(ranges))
    are_equal = 1 < len(ranges) <= MOST_SIDES and len({stop - start for start, stop in ranges}) == 1
    return are_columns and are_apart and are_equal and b.dtype.size <= 2 and b.dtype is not DType.INT4


def views_onto_operands(graph: Graph) -> Graph:
    """A reshaped GATHER takes a reshaped index, and a grouped product becomes siblings. It leaves dead nodes behind."""
    editor = Editor(graph)
    for node in graph.nodes:
        name = node.inputs["X"] if isinstance(node.op, Reshape | Slice) else ""
        source = graph.producers.get(name)
        if source is None or graph.tensors[name].role != "virtual":
            editor.add(node)
            continue
        (port, *_), result = source.outputs, graph.tensors[node.outputs["Y"]]
        is_only_reader = len(graph.consumers[name]) == 1
        if isinstance(node.op, Reshape) and is_only_reader and (dim := _index_dim(source, result.dim, graph)):
            operand = {"INDEX": editor.view(node, Reshape(dim), source.inputs["INDEX"])}
        elif isinstance(node.op, Slice) and _is_read_in_sides(source, graph):
            b = graph.tensors[source.inputs["B"]]
            operand = {"B": editor.view(node, Slice.along(b.dim, len(b.dim) - 1, *node.op.slices[-1]), b.name)}
            if result.role == "virtual":
                editor.tensors[result.name] = replace(result, stride=packed_strides(result.dim))
        else:
            editor.add(node)
            continue
        editor.keep(source, operand, {port: result.name})
    return editor.result()
