"""What the user asks of a search."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self, get_args

from cudnn_compile.diagnostics import UsageError
from cudnn_compile.plan.steps import Schedule

Effort = Literal["heuristic", "default", "thorough"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)


def family_of(engine: str) -> str:
    """An engine's name without its settings: `hopper`, or `cudnn:7`."""
    return engine.replace(",", " ").split()[0]


def _check_engine(name: str) -> None:
    if name in ("cudnn", "generated"):  # a lookup in a cache then loads no backend
        return
    from cudnn_compile.backends.registry import BACKENDS

    if not any(backend.has_family(name) for backend in BACKENDS):
        choices = (choice for backend in BACKENDS for choice in (backend.name, *backend.family_names))
        raise UsageError(f"{name!r} is no engine: use {', '.join(choices)}")


def _backend_of(name: str) -> str:
    return "cudnn" if name.startswith("cudnn") else "generated"


@dataclass(frozen=True)
class Settings:
    """An engine is named `cudnn`, `cudnn:INDEX`, `generated`, or by a family of generated kernels.

    A region that a pinned engine can run gets no other. An excluded engine is never used. With `whole_graph`, only
    cuDNN engines that run the graph as one step compete.
    """

    effort: Effort = "default"
    engines: tuple[str, ...] = ()
    exclude_engines: tuple[str, ...] = ()
    whole_graph: bool = False

    def __post_init__(self) -> None:
        if self.effort not in EFFORTS:
            raise UsageError(f"effort is {self.effort!r}, but must be one of {', '.join(EFFORTS)}")
        for name in (*self.engines, *self.exclude_engines):
            _check_engine(name)
        for name in self.engines:
            if self.excludes(_backend_of(name), name):
                why = "whole_graph takes cuDNN's alone" if self.whole_graph else "it is excluded too"
                raise UsageError(f"the engine {name} cannot be used: {why}")

    def excludes(self, backend: str, family: str | None = None) -> bool:
        """Whether the backend is excluded as a whole, or that family of it."""
        return (
            backend in self.exclude_engines
            or family in self.exclude_engines
            or (self.whole_graph and backend != "cudnn")
        )

    def pins(self, backend: str, family: str) -> bool:
        return backend in self.engines or family in self.engines

    def pins_any(self, schedule: Schedule) -> bool:
        return any(self.pins(step.kind, family_of(step.engine)) for step in schedule.steps)

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "engines": list(self.engines), "exclude_engines": list(self.exclude_engines)}

    @classmethod
    def of(
        cls, effort: Effort, engines: Iterable[str], exclude_engines: Iterable[str], whole_graph: bool = False
    ) -> Self:
        """Settings in which the order and case of engine names, and a lone name for a list, make no difference."""
        pinned, excluded = (
            tuple(sorted({name.lower() for name in ([names] if isinstance(names, str) else names)}))
            for names in (engines, exclude_engines)
        )
        return cls(effort, pinned, excluded, bool(whole_graph))
