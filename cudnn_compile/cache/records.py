"""Records of what graph files resolve to, so that a lookup need not parse and infer a whole model.

A record states a fact that cannot go stale: this text, read by this code, gives this graph at these parameters. All
three are in its name. It says nothing of plans, which are found by their keys as ever. So a record that is absent or
damaged costs only time.
"""

import json
import os
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from cudnn_compile.cache.key import Fingerprint, digest
from cudnn_compile.cache.store import RECORDS, Store
from cudnn_compile.diagnostics import UsageError
from cudnn_compile.files import write_atomically
from cudnn_compile.ir import Graph
from cudnn_compile.version import __version__

if TYPE_CHECKING:
    from cudnn_compile.pipeline.building import CompileInput

OUTLINE = "file.record"  # beside the records of a file's points
_TITLE_KEYS = ("name", "params")
_LARGEST_FILE_BYTES = 2**26  # the reader refuses a larger one, so it has no record
_MOST_REMEMBERED = 256

_PACKAGE = Path(__file__).parents[1]
# The code between a file's text and its fingerprint. Two checkouts of one release may differ in it.
READER_CODE = (
    *("spec/*.py", "ops/*.py", "ir/*.py", "sizes/*.py", "discovery.py", "dtypes.py", "rounding.py"),
    *("pipeline/building.py", "cache/key.py", "cache/records.py"),
)


def _reader_digest() -> str:
    paths = (path for pattern in READER_CODE for path in sorted(_PACKAGE.glob(pattern)))
    return digest("\0".join([__version__, *(path.read_text(encoding="utf-8") for path in paths)]))


_READER = _reader_digest()


def _source_digest(path: str | os.PathLike[str], text: str) -> str:
    """The file's name counts: its suffix picks the parser, and its stem may name the graph."""
    return digest(f"{_READER} {Path(path).name!a} {text}")


def _point_name(params: Mapping[str, int], ranged: Container[str], overrides: Mapping[str, Any]) -> str:
    """One record serves every value of the parameters that have ranges."""
    fixed = {name: value for name, value in params.items() if name not in ranged}
    return f"{digest(ascii((fixed, overrides)))}.record"


def untitled(document: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in document.items() if key not in _TITLE_KEYS}


def body_digest(document: Mapping[str, Any]) -> str:
    """Of all that a resolved graph's document holds but its name and parameters."""
    return digest(json.dumps(untitled(document), check_circular=False))


@dataclass(frozen=True)
class Point:
    """What a graph file resolves to at one setting of its parameters and options."""

    fingerprint: Fingerprint
    title: Mapping[str, Any]  # the document's name and parameters
    body: str  # its `body_digest`

    @classmethod
    def of(cls, graph: Graph) -> Self:
        from cudnn_compile.spec import to_document

        document = to_document(graph)
        title = {key: document[key] for key in _TITLE_KEYS if key in document}
        return cls(Fingerprint.of(graph), title, body_digest(document))


def _checksum(path: Path, text: str) -> str:
    return digest(f"{path.parent.name}/{path.name} {text}")


def read(path: Path) -> dict[str, Any] | None:
    """None unless the record is there, whole, and under its own name."""
    with suppress(OSError, ValueError):
        checksum, _, text = path.read_text(encoding="ascii").partition("\n")
        if checksum == _checksum(path, text):
            return dict(json.loads(text))
    return None


def write(store: Store, path: Path, content: Mapping[str, Any]) -> None:
    text = json.dumps(content)
    with store.locked():
        write_atomically(path, f"{_checksum(path, text)}\n{text}".encode())


class Records:
    """Those in a cache, and those that this object has been told to remember."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._remembered: dict[Path, dict[str, Any]] = {}

    def find(self, path: Path, params: Mapping[str, int], overrides: Mapping[str, Any]) -> Point | None:
        """The point of a graph file, as that file is now."""
        try:
            if not path.is_file() or path.stat().st_size > _LARGEST_FILE_BYTES:  # a pipe can be read only once
                return None
            content = path.read_bytes()
            folder = self._folder(path, content.decode(json.detect_encoding(content)))
        except (OSError, ValueError):
            return None
        if not (outline := self._read(folder / OUTLINE)) or any(type(value) is not int for value in params.values()):
            return None
        params = {**outline["params"], **params}
        if not (found := self._read(folder / _point_name(params, outline["ranged"], overrides))):
            return None
        tuned_for = {name: params[name] for name in outline["ranged"]}
        fingerprint = Fingerprint(**{**found["fingerprint"], "tuned_for": tuned_for})
        return Point(fingerprint, found["title"], found["body"])

    def add(self, source: "CompileInput", graph: Graph) -> None:
        """Records that `source` resolved to `graph`, unless the cache has that or cannot be written."""
        with suppress(UsageError):
            for path, content in self._lacking(source, graph):
                write(self._store, path, content)

    def remember(self, source: "CompileInput", graph: Graph) -> None:
        """As `add`, but in memory."""
        if len(self._remembered) >= _MOST_REMEMBERED:
            self._remembered.clear()
        self._remembered.update(self._lacking(source, graph))

    def _folder(self, path: str | os.PathLike[str], text: str) -> Path:
        return self._store.folder / RECORDS / _source_digest(path, text)

    def _read(self, path: Path) -> dict[str, Any] | None:
        return self._remembered.get(path) or read(path)

    def _lacking(self, source: "CompileInput", graph: Graph) -> Iterator[tuple[Path, dict[str, Any]]]:
        if not source.file.text:
            return  # a dict, or the graph inside a plan
        folder = self._folder(source.file.path, source.file.text)  # the text that was parsed: the file may have changed
        ranged = list(source.file.ranges)
        if not self._read(folder / OUTLINE):
            yield folder / OUTLINE, {"release": __version__, "params": dict(source.file.params), "ranged": ranged}
        if not self._read(path := folder / _point_name(graph.params, ranged, source.overrides)):
            yield path, {"release": __version__, **asdict(Point.of(graph))}
