"""A DLPack array in driver memory, real or emulated, for tests that have no PyTorch."""

import ctypes

import numpy as np

from cudnn_compile import ir, reference
from cudnn_compile.cuda import driver
from cudnn_compile.reference.conversion import storage_type

_CUDA = 2
_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bool": 6, "BFLOAT16": 4, "FP8_E4M3": 10, "FP8_E5M2": 12}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Head(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


class _VersionedHead(ctypes.Structure):
    """The start of a DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_and_deleter", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Head),
    )


class DeviceArray:
    """`values` in logical shape, stored as `dtype`. `stride` is in elements, and `offset` in bytes."""

    def __init__(self, context, values, dtype, stride=None, offset=0):
        values = reference.to_storage(values, dtype)
        self._context = context
        self.tensor = ir.Tensor("", values.shape, tuple(stride or ir.packed_strides(values.shape)), dtype, "input")
        self._memory = driver.Memory(context, offset + self.tensor.nbytes)
        self.address = self._memory.address + offset
        host = np.full(self.tensor.nbytes, 0xFF, np.uint8)
        self._view(host, values.dtype)[...] = values
        with context:
            driver.upload(self.address, host.ctypes.data, host.size)
            context.synchronize()

    @classmethod
    def like(cls, context, tensor, values=0):
        """An array with the dims, strides and type of a graph's tensor."""
        return cls(context, np.broadcast_to(values, tensor.dim), tensor.dtype, tensor.stride)

    def _view(self, data, dtype):
        return np.ndarray(self.tensor.dim, dtype, data, strides=[step * dtype.itemsize for step in self.tensor.stride])

    def numpy(self):
        """The contents, once all work is done, in the type that they are stored in."""
        with self._context:
            self._context.synchronize()
            return self._view(driver.download(self.address, self.tensor.nbytes), storage_type(self.tensor.dtype))

    def __dlpack_device__(self):
        return _CUDA, 0

    def __dlpack__(self, **_):
        return self.capsule()

    def capsule(self, flags=None):
        """A DLPack 1 capsule with those flags or, without any, one of the unversioned kind."""
        # NumPy builds the capsule and owns its lifetime; it never reads the memory. Then the device and type are set.
        dtype = self.tensor.dtype
        data = (ctypes.c_char * self.tensor.nbytes).from_address(self.address)
        data.owner = self
        words = self._view(data, np.dtype(f"u{dtype.size}"))
        if flags is None:
            capsule = words.__dlpack__()
            head = _Head.from_address(_capsule_pointer(capsule, b"dltensor"))
        else:
            capsule = words.__dlpack__(max_version=(1, 0))
            versioned = _VersionedHead.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
            versioned.flags, head = flags, versioned.tensor
        head.device_type, head.code = _CUDA, _TYPE_CODES.get(dtype.name, _TYPE_CODES[dtype.kind])
        return capsule
