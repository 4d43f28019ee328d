"""A lock on the GPU, between processes."""

import faulthandler
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock


class Turns:
    """Calling it gives one process at a time the GPU, so that nobody's timing of candidates is disturbed."""

    def __init__(self, path: Path, longest_s: float = 120) -> None:
        self._lock, self._longest_s = FileLock(path), longest_s

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock.acquire(poll_interval=0.005):
            faulthandler.dump_traceback_later(self._longest_s, exit=True)  # a hung kernel must not hold up the rest
            try:
                yield
                torch.cuda.synchronize()
            finally:
                faulthandler.cancel_dump_traceback_later()
