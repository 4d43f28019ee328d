"""Many short measurements in one process, which is replaced only after a failure."""

import faulthandler
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.workers import Row, describe, process_context

_TIMEOUT_S = 30


def _attempt(task: Callable[..., Row], arguments: tuple[Any, ...], timeout_s: float) -> Row:
    faulthandler.dump_traceback_later(timeout_s, exit=True, file=sys.__stderr__)
    try:
        return task(*arguments)
    except Exception as error:
        return {"error": describe(error)}
    finally:
        faulthandler.cancel_dump_traceback_later()


def run_each(
    task: Callable[..., Row], arguments: Mapping[str, tuple[Any, ...]], timeout_s: float = _TIMEOUT_S
) -> Iterator[Row]:
    """A row for each name in `arguments`, in order. A task that raises, crashes or hangs gives one with `error`."""
    waiting = list(arguments)
    while waiting:
        with ProcessPoolExecutor(1, mp_context=process_context()) as process:
            while waiting:
                name = waiting.pop(0)
                try:
                    row = process.submit(_attempt, task, arguments[name], timeout_s).result()
                except Exception as error:
                    row = {"error": describe(error)}
                yield {"name": name, **row}
                if "error" in row:  # a fault on the GPU leaves the process's CUDA context unusable
                    break
