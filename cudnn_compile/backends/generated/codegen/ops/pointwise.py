"""POINTWISE."""

from collections.abc import Mapping

from cudnn_compile.backends.generated.codegen.program import Operands, express
from cudnn_compile.backends.generated.codegen.values import Coordinate, Value, apply, literal
from cudnn_compile.ops.modes import MODES
from cudnn_compile.ops.pointwise import Pointwise
from cudnn_compile.ops.sensitivity import Nudge


@express.register
def _pointwise(op: Pointwise, operands: Operands) -> Mapping[str, Value]:
    mode = MODES[op.mode]
    if op.axis is not None and op.mode == "GEN_INDEX":
        dim = operands.tensors["OUT_0"].dim
        return {"OUT_0": Coordinate("i64", op.axis - len(dim)) if dim[op.axis] > 1 else apply("i64", "0")}
    arguments = [operands[f"IN_{i}"] for i in range(min(mode.arity, 2))]
    if op.mode == "POW" and operands.ctype in ("float", "double") and operands.tensors["IN_1"].value in (2, 3):
        factors = ["{0}"] * int(operands.tensors["IN_1"].value or 0)  # `pow` takes some forty instructions
        return {"OUT_0": apply(operands.ctype, " * ".join(factors), arguments[0])}
    if mode.arity == 3:
        arguments.append(operands.values["IN_2"])  # a condition keeps its own type
    attributes = {name: literal(getattr(op, name), operands.ctype) for name in mode.attributes}
    expression = mode.cuda.format(a="({0})", b="({1})", c="({2})", **attributes)
    return {"OUT_0": apply("int" if mode.boolean else operands.ctype, expression, *arguments)}


@express.register
def _nudge(op: Nudge, operands: Operands) -> Mapping[str, Value]:
    step, typical = (literal(number, operands.ctype) for number in (op.step, op.typical))
    expression = f"nudged({{0}}, {step} * {{1}}, {typical})"
    return {"OUT_0": apply(operands.ctype, expression, operands["IN_0"], operands["IN_1"])}
