"""What the commands that compile share: their options, and a line of progress."""

import shutil
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Self

import click

from cudnn_compile import progress
from cudnn_compile.cli.options import single_option
from cudnn_compile.devices import target_choices
from cudnn_compile.diagnostics import UsageError
from cudnn_compile.tune.settings import EFFORTS

device_option = single_option("--device", type=click.IntRange(min=0), metavar="N", help="The GPU to use.  [default: 0]")

_OPTIONS = (
    single_option("--target", metavar="DEVICE", help=f"Build without a GPU, for {target_choices()}."),
    single_option(
        "--effort", type=click.Choice(EFFORTS, case_sensitive=False), help="How long to search.  [default: default]"
    ),
    click.option("--engine", "engines", metavar="NAME", multiple=True, help="Use this engine wherever it can run."),
    click.option("--exclude-engine", "exclude_engines", metavar="NAME", multiple=True, help="Never use this engine."),
    click.option(
        "--whole-graph/--no-whole-graph",
        default=None,
        help="Use only cuDNN engines that run the whole graph, for `export`.",
    ),
    click.option("--allow-tf32/--no-allow-tf32", default=None, help="Let engines lower FLOAT's precision."),
    click.option(
        "--deterministic/--no-deterministic", default=None, help="Use only engines whose results repeat exactly."
    ),
    single_option(
        "--max-workspace", type=click.IntRange(min=0), metavar="BYTES", help="The most workspace that a plan may need."
    ),
)


def compile_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def check_device(device: int | None, target: str | None) -> None:
    if device is not None and target is not None:
        raise UsageError("--device names a GPU to tune on, and --target builds without one: give one")


class Progress:
    """Lines on standard error and, on a terminal, a status under them that keeps itself up to date.

    That is `status`, then the stage of the graph that has the most left to do.
    """

    def __init__(self, status: Callable[[], str] = str) -> None:
        self._status, self._start = status, time.monotonic()
        self._lock, self._over = threading.Lock(), threading.Event()
        self._erase = "\r\x1b[K" if sys.stderr.isatty() else ""

    def __enter__(self) -> Self:
        if self._erase:
            threading.Thread(target=self._refresh, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        with self._lock:
            click.echo(self._erase, err=True, nl=False)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def _refresh(self) -> None:
        while not self._over.wait(0.25):
            with self._lock:
                if not self._over.is_set():
                    click.echo(self._erase + self._line(), err=True, nl=False)

    def _line(self) -> str:
        """It fits the terminal: of a line that wraps, only the last row would be erased."""
        status = "; ".join(filter(None, [self._status(), progress.status()]))
        return f"{status}, {self.seconds:.0f} s"[1 - shutil.get_terminal_size().columns :] if status else ""

    def say(self, line: str) -> None:
        with self._lock:
            click.echo(self._erase + line, err=True)
