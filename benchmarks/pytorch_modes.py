"""Each pointwise mode in PyTorch's own functions. A row takes the node's op, then the operands."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cudnn_compile.ops.pointwise import Pointwise

aten = torch.ops.aten
TAKES_NUMBERS = ("ADD", "SUB", "MUL", "DIV")  # one of whose operands may be a Python number
_SOFTPLUS_THRESHOLD = 40  # past which softplus is linear to within float64's rounding


def _plain(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda op, *operands: function(*operands)


def _division(real: Callable[..., Tensor], integer: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """PyTorch raises on an integer division by zero, which is 0 here."""

    def divide(op: Pointwise, a: Any, b: Any) -> Tensor:
        if not isinstance(b, Tensor) or b.is_floating_point():
            return real(a, b)
        return torch.where(b == 0, 0, integer(a, torch.where(b == 0, 1, b)))

    return divide


def _relu(op: Pointwise, a: Tensor) -> Tensor:
    lower, upper, slope = op.relu_lower_clip, op.relu_upper_clip, op.relu_lower_clip_slope
    if (lower, upper) == (0, math.inf):
        return F.leaky_relu(a, slope) if slope else F.relu(a)
    return (F.leaky_relu(a - lower, slope) + lower).clamp(max=upper) if slope else a.clamp(lower, upper)


def _relu_backward(op: Pointwise, dy: Tensor, x: Tensor) -> Tensor:
    return torch.where(x <= op.relu_lower_clip, dy * op.relu_lower_clip_slope, dy * (x < op.relu_upper_clip))


def _index(op: Pointwise, a: Tensor) -> Tensor:
    return torch.arange(a.shape[op.axis], device=a.device).expand_as(a.movedim(op.axis, -1)).movedim(-1, op.axis)


_SAME_NAME = ("ATAN2", "POW", "ABS", "NEG", "CEIL", "FLOOR", "RECIPROCAL", "SQRT", "RSQRT", "EXP", "LOG", "SIN", "COS")
_SAME_NAME += ("TAN", "ERF", "LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT")

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{mode: _plain(getattr(torch, mode.lower())) for mode in _SAME_NAME},
    **{f"CMP_{name}": _plain(getattr(torch, name.lower())) for name in ("EQ", "GT", "GE", "LT", "LE")},
    "CMP_NEQ": _plain(torch.ne),
    "ADD": lambda op, a, b: a + b,
    "ADD_SQUARE": lambda op, a, b: torch.addcmul(a, b, b),
    "SUB": lambda op, a, b: a - b,
    "MUL": lambda op, a, b: a * b,
    "DIV": _division(lambda a, b: a / b, lambda a, b: torch.div(a, b, rounding_mode="trunc")),
    "MOD": _division(torch.fmod, torch.fmod),
    "FLOOR_MOD": _division(torch.remainder, torch.remainder),
    "MAX": _plain(torch.maximum),
    "MIN": _plain(torch.minimum),
    **{f"BITWISE_{name}": _plain(getattr(torch, f"bitwise_{name.lower()}")) for name in ("AND", "OR", "XOR")},
    **{f"WRAPPING_{name}": _plain(getattr(torch, name.lower())) for name in ("ADD", "SUB", "MUL", "POW")},
    "SHIFT_LEFT": _plain(torch.bitwise_left_shift),
    "SHIFT_RIGHT": _plain(torch.bitwise_right_shift),
    "IDENTITY": _plain(torch.clone),
    "BINARY_SELECT": lambda op, a, b, c: torch.where(c.bool(), a, b),
    "GEN_INDEX": _index,
    "RELU_FWD": _relu,
    "RELU_BWD": _relu_backward,
    "TANH_FWD": _plain(torch.tanh),
    "TANH_BWD": lambda op, dy, x: dy / x.cosh().square(),
    "SIGMOID_FWD": _plain(torch.sigmoid),
    "SIGMOID_BWD": lambda op, dy, x: aten.sigmoid_backward(dy, (-x.abs()).sigmoid()),
    "ELU_FWD": lambda op, a: F.elu(a, op.elu_alpha),
    "ELU_BWD": lambda op, dy, x: aten.elu_backward(dy, op.elu_alpha, 1, 1, False, x),
    "GELU_FWD": _plain(F.gelu),
    "GELU_BWD": lambda op, dy, x: aten.gelu_backward(*torch.broadcast_tensors(dy, x)),
    "GELU_APPROX_TANH_FWD": lambda op, a: F.gelu(a, approximate="tanh"),
    "GELU_APPROX_TANH_BWD": lambda op, dy, x: aten.gelu_backward(dy, x, approximate="tanh"),
    "SOFTPLUS_FWD": lambda op, a: F.softplus(a, op.softplus_beta, _SOFTPLUS_THRESHOLD),
    "SOFTPLUS_BWD": lambda op, dy, x: aten.softplus_backward(dy, x, op.softplus_beta, _SOFTPLUS_THRESHOLD),
    "SWISH_FWD": lambda op, a: F.silu(a) if op.swish_beta == 1 else a * (op.swish_beta * a).sigmoid(),
    "SWISH_BWD": lambda op, dy, x: aten.silu_backward(dy, x if op.swish_beta == 1 else op.swish_beta * x),
}
