"""Where RESAMPLE's windows lie along one spatial axis."""

from dataclasses import dataclass
from fractions import Fraction
from math import lcm

Reals = tuple[float, ...]

LARGEST_DENOMINATOR = 2**22


def as_fraction(number: float) -> Fraction:
    """The ratio that was written as this number, such as 1 / 3."""
    return Fraction(number).limit_denominator(LARGEST_DENOMINATOR)


def as_number(ratio: Fraction) -> float:
    return int(ratio) if ratio.denominator == 1 else float(ratio)


def window_count(size: int, window: Fraction, stride: Fraction, padding: Fraction) -> int:
    unit = lcm(stride.denominator, (padding - window).denominator)  # the size may vary, and so takes no fraction
    return 1 + (size * unit + int((padding - window) * unit)) // int(stride * unit)


@dataclass(frozen=True)
class Pooling:
    """Window `i` of `count` covers `taps` pixels from `i * stride - pre` on, in an axis of `size`."""

    size: int
    count: int
    taps: int
    stride: int
    pre: int

    @property
    def post(self) -> int:
        """The padding after the axis that the last window reaches."""
        return max(0, (self.count - 1) * self.stride + self.taps - self.pre - self.size)

    @property
    def is_padded(self) -> bool:
        return self.pre > 0 or self.post > 0


@dataclass(frozen=True)
class Sampling:
    """Sample `i` of `count` is taken at pixel `(i * step + start) / unit` of an axis of `size`."""

    size: int
    count: int
    step: int
    start: int
    unit: int

    @classmethod
    def of(cls, size: int, count: int, step: Fraction, start: Fraction) -> "Sampling":
        unit = lcm(step.denominator, start.denominator)
        return cls(size, count, int(step * unit), int(start * unit), unit)
