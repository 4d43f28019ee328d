"""Worker processes. Whatever a job does to its process or its CUDA context, the caller gets an answer."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from cudnn_compile.diagnostics import DeviceError

Result = TypeVar("Result")

# Not multiprocessing's `spawn`, which would run the caller's main module again.
_START = "import sys; sys.path[:] = sys.argv[2:]; from cudnn_compile.workers.pool import serve; serve(int(sys.argv[1]))"
_parent: Connection | None = None


class WorkerLostError(DeviceError):
    """A job crashed, hung or corrupted its CUDA context. `note` is what it last said it was doing."""

    def __init__(self, reason: str, note: object = None) -> None:
        super().__init__(reason)
        self.note = note


class StoppedError(Exception):
    """The pool was closed while a job was waiting or running."""


def announce(note: object) -> None:
    """From inside a job: says what it is about to do, and restarts its timeout."""
    if _parent:
        _parent.send(("note", note))


def serve(descriptor: int) -> None:
    """A worker's main loop: runs the jobs that arrive on a connection, and sends back each result or error."""
    global _parent
    _parent = Connection(descriptor)

    def follow_parent() -> None:
        os.read(0, 1)  # returns when the parent closes its end, or dies
        os._exit(0)

    threading.Thread(target=follow_parent, daemon=True).start()
    while True:
        function, arguments = _parent.recv()
        try:
            answer = pickle.dumps(("result", function(*arguments)))
        except Exception as error:
            try:
                answer = pickle.dumps(("error", error))
                pickle.loads(answer)
            except Exception:
                answer = pickle.dumps(("error", DeviceError(str(error))))
        _parent.send_bytes(answer)


class _Worker:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=None if os.environ.get("CUDNN_COMPILE_TRACEBACK") else subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )

    def run(self, function: Callable[..., Any], arguments: tuple[Any, ...], timeout: float) -> tuple[str, Any]:
        note = None
        try:
            self.connection.send((function, arguments))
            while self.connection.poll(timeout):
                kind, value = self.connection.recv()
                if kind != "note":
                    if isinstance(value, WorkerLostError):
                        raise WorkerLostError(str(value), note)
                    return kind, value
                note = value
        except (EOFError, OSError):
            status = self.process.wait()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise WorkerLostError(f"it crashed its worker ({cause})", note) from None
        raise WorkerLostError(f"it did not finish in {timeout:g} s", note)

    def stop(self) -> None:
        self.process.kill()
        self.process.communicate()
        self.connection.close()


class Pool:
    """Up to `size` workers, started as they are needed. Any thread may call `run`."""

    def __init__(self, size: int) -> None:
        self._slots = threading.Semaphore(size)
        self._lock = threading.Lock()
        self._idle: list[_Worker] = []
        self._busy: set[_Worker] = set()
        self._closed = False

    def run(self, function: Callable[..., Result], *arguments: Any, timeout: float) -> Result:
        """Calls a module-level function in a worker. A worker that is lost is replaced by the next call."""
        with self._slots:
            with self._lock:
                if self._closed:
                    raise StoppedError
                while self._idle and self._idle[-1].process.poll() is not None:  # it died while idle
                    self._idle.pop().stop()
                worker = self._idle.pop() if self._idle else _Worker()
                self._busy.add(worker)
            kind, value = "lost", None
            try:
                kind, value = worker.run(function, arguments, timeout)
            finally:
                with self._lock:
                    self._busy.discard(worker)
                    keep = kind != "lost" and not self._closed
                    if keep:
                        self._idle.append(worker)
                if not keep:
                    worker.stop()
                if self._closed:
                    raise StoppedError
        if kind == "error":
            raise value
        result: Result = value
        return result

    def kill(self) -> None:
        """Refuses new jobs and ends the workers, without waiting for them."""
        with self._lock:
            self._closed = True
            for worker in (*self._idle, *self._busy):
                worker.process.kill()

    def close(self) -> None:
        self.kill()
        with self._lock:
            idle, busy, self._idle = self._idle, list(self._busy), []
        for worker in idle:
            worker.stop()
        for worker in busy:  # its caller closes the rest
            worker.process.wait()
