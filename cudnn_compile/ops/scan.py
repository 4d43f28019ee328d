"""SCAN."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from cudnn_compile.ops.base import Inference, Port, Result, Use
from cudnn_compile.ops.indexed import Indexed, checked_axis
from cudnn_compile.ops.shapes import packed_like


@dataclass(frozen=True)
class Scan(Indexed):
    """Each element combined with all that come before it along one axis, as `cumsum` does for ADD."""

    tag = "SCAN"
    pattern = "standalone"
    input_ports = (Port("X", "The terms."),)
    output_ports = (Port("Y", "Has X's dims, packed in X's axis order."),)

    mode: Annotated[
        Literal["ADD", "MUL", "MIN", "MAX"],
        "MIN and MAX pass NaN on. Sums and products of integers wrap around, modulo 2^64.",
    ] = "ADD"
    axis: Annotated[int, "The axis to run along, from the end if negative."] = -1

    @property
    def only_selects(self) -> bool:
        return self.mode in ("MIN", "MAX")

    def infer(self, use: Use) -> Inference | None:
        x = use.inputs["X"]
        if (axis := checked_axis(use, self.axis, len(x.dim), use.show("X"))) is None:
            return None
        return replace(self, axis=axis), {"Y": Result(x.dim, packed_like(x))}
