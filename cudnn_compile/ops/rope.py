"""ROPE and ROPE_BWD: the rotary position embedding."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import isfinite
from typing import Annotated, ClassVar

from cudnn_compile.codes import Code
from cudnn_compile.ir import Operation
from cudnn_compile.ops.base import FixedAxes, Inference, Op, Port, Result, Use
from cudnn_compile.ops.shapes import packed_like

_FREQS = Port(
    "FREQS",
    "The angles in radians, `[S, 1, 1, rope_dim]`. Only the first half of the last axis is read, and the second may be "
    "left out. Rows past S are not read. With B for the second size, each sequence has positions of its own.",
    default_type="compute",
)


@dataclass(frozen=True)
class Rotary(Op):
    """What the rotation and its gradient share."""

    direction: ClassVar[int]  # the sign of the angle

    output_scale: Annotated[float, "Multiplies every channel, whether it turns or not."] = 1.0
    rope_dim: Annotated[int, "How many channels turn: the last ones. It is even; 0 means all of them."] = 0

    @property
    def operand(self) -> str:
        return self.input_ports[0].name

    def turned(self, channels: int) -> int:
        """How many of a head's channels turn."""
        return self.rope_dim or channels

    def check(self, use: Use) -> None:
        if self.rope_dim < 0 or self.rope_dim % 2:
            use.fault(Code.INVALID_VALUE, "rope_dim", f"`rope_dim` is {self.rope_dim}, but must be even and 0 or more")
        if not isfinite(self.output_scale):
            use.fault(Code.INVALID_VALUE, "output_scale", f"`output_scale` cannot be {self.output_scale}")

    def fixed_axes(self, use: Use) -> Iterable[FixedAxes]:
        return [FixedAxes(port, slice(-1, None), "the size of a head") for port in use.inputs]

    def infer(self, use: Use) -> Inference | None:
        x, shown = use.inputs[self.operand], use.show(self.operand)
        if len(x.dim) != 4:
            use.fault(Code.SHAPE_MISMATCH, self.operand, f"{shown} must be [batch, heads, sequence, channels]")
            return None
        batch, _, length, channels = x.dim
        turned, angles = self.turned(channels), use.inputs["FREQS"].dim
        if turned > channels:
            use.fault(Code.SHAPE_MISMATCH, "rope_dim", f"`rope_dim` is {turned}, but {shown} has {channels} channels")
        elif turned % 2:
            message = f"channels turn in pairs, but {shown} has {channels}"
            use.fault(Code.SHAPE_MISMATCH, self.operand, message, "an even `rope_dim` turns only the last ones")
        elif not (angles[1:-1] in ((1, 1), (batch, 1)) and angles[0] >= length and turned / angles[-1] in (1, 2)):
            message = f"{use.show('FREQS')} must be {[length, 1, 1, turned]}, to turn {turned} channels of {shown}"
            help = f"it may have more rows, {batch} sequences on axis 1, or just the {turned // 2} angles on axis 3"
            use.fault(Code.SHAPE_MISMATCH, "FREQS", message, help)
        return self, {self.output_ports[0].name: Result(x.dim, packed_like(x), float_only=True)}


@dataclass(frozen=True)
class Rope(Rotary):
    """Turns each pair (a, b) into (a cos - b sin, b cos + a sin), where a and b are `rope_dim / 2` channels apart."""

    tag = "ROPE"
    direction = 1
    input_ports = (Port("INPUT", "`[B, H, S, D]`, as SDPA's Q and K are."), _FREQS)
    output_ports = (Port("OUTPUT", "Has INPUT's dims, packed in its axis order."),)


@dataclass(frozen=True)
class RopeBackward(Rotary):
    """The gradient of ROPE: the same rotation the other way."""

    tag = "ROPE_BWD"
    direction = -1
    input_ports = (Port("DY", "The gradient of ROPE's OUTPUT, `[B, H, S, D]`."), _FREQS)
    output_ports = (Port("DX", "Has DY's dims, packed in its axis order."),)


@dataclass(frozen=True)
class Rotation(Operation):
    """Turns (LOW, HIGH) by `direction * ANGLE` into (TURNED_LOW, TURNED_HIGH). ROPE expands to views around it."""

    tag = "ROPE"  # for messages
    direction: int
    scale: float
