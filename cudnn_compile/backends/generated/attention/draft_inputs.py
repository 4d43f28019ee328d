"""The kernel that prepares the inputs of cuDNN's attention."""

from collections.abc import Iterator

from cudnn_compile.backends.generated.attention.problem import Problem
from cudnn_compile.backends.generated.codegen.index import ZERO, variable
from cudnn_compile.backends.generated.codegen.source import Access, KernelSource
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.gemm.contraction import Contraction
from cudnn_compile.devices import Device
from cudnn_compile.ir import Graph
from cudnn_compile.ops.attention_drafts import DraftInputs, prepared_port, ragged_port
from cudnn_compile.ops.attention_extents import KEY_SIDE, PAGE_TABLES, QUERY_SIDE, side_of
from cudnn_compile.rounding import ceil_div
from cudnn_compile.sizes import most

_THREADS = 256


@family("mend", slowdown=1, contractions=(DraftInputs,), reads_sizes=True)
def _prepare(region: Graph, device: Device) -> Iterator[Generated]:
    problem, source = Problem(Contraction.of(region, device)), KernelSource()
    assert isinstance(problem.op, DraftInputs)
    tensors = problem.tensors
    values = {
        prepared_port("SEQ_LEN_Q"): "query_length",
        prepared_port("SEQ_LEN_KV"): "key_length",
        "Slopes": "alibi_slope(i)",
    }
    for port, (batch_stride, row_stride) in problem.op.ragged:
        rows = "sequence.keys" if side_of(port) is KEY_SIDE else "sequence.queries"
        values[ragged_port(port)] = f"batch * {batch_stride} + first_row({rows}) * {row_stride}"
    for port, table in PAGE_TABLES.items():
        if prepared := tensors.get(prepared_port(table)):
            number, pages = variable("i", prepared.size), prepared.dim[2]
            batch, page, (batches, _, given_pages, _) = number // pages, number % pages, tensors[table].dim
            is_given = batch.within(batches) & page.within(given_pages)
            entry = source.read(Access.at(tensors[table], [batch, ZERO, page, ZERO], is_given))
            values[prepared_port(table)] = f"clamped({entry}, {tensors[port].dim[0] - 1})"
    results = {port: tensors[port] for port in problem.work.node.outputs}
    stores = [
        f"if (i < {tensor.size}) {source.parameter(tensor, written=True)}[i] = {values[port]};"
        for port, tensor in results.items()
    ]
    ragged_sides = {side_of(port) for port, _ in problem.op.ragged}
    launch = source.launch(
        "attention/draft_inputs",
        grid=ceil_div(max(tensor.size for tensor in results.values()), _THREADS),
        block=_THREADS,
        common=problem.common,
        accessors=problem.accessors(source, ()),
        most_batches=most(problem.extents.batches),
        has_ragged_queries=QUERY_SIDE in ragged_sides,
        has_ragged_keys=KEY_SIDE in ragged_sides,
        stores="\n".join(stores),
    )
    yield Generated("inputs", (launch,))
