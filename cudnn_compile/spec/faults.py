"""Faults as the checks find them. Each has a path into the document, which `source` turns into a line and column."""

import difflib
from collections.abc import Collection, Mapping
from typing import NamedTuple

from cudnn_compile.codes import Code

Where = tuple[str | int, ...]  # the keys and indices that lead from the top of the document

_SUGGESTION_BUDGET = 2_000_000


class Fault(NamedTuple):
    code: Code
    where: Where
    message: str
    help: str | None
    on_key: bool


class Refusal(ValueError):
    """A value that cannot be used. The caller, which knows where the value is, turns this into a fault."""

    def __init__(self, code: Code, message: str, help: str | None = None) -> None:
        super().__init__(message)
        self.code, self.message, self.help = code, message, help


class Faults(list[Fault]):
    def __init__(self) -> None:
        self._compared = 0

    def add(self, code: Code, where: Where, message: str, help: str | None = None, *, on_key: bool = False) -> None:
        self.append(Fault(code, where, message, help, on_key))

    def nearest(self, word: str, names: Collection[str]) -> str | None:
        """`nearest`, within a budget, so that many typos among many names do not take quadratic time."""
        self._compared += len(word) * len(names)
        return nearest(word, names) if self._compared <= _SUGGESTION_BUDGET else None


def nearest(word: str, names: Collection[str]) -> str | None:
    """The name that `word` is most likely a typo of, among the user's own. `spelling` is for the format's words."""
    folded = {name.casefold(): name for name in names if name != word}
    matches = difflib.get_close_matches(word[:100].casefold(), folded, n=1)
    return folded[matches[0]] if matches else None


def did_you_mean(name: str | None, otherwise: str | None = None) -> str | None:
    return f"did you mean `{name}`?" if name else otherwise


def describe(value: object) -> str:
    """A user's value in a few printable words."""
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, list | tuple):
        return "a list"
    if value is None:
        return "nothing"
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge integer"
    text = str(value)
    text = text if len(text) <= 60 else f"{text[:57]}..."
    return f"`{text if text.isprintable() else repr(text)[1:-1]}`"
