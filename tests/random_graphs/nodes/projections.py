"""Products that are read through views: split into heads, rotated, gated, and written to caches."""

from math import prod

from cudnn_compile.dtypes import DType
from tests.random_graphs.builder import SIXTEEN_BITS, Builder
from tests.random_graphs.graphs import pointwise

MOST_NODES = 70


def view(b, tag, x, shape, **attributes):
    y = b.result(shape, x.dtype, x)
    b.node(tag, {"X": x}, {"Y": y}, **attributes)
    return y


def reshape(b, x, dim):
    return view(b, "RESHAPE", x, dim, dim=list(dim))


def sliced(b, x, axis, start, stop, step=1):
    ranges = [(start, stop, step) if i == axis % len(x.dim) else (0, size, 1) for i, size in enumerate(x.dim)]
    dim = [len(range(*each)) for each in ranges]
    slices, steps = [list(each[:2]) for each in ranges], [each[2] for each in ranges]
    return view(b, "SLICE", x, dim, slices=slices, slice_strides=steps)


def join(b, *parts, axis=-1):
    dim = list(parts[0].dim)
    dim[axis] = sum(part.dim[axis] for part in parts)
    y = b.result(dim, parts[0].dtype, *parts)
    b.node("CONCATENATE", {str(i): part for i, part in enumerate(parts)}, {"Y": y}, axis=axis)
    return y


def apply(b, mode, *operands):
    y = b.result(operands[0].dim, b.io, *operands)
    b.node("POINTWISE", {f"IN_{i}": operand for i, operand in enumerate(operands)}, {"OUT_0": y}, mode=mode)
    return y


def linear(b, x, columns, layout):
    weight = b.input((x.dim[-1], columns), b.io, layout)
    y = b.result((*x.dim[:-1], columns), b.io, x)
    b.node("MATMUL", {"A": x, "B": weight}, {"C": y})
    return apply(b, "ADD", y, b.input((columns,))) if b.chance(0.3) else y


def _heads(b, x, batch, size):
    tokens, count = prod(x.dim[:-1]) // batch, x.dim[-1] // size
    by_token = reshape(b, x, (batch, tokens, count, size))
    return view(b, "TRANSPOSE", by_token, (batch, count, tokens, size), permutation=[0, 2, 1, 3])


def halves(b, x):
    size = x.dim[-1]
    return sliced(b, x, -1, 0, size // 2), sliced(b, x, -1, size // 2, size)


def _rope(b, x):
    angles = b.input((x.dim[2], 1, 1, x.dim[3] // 2), DType.FLOAT)
    y = b.result(x.dim, b.io, x)
    turned = x.dim[3] if b.chance(0.8) else x.dim[3] // 2
    angles = angles if turned == x.dim[3] else sliced(b, angles, -1, 0, turned // 2)
    b.node("ROPE", {"INPUT": x, "FREQS": angles}, {"OUTPUT": y}, rope_dim=turned)
    return y


def _spelled_out(b, x):
    low, high = halves(b, x)
    turned, cos, sin = join(b, apply(b, "NEG", high), low), b.input(x.dim[2:]), b.input(x.dim[2:])
    return apply(b, "ADD", apply(b, "MUL", x, cos), apply(b, "MUL", turned, sin))


def _interleaved(b, x):
    even, odd = (sliced(b, x, -1, start, x.dim[-1], 2) for start in (0, 1))
    return join(b, apply(b, "SUB", even, odd), apply(b, "MUL", odd, even))


def _cached(b, x):
    batch, heads, tokens, size = x.dim
    batch_dims = b.rng.randint(0, 1)
    cache = b.input((batch, heads, tokens + 3, size), b.io)
    index = b.input((batch, tokens)[1 - batch_dims :], DType.INT32)
    y = b.result(cache.dim, b.io, x)
    b.node("SCATTER", {"X": cache, "INDEX": index, "UPDATES": x}, {"Y": y}, axis=2, batch_dims=batch_dims)
    return y


def attention_inputs(b, x, batch, layout):
    size = b.rng.choice([4, 12, 16, 64] if b.wild else [32, 64, 128])
    counts = [b.rng.randint(1, 4), *[b.rng.randint(1, 3)] * 2]
    if b.chance(0.5):
        parts = [_heads(b, linear(b, x, count * size, layout), batch, size) for count in counts]
    else:
        joined = _heads(b, linear(b, x, sum(counts) * size, layout), batch, size)
        parts = [sliced(b, joined, 1, sum(counts[:i]), sum(counts[: i + 1])) for i in range(3)]
    rotate = b.rng.choice([_rope, _rope, _spelled_out, _spelled_out, _interleaved, lambda b, x: x])
    results = [rotate(b, parts[0]), rotate(b, parts[1]), parts[2]]
    return [_cached(b, each) for each in results[1:]][-1] if b.chance(0.7) else results[0]


def gated(b, x, batch, layout):
    gate, value = halves(b, linear(b, x, 2 * b.rng.choice([3, 20, 64] if b.wild else [64, 136]), layout))
    return apply(b, "MUL", apply(b, "SWISH_FWD", gate), value)


def scaled_heads(b, x, batch, layout):
    heads = _heads(b, linear(b, x, 48, layout), batch, 16)
    return apply(b, "MUL", heads, b.input(b.broadcastable(heads.dim)))


def _hide_most(b, x):
    """Among so many results, one would nearly always become a further output, and keep the product from fusing."""
    read = {name for node in b.nodes for name in node["inputs"].values()}
    b.results = [value for value in b.results if value.name not in read or b.chance(0.1)]
    return x


def start(rng):
    b = Builder(rng, rng.choice(SIXTEEN_BITS), wild=rng.random() < 0.4)
    batch, tokens, k = rng.choice([1, 1, 3]), rng.choice([1, 1, 5, 70]), rng.choice([24, 64, 128])
    x = b.input((batch, tokens, k) if b.chance(0.7) else (batch * tokens, k), b.io)
    core, layout = rng.choices([attention_inputs, gated, scaled_heads], [4, 1, 1])[0], "column_major"
    stages = [lambda b, x: core(b, x, batch, layout if b.chance(0.85) else None)]
    before = [lambda b, x: apply(b, "TANH_FWD", x)] * b.chance(0.3)
    return b, x, [*before, *stages, *[pointwise] * b.chance(0.2), _hide_most]
