"""Finishes plans that were built with `--target`, as their first load on a GPU would, but all at once."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from benchmarks.workers import describe
from cudnn_compile.cache.compiling import Compiler
from cudnn_compile.plan import plan_file
from cudnn_compile.version import __version__

_THREADS = 32


def _readable(path: Path) -> plan_file.PlanFile | None:
    try:
        return plan_file.read(path)
    except Exception:  # loading it reports the fault
        return None


def finish_plans(paths: Sequence[Path], folder: Path, warn: Callable[[str], object]) -> dict[Path, Path]:
    """For each plan, the file to load: itself, or a copy in `folder` that is finished, or no longer obsolete."""
    ready, unfinished = {path: path for path in paths}, []
    for number, path in enumerate(ready):
        plan = _readable(path)
        if plan and not plan.verified:
            unfinished.append(path)
        elif plan and plan.obsolete:  # its results follow an earlier release's rules, but its time is still its own
            ready[path] = folder / f"obsolete_{number}.plan"
            plan_file.write(replace(plan, libraries={**plan.libraries, "cudnn_compile": __version__}), ready[path])
    if not unfinished:
        return ready

    def finish(number: int, path: Path) -> None:
        copy = folder / f"{number}.plan"
        try:
            plan_file.write(compiler.finish(plan_file.read(path)), copy)
            ready[path] = copy
        except Exception as error:
            warn(f"{path} could not be finished: {describe(error)}")

    # A cache would hand back the graph's tuned plan, if it held one.
    with Compiler(cache=False) as compiler, ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(finish, range(len(unfinished)), unfinished))
    return ready
