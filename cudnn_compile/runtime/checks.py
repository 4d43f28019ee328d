"""Whether the caller's arrays and scalars fit a plan."""

import math
import operator
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from cudnn_compile.diagnostics import UsageError
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Shape, Tensor, packed_strides
from cudnn_compile.runtime.view import View
from cudnn_compile.sizes.bands import Setting, show_setting

Placed = tuple[Tensor, int]  # a tensor and its address
WORKSPACE = ""  # the workspace's name among a call's arrays; no tensor can have it


def _at(setting: Setting | None) -> str:
    return f" at {show_setting(setting)}" if setting else ""


def check_type_and_shape(tensor: Tensor, type_name: str, dim: Shape, setting: Setting | None = None) -> None:
    if type_name != tensor.dtype.array_name:
        raise UsageError(
            f"`{tensor.name}` has dtype {type_name}, but the plan takes {tensor.dtype} ({tensor.dtype.array_name})"
        )
    if dim != tensor.dim and not tensor.size == math.prod(dim) == 1:
        raise UsageError(f"`{tensor.name}` has shape {list(dim)}, but the plan takes {list(tensor.dim)}{_at(setting)}")


def check_writable(name: str, view: View) -> None:
    if view.read_only_because:
        raise UsageError(f"the plan writes `{name}`, but {view.read_only_because}: pass an array that may be written")


def check_workspace(view: View, needed_bytes: int, ordinal: int) -> None:
    if view.ordinal != ordinal:
        raise UsageError(f"`workspace` is not on device {ordinal}, where the tensors are")
    check_writable("workspace", view)
    size = next((dtype.size for dtype in DType if dtype.array_name == view.type_name), 1) * math.prod(view.dim)
    if size < needed_bytes:
        raise UsageError(f"`workspace` has {size} bytes, but the plan takes {needed_bytes}")
    if view.address % 16 or view.stride != packed_strides(view.dim):
        raise UsageError("`workspace` must be contiguous, and aligned to 16 bytes")


def check_array(tensor: Tensor, view: View, setting: Setting | None = None) -> None:
    name = f"`{tensor.name}`"
    if view.ordinal is None:
        raise UsageError(f"{name} is not on a GPU device")
    if tensor.role == "output":
        check_writable(tensor.name, view)
    check_type_and_shape(tensor, view.type_name, view.dim, setting)
    if view.stride != tensor.stride and any(
        size > 1 and have != want for size, have, want in zip(tensor.dim, view.stride, tensor.stride, strict=False)
    ):
        raise UsageError(
            f"{name} has strides {list(view.stride)}, but the plan takes {list(tensor.stride)}{_at(setting)}"
        )
    if view.address % tensor.alignment:
        raise UsageError(
            f"{name} has an alignment of {view.address & -view.address} bytes, but the plan takes {tensor.alignment}; "
            "declare its `alignment` in the graph"
        )


def common_ordinal(views: Mapping[str, View]) -> int:
    """The GPU that all the arrays are on."""
    (first, first_view), *rest = views.items()
    for name, view in rest:
        if view.ordinal != first_view.ordinal:
            raise UsageError(f"`{name}` is on device {view.ordinal}, but `{first}` is on device {first_view.ordinal}")
    return first_view.ordinal or 0


def _interleave(a: Placed, b: Placed) -> bool:
    """Whether two tensors keep to separate parts of a repeating period, as column slices of one matrix do."""

    def steps(tensor: Tensor) -> Iterator[tuple[int, int]]:
        return ((size, stride * tensor.dtype.size) for size, stride in zip(tensor.dim, tensor.stride, strict=True))

    def reach(tensor: Tensor, period: int) -> int:
        return tensor.dtype.size + sum((size - 1) * step for size, step in steps(tensor) if step % period)

    periods = {step for tensor, _ in (a, b) for size, step in steps(tensor) if size > 1 and step}
    (first, first_address), (second, second_address) = a, b
    distance = second_address - first_address
    return any(reach(first, period) <= distance % period <= period - reach(second, period) for period in periods)


@lru_cache(4096)
def _span(dim: Shape, stride: Shape) -> int:
    """`Tensor.span`, remembered, since every call asks for it."""
    return Tensor("", dim, stride, DType.UINT8, "input").span


def check_overlaps(placed: list[Placed]) -> None:
    """Refuses an output that shares memory with any tensor but its alias."""
    open_spans: list[tuple[Placed, int]] = []  # each with the address of its end
    for current in sorted(placed, key=operator.itemgetter(1)):
        tensor, address = current
        open_spans = [(earlier, end) for earlier, end in open_spans if end > address]
        for earlier, _ in open_spans:
            (output, at), (other, other_at) = (current, earlier) if current[0].role == "output" else (earlier, current)
            if (
                output.role != "output"
                or (output.alias == other.name and at == other_at)
                or _interleave(earlier, current)
            ):
                continue
            if WORKSPACE in (output.name, other.name):
                raise UsageError(f"`workspace` overlaps `{output.name or other.name}` in memory")
            in_place = other.role == "input" and output.alias != other.name
            advice = f"; to work in place, declare `alias: {other.name}` on it" if in_place else ""
            raise UsageError(f"output `{output.name}` overlaps `{other.name}` in memory{advice}")
        open_spans.append((current, address + _span(tensor.dim, tensor.stride) * tensor.dtype.size))


def scalar_value(tensor: Tensor, given: Any) -> float:
    """The number that `given` stands for, if a host scalar of this type can take it."""
    dtype = tensor.dtype
    try:
        if isinstance(given, str | bytes):
            raise TypeError
        if dtype.is_float:
            value = float(given)
        elif given in (0, 1):  # such as NumPy's booleans, which `index` refuses
            value = int(given)
        else:
            value = operator.index(given)
    except (TypeError, ValueError, OverflowError):
        kind = "a number" if dtype.is_float else "an integer"
        raise UsageError(f"host scalar `{tensor.name}` is {dtype} and takes {kind}, not {given!r}") from None
    lowest = -(2**dtype.bits) if dtype.kind == "int" else 0
    highest = 2**64 if dtype is DType.INT64 else 2**dtype.bits  # a seed may use all 64 bits
    if not dtype.is_float and not lowest <= value < highest:
        raise UsageError(f"host scalar `{tensor.name}` is {dtype}, which cannot hold {value}")
    return value
