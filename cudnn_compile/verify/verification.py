"""What checking a graph's candidates needs, as plain data: the inputs, the reference evaluations and tolerances."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Tensor
from cudnn_compile.ops.integers import Integers
from cudnn_compile.plan.steps import Executable


@dataclass(frozen=True)
class InputData:
    """What data suits an input.

    A `weight` is scaled down for a sum of `terms` products. An `index` is drawn up to `terms`, and a `length` from
    `least` to `terms`; among the non-finite data it may be far shorter.
    """

    kind: Literal["data", "weight", "positive", "bits", "index", "length", "mask", "integers"] = "data"
    terms: int = 1
    takes_specials: bool = True  # whether it may be given NaN and infinities
    least: int = 0
    integers: Integers | None = None  # for that kind


@dataclass(frozen=True)
class Tolerance:
    """The relative errors that one output may inherit from the nodes before it."""

    allowance: float  # what a right engine's arithmetic may add
    roundoff: float  # the unit roundoff of the coarsest float type
    flips: float  # the error of values that round the other way, where the float64 evaluation rounds too
    sum_error: float = 0.0  # the part of the rounded evaluation's error that `allowance` already counts
    follows_a_choice: bool = False  # rounding may decide any of its values, as through a position that it depends on
    is_unspecified: bool = False  # on random inputs, from which the graph computes indices that may collide


@dataclass(frozen=True)
class Verification:
    """The data, reference evaluations and tolerances of one graph. It is sent to the worker that has the GPU."""

    tensors: tuple[Tensor, ...]  # the inputs, host scalars and outputs
    input_data: Mapping[str, InputData]
    rounded: Executable  # the reference evaluation at the declared types
    exact: Executable  # the reference evaluation in float64
    exact_types: Mapping[str, DType]  # the type in which `exact` stores each output
    nudge: str | None  # the host scalar of `exact` that moves its sensitive values
    nudge_step: float  # how far it moves them, relative to their size
    tolerances: Mapping[str, Tolerance]
    has_sums: bool
    is_linear: bool  # products and views alone, which treat large values as they do small ones
    tools: bytes  # the cubin of tools.cu
    has_uneven_errors: bool = False  # as after a softmax: an element's error is measured against the largest ones
    updated: Mapping[str, str] = field(default_factory=dict)  # the outputs that are timed in place, with their inputs

    def having(self, role: str) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.role == role]


@dataclass(frozen=True)
class Verdict:
    """The outcome for one candidate: why it was rejected, or else its time, if it was timed."""

    time_us: float | None = None
    fault: str | None = None
