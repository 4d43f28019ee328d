"""How kernels read a grouped product's offsets and indices. Each value is brought into range as it is read."""

from cudnn_compile.backends.generated.codegen.index import Index, offset_of, variable
from cudnn_compile.backends.generated.codegen.source import Access, KernelSource
from cudnn_compile.ir import Tensor


def element(tensor: Tensor, number: Index) -> Access:
    """That with this number, in row-major order."""
    return Access(tensor, offset_of(number, tensor.dim, tensor.stride))


def clamped(source: KernelSource, tensor: Tensor, number: str, count: int) -> str:
    """An element of a list of indices, as the nearest number below `count`."""
    source.headers["groups.cuh"] = None
    return f"clamped({source.read(element(tensor, variable(number, tensor.size)))}, {count})"


def groups(source: KernelSource, offsets: Tensor, rows: int, tile_rows: int = 1) -> str:
    """An expression for the `Groups` of groups.cuh."""
    source.headers["groups.cuh"] = None
    offset = source.read(element(offsets, variable("group", offsets.size)))
    return f"groups_from<{offsets.size}, {tile_rows}>({rows}, [=](u32 group) {{ return {offset}; }})"
