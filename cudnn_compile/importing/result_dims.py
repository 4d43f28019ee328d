"""The dims of a node's result as expressions, where its operands' dims or its attributes depend on named dimensions.

The node's op has inferred and checked them at their present values. These rules only say what they are in general.
"""

from collections.abc import Callable, Mapping
from math import prod
from typing import Any

from cudnn_compile.importing.sizes import happen_equal, present
from cudnn_compile.ir import Shape

Dims = Mapping[str, Shape]  # by port
Attributes = Mapping[str, Any]


def broadcast(*dims: Shape) -> Shape | None:
    """As NumPy's. None if they do not fit."""
    result = [1] * max(map(len, dims), default=0)
    for dim in dims:
        for axis, size in enumerate(dim, len(result) - len(dim)):
            if size in (1, result[axis]):
                continue
            if result[axis] == 1:
                result[axis] = size
            elif present(size) == present(result[axis]):
                happen_equal(size, result[axis])
            elif present(result[axis]) == 1 and happen_equal(result[axis], 1):
                result[axis] = size
            elif not happen_equal(size, 1):
                return None
    return tuple(result)


def _with(dim: Shape, axis: int, size: int) -> Shape:
    return (*dim[:axis], size, *dim[axis + 1 :])


def _windows(x: Shape, window: Shape, attributes: Attributes) -> Shape:
    """How many windows fit along each spatial axis."""
    ones, padding = [1] * len(window), attributes.get("padding", [0] * len(window))
    before, after = (attributes.get(side, padding) for side in ("pre_padding", "post_padding"))
    axes = zip(
        x[2:], window, before, after, attributes.get("stride", ones), attributes.get("dilation", ones), strict=True
    )
    return tuple((size + low + high - (taps - 1) * gap - 1) // step + 1 for size, taps, low, high, step, gap in axes)


def _gather(dims: Dims, attributes: Attributes) -> Shape:
    x, axis = dims["X"], attributes["axis"]
    return (*x[:axis], *dims["INDEX"][attributes.get("batch_dims", 0) :], *x[axis + 1 :])


def _pad(dims: Dims, attributes: Attributes) -> Shape:
    before, after = (attributes.get(side, [0] * len(dims["X"])) for side in ("pre_padding", "post_padding"))
    return tuple(map(sum, zip(dims["X"], before, after, strict=True)))


def _resample(dims: Dims, attributes: Attributes) -> Shape:
    return (*dims["X"][:2], *(attributes.get("size") or _windows(dims["X"], attributes["window"], attributes)))


def _slice(_dims: Dims, attributes: Attributes) -> Shape:
    steps = attributes.get("slice_strides") or [1] * len(attributes["slices"])
    return tuple(
        (stop - start - 1) // step + 1 for (start, stop), step in zip(attributes["slices"], steps, strict=True)
    )


def _matmul(dims: Dims, _attributes: Attributes) -> Shape:
    return (*(broadcast(dims["A"][:-2], dims["B"][:-2]) or ()), dims["A"][-2], dims["B"][-1])


def _grouped_matmul(dims: Dims, attributes: Attributes) -> Shape:
    rows = prod(dims["TokenIndex"]) if attributes.get("mode") == "GATHER" else dims["Token"][-2]
    return (*dims["Token"][:-2], rows, dims["Weight"][-1])


_RULES: dict[str, Callable[[Dims, Attributes], Shape | None]] = {
    "CONCATENATE": lambda dims, a: _with(dims["0"], a["axis"], sum(dim[a["axis"]] for dim in dims.values())),
    "CONV_FPROP": lambda dims, a: (dims["X"][0], dims["W"][0], *_windows(dims["X"], dims["W"][2:], a)),
    "GATHER": _gather,
    "MATMUL": _matmul,
    "MATMUL_FP8": _matmul,
    "MOE_GROUPED_MATMUL": _grouped_matmul,
    "MOE_ROUTE": lambda dims, _: (1, prod(dims["Experts"]), 1),
    "PAD": _pad,
    "POINTWISE": lambda dims, _: broadcast(*dims.values()),
    "REDUCTION": lambda dims, a: tuple(1 if axis in a["axes"] else size for axis, size in enumerate(dims["X"])),
    "RESAMPLE": _resample,
    "RESHAPE": lambda _, a: tuple(a["dim"]),
    "RNG": lambda _, a: tuple(a["dim"]),
    "ROPE": lambda dims, _: dims["INPUT"],
    "SDPA": lambda dims, _: (*dims["Q"][:-1], dims["V"][-1]),
    "SLICE": _slice,
    "TOP_K": lambda dims, a: _with(dims["X"], a["axis"], a["k"]),
    "TRANSPOSE": lambda dims, a: tuple(dims["X"][axis] for axis in a["permutation"]),
}


def result_dim(tag: str, port: str, dims: Dims, attributes: Attributes, inferred: Shape) -> Shape:
    """A tag without a rule keeps X's dims, and a gradient such as dQ has its operand's.

    A result that the rule is not about, such as a norm's MEAN, follows it on the axes where they agree.
    """
    general = _RULES[tag](dims, attributes) if tag in _RULES else dims.get(port.removeprefix("d"), dims.get("X"))
    if general is None or len(general) != len(inferred):
        return inferred
    if present(general) == inferred:
        return general
    return tuple(size if present(size) == fixed > 1 else fixed for size, fixed in zip(general, inferred, strict=True))
