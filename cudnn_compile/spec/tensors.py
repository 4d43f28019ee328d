"""Builds one tensor from its entry and its defaults, and checks it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from cudnn_compile.codes import Code
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Role, Shape, Tensor, packed_strides
from cudnn_compile.ops.shapes import crowded_axis
from cudnn_compile.sizes import band_of, most, varies
from cudnn_compile.spec import limits
from cudnn_compile.spec.declarations import Entry
from cudnn_compile.spec.faults import Faults, did_you_mean
from cudnn_compile.spec.values import LAYOUTS


def refuse(entry: Entry, faults: Faults, code: Code, key: str, message: str, help: str | None = None) -> None:
    """Reports a fault of one of `entry`'s keys, and sets the key aside."""
    faults.add(code, entry.at(key), f"{entry.merged.get(key, entry).subject}: {message}", help)
    entry.values.pop(key, None)
    entry.doubted |= {key}


def check_entry(entry: Entry, faults: Faults) -> None:
    """The checks that need nothing but the entry, with its expressions evaluated."""
    given = entry.values
    if "dim" in given and min(given["dim"], default=0) < 1:
        message = f"`dim` is {list(given['dim'])}, but needs one or more axes, each of size 1 or more"
        refuse(entry, faults, Code.INVALID_VALUE, "dim", message)
    for key in (key for key in ("alignment", "uid") if varies(given.get(key))):
        refuse(entry, faults, Code.CANNOT_VARY, key, f"`{key}` cannot vary")
    if "stride" in given and "layout" in given:
        refuse(entry, faults, Code.CONFLICTING_KEYS, "layout", "`stride` and `layout` both set the strides: keep one")
    if min(given.get("stride", ()), default=0) < 0:
        refuse(entry, faults, Code.INVALID_VALUE, "stride", f"`stride` {list(given['stride'])} has a negative step")
    if "alignment" in given and (given["alignment"] < 1 or given["alignment"].bit_count() != 1):
        message = f"`alignment` is {given['alignment']}, which is not a power of two"
        refuse(entry, faults, Code.INVALID_VALUE, "alignment", message)


def build(name: str, entry: Entry, role: Role, dim: Shape, stride: Shape, dtype: DType, faults: Faults) -> Tensor:
    """The tensor, with `stride` as its default strides.

    A faulty key gives way to its default, so that the tensor's readers can still be checked.
    """
    given = entry.values
    if "stride" in given and len(given["stride"]) != len(dim):
        message = f"`stride` {list(given['stride'])} does not have one step for each axis of {list(dim)}"
        refuse(entry, faults, Code.SHAPE_MISMATCH, "stride", message)
    stride = LAYOUTS[given["layout"]](dim) if "layout" in given else given.get("stride", stride)
    if role in ("output", "virtual") and (crowded := crowded_axis(dim, stride)):
        axis, span = crowded
        message = (
            f"strides {list(stride)} make the axes of {list(dim)} overlap: "
            f"axis {axis} has stride {stride[axis]}, but needs {span} or more to clear the axes inside it"
        )
        stride = packed_strides(dim)
        refuse(entry, faults, Code.OVERLAPPING_STRIDES, "stride", message, f"row-major strides are {list(stride)}")
    if given.get("alignment", 16) < dtype.size:
        message = f"`alignment` is {given['alignment']}, but an element of {dtype} has {dtype.size} bytes"
        refuse(entry, faults, Code.INVALID_VALUE, "alignment", message)
    if given.get("weight") and role != "input":
        cause = "it is a scalar from the host" if role in ("constant", "scalar") else "a node writes it"
        refuse(entry, faults, Code.CONFLICTING_KEYS, "weight", f"only an input can be a `weight`, but {cause}")
    optional = {key: given[key] for key in ("alignment", "uid", "alias", "weight") if key in given}
    tensor = Tensor(name, dim, stride, dtype, role, **optional)
    if (tensor.weight or dtype is DType.INT4) and role == "input" and varies(*dim, *stride):
        kind = "a `weight`, which is loaded once" if tensor.weight else "INT4"
        refuse(entry, faults, Code.CANNOT_VARY, "dim", f"its dims and strides cannot vary, since it is {kind}")
    elif dtype is DType.INT4:
        tensor = _checked_int4(tensor, entry, faults)
    if any(varies(size) and most(size) <= 1 for size in dim):  # inference would take it for an axis of 1
        refuse(entry, faults, Code.INVALID_VALUE, "dim", f"an axis of {list(dim)} varies, but is never above 1")
    if max(tensor.size, tensor.span) > limits.ELEMENTS:
        message = f"dims {list(dim)} with strides {list(stride)} are over the limit of 2^60 elements"
        refuse(entry, faults, Code.LIMIT, "dim", message)
    if role in ("constant", "scalar") and tensor.size != 1:
        refuse(entry, faults, Code.INVALID_CONSTANT, "dim", f"a scalar has one element, but `dim` is {list(dim)}")
    return replace(tensor, value=_constant(entry, dtype, faults)) if "value" in given else tensor


def _checked_int4(tensor: Tensor, entry: Entry, faults: Faults) -> Tensor:
    """After a fault, the tensor is INT8. Inference has seen to it that a virtual one is a view of an input."""
    if tensor.role == "virtual" or (tensor.role == "input" and tensor.has_whole_bytes):
        return tensor
    if tensor.role != "input":
        message, help = "only an input in memory can be INT4", "give it `data_type: INT8`"
    else:
        message = f"INT4 packs two neighbours into a byte, which dims {list(tensor.dim)} with strides "
        message += f"{list(tensor.stride)} do not allow"
        help = "the axis of stride 1 needs an even size, and every other axis an even stride"
    if "data_type" not in entry.doubted:
        refuse(entry, faults, Code.TYPE_MISMATCH, "data_type", message, help)
    return replace(tensor, dtype=DType.INT8)


def _constant(entry: Entry, dtype: DType, faults: Faults) -> int | float | None:
    value: int | float = entry.values["value"]
    if band_of(value):  # it is checked at the corners of the ranges
        if not (dtype.is_float or varies(value)):
            message = f"its `value` is a real number that varies, so {dtype} may not always hold it"
            refuse(entry, faults, Code.CANNOT_VARY, "value", message, "integer division is `//`")
        return entry.values.get("value")
    if dtype.is_float:
        largest, smallest = dtype.largest, dtype.smallest
        # Up to half a step past the largest value still rounds to it.
        too_large = abs(value) >= largest * (1 + dtype.roundoff / 2) and dtype is not DType.DOUBLE
        if math.isinf(value) and dtype is not DType.FP8_E4M3:
            return value
        if not (too_large or 0 < abs(value) <= smallest / 2):
            return float(value)
        reason = f"its largest value is {largest:g}" if too_large else "it would round to 0"
    else:
        low, high = -(2**dtype.bits) if dtype.kind == "int" else 0, 2**dtype.bits - 1
        if low <= value <= high and value == int(value):
            return int(value)
        reason = f"it holds whole numbers from {low} to {high}"
    if "data_type" not in entry.doubted:
        message = f"{dtype} cannot hold {value}: {reason}"
        refuse(entry, faults, Code.INVALID_CONSTANT, "value", message, "give it a `data_type` that can")
    return None


def check_uids(entries: Iterable[Entry], faults: Faults) -> None:
    owners: dict[int, Entry] = {}
    for entry in entries:
        if "uid" in entry.values and (owner := owners.setdefault(entry.values["uid"], entry)) is not entry:
            refuse(entry, faults, Code.DUPLICATE_NAME, "uid", f"{owner.subject} also has uid {entry.values['uid']}")


def check_aliases(entries: Mapping[str, Entry], tensors: Mapping[str, Tensor | None], faults: Faults) -> None:
    """`tensors` has None for those that an earlier fault left unresolved."""
    inputs = [tensor.name for tensor in tensors.values() if tensor and tensor.role == "input"]
    sharers: dict[str, str] = {}
    for name, tensor in tensors.items():
        if tensor is None or (alias := tensor.alias) is None or (alias in tensors and tensors[alias] is None):
            continue
        target, help = tensors.get(alias), None
        if tensor.role != "output":
            message = "only an output may have an `alias`"
        elif target is None or target.role != "input":
            message = f"its alias `{alias}` is not an input that a node reads"
            help = did_you_mean(faults.nearest(alias, inputs))
        elif target.weight:
            message = f"its alias `{alias}` is a `weight`, which no call may change"
        elif target.dtype is DType.INT4:
            message = f"its alias `{alias}` is INT4, which no call may change"
        elif sharers.setdefault(alias, name) != name:
            message = f"the output `{sharers[alias]}` already shares the memory of `{alias}`"
        elif target.nbytes < tensor.nbytes and not (entries[name].doubted or entries[alias].doubted):
            message = f"it takes {tensor.nbytes} bytes, but its alias `{alias}` has {target.nbytes}"
        else:
            continue
        refuse(entries[name], faults, Code.INVALID_ALIAS, "alias", message, help)
