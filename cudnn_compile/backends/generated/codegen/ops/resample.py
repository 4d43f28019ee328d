"""RESAMPLE and RESAMPLE_BWD as lookups. Each element of a result visits the taps that contribute to it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from cudnn_compile.backends.generated.codegen.index import ALWAYS, ZERO, Index, unrolled, variable
from cudnn_compile.backends.generated.codegen.lookups import Fetched, Site, look_up
from cudnn_compile.backends.generated.codegen.program import Operands, express
from cudnn_compile.backends.generated.codegen.values import Lookup, Value, apply, literal, register_type
from cudnn_compile.ir import Tensor, packed_strides
from cudnn_compile.ops.resample import Resample, ResampleBwd, Windowed
from cudnn_compile.ops.shapes import packed_like
from cudnn_compile.ops.windows import Pooling
from cudnn_compile.rounding import ceil_div
from cudnn_compile.sizes import varies

_MOST_UNROLLED = 27  # taps
_MOST_LISTED = 4  # windows that reach into an axis's padding: past this, a division is quicker than a list of cases


@dataclass(frozen=True, eq=False)
class Resampled(Lookup):
    op: Resample
    has_index: bool = False  # the value is then a `Maximum`

    @property
    def patch(self) -> Mapping[int, int]:
        if self.op.resample_mode == "NEAREST":
            return {}
        steps = enumerate(zip(self.op.stride, self.op.window, strict=True), -len(self.op.window))
        return {axis: 2 for axis, (stride, window) in steps if stride <= 1 < window}


@dataclass(frozen=True, eq=False)
class PoolingGradient(Lookup):
    op: ResampleBwd

    @property
    def patch(self) -> Mapping[int, int]:
        """Within a patch of one stride, the compiler also knows which windows cover each pixel."""
        axes = enumerate(self.op.poolings(self.layout.dim), -len(self.op.window))
        return {number: max(2, axis.stride) for number, axis in axes if axis.taps > 1}


class _Taps:
    """Nested loops over a window's taps. The last axis's are unrolled first, since they may share vectors."""

    def __init__(self, site: Site, counts: Sequence[int], image: Tensor) -> None:
        self.site, self.counts = site, counts
        self.is_unrolled = [prod(counts[axis:]) <= _MOST_UNROLLED for axis in range(len(counts))]
        self.numbers = [
            (unrolled if is_unrolled else variable)(f"tap{axis}", count)
            for axis, (count, is_unrolled) in enumerate(zip(counts, self.is_unrolled, strict=True))
        ]
        self.shares_loads = self.is_unrolled[-1] and image.axis_order[-1] == len(image.dim) - 1

    def fetch(self, tensor: Tensor, coordinates: Sequence[Index], ctype: str, fill: float = 0) -> Fetched:
        return self.site.fetch(tensor, coordinates, ctype, fill, self.numbers[-1] if self.shares_loads else ZERO)

    def run(self, loads: str, statement: str) -> str:
        """Runs the statement for each tap, in row-major order, and each element."""
        loops = [
            f"FOR(tap{axis}, {count})"
            if is_unrolled
            else f'_Pragma("unroll 4") for (int tap{axis} = 0; tap{axis} < {count}; ++tap{axis})'
            for axis, (count, is_unrolled) in enumerate(zip(self.counts, self.is_unrolled, strict=True))
        ]
        inner = loops.pop() if self.shares_loads else ""
        return f"{' '.join(loops)} {{\n{loads}\n{inner} {self.site.each(statement)}\n}}"


def _folded(site: Site, ctype: str, start: str, loop: Callable[[str], str], finish: str = "") -> Fetched:
    """A value that is `start`, then goes through the `loop` for its name, then is multiplied by `finish`."""
    declaration, name = site.array(ctype)
    scaling = site.each(f"{name} *= {finish};") if finish else ""
    return Fetched("\n".join([declaration, site.each(f"{name} = {start};"), loop(name), scaling]), name)


def _position_in_window(taps: Sequence[Index], axes: Sequence[Pooling]) -> Index:
    steps = packed_strides([axis.taps for axis in axes])
    return sum((tap * step for tap, step in zip(taps, steps, strict=True)), ZERO)


def _share_along(axis: Pooling, window: Index, ctype: str) -> str:
    """One over the number of a window's pixels along an axis that are not padding."""

    def share(number: int) -> str:
        first = number * axis.stride - axis.pre
        return literal(1 / (min(first + axis.taps, axis.size) - max(first, 0)), ctype)

    before, after = (min(axis.count, ceil_div(padding, axis.stride)) for padding in (axis.pre, axis.post))
    if varies(axis.size) or before + after > _MOST_LISTED:
        first = window * axis.stride - axis.pre
        return f"(1 / ({ctype})({(first + axis.taps - 1).limited(axis.size) - first.limited(axis.size) + 1}))"
    at_edges = {*range(before), *range(axis.count - after, axis.count)}
    cases = (f"{(window - number).within(1)} ? {share(number)} : " for number in sorted(at_edges))
    return f"({''.join(cases)}{literal(1 / axis.taps, ctype)})"


def _share(op: Windowed, axes: Sequence[Pooling], windows: Sequence[Index], ctype: str) -> str:
    """One over the number of pixels that the average of a window counts."""
    if op.resample_mode == "AVGPOOL_INCLUDE_PADDING" or not any(axis.is_padded for axis in axes):
        return literal(1 / prod(axis.taps for axis in axes), ctype)
    return f"({' * '.join(_share_along(axis, window, ctype) for axis, window in zip(axes, windows, strict=True))})"


def _pooled(value: Resampled, site: Site) -> Fetched:
    op, (x,), position = value.op, value.tensors, site.position(value.layout.dim)
    axes = op.poolings(x.dim)
    taps = _Taps(site, [axis.taps for axis in axes], x)
    firsts = [window * axis.stride - axis.pre for window, axis in zip(position[2:], axes, strict=True)]
    pixel = [first + tap for first, tap in zip(firsts, taps.numbers, strict=True)]
    if op.resample_mode != "MAXPOOL":
        if op.resample_mode == "AVGPOOL_INCLUDE_PADDING" and op.padding_mode == "EDGE_VAL_PAD":
            pixel = [each.limited(axis.size) for each, axis in zip(pixel, axes, strict=True)]
        loads, term = taps.fetch(x, [*position[:2], *pixel], value.ctype)
        share = _share(op, axes, position[2:], value.ctype)
        return _folded(site, value.ctype, "0", lambda total: taps.run(loads, f"{total} += {term};"), share)

    ctype = register_type(x.dtype)
    lowest = -math.inf if x.dtype.is_float else -int(x.dtype.largest) - 1
    loads, term = taps.fetch(x, [*position[:2], *pixel], ctype, 0 if op.padding_mode == "ZERO_PAD" else lowest)
    if not value.has_index:
        return _folded(
            site, ctype, literal(lowest, ctype), lambda best: taps.run(loads, f"{best} = larger({best}, {term});")
        )
    # Where no pixel is above the lowest value, the first one wins, and not the padding before it.
    skipped = [(first * -1).limited(axis.taps) for first, axis in zip(firsts, axes, strict=True)]
    first_pixel = ZERO if op.padding_mode == "ZERO_PAD" else _position_in_window(skipped, axes)
    start, tap = f"{{{literal(lowest, ctype)}, (int)({first_pixel})}}", _position_in_window(taps.numbers, axes)
    return _folded(site, value.ctype, start, lambda best: taps.run(loads, f"{best}.offer({term}, {tap});"))


def _interpolated(value: Resampled, site: Site) -> Fetched:
    op, (x,), position, ctype = value.op, value.tensors, site.position(value.layout.dim), value.ctype
    axes = op.samplings(x.dim)
    taps = _Taps(site, [1 if op.only_selects else 2] * len(axes), x)
    pixel, weights = [], []
    for number, (axis, sample, tap) in enumerate(zip(axes, position[2:], taps.numbers, strict=True)):
        place = sample * axis.step + axis.start
        wanted, rest = place // axis.unit + tap, place % axis.unit
        pixel.append(wanted.limited(axis.size) if op.padding_mode == "EDGE_VAL_PAD" else wanted)
        weights.append(f"(({ctype})(tap{number} ? {rest} : {axis.unit - rest}) * {literal(1 / axis.unit, ctype)})")
    loads, term = taps.fetch(x, [*position[:2], *pixel], ctype)
    step = f"= {term}" if op.only_selects else f"+= {' * '.join(weights)} * {term}"
    return _folded(site, ctype, "0", lambda total: taps.run(loads, f"{total} {step};"))


@look_up.register
def _resampled(value: Resampled, site: Site) -> Fetched:
    return (_pooled if value.op.is_pooling else _interpolated)(value, site)


@express.register
def _forward(op: Resample, operands: Operands) -> Mapping[str, Value]:
    x, dim = operands.tensors["X"], operands.tensors["Y"].dim
    ctype = register_type(x.dtype) if op.only_selects else operands.ctype
    layout = replace(x, dim=dim, stride=packed_like(x, dim))
    if "Index" not in operands.tensors:
        return {"Y": Resampled(ctype, (x,), layout, op)}
    found = Resampled(f"Maximum<{ctype}>", (x,), layout, op, has_index=True)
    return {"Y": apply(ctype, "{0}.value", found), "Index": apply("int", "{0}.position", found)}


def _times_counted(axis: Pooling, pixel: Index, tap: Index) -> str:
    """How often a window holds the pixel at this tap, if the padding repeats the edge."""
    before = f"({pixel.within(1)} ? {tap} : 0)"
    after = f"({(axis.size - 1 - pixel).within(1)} ? {axis.taps - 1 - tap} : 0)"
    return f"(1 + {before} + {after})"


@look_up.register
def _gradient(value: PoolingGradient, site: Site) -> Fetched:
    """A pixel sums over the windows that cover it, so nothing is added atomically."""
    op, dy, position, ctype = value.op, value.tensors[0], site.position(value.layout.dim), value.ctype
    axes = op.poolings(value.layout.dim)
    taps = _Taps(site, [ceil_div(axis.taps, axis.stride) for axis in axes], dy)
    windows, places, covers = [], [], ALWAYS
    for axis, pixel, number, count in zip(axes, position[2:], taps.numbers, taps.counts, strict=True):
        earlier = count - 1 - number  # windows before the last that starts at or before the pixel
        windows.append((pixel + axis.pre) // axis.stride - earlier)
        places.append((pixel + axis.pre) % axis.stride + earlier * axis.stride)
        covers &= places[-1].within(axis.taps)
    at = [*position[:2], *windows]
    loads, term = taps.fetch(dy, at, ctype)
    if op.resample_mode == "MAXPOOL":
        index = value.tensors[1]
        found = taps.fetch(index, at, register_type(index.dtype))
        loads, test = (
            f"{loads}\n{found.loads}",
            f"{covers} && {found.element} == (int)({_position_in_window(places, axes)})",
        )
    else:
        test, term = str(covers), f"{term} * {_share(op, axes, windows, ctype)}"
        if op.resample_mode == "AVGPOOL_INCLUDE_PADDING" and op.padding_mode == "EDGE_VAL_PAD":
            term = " * ".join([term, *map(_times_counted, axes, position[2:], places)])
    return _folded(site, ctype, "0", lambda total: taps.run(loads, f"if ({test}) {total} += {term};"))


@express.register
def _backward(op: ResampleBwd, operands: Operands) -> Mapping[str, Value]:
    tensors = tuple(operands.tensors[port] for port in ("DY", "Index") if port in operands.tensors)
    dim = operands.tensors["DX"].dim
    return {
        "DX": PoolingGradient(
            operands.ctype, tensors, replace(tensors[0], dim=dim, stride=packed_like(tensors[0], dim)), op
        )
    }
