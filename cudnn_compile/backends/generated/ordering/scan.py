"""The candidates for SCAN."""

from collections.abc import Iterator
from math import inf

from cudnn_compile.backends.generated.codegen.index import coordinate_of, variable
from cudnn_compile.backends.generated.codegen.source import Access, KernelSource
from cudnn_compile.backends.generated.codegen.values import literal, register_type
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.devices import Device
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Tensor
from cudnn_compile.ops.scan import Scan
from cudnn_compile.plan.steps import KernelLaunch
from cudnn_compile.rounding import ceil_div, round_up
from cudnn_compile.sizes import most, typical

_THREADS, _HELD = 256, 4
_THREADS_TO_FILL = 1024  # of each multiprocessor
_LEAST_CHUNKS = 4  # of a segment: fewer would not repay the second launch
_MOST_SEGMENTS = 256  # each thread adds up the totals of those before its own
_FUNCTIONS = {"ADD": "wrapping_plus", "MUL": "wrapping_times", "MIN": "minimum", "MAX": "maximum"}


def _nothing(mode: str, ctype: str) -> str:
    """The value that changes no other."""
    if ctype == "i64":
        return {"ADD": "0", "MUL": "1", "MIN": "I64_MAX", "MAX": "I64_MIN"}[mode]
    return literal({"ADD": -0.0, "MUL": 1.0, "MIN": inf, "MAX": -inf}[mode], ctype)


def _scan(region: Graph, device: Device, lanes: int) -> Generated:
    """`lanes` is 1, a warp or a block."""
    (node,) = region.nodes
    op, x, y = node.op, region.tensors[node.inputs["X"]], region.tensors[node.outputs["Y"]]
    assert isinstance(op, Scan)
    length, ctype, chunk = x.dim[op.axis], register_type(node.compute), lanes * _HELD
    rows = x.size // length
    wanted = _THREADS_TO_FILL * device.multiprocessors // (typical(rows) * lanes)
    segments = max(1, min(wanted, most(length) // (chunk * _LEAST_CHUNKS), _MOST_SEGMENTS))
    segment_length = round_up(ceil_div(most(length), segments), chunk)
    segments = ceil_div(length, segment_length)
    totals = Tensor("totals", (rows * segments * 8,), (1,), DType.UINT8, "virtual")
    others = [axis for axis in x.axis_order if axis != op.axis]
    place = [
        variable("position", length) if axis == op.axis else coordinate_of(variable("row", rows), x.dim, others, axis)
        for axis in range(len(x.dim))
    ]

    def launch(finds_totals: bool) -> KernelLaunch:
        source = KernelSource()
        result = f"narrow<{y.dtype.cuda}>(combined(before, own[i]))"
        return source.launch(
            "ordering/scan",
            grid=ceil_div(rows * segments * lanes, _THREADS),
            block=_THREADS,
            sum_type=ctype,
            lanes=lanes,
            held=_HELD,
            rows=rows,
            length=length,
            segments=segments,
            segment_length=segment_length,
            finds_totals=finds_totals,
            combined=f"{_FUNCTIONS[op.mode]}(a, b)",
            nothing=_nothing(op.mode, ctype),
            totals=f"(Sum*){source.parameter(totals, written=finds_totals)}" if segments > 1 else "nullptr",
            element=source.read(Access.at(x, place)),
            store="" if finds_totals else f"*({source.address(Access.at(y, place), written=True)}) = {result};",
        )

    if segments == 1:
        return Generated(f"{lanes} lanes", (launch(False),))
    return Generated(f"{lanes} lanes", (launch(True), launch(False)), (totals,))


@family("plain", slowdown=30, standalone=(Scan,), reads_sizes=True)
def _plain(region: Graph, device: Device) -> Iterator[Generated]:
    yield _scan(region, device, 1)


@family("scan", slowdown=2, standalone=(Scan,), reads_sizes=True)
def _candidates(region: Graph, device: Device) -> Iterator[Generated]:
    """Neighbouring threads read neighbouring elements: of one row if that is the innermost axis, and else of many."""
    (node,) = region.nodes
    assert isinstance(node.op, Scan)
    x = region.tensors[node.inputs["X"]]
    length = x.dim[node.op.axis]
    shared = [_THREADS, 32] if length > 4 * 32 * _HELD else [32] if length > 2 * _HELD else []
    for lanes in [*shared, 1] if x.axis_order[-1] == node.op.axis else [1, *shared]:
        yield _scan(region, device, lanes)
