"""A document with the position of everything in it."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from cudnn_compile.codes import Code
from cudnn_compile.diagnostics import Diagnostic
from cudnn_compile.spec.faults import Fault, Where

Position = tuple[int, int]  # line and column, from 0
LINE_BREAK = re.compile(r"\r\n?|\n")


class Map(dict[str, Any]):
    """A mapping that knows where each key and each value starts."""

    __slots__ = ("positions",)

    def __init__(self) -> None:
        self.positions: dict[str, tuple[Position, Position]] = {}


class Seq(list[Any]):
    """A list that knows where each item starts."""

    __slots__ = ("positions",)

    def __init__(self) -> None:
        self.positions: list[Position] = []


@dataclass
class SourceText:
    """`moved` leads from places in a translated document back to their places in `data`."""

    path: str
    text: str = ""
    data: Any = None
    start: Position = (0, 0)
    moved: dict[Where, Where] = field(default_factory=dict)

    @cached_property
    def _lines(self) -> list[str]:
        return LINE_BREAK.split(self.text)

    def diagnostic(self, code: Code, position: Position, message: str, help: str | None = None) -> Diagnostic:
        line, column = position
        if line >= len(self._lines):  # the parser puts the end of a file on a line of its own
            line, column = len(self._lines) - 1, len(self._lines[-1])
        return Diagnostic(self.path, line + 1, column + 1, code.severity, str(code), message, help, self._lines[line])

    def place(self, fault: Fault) -> Diagnostic:
        return self.diagnostic(fault.code, self.locate(fault.where, fault.on_key), fault.message, fault.help)

    def locate(self, where: Where, on_key: bool = False) -> Position:
        """Where a scalar starts, or the key of anything else; for what is missing, the nearest thing around it."""
        for length in range(len(where), 0, -1):
            if where[:length] in self.moved:
                where = self.moved[where[:length]] + where[length:]
                break
        position, value = self.start, self.data
        for step in where:
            if isinstance(value, Map) and isinstance(step, str) and step in value:
                (at_key, at_value), value = value.positions[step], value[step]
                position = at_key if on_key or value is None or isinstance(value, Map | Seq) else at_value
            elif isinstance(value, Seq) and isinstance(step, int) and step < len(value):
                position, value = value.positions[step], value[step]
            else:
                break
        return position
