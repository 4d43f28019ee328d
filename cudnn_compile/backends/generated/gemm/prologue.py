"""The norm or elementwise work that makes the A of a product with few rows. Each block does all of it for itself."""

from dataclasses import dataclass, replace
from math import gcd, prod

from cudnn_compile.backends.generated.codegen.program import Program, build_program
from cudnn_compile.backends.generated.codegen.source import KernelSource, power_of_two_from
from cudnn_compile.backends.generated.codegen.values import Store, Sum
from cudnn_compile.backends.generated.pointwise.elementwise import widest_vector
from cudnn_compile.backends.generated.reduce.rows import RowShape, holding, row_code
from cudnn_compile.ir import Graph, Tensor, packed_strides
from cudnn_compile.ir.regions import ancestors, extract, fresh_names
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.rounding import round_up

MOST_HELD = 12288  # elements of A: past this, repeating the work costs more than a launch


@dataclass(frozen=True)
class Prologue:
    """`program` stores A in shared memory, as `held`, then what must also reach global memory. `rest` reads `held`."""

    program: Program
    held: Tensor
    rest: Graph

    def code(self, source: KernelSource, warps: int) -> tuple[str, str]:
        """What goes before the kernel, and what goes in it. The kernel declares `held`."""
        source.held[self.held.name] = "held"
        *rows, columns = self.held.dim
        group = gcd(power_of_two_from(prod(rows)), warps)
        width = widest_vector(self.program, (-1,))
        shape = holding(RowShape(32 * warps // group, group, 32 // max(4, width), width), columns)
        whole, own = (
            row_code(source, program, (-1,), shape, {}, alone=True)
            for program in (self.program, self.program.keeping([self.program.stores[0]]))
        )
        others = f"if (blockIdx.x) {{\n{own.body}}} else " * (len(self.program.stores) > 1)  # one block writes the rest
        return whole.declarations, f"{others}{{\n{whole.body}}}\n__syncthreads();"


def _works_by_rows(program: Program, a: Tensor) -> bool:
    """Whether it sums along A's rows alone, and stores only one value for each element or for each row."""
    sums = (value for value in program.values if isinstance(value, Sum))
    stored = (store.tensor for store in program.stores)
    return (
        prod(program.domain) == a.size
        and all([axis for axis in total.axes if program.domain[axis] > 1] == [-1] for total in sums)
        and all(tensor.size == a.size or (tensor.dim[-1], tensor.size * a.dim[-1]) == (1, a.size) for tensor in stored)
    )


def prologue_of(region: Graph) -> Prologue | None:
    """None unless the region is work that makes a small A, products of that A, and their epilogue."""
    node = region.contraction
    if not (node and isinstance(node.op, Matmul)):
        return None
    a = region.tensors[node.inputs["A"]]
    inside = set(map(id, ancestors([a.name], region.producers)))
    if not inside or a.size > MOST_HELD:
        return None
    *rows, k = a.dim
    pitch = round_up(k, 32) | 32  # keeps neighbouring rows in different banks
    held = Tensor(next(fresh_names("held", region.tensors)), a.dim, packed_strides((*rows, pitch)), a.dtype, "input")
    before = [each for each in region.nodes if id(each) in inside]
    after = [
        replace(each, inputs={**each.inputs, "A": held.name}) if each.op.pattern == "contraction" else each
        for each in region.nodes
        if id(each) not in inside
    ]
    made = {name for each in before for name in each.outputs.values()}
    if any(each.op.pattern == "rows" or not made.isdisjoint(each.inputs.values()) for each in after):
        return None
    outputs = {tensor.name for tensor in region.having("output")}
    program = build_program(extract(region, before, outputs | {a.name}), literal_types=False)
    (value,) = (store.value for store in program.stores if store.tensor.name == a.name)
    program = program.keeping([Store(held, value), *(each for each in program.stores if each.tensor.name in outputs)])
    rest = extract(replace(region, tensors={**region.tensors, held.name: held}), after, outputs)
    return Prologue(program, held, rest) if _works_by_rows(program, a) else None
