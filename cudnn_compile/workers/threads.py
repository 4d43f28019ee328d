"""Threads that wait on the worker pools."""

import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from operator import call
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 32


def in_parallel(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    items = list(items)
    if len(items) <= 1:
        return list(map(function, items))
    threads = ThreadPoolExecutor(min(len(items), _MOST_THREADS))
    try:
        return list(threads.map(function, items))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def together(*tasks: Callable[[], Any]) -> list[Any]:
    """Calls each task in a thread of its own, and returns their results in order."""
    return in_parallel(call, tasks)


class Once:
    """Remembers results by key. A thread that asks for one that is still being computed waits for it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._futures: dict[Hashable, Future[Any]] = {}

    def __call__(self, key: Hashable, make: Callable[[], Result]) -> Result:
        with self._lock:
            is_first = key not in self._futures
            future: Future[Result] = self._futures.setdefault(key, Future())
        if is_first:
            try:
                future.set_result(make())
            except BaseException as error:
                future.set_exception(error)
        return future.result()
