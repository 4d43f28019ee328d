"""The arrays in .npz and .safetensors files, and the files of a sharded checkpoint. Only what is asked for is read."""

import json
import lzma
import os
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import safetensors
from numpy.lib import format as npy

from cudnn_compile.diagnostics import UsageError
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Shape
from cudnn_compile.reference.conversion import Array, storage_type

_INDEX_SUFFIX = ".safetensors.index.json"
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


class Header(NamedTuple):
    """What a file says of one array. `dtype` is None for a type that no tensor can be read from."""

    shape: Shape
    type_name: str
    dtype: np.dtype[Any] | None


class DataFile(Protocol):
    """Its methods are called under `reading`."""

    path: Path

    @property
    def names(self) -> Collection[str]: ...

    def header(self, name: str) -> Header: ...

    def read(self, name: str) -> Array: ...


class _Npz:
    def __init__(self, path: Path) -> None:
        self.path, self._archive = path, zipfile.ZipFile(path)
        self.members = self._archive.namelist()
        self.names = dict.fromkeys(name.removesuffix(".npy") for name in self.members if name.endswith(".npy"))

    def header(self, name: str) -> Header:
        with self._archive.open(f"{name}.npy") as member:
            is_version_1 = npy.read_magic(member) == (1, 0)
            shape, _, dtype = (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(member)
        return Header(shape, str(dtype), dtype if dtype.kind in "biuf" else None)

    def read(self, name: str) -> Array:
        with self._archive.open(f"{name}.npy") as member:
            return npy.read_array(member, allow_pickle=False)


class _Safetensors:
    """The library checks the header, but does not tell the offsets, and cannot give NumPy an FP8 tensor."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file, safetensors.safe_open(path, "numpy") as checked:
            self._entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._data_start = file.tell()
            self.has_metadata = bool(checked.metadata())
            self.names: list[str] = checked.keys()

    def header(self, name: str) -> Header:
        entry = self._entries[name]
        return Header(tuple(entry["shape"]), entry["dtype"], _SAFETENSORS_TYPES.get(entry["dtype"]))

    def read(self, name: str) -> Array:
        entry = self._entries[name]
        start, end = entry["data_offsets"]
        data = np.fromfile(self.path, np.uint8, count=end - start, offset=self._data_start + start)
        return data.view(_SAFETENSORS_TYPES[entry["dtype"]]).reshape(entry["shape"])


def check_format(path: str | Path) -> str:
    """The file's format, which its name gives: ".npz" or ".safetensors"."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".npz", ".safetensors"):
        raise UsageError(f"{path}: the name of a data file must end in .npz or .safetensors")
    return suffix


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong into an error that names the file."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except _DAMAGED_FILE_ERRORS as error:
        raise UsageError(f"{path} is damaged, or is not a {path.suffix.lower()} file: {error}") from None


def _open(path: Path) -> _Npz | _Safetensors:
    return _Npz(path) if path.suffix.lower() == ".npz" else _Safetensors(path)


def open_file(path: Path) -> DataFile:
    if not path.suffix and not os.path.exists(path):
        raise UsageError(f"cannot read {path}: there is no such file or folder")
    check_format(path)
    with reading(path):
        return _open(path)


def holds_only_arrays(path: Path) -> bool:
    """Whether the file is in the format that its name gives, with nothing beside its arrays.

    transformers' checkpoints and the weights that `import` writes have metadata.
    """
    try:
        file = _open(path)
    except _DAMAGED_FILE_ERRORS:
        return False
    return all(name.endswith(".npy") for name in file.members) if isinstance(file, _Npz) else not file.has_metadata


def _shards(index: Path) -> list[Path]:
    with reading(index):
        content = json.loads(index.read_bytes())
        weight_map = content.get("weight_map") if isinstance(content, dict) else None
        if not isinstance(weight_map, dict) or not weight_map:
            raise UsageError("it has no `weight_map`")
        for name in weight_map.values():
            if not isinstance(name, str) or Path(name).name != name:
                raise UsageError(f"its shard {name!r} is not the name of a file beside it")
    return [index.parent / name for name in dict.fromkeys(weight_map.values())]


def files_of(source: Path) -> list[Path]:
    """A file itself, the shards that an index names, or a folder's .safetensors files: its index's, if it has one."""
    if not os.path.isdir(source):
        return _shards(source) if source.name.endswith(_INDEX_SUFFIX) else [source]
    with reading(source):
        listed = sorted(path for path in source.iterdir() if not path.name.startswith("."))
    indexes = [path for path in listed if path.name.endswith(_INDEX_SUFFIX)]
    if len(indexes) > 1:
        raise UsageError(f"{source} has several indexes: give one of {', '.join(map(str, indexes))}")
    files = _shards(indexes[0]) if indexes else [path for path in listed if path.suffix.lower() == ".safetensors"]
    if not files:
        raise UsageError(f"{source} has no .safetensors file")
    return files
