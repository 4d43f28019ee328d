"""RNG: the stream that docs/rng.md defines."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cudnn_compile.dtypes import DType
from cudnn_compile.ops.rng import Rng
from cudnn_compile.reference.conversion import Array
from cudnn_compile.reference.evaluation import Ports, apply
from cudnn_compile.rounding import ceil_div

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_WORD = 0xFFFFFFFF
_LANES = 8
_CHUNK = 8192  # counters at a time, so that the rounds stay in the CPU's cache


def philox(counter: Sequence[Array | int], key: Sequence[int]) -> Array:
    """Philox4x32-10 of four counter words, which broadcast. The result's last axis holds the four output words."""
    words: list[Array] = [np.asarray(word, np.uint64) for word in counter]
    c0, c1, c2, c3 = words
    for round_number in range(10):
        k0, k1 = ((word + round_number * step) & _WORD for word, step in zip(key, _KEY_STEPS, strict=True))
        first, second = c0 * _MULTIPLIERS[0], c2 * _MULTIPLIERS[1]
        c0, c1, c2, c3 = (second >> 32) ^ c1 ^ k0, second & _WORD, (first >> 32) ^ c3 ^ k1, first & _WORD
    return np.stack((c0, c1, c2, c3), -1).astype("<u4")


@dataclass(frozen=True)
class Stream:
    """The numbers of one seed and offset. A group is the eight elements that share a counter."""

    seed: int
    offset: int

    def digits(self, groups: Array, plane: int) -> Array:
        """One 16-bit digit of each element of `groups`, with a row for each group."""
        counter = (groups & _WORD, (groups >> 32) + (plane << 30), *_words(self.offset))
        return philox(counter, _words(self.seed)).view("<u2")

    def numbers(self, groups: Array, planes: int = 4) -> Array:
        """The elements' 64-bit numbers, with zeros for the digits past `planes`."""
        numbers = np.zeros((len(groups), _LANES), np.uint64)
        for plane in range(planes):
            numbers |= self.digits(groups, plane).astype(np.uint64) << (48 - 16 * plane)
        return numbers

    def bernoulli(self, groups: Array, probability: float) -> Array:
        threshold = int(probability * 2**64)
        first = self.digits(groups, 0)
        drawn: Array = first < threshold >> 48
        tied = np.flatnonzero(first == threshold >> 48) // _LANES
        if tied.size:
            drawn[tied] = self.numbers(groups[tied]) < threshold
        return drawn

    def uniform(self, groups: Array, dtype: DType) -> Array:
        if dtype is DType.DOUBLE:
            return (self.numbers(groups) >> 11) / 2**53
        return np.asarray(np.minimum((self.numbers(groups, 2) >> 40) / 2**24, 1 - dtype.roundoff))

    def normal(self, groups: Array, compute: type[np.floating]) -> Array:
        numbers = self.numbers(groups, 2)
        a = ((numbers[:, 0::2] >> 32) + 1).astype(np.float32).astype(compute) / 2**32
        b = (numbers[:, 1::2] >> 40).astype(compute) / 2**24
        radius, angle = np.sqrt(-2 * np.log(a)), 2 * np.pi * b
        return np.stack((radius * np.cos(angle), radius * np.sin(angle)), -1)


def _words(number: int) -> tuple[int, int]:
    return number & _WORD, (number >> 32) & _WORD


@apply.register
def _rng(op: Rng, ports: Ports) -> dict[str, Array]:
    seed, offset = (int(ports.stored[port].item()) if port in ports else 0 for port in ("Seed", "Offset"))
    stream, y = Stream(seed if op.seed is None else op.seed, offset), ports.outputs["Y"]

    def draw(groups: Array) -> Array:
        if op.bernoulli_probability is not None and op.distribution == "BERNOULLI":
            return stream.bernoulli(groups, op.bernoulli_probability)
        if op.distribution == "UNIFORM":
            return stream.uniform(groups, y.dtype)
        return stream.normal(groups, np.float32 if ports.compute is np.float32 else np.float64)

    groups = np.arange(ceil_div(y.size, _LANES), dtype=np.uint64)
    drawn = np.concatenate([draw(groups[start : start + _CHUNK]) for start in range(0, len(groups), _CHUNK)])
    return {"Y": drawn.ravel()[: y.size].reshape(y.dim)}
