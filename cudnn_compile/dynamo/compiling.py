"""From a graph document to a plan on a GPU. A model is many graphs, so they share workers, which end once idle."""

import hashlib
import json
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from cudnn_compile.cache.compiling import Compiler
from cudnn_compile.cache.location import user_folder
from cudnn_compile.diagnostics import Error
from cudnn_compile.dynamo.options import Options
from cudnn_compile.files import write_atomically
from cudnn_compile.pipeline.building import FAULTS, CompileInput
from cudnn_compile.plan import plan_file
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.runtime.plan import check_machine
from cudnn_compile.workers.threads import in_parallel

if TYPE_CHECKING:
    from cudnn_compile.runtime.unchecked import UncheckedPlan

Document = Mapping[str, Any]

_IDLE_SECONDS = 20  # workers hold memory on the GPU, which the model will want

_lock = threading.RLock()  # held while the workers are in use
_compilers: dict[object, Compiler] = {}
_countdown: threading.Timer | None = None


def compile_all(documents: Sequence[Document], device: torch.device, options: Options) -> list[PlanFile | Error]:
    """Each graph's plan, or what kept it from having one. They compile side by side."""

    def attempt(document: Document) -> PlanFile | Error:
        try:
            return _compile(document, compiler, ordinal, options)
        except FAULTS as error:
            return error

    ordinal = device.index or 0
    with _compiler(options.cache, ordinal) as compiler:
        results = in_parallel(attempt, documents)
        if any(isinstance(result, Error) for result in results):
            stop_workers()  # they would remember the failure, which a lack of memory may have caused
    return results


def _compile(document: Document, compiler: Compiler, ordinal: int, options: Options) -> PlanFile:
    stem = None
    if options.save_to is not None:  # the graph goes first, since it is most wanted when it does not compile
        text = json.dumps(document, indent=1).encode()
        stem = Path(options.save_to, f"{document['name']}_{hashlib.sha256(text).hexdigest()[:12]}")
        write_atomically(stem.with_suffix(".json"), text)
    source = CompileInput(document, **options.of_compile)
    content, _ = compiler.compile(source.resolve(), source.settings)
    check_machine(content, ordinal, None)
    if stem:
        plan_file.write(content, stem.with_suffix(".plan"))
    return content


def load(content: PlanFile, device: torch.device, names: Sequence[str]) -> "UncheckedPlan":
    from cudnn_compile.runtime.unchecked import UncheckedPlan  # a graph that is not on a GPU needs no CUDA packages

    return UncheckedPlan(content, device.index or 0, names)


@contextmanager
def _compiler(cache: bool | str | os.PathLike[str], ordinal: int) -> Iterator[Compiler]:
    global _countdown
    key = user_folder() if cache is True else cache, ordinal
    with _lock:
        if _countdown:
            _countdown.cancel()
        if key not in _compilers:
            stop_workers()
            _compilers[key] = Compiler(cache, ordinal=ordinal)
        torch.cuda.empty_cache()  # the workers cannot use what PyTorch's allocator has in reserve
        try:
            yield _compilers[key]
        except BaseException:
            stop_workers()  # some may still be busy with this graph
            raise
        finally:
            _countdown = threading.Timer(_IDLE_SECONDS, _stop_if_idle)
            _countdown.daemon = True
            _countdown.start()


def _stop_if_idle() -> None:
    with _lock:
        if threading.current_thread() is _countdown:
            stop_workers()


def stop_workers() -> bool:
    """Ends the processes that compile, and so frees their memory on the GPU. Returns whether there were any."""
    with _lock:
        had_any = bool(_compilers)
        while _compilers:
            _compilers.popitem()[1].__exit__()
        return had_any
