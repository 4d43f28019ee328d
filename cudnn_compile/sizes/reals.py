"""Real numbers that depend on sizes which vary, as the `value: 1 / T` of a mean does."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from cudnn_compile.sizes.size import Size

FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "sqrt": math.sqrt,
}


@dataclass(frozen=True)
class Real:
    """One of `FUNCTIONS`, in float64. Each operand is a number, a `Size` or a `Real`, and one of them varies."""

    function: str
    operands: tuple[Any, ...]

    def __repr__(self) -> str:
        """As a graph file's expression."""
        if self.function == "sqrt":
            return f"sqrt({self.operands[0]!r})"
        return f" {self.function} ".join(f"({each!r})" for each in self.operands)


def applied(function: str, *operands: Any) -> Any:
    """A number if no operand varies; a `Size` if this is integer arithmetic; and otherwise a `Real`."""
    is_integer = function not in ("/", "sqrt") and all(isinstance(each, int | Size) for each in operands)
    if is_integer or not any(isinstance(each, Size | Real) for each in operands):
        return FUNCTIONS[function](*operands)
    return Real(function, operands)
