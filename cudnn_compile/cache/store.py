"""A cache's folder: `plans/FAMILY/SIZE-KEY.plan`, `regions/KE/KEY.region` and `records/FILE/POINT.record`.

Each file's name follows from what it holds, so there is no index to fall out of step.
"""

import copy
import fcntl
import os
import re
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from cudnn_compile.cache.entries import VERIFIED, Entry, Merit
from cudnn_compile.cache.key import Query
from cudnn_compile.cache.location import user_folder
from cudnn_compile.diagnostics import PlanError, UsageError
from cudnn_compile.files import write_atomically
from cudnn_compile.plan import plan_file
from cudnn_compile.plan.obsolete import release_numbers
from cudnn_compile.plan.plan_file import NewerFormatError, PlanFile

PLANS, REGIONS, RECORDS = "plans", "regions", "records"
SETTLED_SECONDS = 2  # until then, a further change to a folder might get the same timestamp
_ENTRIES_KEPT = 8
_FOLDERS = {
    PLANS: re.compile(r"[0-9a-f]{8}"),
    REGIONS: re.compile(r"[0-9a-f]{2}"),
    RECORDS: re.compile(r"[0-9a-f]{40}"),
}
_FILES = {
    PLANS: re.compile(r"[0-9]+-[0-9a-f]{40}\.plan"),
    REGIONS: re.compile(r"[0-9a-f]{40}\.region"),
    RECORDS: re.compile(r"([0-9a-f]{40}|file)\.record"),
}


class Label(NamedTuple):
    """What a plan's key hides, and a lookup may take another value of."""

    cudnn_version: str
    tuned_for: Mapping[str, int]


def names_in(folder: Path, pattern: re.Pattern[str]) -> list[str]:
    try:
        return list(filter(pattern.fullmatch, os.listdir(folder)))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise UsageError(f"cannot read {folder}: {error.strerror}") from None


def _plan_name(request: Query) -> str:
    return f"{request.size}-{request.key}.plan"


class Store:
    """The files in `folder`, by default the user's cache. Reading takes no lock and writes nothing."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder = user_folder() if folder is None else Path(folder)
        self._listings: dict[str, tuple[float, list[tuple[int, str]]]] = {}
        self._labels: dict[str, Label] = {}  # by a plan's file name, whose key fixes them for good
        self._read: Callable[[Path], Entry | None] = Entry.read

    def for_one_lookup(self) -> "Store":
        """The same store, but one that does not read again the last few entries that it read."""
        same = copy.copy(self)
        same._read = lru_cache(_ENTRIES_KEPT)(Entry.read)
        return same

    def plan_path(self, request: Query) -> Path:
        return self.folder.joinpath(f"{PLANS}/{request.family}/{_plan_name(request)}")

    def region_path(self, key: str) -> Path:
        return self.folder / REGIONS / key[:2] / f"{key}.region"

    def find(self, request: Query) -> Entry | None:
        """The request's own entry, if that is verified. Otherwise the best of it and those that serve any cuDNN.

        Raises PlanError if its own entry is damaged.
        """
        own = self._read(self.plan_path(request))
        if own and own.merit.level >= VERIFIED:
            return own
        entries = [own] if own else []
        for version in self._other_cudnn_versions(request):
            entry = self.peek(request.family, _plan_name(request.with_cudnn(version)))
            if entry and entry.serves_any_cudnn:
                entries.append(entry)
        return max(entries, key=lambda entry: entry.merit, default=None)

    def labels_beside(self, request: Query) -> list[Label]:
        """Those under which the request may be filed too.

        The same graph has the same family and size under each. So only those plans are read, and each only once.
        """
        family, own_name = request.family, _plan_name(request)
        names = [name for name in self.names_of_size(family, request.size) if name != own_name]
        for name in names:
            if name not in self._labels and (entry := self.peek(family, name)):
                self._labels[name] = Label(entry.machine.cudnn_version, entry.tuned_for)
        return [self._labels[name] for name in names if name in self._labels]

    def _other_cudnn_versions(self, request: Query) -> list[str]:
        """Newest first."""
        versions = {label.cudnn_version for label in self.labels_beside(request)}
        return sorted(versions - {request.machine.cudnn_version}, key=release_numbers, reverse=True)

    def add(self, request: Query, plan: PlanFile) -> None:
        self.put(self.plan_path(request), plan_file.encode(replace(plan, cache_key=request.key)), Merit.of_plan(plan))

    def add_region(self, region: PlanFile) -> None:
        assert region.cache_key
        self.put(self.region_path(region.cache_key), plan_file.encode(region), Merit.of_plan(region))

    def put(self, path: Path, data: bytes, merit: Merit) -> bool:
        """Writes an entry, unless one as good is there. A failure is a UsageError, and leaves what was there."""
        with self.locked():
            try:
                if (held := Entry.read(path)) and held.merit >= merit:
                    return False
            except NewerFormatError:
                return False
            except PlanError:
                pass
            write_atomically(path, data)
        return True

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other writers out. The lock is on the folder itself, and ends with its holder."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise UsageError(f"cannot write {self.folder}: {error.strerror}") from None
        try:
            with suppress(OSError):  # some network file systems have no locks; writes are atomic without them
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def folders(self, kind: str) -> list[Path]:
        return [self.folder / kind / name for name in sorted(names_in(self.folder / kind, _FOLDERS[kind]))]

    def paths(self, *kinds: str) -> Iterator[Path]:
        """Every file that has an entry's place and name."""
        for kind in kinds:
            for folder in self.folders(kind):
                yield from (folder / name for name in sorted(names_in(folder, _FILES[kind])))

    def sizes(self, family: str) -> list[tuple[int, str]]:
        """The size and the file name of each plan of a family, in order. It is listed again only once it changes."""
        folder, now = self.folder / PLANS / family, time.time()
        try:
            changed = folder.stat().st_ctime
        except OSError:
            return []
        if (known := self._listings.get(family)) and known[0] == changed:
            return known[1]
        listing = sorted((int(name.partition("-")[0]), name) for name in names_in(folder, _FILES[PLANS]))
        if abs(now - changed) > SETTLED_SECONDS:
            self._listings[family] = changed, listing
        return listing

    def names_of_size(self, family: str, size: int) -> list[str]:
        listing = self.sizes(family)
        return [name for _, name in listing[bisect_left(listing, (size,)) : bisect_left(listing, (size + 1,))]]

    def peek(self, family: str, name: str) -> Entry | None:
        """The plan with this file name, or None if it is damaged or absent."""
        try:
            return self._read(self.folder / PLANS / family / name)
        except PlanError:
            return None
