"""Assembling a kernel's source and its launch. No text of the user's reaches the source: tensors are numbered."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from math import prod
from pathlib import Path
from string import Template

from cudnn_compile.backends.generated.codegen.program import Program
from cudnn_compile.backends.generated.codegen.values import Random
from cudnn_compile.devices import Device
from cudnn_compile.ir import Tensor
from cudnn_compile.plan.steps import KernelLaunch, TensorMap
from cudnn_compile.rounding import ceil_div

MOST_BLOCKS = 2**31 - 1  # in one launch
_NARROW_INDEX_LIMIT = 2**31 - 2**24  # leaves room for the threads past a tensor's end
_RESERVED_BYTES = 1024  # of shared memory, by the driver, for each block
_COMMON_CARVEOUT = 33


@cache
def template(name: str) -> str:
    return (Path(__file__).parent.parent / name).read_text(encoding="utf-8")


def filled(name: str, /, **settings: object) -> str:
    spelled = {key: str(value).lower() if isinstance(value, bool) else value for key, value in settings.items()}
    return Template(template(name)).substitute(spelled)


def power_of_two_from(a: int) -> int:
    """The smallest power of two that is at least `a`."""
    return 1 << (a - 1).bit_length()


def carveout_for(device: Device, shared_bytes: int, blocks: int) -> int | None:
    """The carve-out that holds so many blocks on a multiprocessor, or None, the driver's choice, if none does.

    A kernel that names none takes over that of the kernel it overlaps, and a small L1 limits the loads in flight.
    Kernels that name different ones cannot overlap, so all that need little name the same.
    """
    needed = ceil_div(100 * blocks * (shared_bytes + _RESERVED_BYTES), device.shared_memory + _RESERVED_BYTES)
    return max(needed, _COMMON_CARVEOUT) if needed <= 100 else None


def runs(sizes: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """The (size, stride) of axes, outermost first, with size-1 axes dropped and neighbours merged where they can be."""
    merged: list[tuple[int, int]] = []
    for size, stride in zip(sizes, strides, strict=True):
        if size > 1 and merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size > 1:
            merged.append((size, stride))
    return merged


def offset_of(index: str, sizes: Sequence[int], strides: Sequence[int]) -> str:
    """The offset of the element whose row-major index over `sizes` is the expression `index`."""
    merged = runs(sizes, strides)
    terms = []
    # The index may have 32 bits even where `Index` has 64.
    suffix = "ull" * (sum((size - 1) * stride for size, stride in merged) >= _NARROW_INDEX_LIMIT)
    for i, (size, stride) in enumerate(merged):
        inner = prod(inner_size for inner_size, _ in merged[i + 1 :])
        term = f"({index})" + (f" / {inner}" if inner > 1 else "") + (f" % {size}" if i else "")
        if stride:
            terms.append(term + (f" * {stride}{suffix}" if stride > 1 else ""))
    return " + ".join(terms) or "0"


def coordinate_of(index: str, dim: Sequence[int], axes: Sequence[int], axis: int) -> str:
    """The coordinate on `axis` of the element whose row-major index over `axes` of `dim` is the expression `index`."""
    return f"({offset_of(index, [dim[a] for a in axes], [int(a == axis) for a in axes])})"


@dataclass(frozen=True)
class Generated:
    """One way to compute a region. `engine` is the kernel's family, then its settings; `buffers` are temporaries."""

    engine: str
    launches: tuple[KernelLaunch, ...]
    buffers: tuple[Tensor, ...] = ()


@dataclass
class KernelSource:
    """A kernel in the making: it learns its parameters as its code refers to tensors."""

    _tensors: dict[str, Tensor] = field(default_factory=dict)
    _written: list[str] = field(default_factory=list)
    _maps: list[tuple[Tensor, TensorMap]] = field(default_factory=list)
    _variables: int = 0
    held: dict[str, str] = field(default_factory=dict)  # the address of each tensor that is in shared memory

    def parameter(self, tensor: Tensor, *, written: bool = False) -> str:
        if tensor.name in self.held:
            return self.held[tensor.name]
        self._tensors.setdefault(tensor.name, tensor)
        if written and tensor.name not in self._written:
            self._written.append(tensor.name)
        return f"t{list(self._tensors).index(tensor.name)}"

    def add_map(self, tensor: Tensor, tiling: TensorMap) -> None:
        """Adds the parameter `map0`, then `map1`, and so on."""
        self._maps.append((tensor, tiling))

    def variable(self) -> str:
        self._variables += 1
        return f"v{self._variables}"

    def launch(
        self,
        name: str,
        program: Program | None,
        *,
        grid: int,
        block: int,
        shared_bytes: int = 0,
        carveout: int | None = None,
        extent: int = 0,
        in_place: Iterable[tuple[str, str]] = (),
        **settings: object,
    ) -> KernelLaunch:
        """Fills the template `name`.cu with `settings`. `extent` is the largest index that no tensor accounts for."""
        pointers = [t for t in self._tensors.values() if t.role != "scalar"]
        scalars = [t for t in self._tensors.values() if t.role == "scalar"]
        parameters = [f"const __grid_constant__ TensorMap map{i}" for i in range(len(self._maps))]
        for tensor in pointers:  # never __restrict__: a read-only load may be moved ahead of `grid_dependency_wait`
            access = "" if tensor.name in self._written else "const "
            parameters.append(f"{access}{tensor.dtype.cuda}* {self.parameter(tensor)}")
        parameters += [f"{'double' if t.dtype.is_float else 'i64'} {self.parameter(t)}" for t in scalars]

        touched = [*pointers, *(tensor for tensor, _ in self._maps)]
        extent = max(extent, prod(program.domain) if program else 0, *(max(t.span, t.size) for t in touched))
        headers = ["types.cuh", "math.cuh"]
        if program and any(isinstance(value, Random) for value in program.values):
            headers.append("philox.cuh")
        if self._maps:
            headers.append("hopper.cuh")
        entry = "cudnn_compile_" + name.replace("/", "_")
        text = [
            template("include/intrinsics.cuh"),
            f"typedef {'u32' if extent < _NARROW_INDEX_LIMIT else 'u64'} Index;",
            f"constexpr bool QUICK = {int(bool(program and program.quick))};",
            *(template(f"include/{header}") for header in headers),
            filled(f"{name}.cu", **settings, entry=entry, parameters=", ".join(parameters), grid=grid, threads=block),
        ]
        return KernelLaunch(
            entry=entry,
            grid=grid,
            block=block,
            pointers=tuple(t.name for t in pointers),
            writes=tuple(self._written),
            scalars=tuple(t.name for t in scalars),
            maps=tuple((tensor.name, tiling) for tensor, tiling in self._maps),
            shared_bytes=shared_bytes,
            carveout=carveout,
            in_place=tuple(in_place),
            source="\n".join(text),
        )
