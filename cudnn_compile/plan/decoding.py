"""Dataclasses from the JSON objects of a plan's header."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Record = TypeVar("Record")


def from_fields(record_type: Callable[..., Record], fields: Mapping[str, Any], **decoded: object) -> Record:
    """A dataclass with these fields, whose lists become tuples. `decoded` replaces the fields that need more."""
    plain = {name: _as_tuple(value) if type(value) is list else value for name, value in fields.items()}
    return record_type(**plain | decoded)


def _as_tuple(items: list[Any]) -> tuple[Any, ...]:
    """A model's header has some 100,000 values, so only its lists cost a call."""
    if list not in map(type, items):
        return tuple(items)
    return tuple(_as_tuple(item) if type(item) is list else item for item in items)
