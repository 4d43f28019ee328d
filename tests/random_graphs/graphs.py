"""Random graphs: a first tensor, then stages that each add a node or a few to the latest result.

Where a function jumps, its operand is precise; where it has a pole or grows fast, its operand is an input, whose
values `inputs.py` chooses, or is first squeezed into a safe range.
"""

import random
from math import prod
from typing import get_args

import numpy as np

from cudnn_compile.dtypes import DType
from cudnn_compile.ops.convolution import ConvDgrad, ConvFprop, ConvWgrad
from cudnn_compile.ops.modes import FLOAT_MODES, MODES
from cudnn_compile.ops.reduction import Mode
from cudnn_compile.ops.shapes import collapsed
from tests.random_graphs.builder import FLOATS, FP8, INTEGERS, SIXTEEN_BITS, Builder

MOST_NODES = 8
# The operands, by mode, that must be positive, that must be small, and at which the result jumps.
POSITIVE = {"DIV": 1, "MOD": 1, "FLOOR_MOD": 1, "POW": 0, "RECIPROCAL": 0, "SQRT": 0, "RSQRT": 0, "LOG": 0}
SMALL = {"POW": 1, "EXP": 0, "TAN": 0, "SIN": 0, "COS": 0}
JUMPS = {
    **{mode: (0, 1) for mode in MODES if MODES[mode].boolean or mode in ("MOD", "FLOOR_MOD", "ATAN2", "CEIL", "FLOOR")},
    **{"RELU_BWD": (1,), "ELU_BWD": (1,), "BINARY_SELECT": (2,)},
}
_COMMON_MODES = ["ADD", "ADD", "MUL", "MUL", "RELU_FWD", "GELU_FWD", "SWISH_FWD", "GELU_APPROX_TANH_FWD", "TANH_FWD"]
_ATTRIBUTES = {
    "relu_lower_clip": [-0.5, 0.25],
    "relu_upper_clip": [0.75, 6.0],
    "relu_lower_clip_slope": [0.01, 0.2],
    "elu_alpha": [0.5, 1.67],
    "softplus_beta": [0.5, 2.0],
    "swish_beta": [0.5, 1.702],
}


def _apply(b, mode, *operands, dtype=None, **attributes):
    if dtype is None and MODES[mode].boolean and b.chance(0.7):
        dtype = DType.BOOLEAN
    # A conversion to an integer jumps, so it too wants precise operands.
    allowed = tuple(DType) if all(operand.precise for operand in operands) else FLOATS
    dim = np.broadcast_shapes(*(operand.dim for operand in operands))
    result = b.result(dim, dtype or b.any_type(b.intermediate, allowed), *operands)
    ports = {f"IN_{index}": operand for index, operand in enumerate(operands)}
    b.node("POINTWISE", ports, {"OUT_0": result}, mode=mode, **attributes)
    return result


def _partner(b, x):
    """Another operand for `x`: an earlier tensor, a scalar, or a new input."""
    earlier = [value for value in b.values if value.dim == x.dim]
    if earlier and b.chance(0.25):
        return b.rng.choice(earlier)
    if b.chance(0.2):
        return b.scalar(b.rng.choice([0.3, 0.5, 1.5, 2.0])) if b.io.is_float else b.scalar(3, DType.INT32)
    if not b.wild:
        return b.input(x.dim if b.chance(0.5) else (*[1] * (len(x.dim) - 1), x.dim[-1]))
    grown = tuple(3 if size == 1 and prod(x.dim) < 500 and b.chance(0.2) else size for size in x.dim)
    return b.input(b.broadcastable(grown) if b.chance(0.5) else x.dim)


def pointwise(b, x):
    modes = [mode for mode in FLOAT_MODES if MODES[mode].integer or b.io.is_float] if b.wild else _COMMON_MODES
    mode = b.rng.choice(modes)
    operands = [x, *(_partner(b, x) for _ in range(MODES[mode].arity - 1))]
    b.rng.shuffle(operands)
    for index, operand in enumerate(operands):
        if index in JUMPS.get(mode, ()) and not operand.precise:
            operands[index] = b.input(operand.dim)
    if not (MODES[mode].integer and all(not operand.dtype.is_float for operand in operands)):
        safe = b.intermediate if b.intermediate.is_float and mode not in JUMPS else DType.FLOAT
        for index, operand in enumerate(operands):
            if operand in b.results and POSITIVE.get(mode) == index:
                operands[index] = _apply(b, "ADD_SQUARE", b.constant(0.71), operand, dtype=safe)
            elif operand in b.results and SMALL.get(mode) == index:
                operands[index] = _apply(b, "TANH_FWD", operand, dtype=safe)
    if mode == "GEN_INDEX":
        return _apply(b, mode, x, dtype=b.any_type(DType.INT32), axis=b.rng.randrange(-len(x.dim), len(x.dim)))
    attributes = {key: b.rng.choice(_ATTRIBUTES[key]) for key in MODES[mode].attributes if b.wild and b.chance(0.5)}
    return _apply(b, mode, *operands, **attributes)


def draw(b, dim, distribution):
    attributes, inputs = {"distribution": distribution, "dim": list(dim)}, {}
    if distribution == "BERNOULLI":
        attributes["bernoulli_probability"] = b.rng.choice([0.9, 0.9, 0.5, 0.5, 0.1, 0.3, 1e-6, 0.0, 1.0])
    if b.chance(0.25):
        attributes["seed"] = b.rng.getrandbits(63)
    else:
        inputs = {
            port: b.scalar(b.rng.getrandbits(40), DType.INT64)
            if b.chance(0.4)
            else b.input([1] * len(dim), DType.INT64)
            for port in ("Seed", "Offset")
        }
        b.values = [value for value in b.values if value not in inputs.values()]  # too large for arithmetic
    y = b.result(dim, b.any_type(b.intermediate, tuple(DType) if distribution == "BERNOULLI" else FLOATS))
    b.node("RNG", inputs, {"Y": y}, **attributes)
    return y


def dropout(b, x):
    kept = _apply(b, "MUL", x, draw(b, x.dim, "BERNOULLI"))
    return _apply(b, "MUL", kept, b.constant(1 / 0.9)) if b.chance(0.7) else kept


def _sum_type(b, *operands):
    if not any(operand.dtype.is_float for operand in operands) and not b.io.is_float:
        return b.any_type(DType.INT32)
    return b.any_type(b.intermediate, FLOATS)


def matmul(b, a):
    if len(a.dim) < 2:
        return a
    *batch, m, k = a.dim
    if b.wild:
        n = b.shape(1, max(1, 40_000 // prod(a.dim[:-1])))[0]
        grown = [2 if size == 1 and b.chance(0.2) else size for size in batch]
        other = b.input((*(b.broadcastable(grown) if batch and b.chance(0.8) else ()), k, n))
    else:
        a, n = b.retyped(a, b.io), b.rng.choice([64, 72, 128, 256, 320])
        other_batch = batch if b.chance(0.5) else [1] * len(batch)
        other = b.input((*other_batch, k, n), layout="column_major" if b.chance(0.7) else None)
    batch, inputs, attributes = np.broadcast_shapes(a.dim[:-2], other.dim[:-2]), {"A": a, "B": other}, {}
    if b.chance(0.35 if b.wild else 0.08):
        for axis in b.rng.sample("MNK", b.rng.randint(1, 3)):
            inputs[f"{axis}_override"] = b.input((*(batch if b.chance(0.8) else [1] * len(batch)), 1, 1), DType.INT32)
            b.values.pop()
        attributes["padding_value"] = b.rng.choice([0.0, -1.0, 2.0])
    c = b.result((*batch, m, n), _sum_type(b, a, other), a, other)
    b.node("MATMUL", inputs, {"C": c}, **attributes)
    return c


def scaled_matmul(b, a):
    """An FP8 product with the scales of its operands."""
    c = matmul(b, a)
    c = _apply(b, "MUL", c, b.input([1] * len(c.dim), DType.FLOAT))
    return _apply(b, "MUL", c, b.scalar(0.75), dtype=b.rng.choice([*SIXTEEN_BITS, DType.FP8_E4M3]))


def _geometry(b, sizes):
    """A filter's taps, the node's attributes, and the sizes of the result of convolving an image of these sizes."""
    if b.wild:
        geometry = [_any_geometry(b, size) for size in sizes]
    else:
        taps, stride = b.rng.choice([1, 1, 3, 3, 5, 7]), b.rng.choice([1, 1, 2])
        geometry = [(taps, taps // 2, taps // 2, stride, 1)] * len(sizes)
    positions = [
        (size + pre + post - (taps - 1) * dilation - 1) // stride + 1
        for size, (taps, pre, post, stride, dilation) in zip(sizes, geometry, strict=True)
    ]
    taps, *columns = map(list, zip(*geometry, strict=True))
    attributes = dict(zip(("pre_padding", "post_padding", "stride", "dilation"), columns, strict=True))
    if b.chance(0.3 if b.wild else 0.1):
        attributes["math_mode"] = "CONVOLUTION"
    return taps, attributes, positions


def convolution(b, x, groups=None):
    """A convolution of `x`, or its gradient with respect to the filter, or to an input of x's dims."""
    batch, channels, *sizes = x.dim
    if not 1 <= len(sizes) <= 3:
        return x
    if b.wild:
        groups = b.rng.choice([1, *(count for count in range(1, channels + 1) if channels % count == 0)])
        filters = groups * b.rng.choice([1, 1, 2, 3, 8])
    else:
        x, filters = b.retyped(x, b.io), groups or b.rng.choice([32, 64])
    taps, attributes, positions = _geometry(b, sizes)
    op, layout = b.rng.choice([ConvFprop, ConvDgrad, ConvWgrad]), b.tensors[b.values[0].name].get("layout")
    dims = x.dim, (filters, channels // (groups or 1), *taps), (batch, filters, *positions)
    dims = dict(zip(op.roles, dims, strict=True))
    inputs = {p.name: x if p.name == "X" else b.input(dims[p.name], layout=layout) for p in op.input_ports}
    port = op.output_ports[0].name
    result = b.result(dims[port], _sum_type(b, *inputs.values()), *inputs.values())
    if op.needed_dim:
        b.tensors[result.name]["dim"] = list(result.dim)
    b.node(op.tag, inputs, {port: result}, **attributes)
    return result


def _any_geometry(b, size):
    pre, post, stride, dilation = (b.rng.choice(c) for c in ([0, 1, 2, 3], [0, 1, 2], [1, 1, 2, 3], [1, 1, 2, 3]))
    return b.rng.randint(1, min(5, (size + pre + post - 1) // dilation + 1)), pre, post, stride, dilation


def scale_bias_relu(b, x):
    per_channel = (1, x.dim[1], *[1] * (len(x.dim) - 2))
    return _apply(b, "RELU_FWD", _apply(b, "ADD", _apply(b, "MUL", x, b.input(per_channel)), b.input(per_channel)))


def _row_axes(b, x):
    rank = len(x.dim)
    return b.rng.sample(range(rank), b.rng.randint(1, min(rank, 3))) if b.wild and b.chance(0.6) else [rank - 1]


def _norm_operands(b, x):
    """The norm's tag, SCALE by its port unless there is none, the statistics' ports, and their dims."""
    axes = _row_axes(b, x)
    tag, statistics = b.rng.choice([("RMS_NORM", ["INV_VARIANCE"]), ("LAYER_NORM", ["MEAN", "INV_VARIANCE"])])
    if prod(x.dim[axis] for axis in axes) < 4:  # taking off the mean would leave little but rounding
        tag, statistics = "RMS_NORM", ["INV_VARIANCE"]
    dim = [size if axis in axes else 1 for axis, size in enumerate(x.dim)]
    scale = {} if tag == "LAYER_NORM" and b.chance(0.15) else {"SCALE": b.input(dim)}
    return tag, scale, statistics, collapsed(x.dim, axes)


def norm(b, x):
    tag, scale, statistics, dim = _norm_operands(b, x)
    inputs = {"X": x, **scale, "EPSILON": b.scalar(b.rng.choice([1e-5, 1e-6, 0.1]))}
    if scale and b.chance(0.3):
        inputs["BIAS"] = b.input(scale["SCALE"].dim, scale["SCALE"].dtype)
    outputs = {"Y": b.result(x.dim, b.any_type(b.intermediate, FLOATS), x)}
    is_training = b.chance(0.4) or not scale
    for port in statistics if is_training else ():
        outputs[port] = b.result(dim, DType.DOUBLE if b.io is DType.DOUBLE else DType.FLOAT, x)
        b.tensors[outputs[port].name]["dim"] = list(dim)
        b.values.pop()  # INV_VARIANCE is huge where a row of X is near 0
    b.node(tag, inputs, outputs, forward_phase="TRAINING" if is_training else "INFERENCE")
    return outputs["Y"]


def norm_backward(b, dy):
    tag, scale, statistics, dim = _norm_operands(b, dy)
    inputs = {port: b.input(dim, b.any_type(DType.FLOAT, FLOATS)) for port in statistics}
    inputs |= {"DY": dy, "X": b.input(dy.dim), **scale}
    gradients = ["DSCALE", "DBIAS"][: 1 + b.chance(0.4)] if scale else []
    dims = {"DX": dy.dim, **{port: value.dim for port in gradients for value in scale.values()}}
    outputs = {port: b.result(dim, b.any_type(b.intermediate, FLOATS), dy) for port, dim in dims.items()}
    b.node(f"{tag}_BPROP", inputs, outputs)
    return outputs["DX"]


def _reduce(b, x, mode, axes):
    dtype = _sum_type(b, x) if mode not in ("AVG", "NORM2") else b.any_type(b.intermediate, FLOATS)
    y = b.result(collapsed(x.dim, axes), dtype, x)
    if b.chance(0.5):
        b.node("REDUCTION", {"X": x}, {"Y": y}, mode=mode, axes=axes)
    else:
        b.tensors[y.name]["dim"] = list(y.dim)
        b.node("REDUCTION", {"X": x}, {"Y": y}, mode=mode)
    return y


def reduction(b, x):
    axes = _row_axes(b, x) if b.wild or b.chance(0.5) else list(range(len(x.dim) - b.chance(0.7)))
    count = prod(x.dim[axis] for axis in axes)
    # A long product, or a long sum of magnitudes, leaves the range of a narrow type.
    modes = [m for m in get_args(Mode) if count <= {"MUL": 8, "MUL_NO_ZEROS": 8, "NORM1": 4096}.get(m, count)]
    return _reduce(b, x, b.rng.choice(modes), axes)


def softmax(b, x):
    axes, dtype = _row_axes(b, x), b.intermediate if b.intermediate.is_float else DType.FLOAT
    powers = _apply(b, "EXP", _apply(b, "SUB", x, _reduce(b, x, "MAX", axes), dtype=dtype), dtype=dtype)
    return _apply(b, "DIV", powers, _reduce(b, powers, "ADD", axes), dtype=dtype)


def _wild(rng):
    io = rng.choices([DType.FLOAT, *SIXTEEN_BITS, DType.DOUBLE, *FP8, *INTEGERS], [14, 7, 7, 3, 1, 1, 1, 1, 2, 1, 1])[0]
    b = Builder(rng, io, wild=True)
    core = rng.choices(
        [pointwise, matmul, convolution, norm, norm_backward, draw, reduction, softmax], [8, 4, 6, 3, 2, 2, 4, 1]
    )[0]
    rank = rng.randint(3, 5) if core is convolution else rng.choice([1, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7, 8])
    dim = b.shape(max(rank, 2 * (core is matmul)), rng.choice([40, 2000, 2000, 20_000]))
    x = draw(b, dim, rng.choice(["BERNOULLI", "UNIFORM", "NORMAL"])) if core is draw else b.input(dim)
    before = [pointwise] * rng.choice([0, 0, 0, 1, 2])
    after = rng.choices(
        [pointwise, dropout, matmul, norm, reduction], [12, 1, 1, 1, 1], k=rng.choice([0, 0, 1, 2, 3, 5])
    )
    return b, x, [*before, *([] if core is draw else [core]), *after]


def _rows(rng):
    """Tokens by features, as in a transformer."""
    b = Builder(rng, rng.choice(FP8 if (is_fp8 := rng.random() < 0.15) else SIXTEEN_BITS), wild=False)
    tokens, width = rng.choice([1, 8, 17, 64, 128, 197, 256]), rng.choice([64, 128, 256, 384, 520, 1024])
    x = b.input((*rng.choice([(), (1,), (1,), (2,)]), tokens, width))
    if is_fp8:
        return b, x, [scaled_matmul]
    stages = [
        [matmul, *[pointwise] * rng.randint(0, 3)],
        [matmul, *[pointwise] * rng.randint(0, 3)],
        [*[pointwise] * rng.randint(0, 1), norm],
        [norm_backward],
        [*[pointwise] * rng.randint(0, 1), rng.choice([reduction, softmax])],
        [pointwise, dropout, pointwise],
        [matmul, dropout, pointwise, norm],
        [norm, matmul, pointwise, matmul, pointwise],
    ]
    return b, x, rng.choice(stages)


def _images(rng):
    """A convolution or one of its gradients, as in a convolutional network: dense, depthwise, or on a few channels."""
    b = Builder(rng, rng.choice(SIXTEEN_BITS), wild=False)
    kind = rng.choice(["dense", "depthwise", "stem"])
    channels = rng.choice([1, 3, 3, 4] if kind == "stem" else [16, 32, 64, 96])
    sizes = [rng.choice([7, 14, 17, 28, 32]) * (2 if kind == "stem" else 1) for _ in range(rng.choice([1, 2, 2, 2, 2]))]
    x = b.input((rng.choice([1, 2, 4, 8]), channels, *sizes), layout="channels_last" if b.chance(0.85) else None)
    prologue = [scale_bias_relu] if b.chance(0.25) else []
    epilogue = [scale_bias_relu] if b.chance(0.3) else []
    return b, x, [*prologue, lambda b, x: convolution(b, x, channels if kind == "depthwise" else None), *epilogue]


def random_graph(seed: int) -> dict:
    """A valid graph document of 1 to 8 nodes. About a third are ordinary graphs, which fast engines take."""
    rng = random.Random(seed)
    while True:
        b, x, stages = rng.choices([_wild, _rows, _images], [13, 5, 3])[0](rng)
        for stage in stages:
            x = stage(b, x)
        if 1 <= len(b.nodes) <= MOST_NODES:
            return b.document(f"random_{seed}")
