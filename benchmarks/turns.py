"""A lock on the GPU, between processes."""

import faulthandler
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock

_LONGEST_TURN_S = 120


class Turns:
    """Calling it gives one process at a time the GPU, so that nobody's timing of candidates is disturbed."""

    def __init__(self, path: Path) -> None:
        self._lock = FileLock(path)

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock.acquire(poll_interval=0.005):
            faulthandler.dump_traceback_later(_LONGEST_TURN_S, exit=True)  # a hung kernel must not hold up the rest
            try:
                yield
                torch.cuda.synchronize()
            finally:
                faulthandler.cancel_dump_traceback_later()
