"""Reads YAML or JSON into data with positions, without recursion.

A YAML scalar stays text unless it is null or an integer in its usual form. The key that it belongs to decides what it
means, so `on` can name a tensor and `1e-5` is a number.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import yaml

from cudnn_compile.codes import Code
from cudnn_compile.diagnostics import Diagnostic, GraphError, UsageError
from cudnn_compile.files import refuse_model
from cudnn_compile.spec import limits
from cudnn_compile.spec.faults import describe
from cudnn_compile.spec.source import LINE_BREAK, Map, Position, Seq, SourceText

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = frozenset(("", "~", "null", "Null", "NULL"))
_CORE_TAGS = {"!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq"))}
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,30}")
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[][{}]|\r\n?|\n|[^][{}\s,:]+')
_LEADING_BLANKS = re.compile(r"(?<![^\r\n])[ \t]++(?=[#\r\n]|\Z)")
_INVISIBLE = {"\t": "indent YAML with spaces, not tabs", "\xa0": "replace the no-break space (U+00A0) with a space"}
_TOO_DEEP = f"nesting is over the limit of {limits.NESTING} levels"
_JSON_WORDS = {"null": None, "true": True, "false": False}


def read(path: Path) -> tuple[SourceText, list[Diagnostic]]:
    """The file's document and its repeated keys. Raises GraphError if there is no document to check further."""
    refuse_model(path)
    source = SourceText(str(path))
    builder = _Builder(source)
    try:
        with path.open("rb") as file:
            # Asking for the limit at once would allocate that much for every small file.
            content = file.read(2**16)
            if len(content) == 2**16:
                content += file.read(limits.FILE_BYTES)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > limits.FILE_BYTES:
        builder.stop(Code.LIMIT, (0, 0), f"the file is over the limit of {limits.FILE_BYTES // 2**20} MiB")
    try:
        source.text = content.decode(json.detect_encoding(content))  # YAML marks its encodings as JSON does
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding).removeprefix("\ufeff")
        message = f"byte 0x{error.object[error.start]:02x} is not {error.encoding.upper()}"
        source.text = before
        builder.stop(Code.ENCODING, _end_of(before), message, _advice_on_bytes(content))
    parse = _parse_json if path.suffix.lower() == ".json" else _parse_yaml
    parse(source.text, builder)
    return source, builder.diagnostics


def _advice_on_bytes(content: bytes) -> str:
    from cudnn_compile.plan.plan_file import MAGIC  # slow to import, and only this fault needs it

    if content.startswith(MAGIC):
        return "this is a plan, not a graph file: `inspect` describes it, and `verify` checks it"
    return "save the file as UTF-8"


def _end_of(text: str) -> Position:
    lines = LINE_BREAK.split(text)
    return len(lines) - 1, len(lines[-1])


@dataclass(slots=True)
class _Open:
    """A collection whose end has not been read."""

    value: Map | Seq
    position: Position
    anchor: str | None
    values_before: int
    key: str | None = None
    key_position: Position = (0, 0)
    merges: bool = False


class _Builder:
    """Assembles a parser's events into `source.data`."""

    def __init__(self, source: SourceText) -> None:
        self.source = source
        self.diagnostics: list[Diagnostic] = []
        self.stack: list[_Open] = []
        self.anchors: dict[str, tuple[Any, int]] = {}
        self.values = self.aliased = 0
        self.wants_key = False

    def stop(self, code: Code, position: Position, message: str, help: str | None = None) -> NoReturn:
        raise GraphError([*self.diagnostics, self.source.diagnostic(code, position, message, help)]) from None

    def open(self, value: Map | Seq, position: Position, anchor: str | None = None) -> None:
        if self.wants_key:
            self.stop(Code.SYNTAX, position, "a key must be a name, not a list or a mapping")
        if len(self.stack) == limits.NESTING:
            self.stop(Code.LIMIT, position, _TOO_DEEP)
        self.stack.append(_Open(value, position, anchor, self.values))
        self.wants_key = type(value) is Map

    def close(self) -> None:
        done = self.stack.pop()
        if done.merges and isinstance(done.value, Map):
            self._merge(done.value)
        if done.anchor:
            self.anchors[done.anchor] = done.value, self.values - done.values_before + 1
        self.wants_key = False
        self.add(done.value, done.position)

    def add(self, value: Any, position: Position) -> None:
        self.values += 1
        if self.values > limits.VALUES:
            self.stop(Code.LIMIT, position, f"the file is over the limit of {limits.VALUES:,} values")
        if not self.stack:
            if value is not None:
                if self.source.data is not None:
                    self.stop(Code.SYNTAX, position, "a second document starts here", "keep one graph in a file")
                self.source.data, self.source.start = value, position
            return
        top = self.stack[-1]
        holder = top.value
        if isinstance(holder, Seq):
            if len(holder) == limits.NODES:
                self.stop(Code.LIMIT, position, f"the list is over the limit of {limits.NODES:,} nodes or other items")
            holder.append(value)
            holder.positions.append(position)
        elif top.key is None:
            top.key, top.key_position, self.wants_key = str(value), position, False
        else:
            if top.key in holder:
                message = f"the key {describe(top.key)} is already on line {holder.positions[top.key][0][0] + 1}"
                self.diagnostics.append(self.source.diagnostic(Code.DUPLICATE_KEY, top.key_position, message))
            else:
                holder[top.key], holder.positions[top.key] = value, (top.key_position, position)
            top.key, self.wants_key = None, True

    def add_alias(self, anchor: str, position: Position) -> None:
        if anchor not in self.anchors:
            self.stop(Code.SYNTAX, position, f"no finished anchor {describe(anchor)} comes before this alias")
        value, size = self.anchors[anchor]
        if self.wants_key and isinstance(value, Map | Seq):
            self.open(value, position)
        self.values += size - 1
        self.aliased += size
        if self.aliased > limits.ALIASED_VALUES:
            self.stop(Code.LIMIT, position, f"aliases expand past the limit of {limits.ALIASED_VALUES:,} values")
        self.add(value, position)

    def _merge(self, mapping: Map) -> None:
        merged, (position, _) = mapping.pop("<<"), mapping.positions.pop("<<")
        for other in merged if isinstance(merged, Seq) else [merged]:
            if not isinstance(other, Map):
                self.stop(Code.SYNTAX, position, f"`<<` merges mappings, not {describe(other)}")
            for key, value in other.items():
                if key not in mapping:
                    mapping[key], mapping.positions[key] = value, other.positions[key]


def _parse_yaml(text: str, builder: _Builder) -> None:
    # YAML allows tabs on a line that is blank or only a comment, but libyaml does not.
    text = _LEADING_BLANKS.sub(lambda blanks: " " * len(blanks[0]), text) if "\t" in text else text
    try:
        for event in iter(_LOADER(text).get_event, None):
            _take_event(event, builder)
    except yaml.MarkedYAMLError as error:
        mark, begun = error.problem_mark, error.context_mark
        assert mark is not None
        if "nesting depth" in str(error.problem):  # libyaml reads ahead, and can meet a limit of its own first
            builder.stop(Code.LIMIT, (mark.line, mark.column), _TOO_DEEP)
        context = f" {error.context} that starts on line {begun.line + 1}" if begun and begun.line != mark.line else ""
        near = "".join(LINE_BREAK.split(text)[(begun or mark).line : mark.line + 1])
        help = next((advice for character, advice in _INVISIBLE.items() if character in near), None)
        builder.stop(Code.SYNTAX, (mark.line, mark.column), f"invalid YAML: {error.problem}{context}", help)
    except yaml.reader.ReaderError as error:
        before = text.partition(chr(error.character))[0]
        builder.stop(Code.SYNTAX, _end_of(before), f"YAML does not allow the character U+{error.character:04X}")


def _take_event(event: Any, builder: _Builder) -> None:
    kind = type(event)
    if kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
        builder.close()
    elif isinstance(event, yaml.NodeEvent):
        mark: Any = event.start_mark
        position, anchor = (mark.line, mark.column), event.anchor
        if (tag := getattr(event, "tag", None)) and tag not in _CORE_TAGS:
            builder.stop(Code.SYNTAX, position, f"the YAML tag {describe(tag)} has no meaning in a graph")
        if isinstance(event, yaml.ScalarEvent):
            value: Any = event.value
            if not (builder.wants_key or event.style):
                value = None if value in _NULLS else _number(value)
            elif value == "<<" and not event.style:
                builder.stack[-1].merges = True
            weight = len(event.value) // limits.CHARACTERS_A_VALUE
            builder.values += weight
            if anchor:
                builder.anchors[anchor] = value, 1 + weight
            builder.add(value, position)
        elif kind is yaml.AliasEvent:
            builder.add_alias(str(anchor), position)
        else:
            builder.open(Map() if kind is yaml.MappingStartEvent else Seq(), position, anchor)


def _number(text: str) -> int | str:
    return int(text) if _INTEGER.fullmatch(text) else text


def _parse_json(text: str, builder: _Builder) -> None:
    """The standard parser judges the syntax, but keeps no positions, so the tokens are then walked."""
    try:
        if text.strip():
            json.loads(text, parse_int=len, object_pairs_hook=len)  # `len` is a cheap hook: the result is unused
    except json.JSONDecodeError as error:
        builder.stop(Code.SYNTAX, _end_of(text[: error.pos]), f"invalid JSON: {error.msg}")
    except RecursionError:
        pass  # the walk finds where the nesting limit is passed
    line = line_start = 0
    for match in _JSON_TOKEN.finditer(text):
        token, position = match[0], (line, match.start() - line_start)
        first = token[0]
        if first == '"':
            builder.add(json.loads(token) if "\\" in token else token[1:-1], position)
        elif first in "\r\n":
            line, line_start = line + 1, match.end()
        elif first in "[{":
            builder.open(Map() if first == "{" else Seq(), position)
        elif first in "]}":
            builder.close()
        else:
            builder.add(_JSON_WORDS[token] if token in _JSON_WORDS else _number(token), position)
