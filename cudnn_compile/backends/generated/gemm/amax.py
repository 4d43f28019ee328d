"""Products whose epilogue also finds the largest magnitude of a whole tensor, as FP8 training needs for its scales.

Each warp raises the result with an atomic maximum, whose outcome does not depend on the order.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cudnn_compile.backends.generated.codegen.source import KernelSource
from cudnn_compile.backends.generated.codegen.tile import Names, Position, ThreadTile
from cudnn_compile.backends.generated.codegen.values import Store, Value, rounded
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.gemm.contraction import Contraction, Epilogue
from cudnn_compile.backends.generated.gemm.hopper import hopper_kernels
from cudnn_compile.backends.generated.gemm.mma import mma_kernels
from cudnn_compile.devices import Device
from cudnn_compile.ir import Graph, Tensor
from cudnn_compile.ir.regions import extract
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.passes.amax import trailing_amax


@dataclass
class _AmaxTile(ThreadTile):
    measured: Store | None = None  # the value, and the tensor of one element that gets its largest magnitude

    def run(self, stores: Sequence[Store]) -> str:
        """Magnitudes are in the order of their bits, with NaN above all."""
        assert self.measured
        value, largest = self.measured.value, self.source.variable()

        def include(names: Names) -> str:
            return f"if ({self.live}) {largest} = max({largest}, __float_as_uint({names[value]}) & 0x7fffffffu);"

        self.source.headers["amax.cuh"] = None
        pieces = (
            f"{self.fetch([value])}\n{super().run(stores)}",
            f"u32 {largest} = 0;\n{self.each([value], include)}",
            f"raise_amax({self.source.parameter(self.measured.tensor, written=True)}, {largest});",
        )
        return "\n".join(pieces)


@dataclass(frozen=True)
class _AmaxEpilogue(Epilogue):
    measured: Store | None = None

    def tile(self, source: KernelSource, position: Position, sums: Sequence[str], **rest: Any) -> ThreadTile:
        tile = super().tile(source, position, sums, **rest)
        return _AmaxTile(**tile.arguments, measured=self.measured)


@dataclass(frozen=True)
class _WithAmax(Contraction):
    """`region` lacks the AMAX node, and has its operand as an output, which is stored only if `is_kept`."""

    measured: str = ""
    is_kept: bool = False
    amax: Tensor | None = None

    def epilogue(self, sums: Sequence[Value] = ()) -> Epilogue:
        assert self.amax
        whole = super().epilogue(sums)
        (own,) = (store for store in whole.program.stores if store.tensor.name == self.measured)
        program = whole.program.keeping([store for store in whole.program.stores if self.is_kept or store is not own])
        return _AmaxEpilogue(program, whole.sums, measured=Store(self.amax, rounded(own.value, own.tensor.dtype)))

    def in_place(self, epilogues: Sequence[Epilogue]) -> list[tuple[str, str]]:
        return []

    def affordable(self, slices: int) -> int:
        return 1


def _kernels(region: Graph, device: Device, of: Callable[[Contraction], Iterator[Generated]]) -> Iterator[Generated]:
    if (node := trailing_amax(region)) is None:
        return
    measured, amax = node.inputs["X"], region.tensors[node.outputs["Y"]]
    outputs = {tensor.name for tensor in region.having("output")}
    rest = extract(region, [other for other in region.nodes if other is not node], outputs | {measured})
    work = replace(_WithAmax.of(rest, device), measured=measured, is_kept=measured in outputs, amax=amax)
    source = KernelSource()
    clearing = source.launch("gemm/clear", grid=1, block=1, total=source.parameter(amax, written=True))
    for kernel in of(work):
        yield replace(kernel, launches=(clearing, *kernel.launches))


@family("hopper", slowdown=1.15, contractions=(Matmul,), fuses=("amax",), needs=("wgmma",), reads_sizes=True)
def _hopper(region: Graph, device: Device) -> Iterator[Generated]:
    return _kernels(region, device, hopper_kernels)


@family("mma", slowdown=1.4, contractions=(Matmul,), fuses=("amax",), needs=("mma",), reads_sizes=True)
def _mma(region: Graph, device: Device) -> Iterator[Generated]:
    return _kernels(region, device, mma_kernels)
