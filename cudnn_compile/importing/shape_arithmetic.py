"""Folds the small integer tensors in which a model computes shapes, and keeps each element's expression.

Such a tensor is a NumPy array of Python objects, some of which are Sizes.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cudnn_compile.importing.sizes import happen_equal, largest, smallest, varies
from cudnn_compile.reference.conversion import Array

ELEMENTS = 64  # the most in such a tensor


def _truncated(a: int, b: int) -> int:
    if b == 0:
        return 0
    return a // b if (a >= 0) == (b >= 0) else -(-a // b)


_MODES: dict[str, Callable[..., Any]] = {
    "ABS": abs,
    "ADD": operator.add,
    "BINARY_SELECT": lambda a, b, condition: a if condition else b,
    "CMP_EQ": happen_equal,
    "CMP_GE": operator.ge,
    "CMP_GT": operator.gt,
    "CMP_LE": operator.le,
    "CMP_LT": operator.lt,
    "CMP_NEQ": lambda a, b: not happen_equal(a, b),
    "DIV": _truncated,
    "FLOOR_MOD": lambda a, b: a % b if b != 0 else 0,
    "IDENTITY": lambda a: a,
    "MAX": largest,
    "MIN": smallest,
    "MOD": lambda a, b: a - _truncated(a, b) * b if b != 0 else 0,
    "MUL": operator.mul,
    "NEG": operator.neg,
    "SUB": operator.sub,
}


def fold(tag: str, operands: Mapping[str, Array], attributes: Mapping[str, Any]) -> Array | None:
    """The node's result as objects, or None if it has no rule here. `operands` hold objects too."""
    x, mode = next(iter(operands.values())), attributes.get("mode")
    if tag == "POINTWISE" and mode in _MODES:
        return np.asarray(np.frompyfunc(_MODES[mode], len(operands), 1)(*operands.values()))
    if tag == "REDUCTION" and mode in ("ADD", "MUL", "MIN", "MAX") and x.ndim == 1:
        return np.array([functools.reduce(_MODES[mode], x)], object)
    if tag == "CONCATENATE":
        return np.concatenate(list(operands.values()), attributes["axis"])
    if tag == "TRANSPOSE":
        return x.transpose(attributes["permutation"])
    if tag == "SLICE":
        steps = attributes.get("slice_strides") or [1] * x.ndim
        return x[tuple(slice(a, b, step) for (a, b), step in zip(attributes["slices"], steps, strict=True))]
    if tag == "GATHER" and "batch_dims" not in attributes:
        index, length = operands["INDEX"].ravel().tolist(), x.shape[attributes["axis"]]
        if not varies(index) and all(-length <= each < length for each in index):
            return np.take(x, operands["INDEX"].astype(np.int64), attributes["axis"])
    return None
