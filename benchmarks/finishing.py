"""Finishes plans that were built with `--target`, as their first load on a GPU would, but all at once."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.workers import describe
from cudnn_compile.cache.compiling import Compiler
from cudnn_compile.plan import plan_file

_THREADS = 32


def _is_unfinished(path: Path) -> bool:
    try:
        return not plan_file.read(path).verified
    except Exception:  # loading it reports the fault
        return False


def finish_plans(paths: Sequence[Path], folder: Path, warn: Callable[[str], object]) -> dict[Path, Path]:
    """For each plan, the file to load: itself, or a finished copy in `folder`."""
    ready = {path: path for path in paths}
    unfinished = [path for path in ready if _is_unfinished(path)]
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
