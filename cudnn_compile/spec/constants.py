"""The type of a constant that declares none. Like a Python number in NumPy, it takes one from its reader."""

from collections.abc import Mapping

from cudnn_compile.dtypes import DType
from cudnn_compile.ops.base import Op, Use
from cudnn_compile.sizes import Size, least, most


def _integer_type(value: int | float) -> DType | None:
    if not isinstance(value, int | Size):
        return None
    limits = {DType.INT32: 2**31, DType.INT64: 2**63}
    return next((dtype for dtype, limit in limits.items() if -limit <= least(value) and most(value) < limit), None)


def types_at(op: Op, use: Use, untyped: Mapping[str, int | float], compute: DType) -> dict[str, DType]:
    """The type at each of a node's ports that reads such a constant. `untyped` has their values, by port."""
    names = {use.names[port] for port in untyped}
    integer_types = {use.names[port]: _integer_type(value) for port, value in untyped.items()}
    operands = op.exact_operands(use) or ()
    neighbours = [tensor for tensor in operands if tensor.name not in names]
    stays_integer = (
        bool(neighbours)
        and not any(tensor.dtype.is_float for tensor in neighbours)
        and all(integer_types[tensor.name] for tensor in operands if tensor.name in names)
    )
    beside_double = any(tensor.dtype is DType.DOUBLE for tensor in use.inputs.values() if tensor.name not in names)
    real = DType.DOUBLE if beside_double or compute is DType.DOUBLE else DType.FLOAT
    if not stays_integer:
        return dict.fromkeys(untyped, real)
    return {port: integer_types[use.names[port]] or real for port in untyped}
