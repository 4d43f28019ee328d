"""What workers are asked to do. Each job imports what it needs, so that the parent need not.

`where` is a GPU's ordinal, or cuDNN's properties of a device that is not here.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from cudnn_compile.cuda import cudnn, nvrtc
from cudnn_compile.plan.steps import Executable
from cudnn_compile.verify.verification import Verdict, Verification

Where = int | Mapping[str, Any]


def compile_kernel(source: str, architecture: str) -> bytes:
    return nvrtc.compile_kernel(source, architecture)


@contextmanager
def _operation_graph(description: cudnn.Description, where: Where) -> Iterator[cudnn.OperationGraph]:
    if isinstance(where, int):
        from cudnn_compile.cuda import driver
        from cudnn_compile.runtime.cudnn_loader import cudnn_handle

        with driver.context(where) as context, cudnn.OperationGraph(description, cudnn_handle(context)) as graph:
            yield graph
    else:
        with cudnn.OperationGraph(description, where) as graph:
            yield graph


def list_engines(description: cudnn.Description, where: Where) -> tuple[list[cudnn.Engine], str | None]:
    """The engines that the heuristics offer, or why there are none."""
    with _operation_graph(description, where) as graph:
        return graph.engines(), graph.refusal


def build_engine(description: cudnn.Description, where: Where, engine: cudnn.Engine) -> tuple[str, int]:
    with _operation_graph(description, where) as graph:
        return graph.build(engine)


def start(ordinal: int) -> None:
    """Creates the context ahead of the first job."""
    from cudnn_compile.cuda import driver

    driver.context(ordinal)


def judge(
    ordinal: int,
    verification: Verification,
    candidates: Mapping[int, Executable],
    timed: bool,
    proven_us: Mapping[int, float],
) -> dict[int, Verdict]:
    from cudnn_compile.workers import bench

    return bench.judge(ordinal, verification, candidates, timed, proven_us)


def disagreements(
    ordinal: int, verification: Verification, trusted: Executable, plans: Sequence[Executable]
) -> list[str | None]:
    from cudnn_compile.workers import bench

    return bench.disagreements(ordinal, verification, trusted, plans)


def time(ordinal: int, verification: Verification, whole: Executable, parts: Sequence[Executable]) -> list[float]:
    from cudnn_compile.workers import bench

    return bench.time(ordinal, verification, whole, parts)


def compare(ordinal: int, verification: Verification, plans: Sequence[Executable], estimate_us: float) -> list[float]:
    from cudnn_compile.workers import bench

    return bench.compare(ordinal, verification, plans, estimate_us)
