"""A plan that was exported as C, compiled and loaded into this process, so that it can share memory with Python's."""

import ctypes
import os
import re
import subprocess
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

from cuda import pathfinder

from cudnn_compile import DeviceError, Error, InstallationError, PlanError, UsageError
from cudnn_compile.cuda import cudnn, driver
from cudnn_compile.dtypes import DType
from cudnn_compile.export.c import sources

TYPES = [dtype for dtype in DType if dtype is not DType.INT4]  # as cudnn_compile_type numbers them
_ERRORS = (Error, UsageError, PlanError, InstallationError, DeviceError, driver.OutOfMemoryError)  # by status


class CTensor(ctypes.Structure):
    _fields_ = (
        *(("name", c_char_p), ("type", c_int), ("rank", c_int), ("dim", c_int64 * 8), ("stride", c_int64 * 8)),
        *(("bytes", c_size_t), ("alignment", c_size_t), ("is_output", c_int), ("alias", c_int)),
    )


class CArray(ctypes.Structure):
    _fields_ = (
        *(("name", c_char_p), ("data", c_void_p), ("is_on_device", c_int), ("type", c_int), ("rank", c_int)),
        *(("dim", POINTER(c_int64)), ("stride", POINTER(c_int64))),
    )

    @classmethod
    def of(cls, name, address, is_on_device, dtype, dim, stride=None):
        sizes = (None if each is None else (c_int64 * len(each))(*each) for each in (dim, stride))
        return cls(name.encode(), address, is_on_device, TYPES.index(dtype), len(dim), *sizes)

    @classmethod
    def on_host(cls, name, values):
        """It keeps the NumPy array alive."""
        dtype = next(dtype for dtype in TYPES if dtype.array_name == values.dtype.name)
        stride = None if values.flags.c_contiguous else [step // values.itemsize for step in values.strides]
        array = cls.of(name, values.ctypes.data, False, dtype, values.shape, stride)
        array.values = values
        return array


class _Value(ctypes.Union):
    _fields_ = (("real", ctypes.c_double), ("integer", c_int64))


class _Arguments(ctypes.Structure):
    _fields_ = (
        *(("tensors", POINTER(c_void_p)), ("scalars", POINTER(_Value))),
        *(("params", POINTER(c_int64)), ("workspace", c_void_p)),
    )


def driver_library():
    """The driver that this process has loaded. A machine with no toolkit has no libcuda.so for `-lcuda` to find."""
    driver.gpu_count()
    return re.findall(r"/\S*/libcuda\.so\S*", Path("/proc/self/maps").read_text())[0]


def compile_with(compiler, arguments, libraries):
    """Runs the compiler with cuda.h on its path and warnings as errors. `libraries` are the paths of shared ones."""
    if not (headers := pathfinder.find_nvidia_header_directory("cudart")):
        raise InstallationError("cuda.h was not found: pip install nvidia-cuda-runtime-cu12")
    links = [flag for each in libraries for flag in (each, f"-Wl,-rpath,{Path(each).parent}")]
    command = [compiler, "-Wall", "-Wextra", "-Werror", "-isystem", headers, *arguments, *links, "-pthread"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    assert not done.returncode, done.stderr


class Export:
    """The export of a plan as a shared library, which is linked with `libraries`, and with cuDNN if it needs that."""

    def __init__(self, content, folder, libraries, flags=("-O2",), prefix="exported_plan"):
        self.content, self._prefix = content, prefix
        self.tables = sources.write(content, folder, prefix)
        built, source = folder / f"lib{prefix}.so", folder / f"{prefix}.c"
        libraries = [*libraries, *([cudnn.library_path()] if content.needs_cudnn else [])]
        compile_with("gcc", ["-shared", "-fPIC", f"-I{folder}", *flags, source, "-o", built], libraries)
        self.library = ctypes.CDLL(built, os.RTLD_DEEPBIND)  # `libraries` go before any that are loaded already
        self.function("last_error").restype = c_char_p

    def function(self, name):
        return getattr(self.library, f"{self._prefix}_{name}")

    def check(self, status):
        """Raises what the Python runtime would."""
        if status:
            raise _ERRORS[status](self.function("last_error")().decode(errors="replace"))

    def describe(self, kind, *arguments):
        self.check(self.function(f"describe_{kind}")(*arguments, byref(found := CTensor())))
        return found

    def params(self, values):
        return (c_int64 * len(self.tables.params))(*(values[name] for name in self.tables.params))

    def arguments(self, given, params, workspace):
        """`given` has, by name, each tensor's address and each host scalar."""
        addresses = [given[tensor.name] for tensor in self.tables.slots.given]
        scalars = [_Value(**{"real" if t.dtype.is_float else "integer": given[t.name]}) for t in self.tables.scalars]
        arrays = (c_void_p * len(addresses))(*addresses), (_Value * len(scalars))(*scalars), self.params(params)
        return _Arguments(*arrays, workspace)


class Created:
    """The export on a GPU."""

    def __init__(self, export, device=0):
        self.export, self.handle = export, c_void_p()
        export.check(export.function("create")(device, byref(self.handle)))

    def _call(self, name, *arguments):
        self.export.check(self.export.function(name)(self.handle, *arguments))

    def set_weights(self, arrays):
        self._call("set_weights", (CArray * len(arrays))(*arrays), c_size_t(len(arrays)))

    def get_weight(self, name):
        self._call("get_weight", name.encode(), byref(found := CArray()))
        return found

    def run(self, given, params, workspace, stream=0):
        self._call("run", byref(self.export.arguments(given, params, workspace)), c_void_p(stream))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.export.function("destroy")(self.handle)
