"""Tensor data in .npz and .safetensors files, keyed by tensor name and in logical shape."""

import io
import json
import lzma
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.lib import format as npy
from numpy.typing import ArrayLike

from cudnn_compile.diagnostics import UsageError
from cudnn_compile.dtypes import DType
from cudnn_compile.files import check_output, write_atomically
from cudnn_compile.ir import Graph, Tensor
from cudnn_compile.reference.conversion import Array, storage_type, to_storage
from cudnn_compile.reference.evaluation import check_shape

_SAFETENSORS_TYPES = {
    "BOOL": np.dtype(bool),
    "BF16": storage_type(DType.BFLOAT16),
    "F8_E4M3": storage_type(DType.FP8_E4M3),
    "F8_E5M2": storage_type(DType.FP8_E5M2),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
}
# What the readers raise on bytes that are not what they should be. zipfile's RuntimeError is for an encrypted member.
_DAMAGED_FILE_ERRORS = (
    *(ValueError, EOFError, RuntimeError, SyntaxError, TypeError, tokenize.TokenError),
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, safetensors.SafetensorError),
)


def check_format(path: str | Path) -> str:
    """The file's format, which its name gives: ".npz" or ".safetensors"."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".npz", ".safetensors"):
        raise UsageError(f"{path}: the name of a data file must end in .npz or .safetensors")
    return suffix


def read_inputs(paths: str | Path | Sequence[str | Path], graph: Graph) -> dict[str, Array]:
    """The graph's inputs and host scalars, each in its storage type, from the one file that has it.

    The files may hold other arrays too, which are not read. Floats are rounded to their tensor's type. Any other
    change of value is refused.
    """
    listed = [paths] if isinstance(paths, str | Path) else paths
    files = {os.path.realpath(path): Path(path) for path in listed}.values()
    tensors = graph.having("input", "scalar")
    values: dict[str, Array] = {}
    for path, wanted in _locate(tensors, list(files)).items():
        read = _read_npz if check_format(path) == ".npz" else _read_safetensors
        with _reading(path):
            values |= {tensor.name: _convert(tensor, array) for tensor, array in read(path, wanted)}
    return {tensor.name: values[tensor.name] for tensor in tensors}


def check_destination(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Raises UsageError unless `path` can be written. An existing file must be in the format that its name gives."""
    check_output(path, f"a {check_format(path)} file", _is_data_file, inputs)


def write_outputs(path: str | Path, graph: Graph, values: Mapping[str, ArrayLike]) -> None:
    """Writes the graph's outputs in their declared types; in .npz, BFLOAT16 and FP8 are widened to float32."""
    check_destination(Path(path))
    encode = _encode_npz if check_format(path) == ".npz" else _encode_safetensors
    arrays = {t.name: np.ascontiguousarray(to_storage(values[t.name], t.dtype)) for t in graph.having("output")}
    write_atomically(Path(path), encode(arrays))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong into an error that names the file."""
    suffix = check_format(path)
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except _DAMAGED_FILE_ERRORS as error:
        raise UsageError(f"{path} is damaged, or is not a {suffix} file: {error}") from None


def _is_data_file(path: Path) -> bool:
    try:
        if check_format(path) == ".safetensors":
            _safetensors_index(path)
            return True
        with zipfile.ZipFile(path) as archive:
            return all(name.endswith(".npy") for name in archive.namelist())
    except _DAMAGED_FILE_ERRORS:
        return False


def _names_in(path: Path) -> list[str]:
    with _reading(path):
        if check_format(path) == ".safetensors":
            return list(_safetensors_index(path)[0])
        with zipfile.ZipFile(path) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def _locate(tensors: list[Tensor], files: list[Path]) -> dict[Path, list[Tensor]]:
    """The tensors to read from each file."""
    holders: dict[str, list[Path]] = {}
    for path in files:
        for name in dict.fromkeys(_names_in(path)):
            holders.setdefault(name, []).append(path)
    if missing := [tensor.name for tensor in tensors if tensor.name not in holders]:
        present = f"{'the file has' if len(files) == 1 else 'the files have'} {_listed(list(holders)) or 'none'}"
        raise UsageError(f"{', '.join(map(str, files))}: there is no data for {_listed(missing)}; {present}")
    wanted: dict[Path, list[Tensor]] = {}
    for tensor in tensors:
        first, *others = holders[tensor.name]
        if others:
            raise UsageError(f"{tensor.name!r} is in both {first} and {others[0]}; keep it in one of them")
        wanted.setdefault(first, []).append(tensor)
    return wanted


def _read_npz(path: Path, tensors: list[Tensor]) -> Iterator[tuple[Tensor, Array]]:
    with zipfile.ZipFile(path) as archive:
        for tensor in tensors:
            with archive.open(f"{tensor.name}.npy") as member:
                # The header is checked first, so that the graph, not the file, bounds the memory.
                is_version_1 = npy.read_magic(member) == (1, 0)
                read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
                shape, _, dtype = read_header(member)
                check_shape(tensor, shape)
                if dtype.kind not in "biuf":
                    raise UsageError(
                        f"{tensor.name!r} holds {dtype}, not real numbers; save BFLOAT16 and FP8 as float32"
                    )
                member.seek(0)
                yield tensor, npy.read_array(member, allow_pickle=False)


def _safetensors_index(path: Path) -> tuple[dict[str, Any], int]:
    """Each tensor's entry in the header, and where the data starts.

    The library checks the header, but does not tell the offsets, and cannot give NumPy an FP8 tensor.
    """
    with path.open("rb") as file, safetensors.safe_open(path, "numpy") as checked:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        names = checked.keys()
        return {name: header[name] for name in names}, file.tell()


def _read_safetensors(path: Path, tensors: list[Tensor]) -> Iterator[tuple[Tensor, Array]]:
    entries, data_start = _safetensors_index(path)
    for tensor in tensors:
        entry = entries[tensor.name]
        check_shape(tensor, tuple(entry["shape"]))
        if entry["dtype"] not in _SAFETENSORS_TYPES:
            raise UsageError(f"{tensor.name!r} holds {entry['dtype']}, which cannot be read as {tensor.dtype}")
        start, end = entry["data_offsets"]
        data = np.fromfile(path, np.uint8, count=end - start, offset=data_start + start)
        yield tensor, data.view(_SAFETENSORS_TYPES[entry["dtype"]])


def _listed(names: list[str], most: int = 12) -> str:
    return ", ".join(map(repr, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")


def _convert(tensor: Tensor, array: Array) -> Array:
    array = array.reshape(tensor.dim)
    stored = to_storage(array, tensor.dtype)
    if stored.dtype == array.dtype:
        return stored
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
