"""The random data that candidates run on."""

import zlib
from enum import Enum
from math import sqrt

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Tensor
from cudnn_compile.rounding import ceil_div
from cudnn_compile.runtime.scalars import Scalar
from cudnn_compile.verify.integers import draw_integers, integer_memory
from cudnn_compile.verify.tools import Data
from cudnn_compile.verify.verification import InputData, Verification

# Ranges of data as (centre, radius). They are tried in turn until the outputs are mostly finite, since LOG, SQRT and
# POW need positive numbers.
PROFILES = ((0.0, 2.5), (1.0, 0.5), (0.25, 0.2), (2.5, 1.0))
_NON_FINITE_PER_TENSOR = 6
_SHORTEST_LENGTH = 4  # with a single key, the gradients of Q and K are 0, and a result is nothing but rounding


class Dataset(Enum):
    """The kinds of data that a candidate is run on. Each value is the suffix of a fault found on that data."""

    ORDINARY = ""
    NON_FINITE = " on data with NaN and infinities"
    EXTREME = " on data with large means, constant rows and extreme masks"


def large_mean(dtype: DType) -> float:
    """A mean at which the type still shows a spread of 1. In 16 bits few values are left, so most are ties."""
    if dtype.size > 2:
        return 1000.0
    return 100.0 if dtype.size == 2 else 8.0


def _row_length(tensor: Tensor) -> int:
    """The elements of memory from one run along the innermost axis to the next."""
    steps = [tensor.stride[axis] for axis in tensor.axis_order if tensor.dim[axis] > 1 and tensor.stride[axis]]
    return steps[-2] if len(steps) > 1 else tensor.span


def data_for(verification: Verification, tensor: Tensor, profile: int = 0, dataset: Dataset = Dataset.ORDINARY) -> Data:
    """How to fill an input for a dataset. `profile` is an index into PROFILES."""
    wanted, dtype = verification.input_data[tensor.name], tensor.dtype
    seed = zlib.crc32(ascii(tensor.name).encode()) + list(Dataset).index(dataset)
    centre, radius = PROFILES[1 if wanted.kind == "positive" else profile]
    if dtype.kind == "bool":
        return Data(0, 1, seed=seed)
    if dtype is DType.INT4:
        return Data(0, -1, seed=seed)
    if wanted.integers:
        awkward = dataset is Dataset.NON_FINITE and wanted.takes_specials
        late = dataset is Dataset.EXTREME
        return Data(0, 0, memory=integer_memory(wanted.integers, tensor, seed, awkward=awkward, late=late))
    if wanted.kind == "bits" and not dtype.is_float:
        return Data(0, -1, seed=seed)  # a negative radius asks for random bits
    if wanted.kind == "index":
        return Data(wanted.terms * 0.7, wanted.terms * 0.4, seed=seed)
    if wanted.kind == "length":
        shortest = min(wanted.least, _SHORTEST_LENGTH) if dataset is Dataset.NON_FINITE else wanted.least
        return Data((wanted.terms + shortest) / 2, (wanted.terms - shortest) / 2, seed=seed)
    if not dtype.is_float:
        return Data(4.5, 4, seed=seed) if centre or dtype.kind == "uint" else Data(0, 8, seed=seed)
    if dataset is Dataset.EXTREME and wanted.kind == "mask":
        return Data(centre, radius, bell=True, seed=seed, row_length=_row_length(tensor), lowest=-dtype.largest)
    if dataset is Dataset.EXTREME and wanted.kind == "data":
        return Data(large_mean(dtype), PROFILES[0][1], bell=True, seed=seed, row_length=_row_length(tensor))
    # A sum of `terms` products stays near 1, unless that would push the weights under their type's range.
    least = 1 / 8 if dtype.is_fp8 else 2**-10
    scale = max(least, 1 / wanted.terms if centre else 1 / sqrt(wanted.terms))
    special_period = 0
    if dataset is Dataset.NON_FINITE and wanted.takes_specials and tensor.span > 1:
        special_period = max(4, tensor.span // _NON_FINITE_PER_TENSOR)
    return Data(centre * scale, radius * scale, bell=centre == 0, special_period=special_period, seed=seed)


def _scalar_value(wanted: InputData, dtype: DType, position: int) -> int | float:
    """A value that suits a host scalar. It varies with `position`, so that swapping two scalars shows."""
    if dtype.is_float:
        return 0.75 + position % 8 / 16
    if wanted.integers:
        return min(int(draw_integers(wanted.integers, (1,), position)[0]), int(dtype.largest))
    if wanted.kind == "length":
        return wanted.least
    if dtype.kind == "bool":
        return 1
    if wanted.kind == "index":
        return ceil_div(wanted.terms * 2, 3)
    return 2 + position % 5


def host_scalars(verification: Verification) -> dict[str, Scalar]:
    scalars = {}
    for position, tensor in enumerate(verification.having("scalar")):
        scalars[tensor.name] = Scalar(tensor.dtype)
        scalars[tensor.name].set(_scalar_value(verification.input_data[tensor.name], tensor.dtype, position))
    return scalars
