"""What the kernels for matrix products and convolutions share: the fused epilogue, and sums split into slices."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, singledispatch

from cudnn_compile.backends.generated.codegen.program import Program, build_program
from cudnn_compile.backends.generated.codegen.source import Generated
from cudnn_compile.backends.generated.codegen.values import Axes, Store, Value, register_type
from cudnn_compile.backends.generated.gemm.prologue import Prologue
from cudnn_compile.backends.generated.pointwise.elementwise import in_place_pairs
from cudnn_compile.backends.generated.reduce.fused import partial_tensor, plain_rows, total_of
from cudnn_compile.devices import Device
from cudnn_compile.ir import Graph, Node, Operation, Tensor
from cudnn_compile.plan.steps import KernelLaunch

Position = list[tuple[Axes, str]]


@dataclass(frozen=True)
class Contraction:
    """A region that is one contraction, whose operands are in memory, and elementwise work on its result."""

    region: Graph
    node: Node
    device: Device
    literal_types: bool
    prologue: Prologue | None = None  # makes A, which is then not in memory

    def __getitem__(self, port: str) -> Tensor:
        return self.region.tensors[{**self.node.inputs, **self.node.outputs}[port]]

    @property
    def result(self) -> Tensor:
        (port,) = self.node.outputs
        return self[port]

    @property
    def sum_type(self) -> str:
        return register_type(self.node.compute)

    def is_16bit_product(self, a: Tensor, b: Tensor) -> bool:
        """Whether the types are those that tensor cores take: operands of one 16-bit type, and FLOAT sums."""
        return a.dtype is b.dtype and a.dtype.is_16bit and self.sum_type == "float"

    def epilogue(self, result: Value) -> Program:
        given = [(self.node, result), *([(twin, self.twin_result)] if (twin := self.region.twin) else [])]
        return build_program(self.region, literal_types=self.literal_types, given=given)

    @cached_property
    def twin_result(self) -> Value:
        """Stands in the epilogue for the sums of the region's twin product."""
        return Value(self.sum_type)

    @property
    def twin_operand(self) -> Tensor | None:
        return self.region.tensors[twin.inputs["B"]] if (twin := self.region.twin) else None

    def in_place(self, epilogue: Program) -> list[tuple[str, str]]:
        """The tensors that the epilogue may overwrite as it goes, such as a residual: never an operand."""
        operands = {name for node in (self.node, self.region.twin) if node for name in node.inputs.values()}
        operands |= {tensor.name for tensor in self.prologue.program.loaded} if self.prologue else set()
        return [pair for pair in in_place_pairs(epilogue) if pair[1] not in operands]

    def affordable(self, slices: int) -> int:
        """`slices`, or as many as `max_workspace` has room for. Twins are not sliced."""
        limit = 0 if self.region.twin else self.region.options.max_workspace
        return slices if limit is None else max(1, min(slices, limit // (self.result.size * self.node.compute.size)))

    def sliced(
        self, engine: str, slices: int, order: Sequence[int], kernel: Callable[[Tensor], KernelLaunch]
    ) -> Generated:
        """Has `kernel` write partial sums, laid out in `order`; a second kernel adds them and runs the epilogue."""
        rank = max(len(tensor.dim) for tensor in self.region.tensors.values())
        dim = (1,) * (rank - len(self.result.dim)) + self.result.dim
        partial = partial_tensor("partial", slices, dim, order, self.sum_type)
        total = total_of(partial)
        return Generated(
            engine, (kernel(partial), plain_rows(self.epilogue(total), total.axes, self.device)), (partial,)
        )

    def tiled(
        self, engine: str, slices: int, axes: Axes, kernel: Callable[[Program, Value, Position], KernelLaunch]
    ) -> Generated:
        """For a `kernel` that runs any program on its sums. It is given the sum's value, and the slice's position."""
        result = Value(self.sum_type)
        if slices == 1:
            return Generated(engine, (kernel(self.epilogue(result), result, []),))
        return self.sliced(
            f"{engine}, {slices} slices",
            slices,
            axes,
            lambda partial: kernel(Program((Store(partial, result),)), result, [((-len(partial.dim),), "slice")]),
        )


@singledispatch
def plain_contraction(op: Operation, work: Contraction) -> Generated:
    raise NotImplementedError(op.tag)


@singledispatch
def fast_contractions(op: Operation, work: Contraction) -> Iterator[Generated]:
    raise NotImplementedError(op.tag)
