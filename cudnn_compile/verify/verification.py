"""What it takes to judge candidates for a graph, as plain data: its inputs, its references and its tolerances."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Tensor
from cudnn_compile.plan.steps import Executable


@dataclass(frozen=True)
class InputData:
    """What data suits an input. A `weight` is scaled down by `terms`; an `index` is drawn up to `terms`, and a
    `length` from `least` to `terms`."""

    kind: Literal["data", "weight", "positive", "bits", "index", "length", "mask"] = "data"
    terms: int = 1
    takes_specials: bool = True
    least: int = 0


@dataclass(frozen=True)
class Tolerance:
    """The relative errors that one output may inherit from the nodes before it."""

    allowance: float  # what a right engine's arithmetic may add
    roundoff: float  # of the coarsest float type
    flips: float  # of values that round the other way, where the float64 evaluation rounds too


@dataclass(frozen=True)
class Verification:
    tensors: tuple[Tensor, ...]
    input_data: Mapping[str, InputData]
    rounded: Executable
    exact: Executable
    exact_types: Mapping[str, DType]
    nudge: str | None  # the host scalar of `exact` that moves its sensitive values
    nudge_step: float
    tolerances: Mapping[str, Tolerance]
    has_sums: bool
    is_linear: bool  # products and views alone, which treat large values as they do small ones
    tools: bytes  # the cubin of kernels.verification
    has_softmax: bool = False

    def having(self, role: str) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.role == role]


@dataclass(frozen=True)
class Verdict:
    time_us: float | None = None
    fault: str | None = None
