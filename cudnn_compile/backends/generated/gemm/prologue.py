"""The norm or elementwise work that makes the A of a product with few rows. Each block does all of it for itself."""

from dataclasses import dataclass, replace
from math import gcd, prod

from cudnn_compile.backends.generated.codegen.program import Program, build_program
from cudnn_compile.backends.generated.codegen.source import KernelSource, power_of_two_from
from cudnn_compile.backends.generated.codegen.values import Store
from cudnn_compile.backends.generated.pointwise.elementwise import widest_vector
from cudnn_compile.backends.generated.reduce.row_shape import RowShape, holding
from cudnn_compile.backends.generated.reduce.rows import RowWriter
from cudnn_compile.ir import Graph, Tensor, packed_strides
from cudnn_compile.ir.regions import extract, fresh_names
from cudnn_compile.passes.prologues import recomputable_prologue
from cudnn_compile.rounding import round_up
from cudnn_compile.sizes import most


@dataclass(frozen=True)
class Prologue:
    """`program` stores A in shared memory, as `held`, then what must also reach global memory. `rest` reads `held`."""

    program: Program
    held: Tensor
    rest: Graph

    def code(self, source: KernelSource, warps: int) -> tuple[str, str]:
        """What goes before the kernel, and what goes in it. The kernel declares `held`."""
        source.in_shared_memory[self.held.name] = "held"
        *rows, columns = self.held.dim
        group = gcd(power_of_two_from(prod(rows)), warps)
        width = widest_vector(self.program, (-1,))
        shape = holding(RowShape(32 * warps // group, group, 32 // max(4, width), width), columns)
        whole, only_a = (
            RowWriter(source, program, (-1,), shape, {}, alone=True).code()
            for program in (self.program, self.program.keeping([self.program.stores[0]]))
        )
        body = f"{{\n{whole.body}}}"
        if len(self.program.stores) > 1:  # one block writes the outputs
            body = f"if (blockIdx.x) {{\n{only_a.body}}} else {body}"
        return whole.declarations, f"{body}\n__syncthreads();"


def prologue_of(region: Graph) -> Prologue | None:
    """None unless the region is work that makes a small A, products of that A, and their epilogue."""
    before = recomputable_prologue(region)
    if not before:
        return None
    a = region.tensors[region.contractions[0].inputs["A"]]
    *rows, k = a.dim
    pitch = round_up(most(k), 32) | 32  # keeps neighbouring rows in different banks
    held = Tensor(next(fresh_names("held", region.tensors)), a.dim, packed_strides((*rows, pitch)), a.dtype, "input")
    inside = set(map(id, before))
    after = [
        replace(each, inputs={**each.inputs, "A": held.name}) if each.op.pattern == "contraction" else each
        for each in region.nodes
        if id(each) not in inside
    ]
    outputs = {tensor.name for tensor in region.having("output")}
    program = build_program(extract(region, before, outputs | {a.name}), literal_types=False)
    (value,) = (store.value for store in program.stores if store.tensor.name == a.name)
    program = program.keeping([Store(held, value), *(each for each in program.stores if each.tensor.name in outputs)])
    rest = extract(replace(region, tensors={**region.tensors, held.name: held}), after, outputs)
    return Prologue(program, held, rest)
