"""Names and bytes as C text. A user's name is either inside a string literal, or cut down to an identifier."""

import re
from collections.abc import Iterable, Sequence
from itertools import count

_BYTES_IN_A_LINE = 1000
# An octal escape takes up to three digits, so a digit after a short one is escaped too. `?` could start a trigraph.
_PLAIN = {code for code in range(0x20, 0x7F) if chr(code) not in '"\\?'}
_ESCAPES = [chr(code) if code in _PLAIN else f"\\{code:03o}" for code in range(256)]
_SHORT_ESCAPES = [chr(c) if c in _PLAIN and chr(c) not in "01234567" else f"\\{c:o}" for c in range(256)]


def string(text: str | None) -> str:
    """A literal of the text in UTF-8, or NULL."""
    if text is None:
        return "NULL"
    return '"' + text.encode(errors="replace").decode("latin-1").translate(_ESCAPES) + '"'


def long_string(data: bytes) -> str:
    """Adjacent literals, one a line. A compiler reads them far faster than a list of numbers."""
    text, escapes = data.decode("latin-1"), _ESCAPES if data.isascii() else _SHORT_ESCAPES
    starts = range(0, max(len(text), 1), _BYTES_IN_A_LINE)
    return "\n".join(f'"{text[start : start + _BYTES_IN_A_LINE].translate(escapes)}"' for start in starts)


def braces(values: Iterable[object]) -> str:
    """An initializer. C has no empty one."""
    return "{" + (", ".join(map(str, values)) or "0") + "}"


def integer(value: int) -> str:
    return "INT64_MIN" if value == -(2**63) else str(value)


def is_identifier(name: str) -> bool:
    return re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) is not None


def word(name: str) -> str:
    """The name's ASCII letters and digits, with one underscore for each run of anything else between them."""
    return "_".join(re.findall(r"[A-Za-z0-9]+", name)) or "unnamed"


def distinct_words(names: Sequence[str]) -> list[str]:
    """A word for each name. One that is a word already stays as it is, and others that would clash get a number."""
    taken = {name for name in names if word(name) == name}

    def free_word(name: str) -> str:
        numbered = (word(name) if number == 1 else f"{word(name)}_{number}" for number in count(1))
        taken.add(found := next(each for each in numbered if each not in taken))
        return found

    return [name if word(name) == name else free_word(name) for name in names]
