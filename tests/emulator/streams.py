"""The order of work in emulated streams. Work is done at once, unless it is behind a mark that has not been reached."""

import threading
from collections import deque

_queues = {}  # by stream, for those that wait: marks to wait for, and work
_stalls = []
_lock = threading.RLock()


def submit(stream, item):
    """Queues work to call, or a mark to wait for."""
    with _lock:
        _queues.setdefault(0 if stream == 1 else stream, deque()).append(item)  # 0 and 1 are both the legacy stream
        _advance()


def mark(stream):
    """A flag that is set once the work now in the stream is done."""
    reached = threading.Event()
    submit(stream, reached.set)
    return reached


def stall(stream):
    """Holds the stream up, as a long kernel would, until something waits for the GPU."""
    _stalls.append(threading.Event())
    submit(stream, _stalls[-1])


def is_idle():
    return not _queues


def finish():
    with _lock:
        while _stalls:
            _stalls.pop(0).set()
            _advance()


def _is_ready(queue):
    return not isinstance(queue[0], threading.Event) or queue[0].is_set()


def _advance():
    while ready := [stream for stream, queue in _queues.items() if _is_ready(queue)]:
        item = _queues[ready[0]].popleft()
        if not _queues[ready[0]]:
            del _queues[ready[0]]
        if callable(item):
            item()
