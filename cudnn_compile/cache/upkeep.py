"""Checking, merging and pruning caches."""

import re
import time
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cudnn_compile.cache.entries import Entry, UnreadableError
from cudnn_compile.cache.key import Machine, Request
from cudnn_compile.cache.store import PLANS, REGIONS, Store, names_in
from cudnn_compile.diagnostics import PlanError
from cudnn_compile.ir import Graph, Options
from cudnn_compile.plan.plan_file import NewerFormatError
from cudnn_compile.tune.settings import Settings

_DRAFT = re.compile(r"\.[0-9a-f]{16}\.tmp")  # what a writer that was killed leaves
_DRAFT_SECONDS = 3600
_DAY_SECONDS = 86400


def is_region(path: Path) -> bool:
    return path.suffix == ".region"


def examine(store: Store, *kinds: str, deeply: bool = False) -> Iterator[tuple[Path, Entry | PlanError]]:
    """Each entry, or what is wrong with it. `deeply` also decodes it, and computes a plan's key from its graph."""
    for path in store.paths(*kinds):
        try:
            if entry := Entry.read(path):
                if deeply and entry.plan() and not is_region(path) and store.plan_path(entry.request()) != path:
                    raise PlanError(f"{path} holds another plan than its name says")
                yield path, entry
        except PlanError as error:
            yield path, error


def merge(source: Store, into: Store) -> Iterator[bool | PlanError]:
    """For each entry of `source`: whether it was new or better, or what is wrong with it."""
    for path, found in examine(source, PLANS, REGIONS, deeply=True):
        if isinstance(found, Entry):
            yield into.put(into.folder / path.relative_to(source.folder), found.data, found.merit)
        else:
            yield found


def graph_key(graph: Graph) -> str:
    """A key of the graph alone, whatever the machine and the options."""
    return Request(Graph("", graph.tensors, graph.nodes, Options()), Settings(), Machine("", "")).key


@dataclass(frozen=True)
class Selection:
    """The entries that meet every condition that is given; with no condition, none."""

    everything: bool = False
    regions: bool = False
    gpu: str | None = None
    cudnn_version: str | None = None
    older_than_days: float | None = None
    unused_by: Container[str] | None = None  # the `graph_key`s of the plans to keep

    def has(self, entry: Entry) -> bool:
        gpu, version = entry.machine
        if self == Selection() or (self.regions and not is_region(entry.path)):
            return False
        if self.gpu is not None and self.gpu.casefold() not in gpu.casefold():
            return False
        if self.cudnn_version is not None and not f"{version}.".startswith(f"{self.cudnn_version}."):
            return False
        if self.older_than_days is not None and _age(entry.path) < self.older_than_days * _DAY_SECONDS:
            return False
        if self.unused_by is None:
            return True
        return not is_region(entry.path) and graph_key(entry.request().graph) not in self.unused_by


def _age(path: Path) -> float:
    return time.time() - path.lstat().st_mtime


def prunable(store: Store, selection: Selection) -> Iterator[tuple[Path, str]]:
    """The selected entries and those that nothing can use, each with a description."""
    for path, found in examine(store, PLANS, REGIONS, deeply=True):
        if path.is_dir():
            continue
        if not isinstance(found, Entry):
            # One that we may not read, or that a later release wrote, may well be whole.
            if selection == Selection(everything=True) or not isinstance(found, NewerFormatError | UnreadableError):
                yield path, "unusable"
        elif is_region(path) and found.merit.is_outdated:
            yield path, "a region of an earlier release"
        elif selection.has(found):
            yield path, f"{'a region of ' * is_region(path)}{found} for {found.machine}"
    for folder in (*store.folders(PLANS), *store.folders(REGIONS)):
        for path in (folder / name for name in names_in(folder, _DRAFT)):
            with suppress(FileNotFoundError):
                if path.is_file() and _age(path) > _DRAFT_SECONDS:
                    yield path, "an interrupted write"


def remove(store: Store, path: Path) -> None:
    with store.locked():
        path.unlink(missing_ok=True)
        with suppress(OSError):  # it holds something else
            path.parent.rmdir()
