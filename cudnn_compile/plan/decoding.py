"""Dataclasses from the JSON objects of a plan's header."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Record = TypeVar("Record")


def from_fields(record_type: Callable[..., Record], fields: Mapping[str, Any], **decoded: object) -> Record:
    """A dataclass with these fields, whose lists become tuples. `decoded` replaces the fields that need more."""
    return record_type(**{name: _lists_to_tuples(value) for name, value in fields.items()} | decoded)


def _lists_to_tuples(value: Any) -> Any:
    return tuple(map(_lists_to_tuples, value)) if isinstance(value, list) else value
