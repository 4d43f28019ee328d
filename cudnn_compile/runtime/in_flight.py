"""Keeping arrays alive until the GPU has finished with them, without waiting for it."""

import threading
from collections import deque
from functools import cache

from cudnn_compile.cuda import driver


class InFlight:
    """One GPU's launches that may not be done, each with an event behind it and the owners of its memory."""

    def __init__(self, context: driver.Context) -> None:
        self._context = context
        self.by_stream: dict[int, deque[tuple[driver.Event, object]]] = {}  # in launch order, and never empty
        self._spare_events: list[driver.Event] = []
        self._lock = threading.Lock()

    def hold(self, owners: object, stream: int) -> None:
        """Keeps `owners` until the work now in `stream`, which is not being captured, is done."""
        with self._lock:
            event = self._spare_events.pop() if self._spare_events else driver.Event(self._context)
            event.record(stream)
            self.by_stream.setdefault(stream, deque()).append((event, owners))

    def release_finished(self) -> None:
        # Arrays are freed under `capture_exempt` too, since their library may hand the memory back to the driver.
        with self._context, driver.capture_exempt():
            self._take_finished().clear()

    def _take_finished(self) -> list[object]:
        finished: list[object] = []
        if not self._lock.acquire(blocking=False):  # the next call will do it
            return finished
        try:
            for stream, launches in list(self.by_stream.items()):
                while launches and not launches[0][0].is_pending():
                    event, owners = launches.popleft()
                    self._spare_events.append(event)
                    finished.append(owners)
                if not launches:
                    del self.by_stream[stream]
        finally:
            self._lock.release()
        return finished


@cache
def in_flight_on(context: driver.Context) -> InFlight:
    """All plans share it, so that a call of any one releases what the others held."""
    return InFlight(context)
