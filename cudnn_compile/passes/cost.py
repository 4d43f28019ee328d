"""The least time that a graph can take."""

from cudnn_compile.devices import Device
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Node, Tensor
from cudnn_compile.ops.base import connected_inputs
from cudnn_compile.ops.indexing import Update
from cudnn_compile.passes.rules import multiplications, share_read
from cudnn_compile.passes.updates import in_place_updates

LAUNCH_US = 2.0  # what even an empty kernel takes
_PRODUCTS_PER_FLOAT = 6  # the 16-bit products that give a FLOAT one its full precision


def _share_moved(tensor: Tensor, graph: Graph) -> float:
    readers = graph.consumers[tensor.name] if tensor.role == "input" else ()
    uses = ((node, port) for node in readers for port, name in node.inputs.items() if name == tensor.name)
    return max((share_read(node.op, node, graph, port) for node, port in uses), default=1.0)


def _shares_updated(graph: Graph) -> dict[str, float]:
    """An update in place moves only the elements that it picks, and those that other nodes read."""
    shares = {}
    for node, old, new, readers in in_place_updates(graph):
        assert isinstance(node.op, Update)
        dims = graph.dims_at(node)
        shares[new] = node.op.share_picked(dims["Y"], dims["INDEX"])
        read = [share_read(reader.op, reader, graph, port) for reader, port in readers]
        shares[old] = max([shares[new] if node.op.mode == "ADD" else 0.0, *read])
    return shares


def moved_bytes(graph: Graph) -> int:
    graph = graph.typical
    in_memory = graph.having("input", "output")
    shares = {tensor.name: _share_moved(tensor, graph) for tensor in in_memory} | _shares_updated(graph)
    return sum(t.dtype.bytes_of(round(min(t.size, t.span) * shares[t.name])) for t in in_memory)


def _matrix_seconds(node: Node, graph: Graph, device: Device) -> float:
    operands = (name for port, name in connected_inputs(node) if not port.optional and port.default_type != "compute")
    factors = (graph.tensors[name].dtype for name in operands)
    widest = max(factors, key=lambda dtype: dtype.size)
    rate = device.flops(2) / 2 if widest is DType.FLOAT and graph.allows_tf32(node) else device.flops(widest.size)
    if widest is DType.FLOAT and node.compute is DType.FLOAT and "wgmma" in device.features:
        rate = max(rate, device.flops(2) / _PRODUCTS_PER_FLOAT)
    return 2 * multiplications(node.op, node, graph) / rate


def floor_us(graph: Graph, device: Device) -> float:
    """Every input and output moved once, or the matrix work at the device's rate, whichever takes longer."""
    graph = graph.typical
    matrix = sum(_matrix_seconds(node, graph, device) for node in graph.contractions)
    return 1e6 * max(moved_bytes(graph) / device.bytes_per_second, matrix)


def expected_us(region: Graph, device: Device, slowdown: float) -> float:
    """The time of a step that is `slowdown` times as slow as the device allows."""
    return slowdown * (floor_us(region, device) + LAUNCH_US)
