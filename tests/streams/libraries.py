"""Array libraries on the emulator, for a plan of y = a @ b @ b @ b."""

import ctypes
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as cu

from cudnn_compile.cuda import driver
from cudnn_compile.dtypes import DType
from tests.emulator import streams
from tests.emulator.arrays import DeviceArray

READ_ONLY, IS_COPIED = 1, 2
GLOBAL = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


class Array(DeviceArray):
    """An 8 by 8 multiple of the identity, whose library works on `stream` and follows DLPack."""

    def __init__(self, factor=0, stream=1, flags=0):
        super().__init__(driver.context(0), factor * np.eye(8), DType.FLOAT)
        self.stream, self.flags, self.told = stream, flags, []

    def __dlpack__(self, *, stream=None, max_version=None):
        if self.flags & READ_ONLY and max_version is None:
            raise BufferError("an unversioned capsule cannot be read-only")
        assert stream != 0, "DLPack forbids it"
        self.told.append(stream)
        if stream not in (None, -1, self.stream):
            with self._context:
                event = driver.check(cu.cuEventCreate(0))
                driver.check(cu.cuEventRecord(event, self.stream))
                driver.check(cu.cuStreamWaitEvent(stream, event, 0))
        return self.capsule(self.flags if max_version else None)

    def set_late(self, factor, stream):
        """Queues a write behind a long kernel."""
        data = (factor * np.eye(8, dtype=np.float32)).tobytes()
        address = self.address
        streams.stall(stream)
        streams.submit(stream, lambda: ctypes.memmove(address, data, len(data)))

    def factor_now(self):
        return ctypes.c_float.from_address(self.address).value

    def factor(self):
        streams.finish()
        return self.factor_now()


def operands(kind=Array, **replaced):
    """The plan writes 8 times `a` to `y`."""
    return {"a": kind(1), "b": kind(2), "y": kind(0)} | replaced


class CuPyArray(Array):
    def __init__(self, factor, *layout):
        """It also takes CuPy's arguments: a shape, a type, memory and strides."""
        super().__init__(0 if layout else factor)
        self.device = SimpleNamespace(id=0)
        self.dtype, self.shape, self.strides = np.float32, (8, 8), (32, 4)
        self.data = SimpleNamespace(ptr=self.address, device_id=0)


class FakeCuPy:
    """Stands for the module. `allocated_on` lists the stream that was current at each allocation."""

    __name__ = "cupy"
    ndarray = CuPyArray

    def __init__(self):
        self.current, self.allocated_on = 0, []
        self.cuda = SimpleNamespace(
            Device=nullcontext,
            Stream=SimpleNamespace(from_external=lambda other: self._stream(other.__cuda_stream__()[1])),
            get_current_stream=lambda ordinal: self._stream(self.current),
            alloc=lambda size: self.allocated_on.append(self.current),
        )

    def _stream(self, handle):
        return SimpleNamespace(ptr=handle, use=lambda: setattr(self, "current", handle))


@contextmanager
def capturing(stream):
    """A capture in the strictest mode, which PyTorch uses. Afterwards the list holds the graph, ready to launch."""
    graphs = []
    driver.check(cu.cuStreamBeginCapture(stream, GLOBAL))
    try:
        yield graphs
    finally:
        ended = cu.cuStreamEndCapture(stream)
    graphs.append(driver.Replay(driver.context(0), driver.check(cu.cuGraphInstantiate(driver.check(ended), 0))))
