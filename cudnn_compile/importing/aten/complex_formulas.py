"""Complex arithmetic in real tensors. Each formula takes the real and the imaginary part of each operand in turn.

The imaginary part of a real operand is None.
"""

from collections.abc import Callable
from functools import partial
from operator import mul
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
Parts = tuple[Any, Any]  # the real and the imaginary one


def _or_zero(real: Any, imaginary: Any) -> Any:
    if imaginary is not None:
        return imaginary
    return torch.zeros_like(real) if isinstance(real, Tensor) else 0


def _sum(add: Callable[..., Tensor], a: Any, b: Any, c: Any, d: Any) -> Parts:
    return add(a, c), add(_or_zero(a, b), _or_zero(c, d))


def _product(times: Callable[..., Tensor], a: Any, b: Any, c: Any, d: Any) -> Parts:
    if b is None:
        return times(a, c), times(a, d)
    if d is None:
        return times(a, c), times(b, c)
    return times(a, c) - times(b, d), times(a, d) + times(b, c)


def _quotient(a: Any, b: Any, c: Any, d: Any) -> Parts:
    return (a / c, b / c) if d is None else _product(mul, a, b, *_reciprocal(c, d))


def _reciprocal(a: Any, b: Any) -> Parts:
    """It divides by the magnitude twice, whose square might overflow."""
    size = torch.hypot(a, b) if isinstance(a, Tensor) else abs(complex(a, b))
    return a / size / size, -b / size / size


def _conjugate(a: Tensor, b: Tensor) -> Parts:
    return a, -b


def polar(size: Tensor, angle: Tensor) -> Parts:
    return size * angle.cos(), size * angle.sin()


FORMULAS: dict[Any, Callable[..., Parts]] = {
    **dict.fromkeys((aten.add.Tensor, aten.add.Scalar), partial(_sum, torch.add)),
    **dict.fromkeys((aten.sub.Tensor, aten.sub.Scalar), partial(_sum, torch.sub)),
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar), partial(_product, mul)),
    **dict.fromkeys((aten.mm.default, aten.bmm.default, aten.matmul.default), partial(_product, torch.matmul)),
    aten.div.Tensor: _quotient,
    aten.div.Scalar: _quotient,
    aten._conj.default: _conjugate,
    aten.conj_physical.default: _conjugate,
    aten.reciprocal.default: _reciprocal,
    aten.exp.default: lambda a, b: polar(a.exp(), b),
    aten.log.default: lambda a, b: (torch.hypot(a, b).log(), torch.atan2(b, a)),
}
REAL_RESULTS: dict[Any, Callable[..., Tensor]] = {
    aten.view_as_real.default: lambda a, b: torch.stack([a, b], -1),
    aten.abs.default: torch.hypot,
    aten.angle.default: lambda a, b: torch.atan2(b, a),
}
