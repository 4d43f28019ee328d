"""The kernels that make a grouped product's routes: MOE_ROUTE's, and the one that makes given routes safe for cuDNN."""

from collections.abc import Iterator

from cudnn_compile.backends.generated.codegen.index import variable
from cudnn_compile.backends.generated.codegen.source import KernelSource
from cudnn_compile.backends.generated.experts import routes
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.devices import Device
from cudnn_compile.ir import Graph, Tensor
from cudnn_compile.ops.experts import MoeRoute, ValidRoutes
from cudnn_compile.rounding import ceil_div
from cudnn_compile.sizes import most, typical

_THREADS = 256


def _store(source: KernelSource, tensor: Tensor, number: str, value: str) -> str:
    return f"*({source.address(routes.element(tensor, variable(number, tensor.size)), written=True)}) = {value};"


def _ports(region: Graph) -> dict[str, Tensor]:
    (node,) = region.nodes
    connected = {port: region.tensors[name] for port, name in (*node.inputs.items(), *node.outputs.items())}
    return {port: tensor for port, tensor in connected.items() if tensor.role != "virtual"}


@family("route", slowdown=2, standalone=(MoeRoute,), reads_sizes=True)
@family("plain", slowdown=3, standalone=(MoeRoute,), reads_sizes=True)
def _route(region: Graph, device: Device) -> Iterator[Generated]:
    source, ports, op = KernelSource(), _ports(region), region.nodes[0].op
    assert isinstance(op, MoeRoute)
    choices = ports["Experts"]
    warps = min(32, ceil_div(most(choices.size), 128))
    values = {"TokenIndex": "number / TOP_K", "TokenKs": "number % TOP_K"}
    offsets = ports.get("FirstTokenOffset")
    launch = source.launch(
        "experts/route",
        grid=op.experts,
        block=32 * warps,
        choices=choices.size,
        top_k=choices.dim[-1],
        at_once=min(16, ceil_div(typical(choices.size), 32 * warps)),
        chosen=routes.clamped(source, choices, "number", op.experts),
        store_offset=_store(source, offsets, "expert", "first_row") if offsets else "",
        store_row=" ".join(
            _store(source, ports[port], "row", value) for port, value in values.items() if port in ports
        ),
    )
    yield Generated("", (launch,))


@family("route", slowdown=1, standalone=(ValidRoutes,), reads_sizes=True)
@family("plain", slowdown=3, standalone=(ValidRoutes,), reads_sizes=True)
def _valid_routes(region: Graph, device: Device) -> Iterator[Generated]:
    source, ports, op = KernelSource(), _ports(region), region.nodes[0].op
    assert isinstance(op, ValidRoutes)
    stores = [
        _store(source, ports[f"Valid{port}"], "row", routes.clamped(source, ports[port], "row", count))
        for port, count in (("TokenIndex", op.tokens), ("TokenKs", op.top_k))
        if port in ports
    ]
    launch = source.launch(
        "experts/valid_routes",
        grid=ceil_div(op.rows, _THREADS) if stores else 1,
        block=_THREADS,
        rows=op.rows,
        store_indices=" ".join(stores),
        groups=routes.groups(source, ports["Offsets"], op.rows),
        group_count=ports["Offsets"].size,
        store_offset=_store(source, ports["ValidOffsets"], "rows.group", "rows.first"),
    )
    yield Generated("", (launch,))
