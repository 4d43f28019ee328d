"""RNG."""

from collections.abc import Mapping

from cudnn_compile.backends.generated.codegen.program import Operands, express
from cudnn_compile.backends.generated.codegen.values import Random, Value, apply, cast, literal, rounded
from cudnn_compile.dtypes import DType
from cudnn_compile.ops.rng import Rng


@express.register
def _rng(op: Rng, operands: Operands) -> Mapping[str, Value]:
    y = operands.tensors["Y"]
    ctype = "double" if y.dtype is DType.DOUBLE else "float"
    seed, offset = (
        cast(operands.values[port], "u64") if port in operands.values else apply("u64", literal(default, "u64"))
        for port, default in (("Seed", op.seed or 0), ("Offset", 0))
    )
    if op.distribution == "BERNOULLI":
        threshold = int((op.bernoulli_probability or 0) * 2**64)
        if threshold in (0, 2**64):
            return {"Y": apply(ctype, str(threshold >> 64))}
        return {"Y": Random(ctype, "draw_bernoulli", f", {threshold}ull", y.dim, seed, offset)}
    cap = f", {literal(1 - y.dtype.roundoff, ctype)}" if op.distribution == "UNIFORM" else ""
    # Rounded even where it could be carried wider: an element must not depend on what it is fused with.
    return {"Y": rounded(Random(ctype, f"draw_{op.distribution.lower()}", cap, y.dim, seed, offset), y.dtype)}
