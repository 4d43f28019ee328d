"""The random data that candidates run on."""

import zlib
from enum import Enum
from math import sqrt

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Tensor
from cudnn_compile.rounding import ceil_div
from cudnn_compile.runtime.scalars import Scalar
from cudnn_compile.verify.tools import Data
from cudnn_compile.verify.verification import Verification

# Centres and reaches, tried in turn until the outputs are mostly finite: LOG, SQRT and POW need positive numbers.
PROFILES = ((0.0, 2.5), (1.0, 0.5), (0.25, 0.2), (2.5, 1.0))
_SPECIALS = 6  # in each tensor


class Dataset(Enum):
    """Each value is the words that a fault found on it ends with."""

    ORDINARY = ""
    NON_FINITE = " on data with NaN and infinities"
    EXTREME = " on data with large means, constant rows and extreme masks"


def large_mean(dtype: DType) -> float:
    """A mean at which the type still shows a spread of 1. In 16 bits few values are left, so most are ties."""
    return 1000.0 if dtype.size > 2 else 100.0 if dtype.size == 2 else 8.0


def _row_length(tensor: Tensor) -> int:
    """The elements of memory from one run along the innermost axis to the next."""
    steps = [tensor.stride[axis] for axis in tensor.axis_order if tensor.dim[axis] > 1 and tensor.stride[axis]]
    return steps[-2] if len(steps) > 1 else tensor.span


def data_for(verification: Verification, tensor: Tensor, profile: int = 0, dataset: Dataset = Dataset.ORDINARY) -> Data:
    feed, dtype, specials = verification.input_data[tensor.name], tensor.dtype, dataset is Dataset.NON_FINITE
    seed = zlib.crc32(ascii(tensor.name).encode()) + list(Dataset).index(dataset)
    centre, reach = PROFILES[1 if feed.kind == "positive" else profile]
    if dtype.kind == "bool":
        return Data(0, 1, seed=seed)
    if feed.kind == "bits" and not dtype.is_float:
        return Data(0, -1, seed=seed)
    if feed.kind == "index":
        return Data(feed.terms * 0.7, feed.terms * 0.4, seed=seed)
    if feed.kind == "length":
        return Data((feed.terms + feed.least) / 2, (feed.terms - feed.least) / 2, seed=seed)
    if not dtype.is_float:
        return Data(4.5, 4, seed=seed) if centre or dtype.kind == "uint" else Data(0, 8, seed=seed)
    if dataset is Dataset.EXTREME and feed.kind == "mask":
        return Data(centre, reach, bell=True, seed=seed, row_length=_row_length(tensor), lowest=-dtype.largest)
    if dataset is Dataset.EXTREME and feed.kind == "data":
        return Data(large_mean(dtype), PROFILES[0][1], bell=True, seed=seed, row_length=_row_length(tensor))
    # A sum of `terms` products stays near 1, unless that would push the weights under their type's range.
    least = 1 / 8 if dtype.is_fp8 else 2**-10
    scale = max(least, 1 / feed.terms if centre else 1 / sqrt(feed.terms))
    period = max(4, tensor.span // _SPECIALS) if specials and feed.takes_specials and tensor.span > 1 else 0
    return Data(centre * scale, reach * scale, not centre, period, seed)


def host_scalars(verification: Verification) -> dict[str, Scalar]:
    scalars = {}
    for i, tensor in enumerate(verification.having("scalar")):
        feed, scalars[tensor.name] = verification.input_data[tensor.name], Scalar(tensor.dtype)
        whole = 1 if tensor.dtype.kind == "bool" else ceil_div(feed.terms * 2, 3) if feed.kind == "index" else 2 + i % 5
        whole = feed.least if feed.kind == "length" else whole
        scalars[tensor.name].set(0.75 + i % 8 / 16 if tensor.dtype.is_float else whole)
    return scalars
