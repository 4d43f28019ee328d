"""Reads an ONNX file. Weights are mapped into memory where they lie, in it or beside it, and never copied."""

import math
import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped,unused-ignore]
from onnx import numpy_helper

from cudnn_compile.diagnostics import UsageError
from cudnn_compile.importing.onnx.loading import element_type
from cudnn_compile.reference.conversion import Array, storage_type

# The fields that lead from a ModelProto to its initializers' bytes.
_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_VARINT, _LENGTH_DELIMITED, _FIXED_LENGTHS = 0, 2, {1: 8, 5: 4}  # protobuf's wire types
_LFS_POINTER = b"version https://git-lfs"


@dataclass
class Model:
    """`raw` has the bytes of the main graph's initializers, by position, where `proto` lacks them."""

    proto: onnx.ModelProto
    path: Path | None = None
    raw: dict[int, memoryview] = field(default_factory=dict)
    data_files: dict[Path, memoryview] = field(default_factory=dict)

    def array(self, tensor: onnx.TensorProto, position: int | None = None) -> Array:
        """The elements of a tensor. `position` is for an initializer of the main graph."""
        dtype, dim = storage_type(element_type(tensor.data_type)), tuple(tensor.dims)
        try:
            if min(dim, default=0) < 0:
                raise ValueError(f"its dims are {list(dim)}")
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                return np.frombuffer(self._external(tensor, math.prod(dim) * dtype.itemsize), dtype).reshape(dim)
            if position in self.raw:
                return np.frombuffer(self.raw[position], dtype).reshape(dim)
            return np.asarray(numpy_helper.to_array(tensor))
        except UsageError:
            raise
        except ValueError as error:
            raise UsageError(f"the data of the tensor {tensor.name!r} is damaged: {error}") from error

    def _external(self, tensor: onnx.TensorProto, length: int) -> memoryview:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, start = entries.get("location", ""), int(entries.get("offset", 0))
        if self.path is None:
            raise UsageError(f"the tensor {tensor.name!r} has external data: import the model by its path")
        path = Path(os.path.realpath(self.path.parent / location))
        # A cache of downloads has links to the model and to its data, which lie in another folder together.
        if not any(map(path.is_relative_to, (self.path.parent.resolve(), self.path.resolve().parent))):
            raise UsageError(f"the data of the tensor {tensor.name!r} is in {location!r}, outside the model's folder")
        if path not in self.data_files:
            self.data_files[path] = _mapped(path, f"{path}, which holds the tensor {tensor.name!r}")
        if int(entries.get("length", length)) != length:
            raise ValueError(f"it has {entries['length']} bytes, and its dims need {length}")
        if not 0 <= start <= len(self.data_files[path]) - length:
            raise ValueError(f"{path} ends before it does")
        return self.data_files[path][start : start + length]


def load(path: Path | str) -> Model:
    model, content = Model(onnx.ModelProto(), Path(path)), _mapped(Path(path), str(path))
    if content[: len(_LFS_POINTER)] == _LFS_POINTER:
        raise UsageError(f"{path} is a Git LFS pointer, not a model; run: git lfs pull")
    try:
        for number, encoded, payload in _fields(content):
            if number == _GRAPH:
                _read_graph(payload, model)
            else:
                model.proto.MergeFromString(bytes(encoded))
    except DecodeError as error:
        raise UsageError(f"cannot read {path} as an ONNX model: {error}") from error
    if not model.proto.graph.output:
        raise UsageError(f"cannot read {path} as an ONNX model: it has no graph with outputs")
    if not model.proto.opset_import:
        raise UsageError(f"cannot read {path} as an ONNX model: it names no opset, so it may be cut short")
    _check_text(model.proto, path)
    return model


def _mapped(path: Path, description: str) -> memoryview:
    try:
        if not path.is_file():
            raise UsageError(f"cannot read {description}: there is no such file")
        with path.open("rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b"")
    except OSError as error:
        raise UsageError(f"cannot read {description}: {error.strerror}") from None


def _read_graph(content: memoryview, model: Model) -> None:
    """Protobuf's own reader would copy each weight twice, and takes no file over 2 GiB."""
    graph = model.proto.graph
    for number, encoded, payload in _fields(content):
        if number != _INITIALIZER:
            graph.MergeFromString(bytes(encoded))
            continue
        tensor = graph.initializer.add()
        parts = []
        for inner, part, data in _fields(payload):
            if inner == _RAW_DATA:
                model.raw[len(graph.initializer) - 1] = data
            else:
                parts.append(part)
        tensor.MergeFromString(b"".join(parts))


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each field's number, its whole encoding, and its payload."""
    end = 0
    while (start := end) < len(message):
        key, first = _varint(message, start)
        number, wire_type = divmod(key, 8)
        if wire_type == _VARINT:
            _, end = _varint(message, first)
        elif wire_type == _LENGTH_DELIMITED:
            length, first = _varint(message, first)
            end = first + length
        elif wire_type in _FIXED_LENGTHS:
            end = first + _FIXED_LENGTHS[wire_type]
        else:
            raise DecodeError("it is damaged, or in another format")
        if end > len(message):
            raise DecodeError("it is cut short, or in another format")
        yield number, message[start:end], message[first:end]


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    """The number, and where it ends."""
    number = 0
    for position, byte in enumerate(message[start : start + 10]):
        number |= (byte & 0x7F) << 7 * position
        if byte < 0x80:
            return number, start + position + 1
    raise DecodeError("it is cut short, or in another format")


def _check_text(message: Any, path: Path | str) -> None:
    """Protobuf gives bytes in place of a string that is not UTF-8."""
    for descriptor, value in message.ListFields():
        if descriptor.type in (descriptor.TYPE_STRING, descriptor.TYPE_MESSAGE) and descriptor.name != "doc_string":
            for item in [value] if isinstance(value, str | bytes | Message) else value:
                if isinstance(item, bytes):
                    raise UsageError(f"cannot read {path} as an ONNX model: {item[:40]!r} is not UTF-8")
                if isinstance(item, Message):
                    _check_text(item, path)
