"""Which file `compile` writes for each source, so that no plan takes the place of an input or of another plan."""

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from cudnn_compile import spec
from cudnn_compile.cache.store import PLANS
from cudnn_compile.diagnostics import GraphError, UsageError
from cudnn_compile.plan import plan_file


class Destinations:
    """A graph's plan is `folder/NAME.plan`. A plan that is rebuilt keeps its file's name, whatever its graph's is."""

    def __init__(self, folder: Path, inputs: Sequence[Path]) -> None:
        self._folder = folder
        self._inputs = {_inode(path): path for path in inputs}
        self._graph_names = spec.PlanNames()
        self._writers: dict[str, Path] = {}  # the source of each file that will be written

    def claim(self, file: spec.GraphFile) -> Path | None:
        """None if another name of the same source has claimed the same file. Raises Error if it may not be written."""
        source = Path(file.path)
        if plan_file.is_plan(source):
            path = self._folder / source.name
        elif clashes := self._graph_names.claim(file):
            raise GraphError(clashes)
        else:
            path = self._folder / f"{file.name}.plan"
        inode = _inode(path)
        in_place = plan_file.is_plan(source) and inode == _inode(source)
        is_other_input = inode is not None and inode in self._inputs and not in_place
        plan_file.check_destination(path, [self._inputs[inode]] if is_other_input else [])
        if in_place and _is_cache_entry(path):
            raise UsageError(f"{path} is an entry of a cache, which `cache build` rebuilds; choose another output")
        writer = self._writers.setdefault(_identity(path), source)
        if writer == source:
            return path
        if os.path.realpath(writer) == os.path.realpath(source):
            return None
        raise UsageError(f"{writer} and {source} would both write {path}; compile them to different folders")


def _inode(path: Path) -> tuple[int, int] | None:
    """What all the names of one file share; None if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _identity(path: Path) -> str:
    """Links are followed. Some file systems ignore case, so this does too."""
    return unicodedata.normalize("NFC", os.path.realpath(path)).casefold()


def _is_cache_entry(path: Path) -> bool:
    return path.resolve().parent.parent.name == PLANS and plan_file.read(path).cache_key is not None
