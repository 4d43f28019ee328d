"""Launches whose arguments are in place, and what each kind of launch provides to make them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple, Protocol

from cudnn_compile.cuda import driver, graphs
from cudnn_compile.runtime.live_sizes import LiveSizes
from cudnn_compile.runtime.scalars import Scalar


class Prepared(NamedTuple):
    """One launch, ready to go. `call` returns the driver's status, or None if it raises its own errors."""

    call: Callable[[], tuple[Any, ...] | None]
    keep_alive: object = None  # the host memory and handles that `call` refers to
    graph_node: driver.KernelCall | None = None  # the same launch as a CUDA graph's kernel node, if it can be one


class Loader(Protocol):
    """Holds the GPU code of an executable's launches of one kind. The context is current in every call."""

    def load(self, launch: Any) -> None:
        """Puts the launch's code on the GPU, unless an equal launch has done so."""

    def prepare(
        self,
        launch: Any,
        addresses: Mapping[str, int],
        scalars: Mapping[str, Scalar],
        stream: int,
        sizes: LiveSizes | None,
    ) -> Prepared:
        """A launch whose sizes vary follows `sizes`."""

    def close(self) -> None:
        """Unloads the code, which the GPU must have finished with."""


def as_graph(kernels: Sequence[Prepared], context: driver.Context, stream: int) -> Prepared:
    """Launches that all have a `graph_node`, as one. That freezes their host scalars."""
    graph = graphs.chain(context, [kernel.graph_node for kernel in kernels if kernel.graph_node])
    return Prepared(graph.prepare(stream), keep_alive=graph)


class Launches:
    """Every launch of an executable, with its arguments, for one stream. It runs in the context that is current."""

    def __init__(self, prepared: Iterable[Prepared]) -> None:
        self.prepared = tuple(prepared)
        self._calls = [launch.call for launch in self.prepared]

    def __call__(self) -> None:
        for call in self._calls:
            status = call()
            if status and status[0]:
                driver.check(status)

    def as_graphs(self, context: driver.Context, stream: int) -> "Launches":
        """The same work, with consecutive generated kernels as one CUDA graph."""
        merged = []
        for are_kernels, group in groupby(self.prepared, key=lambda launch: launch.graph_node is not None):
            consecutive = list(group)
            merged += [as_graph(consecutive, context, stream)] if are_kernels and len(consecutive) > 1 else consecutive
        return Launches(merged)
