"""How a launch becomes calls to the driver or to cuDNN. docs/launches.md is the same description in words.

The Python runtime makes these calls, and `export --format c` writes them down as tables for its own runtime. Enum
members are named as in cuda.h, so that either side only has to look them up.
"""

from collections.abc import Container, Iterator
from typing import NamedTuple

from cudnn_compile.plan.steps import CudnnLaunch, KernelLaunch, Launch, TensorMap


class Address(NamedTuple):
    """A tensor's device address."""

    tensor: str


class Tiled(NamedTuple):
    """A CUtensorMap of a tensor, passed by value."""

    tensor: str
    tiling: TensorMap


class HostScalar(NamedTuple):
    """A host scalar: a double or an int64_t if it `is_wide`, and otherwise in its own type."""

    tensor: str
    is_wide: bool


class Constant(NamedTuple):
    """Bytes in host memory."""

    bits: bytes


class Integer(NamedTuple):
    """An int: the value of a parameter under `ranges`."""

    value: int


Argument = Address | Tiled | HostScalar | Constant | Integer


class MapEncoding(NamedTuple):
    """The enum arguments of cuTensorMapEncodeTiled."""

    data_type: str
    interleave: str
    swizzle: str
    l2_promotion: str
    out_of_bounds_fill: str


def function_attributes(launch: KernelLaunch) -> dict[str, int]:
    """What cuFuncSetAttribute sets, once, before the kernel's first launch."""
    attributes = {}
    if launch.shared_bytes:
        attributes["CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"] = launch.shared_bytes
    if launch.carveout is not None:
        attributes["CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT"] = launch.carveout
    return attributes


def kernel_arguments(launch: KernelLaunch) -> Iterator[Argument]:
    """In the order of the kernel's parameters."""
    yield from (Tiled(name, tiling) for name, tiling in launch.maps)
    yield from map(Address, launch.pointers)
    yield from (HostScalar(name, is_wide=True) for name in launch.scalars)
    yield from map(Integer, launch.sizes)


def map_encoding(tiling: TensorMap) -> MapEncoding:
    """TMA only moves bits, and reads zeros out of bounds. A row of the box is swizzled within its own size."""
    return MapEncoding(
        data_type=f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * tiling.element_bytes}",
        interleave="CU_TENSOR_MAP_INTERLEAVE_NONE",
        swizzle=f"CU_TENSOR_MAP_SWIZZLE_{tiling.box[0] * tiling.element_bytes}B",
        l2_promotion="CU_TENSOR_MAP_L2_PROMOTION_L2_256B",
        out_of_bounds_fill="CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE",
    )


def variant_pack(launch: CudnnLaunch, host_scalars: Container[str]) -> dict[int, Argument]:
    """What each uid points to. The pack's workspace is the launch's `scratch`."""
    pack: dict[int, Argument] = {uid: Constant(bits) for uid, bits in launch.constants}
    for uid, name in zip(launch.uids, launch.operands, strict=True):
        pack[uid] = HostScalar(name, is_wide=False) if name in host_scalars else Address(name)
    return pack


def copied_pair(launch: Launch) -> tuple[str, str] | None:
    """For a launch that only copies, its destination and source. It is left out where they have one address."""
    if isinstance(launch, KernelLaunch) and launch.is_copy:
        (pair,) = launch.in_place
        return pair
    return None
