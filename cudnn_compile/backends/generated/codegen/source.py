"""Assembling a kernel's source and its launch. No text of the user's reaches the source: tensors are numbered."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from math import prod
from pathlib import Path
from string import Template

from cudnn_compile.backends.generated.codegen.index import ALWAYS, ZERO, Condition, Index
from cudnn_compile.backends.generated.codegen.program import Program
from cudnn_compile.backends.generated.codegen.sizes import size_functions, sizes_called
from cudnn_compile.backends.generated.codegen.values import Random
from cudnn_compile.devices import Device
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Tensor
from cudnn_compile.plan.steps import KernelLaunch, TensorMap
from cudnn_compile.rounding import ceil_div
from cudnn_compile.sizes import most

MOST_BLOCKS = 2**31 - 1  # in one launch
MOST_CLUSTERED = 8  # blocks in a portable cluster
_NARROW_INDEX_LIMIT = 2**31 - 2**24  # leaves room for the threads past a tensor's end
_RESERVED_BYTES = 1024  # of shared memory, by the driver, for each block
_COMMON_CARVEOUT = 33
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


@cache
def template(name: str) -> str:
    """`name` is a path within the package of generated kernels, such as `gemm/thin.cu`."""
    return (Path(__file__).parent.parent / name).read_text(encoding="utf-8")


def filled(name: str, /, **settings: object) -> str:
    spelled = {key: str(value).lower() if isinstance(value, bool) else value for key, value in settings.items()}
    return Template(template(name)).substitute(spelled)


def with_headers(text: str) -> str:
    """`text` with the headers of `include/` in place of the lines that include them, each once."""
    seen: set[str] = set()

    def header(line: re.Match[str]) -> str:
        if line[1] in seen:
            return ""
        seen.add(line[1])
        return _INCLUDE.sub(header, template(f"include/{line[1]}"))

    return _INCLUDE.sub(header, text)


def in_ranges(selector: str, name: str, ranges: Sequence[tuple[int, str]]) -> str:
    """Shares the values of `selector` out among pieces of code, each given with how many it takes.

    Each piece finds its own values, counted from 0, in the variable `name`.
    """
    pieces, first = [], 0
    for number, (count, code) in enumerate(ranges, 1):
        test = f"if ({selector} < {first + count}) " if number < len(ranges) else ""
        pieces.append(f"{test}{{\nconst u32 {name} = {selector} - {first};\n{code}\n}}")
        first += count
    return " else ".join(pieces)


def cluster_attribute(blocks: int) -> str:
    """What a kernel's declaration needs to run in clusters of so many blocks."""
    return f"__cluster_dims__({blocks}, 1, 1)" if blocks > 1 else ""


def power_of_two_from(a: int) -> int:
    """The smallest power of two that is at least `a`, whatever its size."""
    return 1 << (most(a) - 1).bit_length()


def carveout_for(device: Device, shared_bytes: int, blocks: int) -> int | None:
    """The carve-out that holds so many blocks on a multiprocessor, or None, the driver's choice, if none does.

    A kernel that names none takes over that of the kernel it overlaps, and a small L1 limits the loads in flight.
    Kernels that name different ones cannot overlap, so all that need little name the same.
    """
    needed = ceil_div(100 * blocks * (shared_bytes + _RESERVED_BYTES), device.shared_memory + _RESERVED_BYTES)
    return max(needed, _COMMON_CARVEOUT) if needed <= 100 else None


@dataclass(frozen=True)
class Access:
    """An element of a tensor. Where it is not `inside`, as in a convolution's padding, it reads as 0."""

    tensor: Tensor
    offset: Index
    inside: Condition = ALWAYS

    @classmethod
    def at(cls, tensor: Tensor, coordinates: Sequence[Index], inside: Condition = ALWAYS) -> "Access":
        """There may be more coordinates than axes: the tensor then broadcasts."""
        strides = tensor.strides_over((1,) * len(coordinates))
        terms = (coordinate * stride for coordinate, stride in zip(coordinates, strides, strict=True))
        return cls(tensor, sum(terms, ZERO).recombined(), inside)


@dataclass
class KernelSource:
    """A kernel in the making: it learns its parameters as its code refers to tensors."""

    _tensors: dict[str, Tensor] = field(default_factory=dict)
    _written: list[str] = field(default_factory=list)
    _maps: list[tuple[Tensor, TensorMap]] = field(default_factory=list)
    _variables: int = 0
    in_shared_memory: dict[str, str] = field(default_factory=dict)  # the address of each tensor that lies there
    headers: dict[str, None] = field(default_factory=dict)  # those that its code needs, in order

    def parameter(self, tensor: Tensor, *, written: bool = False) -> str:
        if tensor.name in self.in_shared_memory:
            return self.in_shared_memory[tensor.name]
        self._tensors.setdefault(tensor.name, tensor)
        if written and tensor.name not in self._written:
            self._written.append(tensor.name)
        return f"t{list(self._tensors).index(tensor.name)}"

    def address(self, access: Access, *, written: bool = False) -> str:
        """It is valid only where the access is inside its tensor.

        Constant offsets are added to the pointer, where the compiler makes them immediates. In a 32-bit index it
        could not, since the sum might wrap around.
        """
        whole = access.offset // 2 if access.tensor.dtype is DType.INT4 else access.offset  # its pointers count bytes
        constant = whole.unrolled_part()
        rest = whole - constant
        offsets = [rest, constant] if not rest.may_be_negative else [whole]
        pointer = self.parameter(access.tensor, written=written)
        return " + ".join([pointer, *(f"({offset})" for offset in offsets if offset != ZERO)])

    def stored(self, access: Access) -> str:
        """The element, in its storage type."""
        if access.tensor.dtype is DType.INT4:
            nibble = f"nibble_at({self.parameter(access.tensor)}, {access.offset})"
            return nibble if access.inside == ALWAYS else f"({access.inside} ? {nibble} : i4{{}})"
        if access.inside == ALWAYS:
            return f"*({self.address(access)})"
        return f"load_if({access.inside}, {self.address(access)})"

    def read(self, access: Access) -> str:
        """The element, in the type that registers hold."""
        return f"widen({self.stored(access)})"

    def tensor_map(self, tensor: Tensor, tiling: TensorMap) -> str:
        """The name of the parameter that holds this TMA descriptor."""
        if (tensor, tiling) not in self._maps:
            self._maps.append((tensor, tiling))
        return f"map{self._maps.index((tensor, tiling))}"

    @property
    def tensor_maps(self) -> list[str]:
        return [f"map{number}" for number in range(len(self._maps))]

    def variable(self) -> str:
        self._variables += 1
        return f"v{self._variables}"

    def launch(
        self,
        name: str,
        programs: Sequence[Program] = (),
        *,
        grid: int,
        block: int,
        shared_bytes: int = 0,
        carveout: int | None = None,
        extent: int = 0,
        in_place: Iterable[tuple[str, str]] = (),
        **settings: object,
    ) -> KernelLaunch:
        """Fills the template `name`.cu with `settings`. `programs` are those that the kernel runs.

        The template's own counters have the type `Index`, which is wide enough for any tensor, and for `extent`.
        """
        pointers = [t for t in self._tensors.values() if t.role != "scalar"]
        scalars = [t for t in self._tensors.values() if t.role == "scalar"]
        parameters = [f"const __grid_constant__ TensorMap {each}" for each in self.tensor_maps]
        for tensor in pointers:  # never __restrict__: a read-only load may be moved ahead of `grid_dependency_wait`
            access = "" if tensor.name in self._written else "const "
            parameters.append(f"{access}{tensor.dtype.cuda}* {self.parameter(tensor)}")
        parameters += [f"{'double' if t.dtype.is_float else 'i64'} {self.parameter(t)}" for t in scalars]

        touched = [*pointers, *(tensor for tensor, _ in self._maps)]
        extent = max(extent, *(prod(each.domain) for each in programs), *(max(t.span, t.size) for t in touched))
        draws = any(isinstance(value, Random) for program in programs for value in program.values)
        type_headers = {
            "int4.cuh": any(tensor.dtype is DType.INT4 for tensor in touched),
            "fp8.cuh": any(self._tensors[name].dtype.is_fp8 for name in self._written),
        }
        entry = "cudnn_compile_" + name.replace("/", "_")
        code = partial(filled, f"{name}.cu", **settings, entry=entry, grid=grid, threads=block)
        sizes = sizes_called(code(parameters=""))
        text = [
            '#include "types.cuh"',
            *size_functions(sizes, entry, first_position=len(parameters)),
            *(f'#include "{header}"' for header, is_needed in type_headers.items() if is_needed),
            f"typedef {'u32' if extent < _NARROW_INDEX_LIMIT else 'u64'} Index;",
            f"constexpr bool QUICK = {int(bool(programs) and all(program.quick for program in programs))};",
            '#include "math.cuh"',
            '#include "philox.cuh"' if draws else "",
            *(f'#include "{header}"' for header in self.headers),
            code(parameters=", ".join([*parameters, *(f"int size{number}_value" for number in sizes)])),
        ]
        return KernelLaunch(
            entry=entry,
            grid=grid,
            block=block,
            pointers=tuple(t.name for t in pointers),
            writes=tuple(self._written),
            scalars=tuple(t.name for t in scalars),
            sizes=tuple(sizes),  # their numbers, until `proposals` puts the band's parameters in their place
            maps=tuple((tensor.name, tiling) for tensor, tiling in self._maps),
            shared_bytes=shared_bytes,
            carveout=carveout,
            in_place=tuple(in_place),
            source=with_headers("\n".join(text)),
        )
