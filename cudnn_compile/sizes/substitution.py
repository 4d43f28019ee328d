"""Finding and replacing the sizes inside a graph, a schedule or any other immutable value."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any, TypeVar

from cudnn_compile.sizes.bands import Band, Setting
from cudnn_compile.sizes.reals import Real, applied
from cudnn_compile.sizes.size import Size, parameters_of

Value = TypeVar("Value")

_LEAVES = frozenset({str, int, float, bool, bytes, type(None), Band})


@cache
def _field_names(kind: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind) if field.init)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, Mapping):
        return value.values()
    if hasattr(value, "__dataclass_fields__"):
        return [getattr(value, name) for name in _field_names(value.__class__)]
    return ()


def _rebuilt(value: Any, parts: list[Any]) -> Any:
    if isinstance(value, Real):
        return applied(parts[0], *parts[1])
    if isinstance(value, Mapping):
        return dict(zip(value, parts, strict=True))
    if isinstance(value, tuple | list):
        return value._make(parts) if hasattr(value, "_make") else type(value)(parts)
    return type(value)(**dict(zip(_field_names(value.__class__), parts, strict=True)))


def with_each_size(value: Value, change: Callable[[Size], object]) -> Value:
    """`value` with each size changed, through tuples, lists, mappings and dataclasses. A part with none is shared."""
    changed_sizes: dict[Size, object] = {}

    def changed(part: Any) -> Any:
        if type(part) in _LEAVES:
            return part
        if isinstance(part, Size):
            if part not in changed_sizes:
                changed_sizes[part] = change(part)
            return changed_sizes[part]
        old = _parts(part)
        new = list(map(changed, old))
        return part if all(map(operator.is_, old, new)) else _rebuilt(part, new)

    result: Value = changed(value)
    return result


def sizes_in(value: object) -> Iterator[Size]:
    waiting = [value]
    while waiting:
        if isinstance(part := waiting.pop(), Size):
            yield part
        else:
            waiting += [each for each in _parts(part) if type(each) not in _LEAVES]


def band_of(value: object) -> Band | None:
    """The band of the sizes inside `value`. None if it has none."""
    return next((size.band for size in sizes_in(value)), None)


def at(value: Value, setting: Setting) -> Value:
    """`value` with a number in place of each size."""
    return with_each_size(value, lambda size: size.polynomial.evaluate(setting))


def in_band(value: Value, band: Band) -> Value:
    """`value` within a part of its own band, where its sizes have narrower bounds, or are numbers."""
    return at(value, parameters_of(band))
