"""The types and dims that an ONNX model declares."""

import re
from collections.abc import Mapping

import onnx

from cudnn_compile.dtypes import DType
from cudnn_compile.importing.values import Refused

TYPES: dict[int, DType] = {
    onnx.TensorProto.DOUBLE: DType.DOUBLE,
    onnx.TensorProto.FLOAT: DType.FLOAT,
    onnx.TensorProto.FLOAT16: DType.HALF,
    onnx.TensorProto.BFLOAT16: DType.BFLOAT16,
    onnx.TensorProto.FLOAT8E4M3FN: DType.FP8_E4M3,
    onnx.TensorProto.FLOAT8E5M2: DType.FP8_E5M2,
    onnx.TensorProto.INT8: DType.INT8,
    onnx.TensorProto.UINT8: DType.UINT8,
    onnx.TensorProto.INT32: DType.INT32,
    onnx.TensorProto.INT64: DType.INT64,
    onnx.TensorProto.BOOL: DType.BOOLEAN,
}
TYPE_NUMBERS = {dtype: number for number, dtype in TYPES.items()}


def named_sizes(graph: onnx.GraphProto) -> dict[str, bool]:
    """The dimensions that the inputs leave open, and whether each is the first of some input's several axes."""
    dims = [_sizes(declared) for declared in inputs_of(graph)]
    batches = {dim[0] for dim in dims if len(dim) > 1}
    return {size: size in batches for dim in dims for size in dim if isinstance(size, str)}


def inputs_of(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a caller must give: one with an initializer is a weight."""
    initialized = {tensor.name for tensor in graph.initializer}
    return [declared for declared in graph.input if declared.name not in initialized]


def declared_type(declared: onnx.ValueInfoProto, sizes: Mapping[str, int]) -> tuple[tuple[int, ...], DType]:
    if (kind := declared.type.WhichOneof("value")) != "tensor_type":
        raise Refused(f"it is not a tensor but has {kind or 'no type'}")
    if not declared.type.tensor_type.HasField("shape"):
        raise Refused("its rank is not declared")
    dim = tuple(sizes[size] if isinstance(size, str) else size for size in _sizes(declared))
    return dim, element_type(declared.type.tensor_type.elem_type)


def element_type(number: int) -> DType:
    if number not in TYPES:
        names = {value: name for name, value in onnx.TensorProto.DataType.items()}
        raise Refused(f"the type {names.get(number, number)} is not supported")
    return TYPES[number]


def _sizes(declared: onnx.ValueInfoProto) -> list[int | str]:
    """Each size, or its name as a param can have it. One with neither is named after the input and the axis."""
    return [
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else _identifier(size.dim_param or f"{declared.name}_{axis}")
        for axis, size in enumerate(declared.type.tensor_type.shape.dim)
    ]


def _identifier(text: str) -> str:
    """Spells signs out, so that `n + 1` and `n - 1` stay two names."""
    for sign, word in {"+": " plus ", "-": " minus ", "*": " times ", "/": " over "}.items():
        text = text.replace(sign, word)
    name = re.sub(r"\W+", "_", text, flags=re.ASCII)
    return f"_{name}" if name[0].isdigit() else name
