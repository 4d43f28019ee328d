"""REDUCTION."""

from collections.abc import Mapping

from cudnn_compile.backends.generated.codegen.program import Operands, express
from cudnn_compile.backends.generated.codegen.values import Combiner, Sum, Value, apply, literal
from cudnn_compile.ops.reduction import Mode, Reduction
from cudnn_compile.ops.shapes import collapsed_axes

# The term, how terms combine, and what is made of their total.
_RECIPES: Mapping[Mode, tuple[str, Combiner, str]] = {
    "ADD": ("{0}", "SUM", "{0}"),
    "MUL": ("{0}", "PRODUCT", "{0}"),
    "MIN": ("{0}", "LEAST", "{0}"),
    "MAX": ("{0}", "GREATEST", "{0}"),
    "AMAX": ("magnitude({0})", "GREATEST", "{0}"),
    "AVG": ("{0}", "SUM", "{0} / COUNT"),
    "NORM1": ("magnitude({0})", "SUM", "{0}"),
    "NORM2": ("{0} * {0}", "SUM", "sqrt({0})"),
    "MUL_NO_ZEROS": ("{0} == 0 ? 1 : {0}", "PRODUCT", "{0}"),
}


@express.register
def _reduction(op: Reduction, operands: Operands) -> Mapping[str, Value]:
    x, y, ctype = operands.tensors["X"], operands.tensors["Y"], operands.ctype
    before, combiner, after = _RECIPES[op.mode]
    total = apply(ctype, before, operands["X"])
    if axes := collapsed_axes(x.dim, y.dim):
        total = Sum(ctype, total, tuple(axis - len(x.dim) for axis in axes), combiner)
    return {"Y": apply(ctype, after.replace("COUNT", literal(x.size // y.size, ctype)), total)}
