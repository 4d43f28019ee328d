"""What the search asks of a backend: the ways in which it can run a region as one step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

from cudnn_compile.cuda import cudnn
from cudnn_compile.devices import Device
from cudnn_compile.ir import Graph
from cudnn_compile.plan.steps import Schedule, Trial


class Toolchain(Protocol):
    """Builds GPU code for `device`. Each call may fail with a DeviceError."""

    device: Device

    def compile(self, schedule: Schedule) -> Schedule: ...

    def cudnn_engines(self, description: cudnn.Description) -> tuple[list[cudnn.Engine], str | None]: ...

    def cudnn_plan(self, description: cudnn.Description, engine: cudnn.Engine) -> tuple[str, int]: ...


class Priority(IntEnum):
    """When a search at the default effort builds and times a candidate."""

    ALWAYS = 0
    UNLESS_AT_FLOOR = 1
    IF_FAMILY_IS_CLOSE = 2  # unless the candidates of its family that went before it were far behind the best
    LAST_RESORT = 3  # if its family is pinned, or nothing else is right


@dataclass(frozen=True)
class Candidate:
    """`estimated_us` orders the candidates of an untuned plan; equal ones stay in the order of their offer."""

    backend: str
    family: str  # as `--engine` takes it: `hopper`, or `cudnn:7`
    engine: str  # the family, then its configuration
    estimated_us: float
    priority: Priority
    build: Callable[[], Schedule]  # raises a DeviceError with the reason


@dataclass(frozen=True)
class Offer:
    candidates: Sequence[Candidate] = ()
    refusals: Sequence[Trial] = ()  # what the backend ruled out, and why


class Backend(Protocol):
    @property
    def name(self) -> str:
        """As `--engine` takes it, and as its steps record it."""

    @property
    def builds_quickly(self) -> bool:
        """Whether its candidates are timed first, to learn how much of the rest is worth building."""

    @property
    def family_names(self) -> Sequence[str]:
        """For a message that lists the engines."""

    def has_family(self, name: str) -> bool: ...

    def offer(self, region: Graph, toolchain: Toolchain, is_allowed: Callable[[str], bool]) -> Offer:
        """The candidates of the families that are allowed, the most promising first."""
