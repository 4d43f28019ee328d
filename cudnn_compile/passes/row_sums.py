"""Sums along the rows of a product that give one value a row, as a loss's do. Its epilogue can start them."""

from cudnn_compile.ir import Graph
from cudnn_compile.ir.regions import last_needed
from cudnn_compile.ops.indexed import Indexed
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.passes.rules import statistic_dim
from cudnn_compile.sizes import varies

SHORTEST_ROW = 1024  # a kernel of their own reads shorter ones about as fast as it would their partial sums


def ends_in_row_sums(region: Graph) -> bool:
    """Whether the region is one product of tensors in memory with such sums, which no large result needs."""
    node, sums = region.contraction, [each for each in region.nodes if each.op.pattern == "rows"]
    if not (sums and node and isinstance(node.op, Matmul) and len(region.contractions) == 1):
        return False
    has_lookups = any(isinstance(each.op, Indexed) for each in region.nodes)
    *rows, columns = dim = region.tensors[node.outputs["C"]].dim
    if has_lookups or region.producers.keys() & node.inputs.values() or varies(columns) or columns < SHORTEST_ROW:
        return False
    per_row, last_sum = (*rows, 1), last_needed(region, "rows")
    are_along_rows = all(
        region.dims_at(each).get("X") == dim and statistic_dim(each.op, each, region) == per_row for each in sums
    )
    outputs = region.having("output")
    return are_along_rows and all(t.dim == (dim if last_sum[t.name] < 0 else per_row) for t in outputs)
