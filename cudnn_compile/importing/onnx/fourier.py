"""Fourier transforms. A signal's last axis holds its real part, and its imaginary one if it has any."""

from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import fourier, indexing, views
from cudnn_compile.importing.onnx.calls import Call, converts
from cudnn_compile.importing.values import Refused, Value


@converts("DFT")
def transform(call: Call, x: Value, length: Value | None = None, axis: Value | None = None) -> Value:
    given_axis = call.number("axis", axis)
    along = views.axis_of(-2 if given_axis is None else given_axis, x.rank)
    inverse, onesided = bool(call["inverse"]), bool(call["onesided"])
    points = call.number("dft_length", length) or (2 * (x.dim[along] - 1) if inverse and onesided else x.dim[along])
    if inverse and onesided:
        result = views.unsqueeze(fourier.inverse_of_half(*_parts(x), along, points), [-1])
    else:
        result = _spectrum(x, along, points, onesided, inverse)
    return ew.div(result, points) if inverse else result


@converts("STFT")
def short_time_transform(
    call: Call, signal: Value, step: Value, window: Value | None = None, length: Value | None = None
) -> Value:
    signal = views.unsqueeze(signal, [-1]) if signal.rank == 2 else signal  # as PyTorch's exporter writes it
    hop = call.number("frame_step", step)
    points = call.number("frame_length", length) or (signal.dim[1] if window is None else window.size)
    starts = ew.mul(views.iota([(signal.dim[1] - points) // hop + 1, 1], 0), hop)
    frames = indexing.take(signal, ew.add(starts, views.iota([points], 0)), 1)
    if window is not None:
        frames = ew.mul(frames, views.reshape(window, [points, 1]))
    return _spectrum(frames, 2, points, bool(call["onesided"]), inverse=False)


def _spectrum(x: Value, axis: int, points: int, onesided: bool, inverse: bool) -> Value:
    parts = fourier.transform(*_parts(x), axis, points, points // 2 + 1 if onesided else points, inverse)
    return views.concatenate([views.unsqueeze(part, [-1]) for part in parts], -1)


def _parts(x: Value) -> tuple[Value, Value]:
    if x.dim[-1] not in (1, 2):
        raise Refused(f"the last axis of {list(x.dim)} must have 1 or 2 elements")
    real = views.select(x, -1, 0)
    return real, views.select(x, -1, 1) if x.dim[-1] == 2 else ew.full(real.dim, 0, x.dtype)
