"""Moving a view of a node's result onto its operands, which are in memory anyway, so that its readers fuse."""

from dataclasses import replace
from itertools import pairwise

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Node, Shape, packed_strides
from cudnn_compile.ops.experts import GroupedMatmul
from cudnn_compile.ops.indexing import Gather
from cudnn_compile.ops.matmul import BlockScaledMatmul
from cudnn_compile.ops.rng import Rng
from cudnn_compile.ops.views import Reshape, Slice, View
from cudnn_compile.passes.editing import Editor
from cudnn_compile.passes.siblings import MOST_SIDES

_MOST_SCALED_ROWS = 32  # only `stream` runs siblings that have scales


def _reshaped_index(gather: Node, dim: Shape, graph: Graph) -> dict[str, View]:
    """The view of INDEX with which the node gives these dims, if a reshape to them changes only the index's axes."""
    if not isinstance(gather.op, Gather) or gather.op.batch_dims or len(graph.consumers[gather.outputs["Y"]]) > 1:
        return {}
    x, axis = graph.tensors[gather.inputs["X"]].dim, gather.op.axis
    index = dim[axis : len(dim) - len(x[axis + 1 :])]
    is_in_memory = graph.tensors[gather.inputs["INDEX"]].role not in ("constant", "scalar")
    return {"INDEX": Reshape(index)} if index and is_in_memory and gather.op.picked_dim(x, index) == dim else {}


def _sides(name: str, graph: Graph) -> list[tuple[int, int]]:
    """The equal ranges of columns that a tensor is read as, as a gate and its value are; or none."""
    dim, readers = graph.tensors[name].dim, graph.consumers[name]
    slices = [reader.op for reader in readers if isinstance(reader.op, Slice)]
    ranges = sorted(each.slices[-1] for each in slices if each == Slice.along(dim, len(dim) - 1, *each.slices[-1]))
    are_apart = all(first[1] <= second[0] for first, second in pairwise(ranges))
    are_equal = len({stop - start for start, stop in ranges}) == 1
    return ranges if 1 < len(ranges) == len(readers) <= MOST_SIDES and are_apart and are_equal else []


def _sliced_weights(product: Node, start: int, stop: int, graph: Graph) -> dict[str, View]:
    """By port, the views with which a product gives these columns, if its sides can be siblings.

    A product without groups or scales is left whole: it becomes a projection, which cuDNN can still run as one.
    """
    op = product.op
    if not isinstance(op, GroupedMatmul | BlockScaledMatmul) or not (sides := _sides(product.outputs["C"], graph)):
        return {}
    b, result = graph.tensors[product.inputs["B"]], graph.tensors[product.outputs["C"]]
    has_scales = any(port.endswith("_scale") for port in product.inputs)
    splits_bytes = b.dtype is DType.INT4 and b.stride[-2] != 1
    if b.dtype.size > 2 or splits_bytes or (has_scales and result.size > _MOST_SCALED_ROWS * result.dim[-1]):
        return {}
    views: dict[str, View] = {"B": Slice.along(b.dim, len(b.dim) - 1, start, stop)}
    block, axis = op.b_blocks[-1] if "B_scale" in product.inputs else (1, None)
    if axis is not None:
        if any(end % block for side in sides for end in side):
            return {}
        dim = graph.tensors[product.inputs["B_scale"]].dim
        views["B_scale"] = Slice.along(dim, axis % len(dim), start // block, stop // block)
        if "B_offset" in product.inputs:
            views["B_offset"] = views["B_scale"]
    return views


def _operand_views(node: Node, graph: Graph) -> dict[str, View]:
    source = graph.producers.get(node.inputs["X"]) if isinstance(node.op, Reshape | Slice) else None
    if source is None or graph.tensors[node.inputs["X"]].role != "virtual":
        return {}
    if isinstance(node.op, Slice):
        return _sliced_weights(source, *node.op.slices[-1], graph)
    return _reshaped_index(source, graph.tensors[node.outputs["Y"]].dim, graph)


def views_onto_operands(graph: Graph) -> Graph:
    """A reshaped GATHER takes a reshaped index, and a sliced product becomes siblings. It leaves dead nodes behind."""
    editor = Editor(graph)
    for node in graph.nodes:
        if not (views := _operand_views(node, graph)):
            editor.add(node)
            continue
        source, result = graph.producers[node.inputs["X"]], graph.tensors[node.outputs["Y"]]
        if result.role == "virtual" and isinstance(node.op, Slice):
            editor.tensors[result.name] = replace(result, stride=packed_strides(result.dim))
        operands = {port: editor.view(node, view, source.inputs[port]) for port, view in views.items()}
        editor.keep(source, operands, dict.fromkeys(source.outputs, result.name))
    return editor.result()


def reshape_random_numbers(graph: Graph) -> Graph:
    """An RNG that is only read reshaped draws the same numbers in that shape, and so fuses with its readers.

    Its old result, which may be an output as a dropout's mask is, becomes a view behind those readers.
    """
    editor, reshapes = Editor(graph), dict[int, Node]()
    for node in graph.nodes:
        readers = graph.consumers[node.outputs["Y"]] if isinstance(node.op, Rng) else ()
        if len(readers) == 1 and isinstance(readers[0].op, Reshape):
            reshapes[id(readers[0])] = readers[0]
            editor.keep(node, outputs=readers[0].outputs)
        elif id(node) not in reshapes:
            editor.add(node)
    for reshape in reshapes.values():
        drawn = graph.tensors[reshape.inputs["X"]]
        editor.view(reshape, Reshape(drawn.dim), reshape.outputs["Y"], drawn.name)
    return editor.result() if reshapes else graph
