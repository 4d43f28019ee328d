"""How far each graph's compile has come: as a log, and as a status for a terminal."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

_LOG_EVERY_S = 2.0

_log = logging.getLogger(__name__)
_lock = threading.Lock()
_under_way: list["_Stage"] = []


@dataclass(eq=False)
class _Stage:
    graph: str
    work: str
    total: int
    done: int = 0
    logged_at: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        return f"{self.graph}: {self.work}" + (f", {self.done} of {self.total}" if self.total > 1 else "")

    def advance(self) -> None:
        with _lock:
            self.done, now = self.done + 1, time.monotonic()
            is_due = self.total > 1 and (self.done == self.total or now - self.logged_at >= _LOG_EVERY_S)
            if is_due:
                self.logged_at = now
            line = str(self)
        if is_due:
            _log.info("%s", line)


@contextmanager
def stage(graph: str, work: str, total: int = 1) -> Iterator[Callable[[], None]]:
    """The block does `work` on a graph, in `total` pieces. Any thread calls the result as it finishes one."""
    current = _Stage(graph, work, total)
    _log.info("%s", str(current))
    with _lock:
        _under_way.append(current)
    try:
        yield current.advance
    finally:
        with _lock:
            _under_way.remove(current)


def status() -> str:
    """The stage in this process that has the most left to do, or an empty string."""
    with _lock:
        return str(max(_under_way, key=lambda each: each.total - each.done, default=""))
