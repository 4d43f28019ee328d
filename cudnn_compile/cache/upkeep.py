"""Checking, merging and pruning caches."""

import os
import re
import time
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from cudnn_compile.cache import records
from cudnn_compile.cache.entries import Entry, UnreadableError
from cudnn_compile.cache.key import Fingerprint, Machine, Query
from cudnn_compile.cache.store import PLANS, RECORDS, REGIONS, Store, names_in
from cudnn_compile.diagnostics import PlanError
from cudnn_compile.ir import Graph
from cudnn_compile.plan.obsolete import release_numbers
from cudnn_compile.plan.plan_file import NewerFormatError
from cudnn_compile.tune.settings import Settings
from cudnn_compile.version import __version__

_TEMPORARY_FILE = re.compile(r"\.[0-9a-f]{16}\.tmp")  # what a writer that was killed leaves
_ABANDONED_AFTER_SECONDS = 3600
_DAY_SECONDS = 86400


def examine(store: Store, *kinds: str, deeply: bool = False) -> Iterator[tuple[Path, Entry | PlanError]]:
    """Each entry, or what is wrong with it. `deeply` also decodes it, and computes a plan's key from its graph."""
    for path in store.paths(*kinds):
        try:
            if entry := Entry.read(path):
                if deeply and entry.plan() and not entry.is_region and store.plan_path(entry.request()) != path:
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
    for path in source.paths(RECORDS):
        copy = into.folder / path.relative_to(source.folder)
        if not records.read(copy) and (content := records.read(path)):
            records.write(into, copy, content)


def graph_key(graph: Graph) -> str:
    """A key of the graph alone, whatever the machine, the options and the sizes in its ranges that it is tuned for."""
    fingerprint = replace(Fingerprint.of(graph), options={}, tuned_for={})
    return Query(fingerprint, Settings(), Machine("", "")).key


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
        if self == Selection() or (self.regions and not entry.is_region):
            return False
        if self.gpu is not None and self.gpu.casefold() not in entry.machine.gpu.casefold():
            return False
        if self.cudnn_version is not None and not _is_tied_to_cudnn(entry, self.cudnn_version):
            return False
        if self.older_than_days is not None and _age(entry.path) < self.older_than_days * _DAY_SECONDS:
            return False
        if self.unused_by is None:
            return True
        return not entry.is_region and graph_key(entry.request().graph) not in self.unused_by


def _is_tied_to_cudnn(entry: Entry, version: str) -> bool:
    """`version` may leave out its last parts, as 9.19 does."""
    return not entry.serves_any_cudnn and f"{entry.machine.cudnn_version}.".startswith(f"{version}.")


def _age(path: Path) -> float:
    return time.time() - path.lstat().st_mtime


def prunable(store: Store, selection: Selection) -> Iterator[tuple[Path, str]]:
    """The selected entries and those that nothing can use, each with a description."""
    for path, found in examine(store, PLANS, REGIONS, deeply=True):
        if path.is_dir():
            continue
        if not isinstance(found, Entry):
            # One that we may not read, or that a later release wrote, may be undamaged.
            if selection == Selection(everything=True) or not isinstance(found, NewerFormatError | UnreadableError):
                yield path, "unusable"
        elif found.is_region and found.merit.is_outdated:
            yield path, "a region of an earlier release"
        elif selection.has(found):
            subject = f"a region of {found}" if found.is_region else str(found)
            yield path, f"{subject} for {found.requirements}"
    for folder in (*store.folders(PLANS), *store.folders(REGIONS), *store.folders(RECORDS)):
        for path in (folder / name for name in names_in(folder, _TEMPORARY_FILE)):
            with suppress(FileNotFoundError):
                if path.is_file() and _age(path) > _ABANDONED_AFTER_SECONDS:
                    yield path, "an interrupted write"


def _leads_to_a_plan(store: Store, record: Path) -> bool:
    """Whether this release or a later one wrote the record of a point, and there is a plan of its family and size."""
    if not (content := records.read(record)):
        return not os.access(record, os.R_OK)
    if content["release"] != __version__:
        return release_numbers(content["release"]) >= release_numbers(__version__)
    fingerprint = content["fingerprint"]
    return bool(store.names_of_size(fingerprint["family"], fingerprint["size"]))


def remove_unused_records(store: Store) -> None:
    for folder, paths in groupby(store.paths(RECORDS), lambda path: path.parent):
        points = [path for path in paths if path.name != records.OUTLINE and path.is_file()]
        unused = [path for path in points if not _leads_to_a_plan(store, path)]
        if unused == points and (folder / records.OUTLINE).is_file():
            unused.append(folder / records.OUTLINE)
        for path in unused:
            remove(store, path)


def remove(store: Store, path: Path) -> None:
    with store.locked():
        path.unlink(missing_ok=True)
        with suppress(OSError):  # it holds something else
            path.parent.rmdir()
