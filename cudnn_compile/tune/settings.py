"""What the user asks of a search."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self, get_args

from cudnn_compile.diagnostics import UsageError
from cudnn_compile.plan.steps import Schedule

Effort = Literal["heuristic", "default", "thorough"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)
FAMILIES = (
    "plain",
    "map",
    "transpose",
    "rows",
    "gemm",
    "hopper",
    "gathered",
    "split",
    "thin",
    "tiny",
    "depthwise",
    "narrow",
    "direct",
    "flash",
    "decode",
)


def family_of(engine: str) -> str:
    """An engine's name without its settings: `hopper`, or `cudnn:7`."""
    return engine.replace(",", " ").split()[0]


def _matches(pattern: str, engine: str) -> bool:
    family = family_of(engine)
    return pattern in (family, "cudnn" if family.startswith("cudnn") else "generated")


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
        for pattern in (*self.engines, *self.exclude_engines):
            kind, _, index = pattern.partition(":")
            if pattern not in ("cudnn", "generated", *FAMILIES) and not (kind == "cudnn" and index.isdecimal()):
                raise UsageError(f"{pattern!r} is no engine: use cudnn, cudnn:INDEX, generated, {', '.join(FAMILIES)}")
        for pattern in self.engines:
            if self.excludes(pattern):
                why = "whole_graph takes cuDNN's alone" if self.whole_graph else "it is excluded too"
                raise UsageError(f"the engine {pattern} cannot be used: {why}")

    def excludes(self, engine: str) -> bool:
        return any(_matches(pattern, engine) for pattern in (*self.exclude_engines, *["generated"] * self.whole_graph))

    def pins(self, engine: str) -> bool:
        return any(_matches(pattern, engine) for pattern in self.engines)

    def pins_any(self, schedule: Schedule) -> bool:
        return any(self.pins(step.engine) for step in schedule.steps)

    def may_pin_cudnn(self) -> bool:
        return any(pattern.startswith("cudnn") for pattern in self.engines)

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
