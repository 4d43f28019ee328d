"""A process for each graph, so that a crash or a hang costs one entrant's figure on one graph.

The processes prepare at the same time, since compiling takes far longer than timing. Then they time one by one.
"""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from multiprocessing.context import ForkServerContext
from pathlib import Path
from typing import Any

Row = dict[str, Any]

_LONGEST_WAIT_S = 600  # for work that is no one entrant's: starting up, and timing


@dataclass(frozen=True)
class Job:
    path: Path
    entrants: tuple[str, ...]
    plans: Mapping[str, Path]  # the file of each entrant that is a plan of ours
    scratch: Path
    timeout_s: float
    environment: Mapping[str, str] = field(default_factory=dict)


# A task says whose code runs next, or None for nobody's, so that a crash is blamed on that entrant alone.
Starting = Callable[[str | None], None]
Task = Callable[[Job, Starting, Callable[[], None]], Row]  # its last argument waits until the machine is quiet


def sharing_environment(together: int) -> dict[str, str]:
    """Keeps processes that compile at the same time from each starting a thread for every core."""
    return {"TORCHINDUCTOR_COMPILE_THREADS": "6", "OMP_NUM_THREADS": "1"} if together > 1 else {}


def process_context() -> ForkServerContext:
    """Processes that start with PyTorch imported. Importing it touches neither the GPU nor a cache."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    return context


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def _serve(task: Task, job: Job, pipe: Connection) -> None:
    def wait_for_quiet() -> None:
        pipe.send(("ready", None))
        pipe.recv()

    os.environ.update(job.environment)
    os.dup2(2, 1)  # standard output is the table's
    try:
        pipe.send(("done", task(job, lambda name: pipe.send(("starting", name)), wait_for_quiet)))
    except Exception as error:
        pipe.send(("failed", describe(error)))
        raise


class Worker:
    """Runs a task on one graph. When an entrant ends the process, it starts another without that entrant."""

    def __init__(self, task: Task, job: Job) -> None:
        self._task, self._job = task, job
        self._row: Row = {"name": job.path.stem}
        self._finished = self._stopped = False
        self._start()

    def _start(self) -> None:
        context = process_context()
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._task, self._job, theirs))
        self._process.start()
        theirs.close()

    def advance(self) -> None:
        """Returns once the task waits for a quiet machine, or has ended."""
        entrant = None
        while not self._finished:
            kind, content = self._receive(self._job.timeout_s if entrant else _LONGEST_WAIT_S)
            if kind == "ready":
                return
            if kind == "starting":
                entrant = content
            elif kind == "failed" and entrant and not self._stopped:
                self._row[entrant] = {"error": content}
                self._job = replace(self._job, entrants=tuple(e for e in self._job.entrants if e != entrant))
                entrant = None
                self._end_process()
                self._start()
            else:
                self._row.update(content if kind == "done" else {"error": content})
                self._finished = True

    def _receive(self, timeout_s: float) -> tuple[str, Any]:
        # The task's own children may hold the pipe open after it dies, so its exit is watched for as well.
        deadline = time.monotonic() + timeout_s
        while not self._pipe.poll(0.1) and self._process.is_alive():
            if time.monotonic() > deadline:
                return "failed", f"no answer in {timeout_s:g} s"
        try:
            if self._pipe.poll():
                return self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(5)
        return "failed", f"the process ended with status {self._process.exitcode}"

    def finish(self) -> Row:
        while not self._finished:
            if self._process.is_alive():
                self._pipe.send("go")
            self.advance()
        self._end_process()
        return self._row

    def stop(self) -> None:
        self._stopped = True
        self._end_process()

    def _end_process(self) -> None:
        self._process.join(0.3 if self._finished else 0)
        self._process.kill()  # PyTorch takes seconds to exit by itself, during which the next graph would be timed
        self._process.join()


def run_jobs(task: Task, jobs: Sequence[Job], together: int) -> Iterator[Row]:
    """A row for each job, in order. At most `together` processes exist at a time."""
    for first in range(0, len(jobs), together):
        workers = [Worker(task, job) for job in jobs[first : first + together]]
        with ThreadPoolExecutor(len(workers)) as threads:
            try:
                list(threads.map(Worker.advance, workers))
                yield from map(Worker.finish, workers)
            finally:
                for worker in workers:
                    worker.stop()
