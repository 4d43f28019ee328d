"""MOE_ROUTE, MOE_GROUPED_MATMUL and MOE_GROUPED_MATMUL_BWD."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Node, Tensor, packed_strides
from cudnn_compile.ops.experts import (
    GroupedMatmul,
    GroupedWgrad,
    MoeGroupedMatmul,
    MoeGroupedMatmulBackward,
    MoeRoute,
    ValidRoutes,
)
from cudnn_compile.ops.integers import Indices, Integers, Offsets
from cudnn_compile.ops.reduction import Reduction
from cudnn_compile.ops.views import Reshape
from cudnn_compile.passes.composing import Composition
from cudnn_compile.passes.editing import Editor
from cudnn_compile.passes.rules import expand, integers_in_use, multiplications, repackings, share_read, sum_length
from cudnn_compile.sizes import least, typical

_INDEX_PORTS = {"NONE": (), "GATHER": ("TokenIndex",), "SCATTER": ("TokenIndex", "TokenKs")}


def _sizes(node: Node, tensors: Mapping[str, Tensor]) -> tuple[int, int, int]:
    """The rows, the tokens and `top_k` of a grouped product, before or after its expansion, or of its `ValidRoutes`."""
    op = node.op
    if isinstance(op, ValidRoutes):
        return op.rows, op.tokens, op.top_k
    given_rows = tensors[node.inputs.get("A") or node.inputs["Token"]].dim[-2]
    if not isinstance(op, MoeGroupedMatmul):
        return given_rows, given_rows, 0
    rows = tensors[node.inputs["TokenIndex"]].size if op.mode == "GATHER" else given_rows
    return rows, given_rows // (op.top_k or 1), op.top_k


def _come_from_router(routes: dict[str, str], sizes: tuple[int, int, int], graph: Graph) -> bool:
    """Whether one MOE_ROUTE made them all, for these very sizes. They are then valid whatever it was given."""
    router = graph.producers.get(routes["Offsets"])
    if not (router and isinstance(router.op, MoeRoute)):
        return False
    (rows, tokens, top_k), choices = sizes, graph.tensors[router.inputs["Experts"]]
    made = {**router.outputs, "Offsets": router.outputs["FirstTokenOffset"]}
    return (
        all(made.get(port) == name and graph.tensors[name].dtype is DType.INT32 for port, name in routes.items())
        and (choices.size, choices.dim[-1]) == (rows, top_k or choices.dim[-1])
        and least(tokens - choices.size // choices.dim[-1]) >= 0
    )


@expand.register
def _grouped_matmul(op: MoeGroupedMatmul, node: Node, editor: Editor) -> None:
    """COMBINE is SCATTER with the scores in its epilogue, and then a sum. So it needs no atomics."""
    mode, result = "SCATTER" if op.mode == "COMBINE" else op.mode, node.outputs["Output"]
    routes = {"Offsets": node.inputs["FirstTokenOffset"], **{port: node.inputs[port] for port in _INDEX_PORTS[mode]}}
    rows, tokens, _ = sizes = _sizes(node, editor.tensors)
    grouped = GroupedMatmul(mode, op.top_k, has_valid_routes=_come_from_router(routes, sizes, editor.graph))
    multiplying = replace(node, op=grouped, inputs={"A": node.inputs["Token"], "B": node.inputs["Weight"], **routes})
    if op.mode != "COMBINE":
        editor.add(replace(multiplying, outputs={"C": result}))
        return
    nodes, output = Composition(editor, node), editor.tensors[result]
    wide, columns = nodes.working_type if node.compute.is_float else DType.INT64, output.dim[-1]

    def packed(dtype: DType, *dim: int) -> str:
        return editor.tensor_like(result, dim=dim, stride=packed_strides(dim), dtype=dtype)

    products = packed(wide, rows, columns)
    editor.add(replace(multiplying, outputs={"C": products}, rounds_result=False))
    scores = nodes.reshaped(node.inputs["TopKScores"], (rows, 1))
    terms = nodes.apply(
        "MUL", products, scores, into=packed(output.dtype if output.dtype.is_16bit else wide, rows, columns)
    )
    by_token, sums = nodes.reshaped(terms, (tokens, op.top_k, columns)), packed(output.dtype, tokens, 1, columns)
    editor.add(replace(node, op=Reduction("ADD"), inputs={"X": by_token}, outputs={"Y": sums}))
    nodes.view(Reshape(output.dim), sums, result)


@expand.register
def _weight_gradient(op: MoeGroupedMatmulBackward, node: Node, editor: Editor) -> None:
    routes = {"Offsets": node.inputs["FirstTokenOffset"]}
    grouped = GroupedWgrad(_come_from_router(routes, _sizes(node, editor.tensors), editor.graph))
    inputs = {"A": node.inputs["Token"], "B": node.inputs["DOutput"], **routes}
    editor.add(replace(node, op=grouped, inputs=inputs, outputs={"C": node.outputs["DWeight"]}))


@expand.register
def _route(op: MoeRoute, node: Node, editor: Editor) -> None:
    editor.keep(node, {"Experts": editor.in_memory(node, node.inputs["Experts"])})


@repackings.register(GroupedMatmul)
@repackings.register(GroupedWgrad)
def _with_valid_routes(op: GroupedMatmul | GroupedWgrad, node: Node, region: Graph) -> Iterator[Editor]:
    """cuDNN would follow a wrong offset or index out of its tensor, and `hopper`'s gradient needs rising offsets."""
    if op.has_valid_routes or any(port.endswith("_scale") for port in node.inputs):
        return
    editor = Editor(region)
    given = {port.name: node.inputs[port.name] for port in ValidRoutes.input_ports if port.name in node.inputs}
    valid = {
        port: editor.tensor_like(name, dtype=DType.INT32, stride=packed_strides(region.tensors[name].dim))
        for port, name in given.items()
    }
    outputs = {f"Valid{port}": name for port, name in valid.items()}
    editor.add(Node(node.name, ValidRoutes(*_sizes(node, region.tensors)), given, outputs, DType.INT64))
    editor.keep(replace(node, op=replace(op, has_valid_routes=True)), valid)
    yield editor


@integers_in_use.register(MoeGroupedMatmul)
@integers_in_use.register(MoeGroupedMatmulBackward)
@integers_in_use.register(ValidRoutes)
def _routes(
    op: MoeGroupedMatmul | MoeGroupedMatmulBackward | ValidRoutes, node: Node, port: str, graph: Graph
) -> Integers:
    rows, tokens, top_k = _sizes(node, graph.tensors)
    if port == "TokenKs":  # each token comes once in each run, so that the rows fill every place
        return Indices(top_k, in_runs=True)
    if port == "TokenIndex":
        return Indices(tokens, distinct=True, takes_strays=not (top_k or getattr(op, "has_valid_routes", False)))
    return Offsets(rows, takes_empty_parts=True)


@integers_in_use.register
def _choices(op: MoeRoute, node: Node, port: str, graph: Graph) -> Integers:
    return Indices(op.experts, takes_strays=True)


@sum_length.register
def _length(op: MoeGroupedMatmul, node: Node, graph: Graph) -> int:
    dims = graph.dims_at(node)
    return (dims.get("A") or dims["Token"])[-1]


@sum_length.register
def _gradient_length(op: MoeGroupedMatmulBackward, node: Node, graph: Graph) -> int:
    return _sizes(node, graph.tensors)[0]


@multiplications.register
def _gradient_multiplications(op: MoeGroupedMatmulBackward, node: Node, graph: Graph) -> int:
    (result,) = node.outputs.values()
    _, k, n = graph.tensors[result].dim
    return _sizes(node, graph.tensors)[0] * k * n


@share_read.register
def _experts_in_use(op: GroupedMatmul, node: Node, graph: Graph, port: str) -> float:
    """The share of the experts that rows reach if each picks one at random."""
    experts = graph.tensors[node.inputs["B"]].dim[0]
    return 1 - (1 - 1 / experts) ** typical(_sizes(node, graph.tensors)[0]) if port in ("B", "B_scale") else 1.0
