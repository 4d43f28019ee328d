"""One WGMMA instruction as a type. Its operand list depends on N, so it cannot be a template in a header."""

from cudnn_compile.backends.generated.codegen.source import filled
from cudnn_compile.dtypes import DType


def wgmma_atom(n: int, a: DType, b: DType, *, a_in_registers: bool, a_along_k: bool, b_along_k: bool) -> str:
    """Declares `Atom`, whose `multiply` adds a 64-row A times `n` lines of B to `sums`, or else overwrites them."""
    sums = n // 2
    inputs = [*(f'"r"(a[{i}])' for i in range(4))] if a_in_registers else ['"l"(a)']
    a_slots = ", ".join(f"%{sums + i}" for i in range(len(inputs)))
    operands = [
        "{" + ", ".join(f"%{i}" for i in range(sums)) + "}",
        "{" + a_slots + "}" if a_in_registers else a_slots,
        f"%{sums + len(inputs)}",
        "keep, 1, 1",  # whether to add to the sums, and the signs of A and B
    ]
    if b.is_16bit:  # whether each operand in shared memory is transposed
        layouts = [b_along_k] if a_in_registers else [a_along_k, b_along_k]
        operands += (str(int(not along_k)) for along_k in layouts)
    return filled(
        "gemm/wgmma.cuh",
        sums=sums,
        a_parameter="const u32 (&a)[4]" if a_in_registers else "u64 a",
        keep=f"%{sums + len(inputs) + 1}",
        instruction=f"wgmma.mma_async.sync.aligned.m64n{n}k{32 // b.size}.f32.{a.cuda}.{b.cuda}",
        operands=", ".join(operands),
        outputs=", ".join(f'"+f"(sums[{i}])' for i in range(sums)),
        inputs=", ".join([*inputs, '"l"(b)', '"r"(accumulate)']),
    )
