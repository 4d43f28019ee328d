"""Renders diagnostics for people, for programs, and for GitHub."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import quote

import click

from cudnn_compile.codes import Code
from cudnn_compile.diagnostics import Diagnostic, Error, GraphError
from cudnn_compile.version import __version__

_TOKEN = re.compile(r'"[^"]*"|\'[^\']*\'|[^\s,:\[\]{}]+')
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_CONTEXT = 100  # characters on each side of the marker: a minified file is one line
_CONSEQUENCES = {
    "error": "The graph cannot be compiled.",
    "warning": "The graph can be compiled, but this is probably unintended.",
    "note": "This is not a fault.",
}


def tally(diagnostics: Sequence[Diagnostic]) -> str:
    counts = Counter(each.severity for each in diagnostics)
    return ", ".join(plural(count, severity) for severity, count in sorted(counts.items())) or "no faults"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def text(diagnostics: Sequence[Diagnostic]) -> str:
    return "".join(f"{_paragraph(each)}\n\n" for each in diagnostics)


def failure(error: Error) -> str:
    if isinstance(error, GraphError):
        return text(error.diagnostics) + f"{error.label}: {tally(error.diagnostics)}"
    return f"{error.label}: {error}"


def out_of_memory(error: MemoryError | OSError) -> str:
    detail = f" ({error})" if str(error) else ""
    return (
        f"out of memory: the host, not the GPU, has too little memory for this{detail}; free some, or use smaller sizes"
    )


def _paragraph(fault: Diagnostic) -> str:
    colour = {"error": "red", "warning": "yellow", "note": "cyan"}[fault.severity]
    label = click.style(f"{fault.severity}[{fault.code}]", fg=colour, bold=True)
    lines = [
        f"{_CONTROL.sub(' ', fault.path)}:{fault.line}:{fault.column}: {label}: {_CONTROL.sub(' ', fault.message)}"
    ]
    margin = " " * len(str(fault.line))
    if fault.source_line:
        at = fault.column - 1
        cut_start = "..." if at > _CONTEXT else ""
        cut_end = "..." if len(fault.source_line) > at + _CONTEXT else ""
        before = cut_start + _CONTROL.sub(" ", fault.source_line[max(at - _CONTEXT, 0) : at])
        after = _CONTROL.sub(" ", fault.source_line[at : at + _CONTEXT])
        marker = "^" * _width(token[0]) if (token := _TOKEN.match(after)) else "^"
        lines.append(f" {fault.line} | {before}{after}{cut_end}")
        lines.append(f" {margin} | {' ' * _width(before)}{click.style(marker, fg=colour, bold=True)}")
    if fault.help:
        lines.append(f" {margin} = help: {fault.help}")
    return "\n".join(lines)


def _width(characters: str) -> int:
    """Columns on a terminal."""
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in characters if not unicodedata.combining(c))


def _json(diagnostics: Sequence[Diagnostic]) -> str:
    keys = ("path", "line", "column", "severity", "code", "message", "help")
    return json.dumps([{key: getattr(each, key) for key in keys} for each in diagnostics], indent=2) + "\n"


def _with_help(fault: Diagnostic) -> str:
    return f"{fault.message}\nhelp: {fault.help}" if fault.help else fault.message


def _github(diagnostics: Sequence[Diagnostic]) -> str:
    """Workflow commands, which GitHub Actions shows as annotations."""

    def escape(value: str, special: str = "") -> str:
        return re.sub(f"[%\r\n{special}]", lambda match: f"%{ord(match[0]):02X}", value)

    return "".join(
        f"::{'notice' if each.severity == 'note' else each.severity} "
        f"file={escape(each.path, ':,')},line={each.line},col={each.column},title={each.code}"
        f"::{escape(_with_help(each))}\n"
        for each in diagnostics
    )


def _uri(path: Path) -> str:
    """Code scanning matches a result to a file by its path from the repository's root."""
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return path.as_uri() if path.is_absolute() else quote(path.as_posix(), errors="surrogateescape")


def _sarif_message(words: str) -> dict[str, str]:
    """In SARIF's plain text, `{0}` would be a placeholder and `[a](b)` a link."""
    return {"text": words.replace("{", "{{").replace("}", "}}").replace("](", "\\](")}


def _sarif_rule(code: Code) -> dict[str, object]:
    return {
        "id": str(code),
        "shortDescription": _sarif_message(code.summary),
        "fullDescription": _sarif_message(f"{code.summary} {_CONSEQUENCES[code.severity]}"),
        "help": _sarif_message(code.remedy),
        "defaultConfiguration": {"level": code.severity},
    }


def _sarif(diagnostics: Sequence[Diagnostic]) -> str:
    rules = [_sarif_rule(code) for code in Code]
    results = [
        {
            "ruleId": each.code,
            "level": each.severity,
            "message": _sarif_message(_with_help(each)),
            "locations": [
                {
                    "physicalLocation": {
                        "artifactLocation": {"uri": _uri(Path(each.path))},
                        "region": {"startLine": each.line, "startColumn": each.column},
                    }
                }
            ],
        }
        for each in diagnostics
    ]
    driver = {"name": "cudnn-compile", "version": __version__, "rules": rules}
    run = {"tool": {"driver": driver}, "columnKind": "unicodeCodePoints", "results": results}
    log = {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}
    return json.dumps(log, indent=2) + "\n"


FORMATS: dict[str, Callable[[Sequence[Diagnostic]], str]] = {
    "text": text,
    "json": _json,
    "github": _github,
    "sarif": _sarif,
}
