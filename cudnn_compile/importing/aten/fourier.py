"""PyTorch's FFTs, as operators of our own on real and imaginary parts. `complex_numbers.py` then joins them up.

Only `import` uses these. Under `torch.compile` an FFT stays in PyTorch, which does far less arithmetic for it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cudnn_compile.importing import fourier
from cudnn_compile.importing.aten.calls import Call, converts
from cudnn_compile.importing.values import Value

aten = torch.ops.aten
_EXPONENTS = {0: 0.0, 1: 0.5, 2: 1.0}  # for each of PyTorch's codes, the power of the length that divides the result

torch.library.define(
    "cudnn_compile::fourier",
    "(Tensor real, Tensor imaginary, int axis, SymInt count, bool inverse) -> (Tensor, Tensor)",
)
torch.library.define("cudnn_compile::real_signal", "(Tensor real, Tensor imaginary, int axis, SymInt length) -> Tensor")


def _resized(real: Tensor, imaginary: Tensor, axis: int, size: int) -> Tensor:
    return real.new_empty([*real.shape[:axis], size, *real.shape[axis + 1 :]])


def _both_resized(real: Tensor, imaginary: Tensor, axis: int, count: int, inverse: bool) -> tuple[Tensor, Tensor]:
    return _resized(real, imaginary, axis, count), _resized(real, imaginary, axis, count)


torch.library.register_fake("cudnn_compile::fourier", _both_resized)
torch.library.register_fake("cudnn_compile::real_signal", _resized)


@converts("cudnn_compile::fourier")
def transform(call: Call, real: Value, imaginary: Value, axis: int, count: int, inverse: bool) -> tuple[Value, Value]:
    return fourier.transform(real, imaginary, axis, real.dim[axis], count, inverse)


@converts("cudnn_compile::real_signal")
def real_signal(call: Call, real: Value, imaginary: Value, axis: int, length: int) -> Value:
    return fourier.inverse_of_half(real, imaginary, axis, length)


def _along_each(axes: Sequence[int], real: Tensor, imaginary: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
    for axis in axes:
        real, imaginary = torch.ops.cudnn_compile.fourier(real, imaginary, axis, real.shape[axis], inverse)
    return real, imaginary


def _normalized(x: Tensor, lengths: Sequence[int], code: int) -> Tensor:
    return x / math.prod(lengths) ** _EXPONENTS[code] if code else x


def _complex_to_complex(x: Tensor, axes: Sequence[int], normalization: int, forward: bool) -> Tensor:
    spectrum = torch.complex(*_along_each(axes, *_parts(x), inverse=not forward))
    return _normalized(spectrum, [x.shape[axis] for axis in axes], normalization)


def _real_to_complex(x: Tensor, axes: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    *others, last = axes
    count = x.shape[last] // 2 + 1 if onesided else x.shape[last]
    real, imaginary = torch.ops.cudnn_compile.fourier(x, torch.zeros_like(x), last, count, False)
    spectrum = torch.complex(*_along_each(others, real, imaginary, inverse=False))
    return _normalized(spectrum, [x.shape[axis] for axis in axes], normalization)


def _complex_to_real(x: Tensor, axes: Sequence[int], normalization: int, length: int) -> Tensor:
    *others, last = axes
    signal = torch.ops.cudnn_compile.real_signal(*_along_each(others, *_parts(x), inverse=True), last, length)
    return _normalized(signal, [signal.shape[axis] for axis in axes], normalization)


def _parts(x: Tensor) -> tuple[Tensor, Tensor]:
    pairs = torch.view_as_real(x.resolve_conj())
    return pairs[..., 0], pairs[..., 1]


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._fft_c2c.default: _complex_to_complex,
    aten._fft_r2c.default: _real_to_complex,
    aten._fft_c2r.default: _complex_to_real,
}
