"""Launching on a stream that is not every array's own.

A library orders its work, and reuses freed memory, on the assumption that its arrays are used on its current stream.
Where a launch breaks that assumption, it must wait for the library's work, and the memory must outlast the launch.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from cudnn_compile.cuda import driver
from cudnn_compile.runtime import dlpack
from cudnn_compile.runtime.resident import Resident
from cudnn_compile.runtime.view import Library, View


def stream_to_export_for(stream: int, ordinal: int) -> int | None:
    """`stream`, unless it is being captured: to wait for a producer's work from outside would break the capture."""
    with driver.context(ordinal):
        return stream if driver.is_in_capture(stream, 0) else None


class Handover:
    """Orders a launch against its arrays' streams, and keeps them alive. It is used under the resident's lock."""

    def __init__(self, resident: Resident, views: Mapping[str, View], allocated: Collection[str]) -> None:
        """`allocated` names the outputs that were made for the launch's stream, whose memory is therefore safe."""
        self._resident = resident
        self._borrowed = [view for name, view in views.items() if name not in allocated and view.array is not None]
        self._dlpack_only = {
            name: view.array for name, view in views.items() if view.library is None and view.array is not None
        }
        libraries = {view.library for view in views.values() if view.library}
        self._current_streams = {library: library.stream_getter(resident.ordinal) for library in libraries}

    def launch(self, launch: Callable[[], None], handle: int, capture: int, stream: Any, exported: bool) -> None:
        """`launch` works on the stream `handle`, which is in the capture with that id, or in none.

        `stream` is the caller's argument. `exported` says that DLPack producers have just been told of this stream.
        """
        elsewhere = {library: each for library, get in self._current_streams.items() if (each := get()) != handle}
        # An event cannot order two streams across the border of a capture.
        ordered = {library: each for library, each in elsewhere.items() if driver.is_in_capture(each, capture)}
        for current in set(ordered.values()):
            self._resident.event.order(current, handle)
        if not exported and not capture:
            for name, array in self._dlpack_only.items():
                dlpack.export(name, array, handle)
        launch()
        unprotected = set(elsewhere)
        if stream is None:  # the caller named no stream, and so expects the results on each library's current one
            for library, current in ordered.items():
                self._resident.event.order(handle, current)
                unprotected.remove(library)
        self._keep_alive(unprotected, handle, capture, stream)

    def _keep_alive(self, unprotected: Collection[Library], handle: int, capture: int, stream: Any) -> None:
        owners = [
            view.owner
            for view in self._borrowed
            if view.library is None or (view.library in unprotected and not view.library.delay_reuse(view, stream))
        ]
        if capture:
            self._resident.keep_until_closed(*owners)
        elif owners:
            self._resident.in_flight.hold(owners, handle)
