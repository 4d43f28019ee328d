"""Operators that make constants, tell dims or move elements by a fixed pattern."""

import math
from itertools import pairwise

import numpy as np

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import indexing, views
from cudnn_compile.importing.onnx.calls import Call, converts
from cudnn_compile.importing.onnx.loading import element_type
from cudnn_compile.importing.values import Refused, Value, constant, dtype_of


@converts("Constant")
def literal(call: Call) -> Value:
    ((name, value),) = call.attributes.items()
    if name == "value":
        return constant(value)
    if name in ("value_int", "value_ints", "value_float", "value_floats"):
        return constant(np.array(value, np.int64 if "int" in name else np.float32))
    raise Refused(f"`{name}` is not supported")


@converts("ConstantOfShape")
def filled(call: Call, shape: Value) -> Value:
    value = np.zeros(1, np.float32) if call["value"] is None else call["value"]
    return ew.full(tuple(call.numbers("shape", shape)), value.item(), dtype_of(value.dtype))


@converts("Range")
def arange(call: Call, start: Value, limit: Value, delta: Value) -> Value:
    return ew.arange(call.number("start", start), call.number("limit", limit), call.number("delta", delta), start.dtype)


@converts("EyeLike")
def eye(call: Call, x: Value) -> Value:
    diagonal = ew.eq(ew.add(views.iota(x.dim, 0), call["k"]), views.iota(x.dim, 1))
    return ew.cast(diagonal, x.dtype if call["dtype"] is None else element_type(call["dtype"]))


@converts("Shape")
def shape_of(call: Call, x: Value) -> Value:
    return constant(np.array(x.dim[call["start"] : call["end"]], object))


@converts("Size")
def size_of(_call: Call, x: Value) -> Value:
    return constant(x.size, DType.INT64)


@converts("Reshape")
def reshape(call: Call, x: Value, shape: Value) -> Value:
    sizes = call.numbers("shape", shape)
    return views.reshape(
        x, [size if size != 0 or call["allowzero"] else x.dim[axis] for axis, size in enumerate(sizes)]
    )


@converts("Flatten")
def flatten(call: Call, x: Value) -> Value:
    axis = x.rank if call["axis"] == x.rank else views.axis_of(call["axis"], x.rank)
    return views.reshape(x, (math.prod(x.dim[:axis]), math.prod(x.dim[axis:])))


@converts("Squeeze")
def squeeze(call: Call, x: Value, axes: Value | None = None) -> Value:
    return views.squeeze(x, call.numbers("axes", axes))


@converts("Unsqueeze")
def unsqueeze(call: Call, x: Value, axes: Value | None = None) -> Value:
    return views.unsqueeze(x, call.numbers("axes", axes))


@converts("Transpose")
def transpose(call: Call, x: Value) -> Value:
    return views.transpose(x, call["perm"] or list(reversed(range(x.rank))))


@converts("Expand")
def expand(call: Call, x: Value, shape: Value) -> Value:
    return views.expand(x, call.numbers("shape", shape))


@converts("Tile")
def tile(call: Call, x: Value, repeats: Value) -> Value:
    return views.tile(x, call.numbers("repeats", repeats))


@converts("Concat")
def concatenate(call: Call, *parts: Value) -> Value:
    return views.concatenate(parts, call["axis"])


@converts("Split")
def split(call: Call, x: Value, lengths: Value | None = None) -> list[Value]:
    sizes = call.numbers("split", lengths)
    if sizes is None:
        whole, count = x.dim[call["axis"]], len(call.outputs)
        each = -(-whole // count)
        ends = [min(part * each, whole) for part in range(count + 1)]
        sizes = [stop - start for start, stop in pairwise(ends)]
    return views.split(x, call["axis"], sizes)


@converts("Slice")
def slice_axes(call: Call, x: Value, *operands: Value | None) -> Value:
    given = dict(zip(("starts", "ends", "axes", "steps"), operands, strict=False))
    starts, ends, axes, steps = (call.numbers(name, given.get(name)) for name in ("starts", "ends", "axes", "steps"))
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        # Going backwards from before the first element, ONNX starts at that element, where Python gives nothing.
        x = views.slice_axis(x, axis, max(start, -x.dim[axis]) if step < 0 else start, end, step)
    return x


@converts("Pad")
def pad(call: Call, x: Value, pads: Value | None = None, fill: Value | None = None, axes: Value | None = None) -> Value:
    amounts = call.numbers("pads", pads)
    padded = range(x.rank) if axes is None else call.numbers("axes", axes)
    before, after = [0] * x.rank, [0] * x.rank
    for axis, first, last in zip(padded, amounts[: len(padded)], amounts[len(padded) :], strict=True):
        before[axis], after[axis] = first, last
    mode = call.choice("mode", {mode: mode for mode in ("constant", "reflect", "edge", "wrap")})
    if mode == "constant" and fill is not None and fill.array is None:
        inside = views.pad(ew.full(x.dim, True, DType.BOOLEAN), before, after)
        return ew.where(inside, views.pad(x, before, after), views.reshape(fill, ()))
    return views.pad(x, before, after, mode, (call.number("value", fill) or 0) if mode == "constant" else 0)


@converts("Trilu")
def triangle(call: Call, x: Value, diagonal: Value | None = None) -> Value:
    return indexing.triangle(x, call.number("k", diagonal) or 0, bool(call["upper"]))


@converts("DepthToSpace")
def depth_to_space(call: Call, x: Value) -> Value:
    (batch, channels, height, width), block = x.dim, call["blocksize"]
    depth = channels // block**2
    if call.get("mode", "DCR") == "DCR":
        moved = views.transpose(views.reshape(x, (batch, block, block, depth, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        moved = views.transpose(views.reshape(x, (batch, depth, block, block, height, width)), (0, 1, 4, 2, 5, 3))
    return views.reshape(moved, (batch, depth, height * block, width * block))


@converts("SpaceToDepth")
def space_to_depth(call: Call, x: Value) -> Value:
    (batch, channels, height, width), block = x.dim, call["blocksize"]
    blocks = views.reshape(x, (batch, channels, height // block, block, width // block, block))
    order = (0, 3, 5, 1, 2, 4) if call.get("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    return views.reshape(views.transpose(blocks, order), (batch, -1, height // block, width // block))
