"""SCAN, UNPACK_INT4, and the pointwise modes that take only integers."""

from cudnn_compile.dtypes import DType
from cudnn_compile.ops.modes import FLOAT_MODES, MODES
from cudnn_compile.ops.scan import Scan
from tests.random_graphs.builder import FLOATS, FP8, SIXTEEN_BITS, Builder
from tests.random_graphs.graphs import pointwise, reduction
from tests.random_graphs.layers import transpose

_INTEGERS = [DType.INT32, DType.INT64, DType.INT8, DType.UINT8]


def scan(b, x):
    modes = ["ADD", "ADD", "MIN", "MAX", *["MUL"] * (x not in b.results)]
    wide = [each for each in FLOATS if each not in FP8]
    y = b.result(x.dim, b.any_type(b.intermediate, wide) if x.dtype.is_float else DType.INT64, x)
    b.node("SCAN", {"X": x}, {"Y": y}, mode=b.rng.choice(modes), axis=b.rng.randrange(-len(x.dim), len(x.dim)))
    return y


def on_bits(b, x, dtype=None):
    mode = b.rng.choice(sorted(MODES.keys() - FLOAT_MODES.keys()))
    other = (
        b._declare("c", (1,), DType.INT32, value=7)
        if mode == "WRAPPING_POW"
        else b.input(b.broadcastable(x.dim), b.rng.choice(_INTEGERS))
    )
    y = b.result(x.dim, dtype or b.rng.choice(_INTEGERS), x, other)
    b.node("POINTWISE", {"IN_0": x, "IN_1": other}, {"OUT_0": y}, mode=mode)
    return y


def unpack(b, x):
    x = on_bits(b, x, DType.UINT8) if b.chance(0.5) else b.input(x.dim, DType.UINT8)
    values = b._declare("t", (*x.dim[:-1], 2 * x.dim[-1]), DType.INT4)
    b.node("UNPACK_INT4", {"X": x}, {"Y": values})
    y = b.result(values.dim, DType.INT32, values)
    b.node("POINTWISE", {"IN_0": values, "IN_1": b.input(y.dim, DType.INT32)}, {"OUT_0": y}, mode="ADD")
    return y


def start(rng):
    core, wild = rng.choice([scan, scan, on_bits, unpack]), rng.random() < 0.6
    io = rng.choice([*SIXTEEN_BITS, DType.FLOAT, DType.DOUBLE, DType.INT32]) if core is scan else DType.INT32
    b = Builder(rng, io, wild)
    dim = b.shape(rng.randint(1, 4), 5000) if wild else rng.choice([(2, 9000), (40, 700), (3, 50, 64), (1, 6)])
    if core is scan:
        before = rng.choices([pointwise, transpose], k=rng.choice([0, 0, 1]))
        return b, b.input(dim, io), [*before, scan, *rng.choices([pointwise, reduction], k=rng.choice([0, 1]))]
    return b, b.input(dim, rng.choice(_INTEGERS)), [core, *[on_bits] * rng.choice([0, 1])]


def draw(graph, tensor, rng):
    """Long products stay near 1."""
    ops = [node.op for node in graph.consumers[tensor.name]]
    is_multiplied = any(isinstance(op, Scan) and op.mode == "MUL" for op in ops)
    return rng.uniform(0.97, 1.03, tensor.dim) if is_multiplied and tensor.dtype.is_float else None
