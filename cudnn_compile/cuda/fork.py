"""CUDA does not survive `fork`. This module knows whether the process is the child of one that had started it."""

import os

from cudnn_compile.diagnostics import UsageError

HELP = "start it with multiprocessing's `spawn` or `forkserver` method, or fork before the first use of a GPU"

driver_started = False
inherited_driver = False


def check() -> None:
    """Refuses to go on where every driver call would fail."""
    if inherited_driver:
        raise UsageError(f"this process was forked after CUDA had started, and CUDA does not work after a fork: {HELP}")


def _note_fork() -> None:
    global inherited_driver
    inherited_driver = driver_started


os.register_at_fork(after_in_child=_note_fork)
