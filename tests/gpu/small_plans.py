"""Plans with exact results, and a way to hold a stream up, for the tests of streams and threads."""

from functools import cache

from tests.lowering.graphs import graph, matmul, pointwise
from tests.plans import build

SIZE = 64
_SQUARE = [SIZE, SIZE]
_STALL_CYCLES = 400_000_000  # about 0.2 s


@cache
def addition(pools):
    """y = a + b, which may be written over a."""
    region = graph({"a": _SQUARE, "b": _SQUARE, "y": {"alias": "a"}}, pointwise("ADD", "ab"))
    return build(region, pools, engines=["generated"])


@cache
def products(pools, engine="generated"):
    """y = a @ b @ b @ b in HALF: three steps and a workspace."""
    nodes = matmul(result="t"), matmul("t", result="u"), matmul("u")
    tensors = {"a": _SQUARE, "b": _SQUARE, "t": {"data_type": "HALF"}, "u": {"data_type": "HALF"}}
    content = build(graph(tensors, *nodes, io="HALF"), pools, engines=[engine])
    assert engine in {step.kind for step in content.steps}, [step.trials for step in content.steps]
    return content


def filled(torch, value):
    return torch.full(_SQUARE, float(value), device="cuda")


def product_operands(torch):
    """The plan of `products` writes 8 times `a`, which is all ones, to `y`."""
    tensors = {"a": filled(torch, 1), "b": 2 * torch.eye(SIZE, device="cuda"), "y": filled(torch, 0)}
    return {name: tensor.half() for name, tensor in tensors.items()}


def values(array):
    """The distinct values in a PyTorch or CuPy matrix, read on its library's current stream."""
    return {value for row in array.tolist() for value in row}


def stall(torch, handle):
    """Keeps a stream busy for long enough that the host gets ahead. The result tells whether it still is."""
    stream = torch.cuda.ExternalStream(handle) if handle else torch.cuda.default_stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(_STALL_CYCLES)
    event = stream.record_event()
    return lambda: not event.query()
