"""What the kernels for contractions share: the fused epilogue, sibling products, and split-K."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import isqrt
from typing import Self

from cudnn_compile.backends.generated.codegen.index import ALWAYS, ZERO, Condition, Index
from cudnn_compile.backends.generated.codegen.program import Program, build_program
from cudnn_compile.backends.generated.codegen.source import KernelSource
from cudnn_compile.backends.generated.codegen.tile import Position, ThreadTile
from cudnn_compile.backends.generated.codegen.values import Store, Value, register_type
from cudnn_compile.backends.generated.families import Generated
from cudnn_compile.backends.generated.gemm.prologue import Prologue, prologue_of
from cudnn_compile.backends.generated.gemm.scheduler import Scheduler
from cudnn_compile.backends.generated.pointwise.elementwise import in_place_pairs_of_all
from cudnn_compile.backends.generated.reduce.partials import partial_tensor, plain_rows, total_of
from cudnn_compile.devices import Device
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Node, Tensor
from cudnn_compile.ops.base import main_output
from cudnn_compile.ops.sensitivity import needs_short_chains
from cudnn_compile.passes.rules import common_16bit_type
from cudnn_compile.passes.siblings import branches_of
from cudnn_compile.plan.steps import KernelLaunch
from cudnn_compile.rounding import ceil_div
from cudnn_compile.sizes import least, most, varies

_MOST_PARTIAL_BYTES = 128 << 20


@dataclass(frozen=True)
class Epilogue:
    """What a kernel does with the finished sums of one branch. `sums` stand for those of each side in `program`."""

    program: Program
    sums: tuple[Value, ...]
    is_partial: bool = False  # it stores the sums of one slice of K, along a new first axis

    def tile(
        self,
        source: KernelSource,
        position: Position,
        sums: Sequence[str],
        *,
        count: int = 1,
        width: int = 1,
        live: Condition = ALWAYS,
        k_slice: Index = ZERO,
    ) -> ThreadTile:
        """A thread's share of it. `sums` has the expression of each side's sum, for the vector `u` and element `e`."""
        domain = self.program.domain
        outer: Position = [((-len(domain),), k_slice)] if self.is_partial else []
        return ThreadTile(source, domain, outer + position, count, width, live, dict(zip(self.sums, sums, strict=True)))


@dataclass(frozen=True)
class Contraction:
    """A region that is a contraction of tensors in memory, any siblings, and elementwise work on the results."""

    region: Graph
    node: Node
    device: Device
    literal_types: bool = False
    prologue: Prologue | None = None  # makes A, which is then in shared memory
    has_siblings: bool = False  # in the whole region, of which this may be a branch

    @classmethod
    def of(cls, region: Graph, device: Device, *, literal_types: bool = False) -> Self:
        prologue = prologue_of(region)
        rest = prologue.rest if prologue else region
        return cls(rest, rest.contractions[0], device, literal_types, prologue, len(rest.contractions) > 1)

    def __getitem__(self, port: str) -> Tensor:
        return self.region.tensors[{**self.node.inputs, **self.node.outputs}[port]]

    @property
    def result(self) -> Tensor:
        return self[main_output(self.node)]

    @property
    def sum_type(self) -> str:
        return register_type(self.node.compute)

    @cached_property
    def branches(self) -> list["Contraction"]:
        """The groups of siblings that meet in an epilogue."""
        return [replace(self, region=branch, node=branch.contractions[0]) for branch in branches_of(self.region)]

    @property
    def sides(self) -> list["Contraction"]:
        """Each product of a branch."""
        return [replace(self, node=node) for node in self.region.contractions]

    def is_16bit_product(self, a: Tensor, b: Tensor) -> bool:
        """Whether the types are those that tensor cores take: operands of one 16-bit type, and FLOAT sums."""
        return a.dtype is b.dtype and a.dtype.is_16bit and self.sum_type == "float"

    def tensor_core_type(self, a: Tensor, b: Tensor) -> DType | None:
        """The 16-bit type in which tensor cores can multiply the two, once any 8-bit one is widened."""
        if self.sum_type != "float" or DType.BOOLEAN in (a.dtype, b.dtype):
            return None
        return DType.HALF if a.dtype.size == b.dtype.size == 1 else common_16bit_type(a.dtype, b.dtype)

    def longest_chain(self, k: int) -> int:
        """How many of `k` terms 16-bit tensor cores may add up. Their error then stays under that of a FLOAT sum."""
        return 64 * max(8, 2 * isqrt(ceil_div(least(k), 64))) if needs_short_chains(self.node, self.region) else k

    def epilogue(self, sums: Sequence[Value] = ()) -> Epilogue:
        """That of a region with one branch. The sums are by default new values."""
        sums = sums or [Value(self.sum_type) for _ in self.sides]
        given = {side.result.name: value for side, value in zip(self.sides, sums, strict=True)}
        return Epilogue(build_program(self.region, literal_types=self.literal_types, given=given), tuple(sums))

    def declare_tile(self, source: KernelSource, scheduler: Scheduler, terms: int) -> str:
        """The code with which a block finds its `tile`. A step has so many `terms`."""
        return f"const Tile tile = {scheduler}.at(blockIdx.x);"

    @property
    def static_shared_bytes(self) -> int:
        """What that code takes."""
        return 0

    @property
    def has_scaled_siblings(self) -> bool:
        return self.has_siblings and any(port.endswith("_scale") for port in self.node.inputs)

    def in_place(self, epilogues: Sequence[Epilogue]) -> list[tuple[str, str]]:
        """The tensors that the epilogues may overwrite as they go, such as a residual: never an operand."""
        operands = {name for node in self.region.contractions for name in node.inputs.values()}
        if self.prologue:
            operands |= self.prologue.program.looked_up.union(tensor.name for tensor in self.prologue.program.loaded)
        pairs = in_place_pairs_of_all([epilogue.program for epilogue in epilogues])
        return [(written, read) for written, read in pairs if read not in operands]

    def affordable(self, slices: int) -> int:
        """`slices` for split-K, or as many as `max_workspace` has room for. Siblings are not split."""
        limit = 0 if self.has_siblings else self.region.options.max_workspace
        if varies(self.result.size):  # they are chosen for a typical result, which may be far below the largest
            limit = _MOST_PARTIAL_BYTES if limit is None else min(limit, _MOST_PARTIAL_BYTES)
        slice_bytes = most(self.result.size) * self.node.compute.size
        return slices if limit is None else max(1, min(slices, limit // slice_bytes))

    def from_partial_sums(
        self, configuration: str, slices: int, order: Sequence[int], kernel: Callable[[Tensor], KernelLaunch]
    ) -> Generated:
        """Has `kernel` write partial sums, laid out in `order`; a second kernel adds them and runs the epilogue."""
        rank = max(len(tensor.dim) for tensor in self.region.tensors.values())
        dim = (1,) * (rank - len(self.result.dim)) + self.result.dim
        partial_sums = partial_tensor("partial", slices, dim, order, self.sum_type)
        total = total_of(partial_sums)
        finishing = plain_rows(self.epilogue([total]).program, total.axes, self.device)
        return Generated(configuration, (kernel(partial_sums), finishing), (partial_sums,))

    def generate(
        self, configuration: str, slices: int, position: Position, kernel: Callable[[list[Epilogue]], KernelLaunch]
    ) -> Generated:
        """For a `kernel` that runs any epilogue for each branch. `position` shows the order of its result's axes."""
        if slices == 1:
            return Generated(configuration, (kernel([branch.epilogue() for branch in self.branches]),))

        def storing(partial_sums: Tensor) -> KernelLaunch:
            total = Value(self.sum_type)
            return kernel([Epilogue(Program((Store(partial_sums, total),)), (total,), is_partial=True)])

        order = [axis for axes, _ in position for axis in axes]
        notes = ", ".join(filter(None, [configuration, f"{slices} slices"]))
        return self.from_partial_sums(notes, slices, order, storing)


@dataclass(frozen=True)
class SummedContraction(Contraction):
    """One whose epilogue also sums its results. That needs them finished, so K is not split; it overwrites no input."""

    def in_place(self, epilogues: Sequence[Epilogue]) -> list[tuple[str, str]]:
        return []

    def affordable(self, slices: int) -> int:
        return 1
