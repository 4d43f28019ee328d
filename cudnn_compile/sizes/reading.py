"""Finding the varying parameters of a call from the shapes of its inputs."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from cudnn_compile.sizes.bounds import bounds_of
from cudnn_compile.sizes.polynomials import Factor, Polynomial
from cudnn_compile.sizes.size import Size


class Reading(NamedTuple):
    """An axis of an input has `scale * parameter + rest` elements. Both follow from the readings before this one."""

    parameter: str
    tensor: str
    axis: int
    scale: Polynomial
    rest: Polynomial


def _reading(tensor: str, axis: int, size: Size, known: Mapping[str, Reading]) -> Reading | None:
    unknown = size.polynomial.names - known.keys()
    if len(unknown) != 1:
        return None
    (name,) = unknown
    scaled = Polynomial.of(term for term in size.polynomial.terms if Factor(name) in term[0])
    scale, rest = scaled // Polynomial.factor(Factor(name)), size.polynomial - scaled
    is_linear = name not in scale.names | rest.names
    if not is_linear:
        return None
    low, high = bounds_of(scale, size.band)
    return None if low <= 0 <= high else Reading(name, tensor, axis, scale, rest)  # `B * T` hides T where B is 0


def readings_of(dims: Mapping[str, Sequence[int]]) -> list[Reading]:
    """How to read each parameter that the dims of these inputs determine, from the simplest dim that does."""
    axes = [(name, axis, size) for name, dim in dims.items() for axis, size in enumerate(dim) if isinstance(size, Size)]
    axes.sort(key=lambda each: len(each[2].polynomial.terms))
    known: dict[str, Reading] = {}
    while reading := next(filter(None, (_reading(*each, known) for each in axes)), None):
        known[reading.parameter] = reading
    return list(known.values())


def read_setting(readings: Sequence[Reading], size_of: Callable[[Reading], int]) -> dict[str, int]:
    """`size_of` gives the length of a reading's axis. If no setting fits the shapes, this one does not either."""
    setting: dict[str, int] = {}
    for each in readings:
        try:
            setting[each.parameter] = (size_of(each) - each.rest.evaluate(setting)) // each.scale.evaluate(setting)
        except ZeroDivisionError:  # a parameter that was read before is outside its range
            setting[each.parameter] = 0
    return setting
