"""Arrays that are exported through DLPack, in the capsules of version 1 or in the unversioned ones before it."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

from cudnn_compile.diagnostics import UsageError
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import packed_strides
from cudnn_compile.runtime.view import View

_GPU_KINDS = (2, 13)  # device memory and managed memory
_TYPE_NAMES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 6: "bool"}
_TYPE_NAMES |= {10: DType.FP8_E4M3.array_name, 12: DType.FP8_E5M2.array_name}
_VERSION = (1, 1)  # the first with FP8
_READ_ONLY, _IS_COPIED = 1, 2
_LEGACY_STREAM, _NO_STREAM = 1, -1
_EXPORT_ERRORS = (BufferError, RuntimeError, TypeError, ValueError)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("dl_tensor", _DLTensor),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_is_capsule_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)


def _is_jax_array(array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get("jax"), "Array", ()))


def _export_failure(name: str, error: Exception) -> UsageError:
    return UsageError(f"`{name}` cannot be exported through DLPack: {error}")


def export(name: str, array: Any, stream: int | None) -> object:
    """The array's capsule. Its producer makes `stream` wait until the data is ready; with None, no stream."""
    if stream is not None:
        return _export(name, array, stream or _LEGACY_STREAM)  # DLPack forbids 0
    if not _is_jax_array(array):
        return _export(name, array, _NO_STREAM)
    from cudnn_compile.cuda import driver

    with driver.capture_exempt():  # JAX would take -1 for a handle. Told no stream, it waits for the array on the host.
        return _export(name, array, None)


def _export(name: str, array: Any, stream: int | None) -> object:
    try:
        try:
            return array.__dlpack__(stream=stream, max_version=_VERSION)
        except TypeError:  # the producer is older than version 1
            return array.__dlpack__(stream=stream)
    except _EXPORT_ERRORS as error:
        raise _export_failure(name, error) from error


def _unpack(name: str, capsule: object) -> tuple[_DLTensor, int]:
    """The capsule's tensor and flags. The capsule stays unconsumed, so it releases the memory when it is collected."""
    if _is_capsule_named(capsule, b"dltensor"):
        return _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor")), 0
    if not _is_capsule_named(capsule, b"dltensor_versioned"):
        raise UsageError(f"`{name}` exported {capsule!r}, which is no unused DLPack capsule")
    managed = _DLManagedTensorVersioned.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
    if managed.major != _VERSION[0]:
        raise UsageError(f"`{name}` exported DLPack {managed.major}.{managed.minor}, but was asked for version 1")
    return managed.dl_tensor, managed.flags


def _why_read_only(array: object, flags: int) -> str | None:
    if _is_jax_array(array):  # its capsules have no flags
        return "JAX arrays are immutable"
    if flags & _READ_ONLY:
        return "it is read-only"
    return "it exports only a copy of itself" if flags & _IS_COPIED else None


def view_of(name: str, array: Any, stream_on: Callable[[int], int | None]) -> View:
    """`stream_on` gives, for the ordinal of the array's GPU, the stream to `export` it for."""
    try:
        kind, ordinal = array.__dlpack_device__()
    except (*_EXPORT_ERRORS, AttributeError) as error:
        raise _export_failure(name, error) from error
    if kind not in _GPU_KINDS:
        return View(0, (), (), "", None, array)
    capsule = export(name, array, stream_on(ordinal))
    found, flags = _unpack(name, capsule)
    dim = tuple(found.shape[: found.ndim])
    if not found.data and all(dim):
        raise UsageError(f"`{name}` has no memory of its own: it exported a null pointer")
    stride = tuple(found.strides[: found.ndim]) if found.strides else packed_strides(dim)
    type_name = _TYPE_NAMES.get(found.code, f"DLPack type {found.code}").format(found.bits)
    if found.lanes != 1:
        type_name += f"x{found.lanes}"
    address, owner = found.data + found.byte_offset, (array, capsule)
    return View(address, dim, stride, type_name, found.device_id, owner, array, None, _why_read_only(array, flags))
