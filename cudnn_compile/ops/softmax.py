"""SOFTMAX."""

from dataclasses import dataclass, replace
from typing import Annotated

from cudnn_compile.codes import Code
from cudnn_compile.ir import Operation
from cudnn_compile.ops.base import Inference, Op, Port, Result, Use
from cudnn_compile.ops.shapes import packed_like


@dataclass(frozen=True)
class Softmax(Op):
    """Y = exp(X) / sum(exp(X)) along one axis. A row that holds NaN or +inf, or nothing but -inf, gives NaN."""

    tag = "SOFTMAX"
    pattern = "rows"
    input_ports = (Port("X", "The scores."),)
    output_ports = (Port("Y", "Has X's dims, packed in X's axis order."),)

    axis: Annotated[int, "The axis to sum along, from the end if negative."] = -1
    log: Annotated[bool, "Y is the logarithm of the softmax, which stays finite where that underflows."] = False

    def infer(self, use: Use) -> Inference | None:
        x = use.inputs["X"]
        rank = len(x.dim)
        if not -rank <= self.axis < rank:
            use.fault(Code.INVALID_VALUE, "axis", f"`axis` is {self.axis}, but {use.show('X')} has rank {rank}")
            return None
        return replace(self, axis=self.axis % rank), {"Y": Result(x.dim, packed_like(x), float_only=True)}


@dataclass(frozen=True)
class ExponentialSum(Operation):
    """Y = sum(exp(X - TOP)) along the axes where Y is 1. TOP is X's maximum there, so one pass can find both.

    With `is_guarded`, an infinite TOP is not subtracted, as in a logsumexp. Only `passes/exponentials.py` makes this.
    """

    tag = "REDUCTION"  # for messages
    pattern = "rows"
    is_guarded: bool
