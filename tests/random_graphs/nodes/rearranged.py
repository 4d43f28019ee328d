"""What the passes rewrite to save a copy: shuffled rows, zero padding, sliced norms and growing concatenations."""

from math import prod

from cudnn_compile.dtypes import DType
from tests.random_graphs import graphs
from tests.random_graphs.builder import FLOATS, SIXTEEN_BITS, Builder
from tests.random_graphs.nodes.projections import apply, halves, join, linear, reshape, sliced, view
from tests.random_graphs.nodes.rows import rope

MOST_NODES = 40


def _row_norm(b, x):
    row = (*[1] * (len(x.dim) - 1), x.dim[-1])
    inputs = {"X": x, "SCALE": b.input(row, b.any_type(b.io, FLOATS)), "EPSILON": b.scalar(1e-5)}
    if b.chance(0.4):
        inputs["BIAS"] = b.input(row, inputs["SCALE"].dtype)
    y = b.result(x.dim, b.any_type(b.intermediate, FLOATS), x)
    b.node(b.rng.choice(["RMS_NORM", "LAYER_NORM"]), inputs, {"Y": y}, forward_phase="INFERENCE")
    return y


def _transpose(b, x, order):
    return view(b, "TRANSPOSE", x, [x.dim[axis] for axis in order], permutation=list(order))


def _roll(b, x):
    axis = b.rng.randrange(len(x.dim) - 1)
    if x.dim[axis] == 1:
        return x
    cut = b.rng.randrange(1, x.dim[axis])
    return join(b, sliced(b, x, axis, cut, x.dim[axis]), sliced(b, x, axis, 0, cut, b.rng.choice([1, 1, 2])), axis=axis)


def _windows(b, x):
    *outer, columns = x.dim
    factors = [factor for size in outer for factor in ((2, size // 2) if size % 2 == 0 else (size,))][:6]
    factors[-1] *= prod(outer) // prod(factors)
    order = b.rng.sample(range(len(factors)), len(factors))
    shuffled = _transpose(b, reshape(b, x, (*factors, columns)), (*order, len(factors)))
    return reshape(b, shuffled, b.rng.choice([x.dim, (prod(outer), columns)]))


def _shuffled_rows(b):
    x = b.input((b.rng.choice([1, 2, 3]), b.rng.choice([4, 6, 7]), b.rng.choice([4, 10]), b.rng.choice([32, 33, 96])))
    scale = b.input((x.dim[-1],), x.dtype)
    b.tensors[scale.name]["weight"] = True  # without one, only large tensors repay an index
    x = apply(b, "MUL", x, scale)
    x = _row_norm(b, x) if b.chance(0.5) else x
    for shuffle in b.rng.choices([_roll, _windows], k=b.rng.randint(1, 3)):
        x = shuffle(b, x)
    return x


def _sliced_norm(b):
    x = _row_norm(b, b.input((b.rng.choice([1, 2]), b.rng.choice([1, 5]), 3, b.rng.choice([2, 6, 64, 256]))))
    x = _transpose(b, x, (0, 2, 1, 3)) if b.chance(0.6) else x
    if b.chance(0.6):
        return rope(b, x)
    low, high = halves(b, x)
    return apply(b, "MUL", apply(b, "TANH_FWD", low), high)


def _padded(b, x, before, after):
    y = b.result(list(map(sum, zip(before, x.dim, after, strict=True))), x.dtype, x)
    b.node("PAD", {"X": x}, {"Y": y}, pre_padding=before, post_padding=after, value=b.rng.choice([0] * 9 + [1]))
    return y


def _image(b):
    sizes = [b.rng.choice([7, 8, 12]) for _ in range(b.rng.choice([1, 2, 2]))]
    return b.input((b.rng.choice([1, 3]), b.rng.choice([8, 16]), *sizes), layout="channels_last")


def _padded_convolution(b):
    """The gradient for X is cropped, as the gradient of the PAD would do."""
    x = _image(b)
    before, after = ([0, 0, *(b.rng.choice([0, 0, 1, 2]) for _ in x.dim[2:])] for _ in range(2))
    y = graphs.convolution(b, _padded(b, x, before, after))
    if b.nodes[-1]["tag"] != "CONV_DGRAD":
        return y
    if b.chance(0.5):
        return sliced(b, y, 2, before[2], y.dim[2] - after[2])
    return _padded(b, y, [-count for count in before], [-count for count in after])


def _padded_terms(b):
    """Now and then they overlap, or leave a gap."""
    dim, total = b.shape(b.rng.randint(1, 4), 2000), None
    axis, lengths = b.rng.randrange(len(dim)), [b.rng.choice([1, 3, 8]) for _ in range(b.rng.randint(2, 3))]
    for number in b.rng.sample(range(len(lengths)), len(lengths)):
        part = b.input([lengths[number] if each == axis else size for each, size in enumerate(dim)], b.io)
        part = apply(b, "MUL", part, part) if b.chance(0.5) else part
        start = max(0, sum(lengths[:number]) - b.chance(0.1))
        counts = start, sum(lengths) - start - lengths[number]
        term = _padded(b, part, *([count * (each == axis) for each in range(len(dim))] for count in counts))
        total = apply(b, "ADD", total, term) if total else term
    return total


def _convolved(b, x, filters):
    taps = b.rng.choice([1, 3])
    w = b.input((filters, x.dim[1], *[taps] * len(x.dim[2:])), b.io, "channels_last")
    y = b.result((x.dim[0], filters, *x.dim[2:]), b.io, x, w)
    b.node("CONV_FPROP", {"X": x, "W": w}, {"Y": y}, padding=[taps // 2] * len(x.dim[2:]))
    return y


def _dense_block(b):
    features, step = [_convolved(b, _image(b), 8)], b.rng.choice([1, -1])
    for _ in range(b.rng.randint(2, 4)):
        x = join(b, *features[::step], axis=1) if features[1:] else features[0]
        features.append(apply(b, "TANH_FWD", _convolved(b, x, b.rng.choice([8, 8, 3]))))
    return join(b, *features[::step], axis=1)


def _linear(b, rows, columns):
    return linear(b, b.input((rows, 24), b.io), columns, None)


def _late_operand(b):
    y = _convolved(b, _image(b), 16)
    shift = _linear(b, y.dim[0], 16)
    return apply(b, "ADD", y, reshape(b, shift, (*shift.dim, *[1] * len(y.dim[2:]))))


def _reshaped_mask(b):
    x = _linear(b, b.rng.choice([6, 20]), b.rng.choice([7, 64]))
    mask = b.result((2, x.dim[0] // 2, x.dim[1]), DType.BOOLEAN)
    b.node("RNG", {}, {"Y": mask}, distribution="BERNOULLI", bernoulli_probability=0.7, seed=5, dim=list(mask.dim))
    return apply(b, "MUL", x, reshape(b, mask, x.dim))


KINDS = (_shuffled_rows, _sliced_norm, _padded_convolution, _padded_terms, _dense_block, _late_operand, _reshaped_mask)


def start(rng):
    wild = rng.random() < 0.4
    b = Builder(rng, rng.choice([*SIXTEEN_BITS, DType.FLOAT, *[DType.DOUBLE] * wild]), wild)
    x = rng.choices(KINDS, [4, 3, 3, 2, 1, 1, 1])[0](b)
    return b, x, rng.choices([graphs.pointwise, graphs.matmul, graphs.reduction], [4, 1, 1], k=rng.choice([0, 1, 1, 2]))
