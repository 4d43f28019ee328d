"""POINTWISE."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from cudnn_compile.codes import Code
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Operation, Shape, Tensor, packed_strides
from cudnn_compile.ops.base import Inference, Op, Port, Result, Use
from cudnn_compile.ops.modes import MODES
from cudnn_compile.ops.shapes import broadcast, packed_like

_INTEGERS = (DType.INT32, DType.INT64, DType.INT8, DType.UINT8, DType.INT4, DType.BOOLEAN)


@dataclass(frozen=True)
class Pointwise(Op):
    """One function applied to each element, with NumPy broadcasting."""

    tag = "POINTWISE"
    int4_ports = ("IN_0", "IN_1", "IN_2")
    input_ports = (
        Port("IN_0", "The operand a. In a backward mode, dy."),
        Port("IN_1", "The operand b. In a backward mode, x.", optional=True),
        Port("IN_2", "The operand c: BINARY_SELECT's condition.", optional=True),
    )
    output_ports = (Port("OUT_0", "Packed in the axis order of the first input of its shape; with none, row-major."),)

    mode: Annotated[str, "The function.", tuple(MODES)]
    axis: Annotated[int | None, "GEN_INDEX: the axis to count along, from the end if negative; -1 by default."] = None
    relu_lower_clip: Annotated[float, "RELU: `lower`, where the slope changes."] = 0.0
    relu_upper_clip: Annotated[float, "RELU: `upper`, the largest result."] = math.inf
    relu_lower_clip_slope: Annotated[float, "RELU: the slope below `lower`."] = 0.0
    elu_alpha: Annotated[float, "ELU: the scale of the negative part."] = 1.0
    softplus_beta: Annotated[float, "SOFTPLUS: the sharpness."] = 1.0
    swish_beta: Annotated[float, "SWISH: the scale inside the sigmoid."] = 1.0

    def exact_operands(self, use: Use) -> Sequence[Tensor] | None:
        if not MODES[self.mode].integer:
            return None
        return [] if self.mode == "GEN_INDEX" else [t for port, t in use.inputs.items() if port != "IN_2"]

    def check(self, use: Use) -> None:
        mode = MODES[self.mode]
        for index, port in enumerate(port.name for port in self.input_ports):
            if (port in use.names) != (index < mode.arity):
                takes = f"{self.mode} takes {mode.arity} {'inputs' if mode.arity > 1 else 'input'}"
                if port in use.names:
                    use.fault(Code.UNKNOWN_PORT, port, f"{takes}, so it has no {port} for `{use.names[port]}`")
                else:
                    use.fault(Code.MISSING_PORT, "inputs", f"{takes}, but {port} is missing")
        for key, value in use.given.items():
            if key in mode.attributes:
                is_clip = key in ("relu_lower_clip", "relu_upper_clip")
                if math.isnan(value) or (math.isinf(value) and not is_clip) or (key, value) == ("softplus_beta", 0):
                    use.fault(Code.INVALID_VALUE, key, f"`{key}` cannot be {value}")
            elif key != "mode":
                modes = ", ".join(name for name, other in MODES.items() if key in other.attributes)
                use.fault(Code.UNUSED_ATTRIBUTE, key, f"`{key}` has no effect on {self.mode}", f"it is for {modes}")
        if "relu_lower_clip" in mode.attributes and self.relu_lower_clip > self.relu_upper_clip:
            message = f"`relu_lower_clip` {self.relu_lower_clip} is above `relu_upper_clip` {self.relu_upper_clip}"
            use.fault(Code.INVALID_VALUE, "relu_lower_clip", message)

    def infer(self, use: Use) -> Inference | None:
        dim = broadcast(*(t.dim for t in use.inputs.values()))
        if dim is None:
            message = f"{' and '.join(map(use.show, use.inputs))} do not broadcast"
            use.fault(Code.SHAPE_MISMATCH, "IN_1", message, "counted from the last axis, sizes must be equal or 1")
            return None
        for port in () if MODES[self.mode].takes_floats else use.inputs:
            use.expect_type(port, *_INTEGERS)
        attributes = {key: getattr(self, key) for key in MODES[self.mode].attributes}
        if self.mode == "GEN_INDEX":
            axis = -1 if self.axis is None else self.axis
            if not -len(dim) <= axis < len(dim):
                use.fault(Code.INVALID_VALUE, "axis", f"`axis` is {axis}, but {use.show('IN_0')} has rank {len(dim)}")
                return None
            attributes["axis"] = axis % len(dim)
        op = Pointwise(self.mode, **attributes)
        model = next((t for t in use.inputs.values() if t.dim == dim), None)
        stride = packed_like(model) if model else packed_strides(dim)
        return op, {"OUT_0": Result(dim, stride, op._own_type(use, dim))}

    def _own_type(self, use: Use, dim: Shape) -> DType | None:
        """The result's type where the mode decides it. None leaves it to the graph's defaults."""
        if self.axis is not None:
            return DType.INT32 if dim[self.axis] <= 2**31 else DType.INT64
        copies = self.mode in ("IDENTITY", "BINARY_SELECT")
        copies_booleans = copies and all(t.dtype is DType.BOOLEAN for t in self.exact_operands(use) or ())
        return DType.BOOLEAN if MODES[self.mode].boolean or copies_booleans else None


def is_positionless(op: Operation) -> bool:
    """Whether it is elementwise and, unlike GEN_INDEX and RNG, independent of an element's position."""
    return isinstance(op, Pointwise) and op.mode != "GEN_INDEX"
