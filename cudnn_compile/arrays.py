"""Tensor data in .npz and .safetensors files, keyed by tensor name and in logical shape."""

import io
import os
import zipfile
from collections import ChainMap
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.lib import format as npy
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike

from cudnn_compile.data_files import DataFile, check_format, files_of, holds_only_arrays, open_file, reading
from cudnn_compile.diagnostics import UsageError, check_weights
from cudnn_compile.dtypes import DType
from cudnn_compile.files import check_output, write_atomically
from cudnn_compile.ir import Graph, Shape, Tensor
from cudnn_compile.reference.conversion import Array, storage_type, to_storage
from cudnn_compile.reference.evaluation import check_shape
from cudnn_compile.reference.packing import is_packed, packed, unpacked

_CONVERTED_AT_ONCE = 2**20  # elements, since a conversion passes through float64


class StoredTensors(Mapping[str, Array]):
    """Tensors in files, each in the one file that has it. A lookup reads one, in its storage type, and keeps nothing.

    Their names, shapes and types are checked at once. Floats are rounded to their tensor's type. Any other change of
    value is refused.
    """

    def __init__(self, sources: Iterable[str | os.PathLike[str]], tensors: Sequence[Tensor]) -> None:
        """A source is a file, a folder of shards or their index. It may hold other arrays too."""
        given = list(map(Path, sources))
        paths = {os.path.realpath(path): path for source in given for path in files_of(source)}.values()
        self._tensors, origin = {tensor.name: tensor for tensor in tensors}, ", ".join(map(str, given))
        self._holders: dict[str, list[DataFile]] = {}
        self._as_opened: dict[Path, os.stat_result] = {}
        for file in map(open_file, paths):
            with reading(file.path):
                self._as_opened[file.path] = file.path.stat()
            for name in file.names:
                self._holders.setdefault(name, []).append(file)
        if missing := [tensor.name for tensor in tensors if not tensor.weight and tensor.name not in self._holders]:
            present = f"{'the file has' if len(paths) == 1 else 'the files have'} {_listed(list(self._holders))}"
            raise UsageError(f"{origin}: there is no data for {_listed(missing)}; {present}")
        for tensor in tensors:
            if not tensor.weight:
                self._check(tensor)
        weights = {tensor.name: tensor for tensor in tensors if tensor.weight}
        check_weights(origin, weights, self._holders, lambda name: self._check(weights[name]))

    def _check(self, tensor: Tensor) -> None:
        """Checks the header alone, so that the graph, not the file, bounds the memory."""
        file, *others = self._holders[tensor.name]
        if others:
            raise UsageError(f"{tensor.name!r} is in both {file.path} and {others[0].path}; keep it in one of them")
        with reading(file.path):
            header = file.header(tensor.name)
            if not is_packed(tensor, header.shape, header.dtype):
                check_shape(tensor, header.shape)
            # Integers in place of a float weight are a quantized checkpoint's, which mean nothing without their scales.
            if header.dtype is None or (tensor.weight and tensor.dtype.is_float and header.dtype.kind in "biu"):
                advice = "; save BFLOAT16 and FP8 as float32" if "V" in header.type_name else ""
                reason = f"holds {header.type_name}, which cannot be read as {tensor.dtype}{advice}"
                raise UsageError(f"{tensor.name!r} {reason}")

    def __getitem__(self, name: str) -> Array:
        tensor, (file,) = self._tensors[name], self._holders[name]
        with reading(file.path):
            array, opened, now = file.read(name), self._as_opened[file.path], file.path.stat()
            if (now.st_size, now.st_mtime_ns) != (opened.st_size, opened.st_mtime_ns):  # the header's offsets are stale
                raise UsageError("the file changed while it was being read")
            return _convert(tensor, array)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def identity(self, name: str) -> Hashable:
        """Equal for two lookups that read the same array of the same, unchanged file, by whatever path."""
        status = self._as_opened[self._holders[name][0].path]
        return name, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def shapes_in(sources: Iterable[Path], names: Container[str]) -> dict[str, Shape]:
    """The shapes of those of these arrays that the files have. Only headers are read."""
    shapes: dict[str, Shape] = {}
    for file in (open_file(path) for source in sources for path in files_of(source)):
        with reading(file.path):
            shapes |= {name: file.header(name).shape for name in file.names if name in names}
    return shapes


def read_inputs(paths: str | Path | Sequence[str | Path], graph: Graph) -> Mapping[str, Array]:
    """The graph's inputs and host scalars, as `StoredTensors` gives them. Only the weights wait to be looked up."""
    tensors = graph.having("input", "scalar")
    stored = StoredTensors([paths] if isinstance(paths, str | Path) else paths, tensors)
    read = {tensor.name: stored[tensor.name] for tensor in tensors if not tensor.weight}
    return ChainMap(read, stored)  # type: ignore[arg-type]  # it writes only to the first


def elements_in(memory: Array, tensor: Tensor) -> Array:
    """The tensor's elements within its bytes, as unsigned integers: NumPy's strided views lack the narrow floats."""
    words = memory.view(f"u{tensor.dtype.size}")
    return as_strided(words, tensor.dim, [step * words.itemsize for step in tensor.stride])


def laid_out(tensor: Tensor, values: Array) -> Array:
    """The bytes of a tensor that has these values, under its strides. They may be those of `values` itself."""
    if tensor.dtype is DType.INT4:
        if not is_packed(tensor, np.shape(values), np.asarray(values).dtype):
            values = packed(tensor, to_storage(values, tensor.dtype).reshape(tensor.dim))
        tensor = tensor.as_passed
    bits = np.ascontiguousarray(to_storage(values, tensor.dtype)).reshape(tensor.dim).view(f"u{tensor.dtype.size}")
    steps = zip(tensor.dim, tensor.stride, bits.strides, strict=True)
    if all(size == 1 or step * bits.itemsize == byte_step for size, step, byte_step in steps):
        return bits.reshape(-1).view(np.uint8)
    memory = np.zeros(tensor.nbytes, np.uint8)
    elements = elements_in(memory, tensor)
    elements[...] = bits
    if not np.array_equal(elements, bits):
        raise UsageError(
            f"`{tensor.name}` has strides {list(tensor.stride)}, which repeat elements, but its data does not"
        )
    return memory


def check_destination(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Raises UsageError unless `path` can be written. An existing file must look like an earlier output."""
    files = (file for source in inputs for file in files_of(source))
    check_output(path, f"a {check_format(path)} file as `run` writes them", holds_only_arrays, files)


def write_outputs(path: str | Path, graph: Graph, values: Mapping[str, ArrayLike]) -> None:
    """Writes the graph's outputs in their declared types; in .npz, BFLOAT16 and FP8 are widened to float32."""
    check_destination(Path(path))
    encode = _encode_npz if check_format(path) == ".npz" else _encode_safetensors
    arrays = {t.name: np.ascontiguousarray(to_storage(values[t.name], t.dtype)) for t in graph.having("output")}
    write_atomically(Path(path), encode(arrays))


def _listed(names: list[str], most: int = 12) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more or "none"


def _convert(tensor: Tensor, array: Array) -> Array:
    if is_packed(tensor, array.shape, array.dtype):
        return unpacked(tensor, array)
    if array.dtype == storage_type(tensor.dtype):
        return array.reshape(tensor.dim)
    given, stored = array.reshape(-1), np.empty(tensor.size, storage_type(tensor.dtype))
    for start in range(0, tensor.size, _CONVERTED_AT_ONCE):
        part = slice(start, start + _CONVERTED_AT_ONCE)
        stored[part] = _convert_part(tensor, given[part])
    return stored.reshape(tensor.dim)


def _convert_part(tensor: Tensor, array: Array) -> Array:
    stored = to_storage(array, tensor.dtype)
    if tensor.dtype.is_float:
        wide = array.astype(np.float64)
        overflows = abs(wide) > tensor.dtype.largest if tensor.dtype.is_fp8 else np.isinf(stored)
        lost = overflows & np.isfinite(wide)
    else:
        lost = stored != (array if array.dtype.kind in "biu" else array.astype(np.float64))
    if lost.any():
        raise UsageError(f"{tensor.name!r} is {tensor.dtype}, which cannot hold the value {array[lost][0]}")
    return stored


def _encode_npz(arrays: Mapping[str, Array]) -> bytes:
    # np.savez takes names as keyword arguments, so it cannot write a tensor called "file" or "allow_pickle".
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            if "\0" in name:
                raise UsageError(f"a .npz file cannot hold a tensor named {name!r}; write .safetensors")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                native = array.dtype.type.__module__ == "numpy"
                npy.write_array(member, array if native else array.astype(np.float32), allow_pickle=False)
    return buffer.getvalue()


def _encode_safetensors(arrays: Mapping[str, Array]) -> bytes:
    if "__metadata__" in arrays:
        raise UsageError("a .safetensors file cannot hold a tensor named '__metadata__'; write .npz")
    return safetensors.numpy.save(dict(arrays))
