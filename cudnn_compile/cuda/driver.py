"""The CUDA driver: devices, contexts, memory, kernels, streams and graphs. Handles and addresses are integers."""

import ctypes
import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, SupportsIndex

from cudnn_compile.cuda import fork, nvrtc
from cudnn_compile.devices import Device
from cudnn_compile.diagnostics import DeviceError, InstallationError, UsageError

try:
    from cuda.bindings import driver as cu
except ImportError as error:
    raise InstallationError(f"cuda-python is missing ({error}): {nvrtc.INSTALL_HELP}") from None

PER_THREAD_STREAM = 2
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_inherited: list[object] = []  # in a forked child: the parent's resources, which must never reach the driver


class OutOfMemoryError(DeviceError):
    """The GPU has too little free memory."""


def check(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, or its failure as an exception."""
    if result[0]:
        fork.check()
        full = result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        raise (OutOfMemoryError if full else DeviceError)(result[0].name)
    return result[-1]


@cache
def gpu_count() -> int:
    """How many GPUs are visible. Raises InstallationError, with the cause, where there is none."""
    try:
        started = cu.cuInit(0)
        if started[0] == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED:  # some other library had started it in the parent
            raise InstallationError(
                f"the NVIDIA driver does not start ({started[0].name}), as happens in a process that was forked after "
                f"CUDA had started: {fork.HELP}"
            )
        check(started)
        fork.driver_started = True
        return int(check(cu.cuDeviceGetCount()))
    except DeviceError as error:
        raise InstallationError(f"the NVIDIA driver found no usable GPU ({error})") from None
    except (RuntimeError, OSError):
        raise InstallationError("no NVIDIA driver was found (libcuda.so.1)") from None


def version() -> str:
    """The newest CUDA version that the driver supports."""
    gpu_count()
    number = check(cu.cuDriverGetVersion())
    return f"{number // 1000}.{number % 1000 // 10}"


def nvrtc_mismatch(nvrtc_version: str) -> str | None:
    """Why the driver cannot load cubins from that NVRTC, if so. It takes those of any minor version of its CUDA."""
    needed, supported = int(nvrtc_version.partition(".")[0]), version()
    if needed <= int(supported.partition(".")[0]):
        return None
    return f"code from NVRTC {nvrtc_version} needs a driver for CUDA {needed}, and this one is for CUDA {supported}"


def check_nvrtc() -> None:
    """Refuses an installed NVRTC whose kernels the driver could not load."""
    if mismatch := nvrtc_mismatch(nvrtc.version()):
        major = version().partition(".")[0]
        raise InstallationError(
            f"{mismatch}: upgrade the driver, or install the CUDA {major} build of cudnn-compile's extra or of PyTorch"
        )


@cache
def describe(ordinal: int) -> Device:
    if not 0 <= ordinal < gpu_count():
        raise InstallationError(f"there is no GPU {ordinal}: {gpu_count()} are visible")
    handle = check(cu.cuDeviceGet(ordinal))

    def attribute(name: str) -> int:
        key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cu.cuDeviceGetAttribute(key, handle)))

    return Device(
        name=check(cu.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode(),
        capability=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        shared_memory=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        memory=int(check(cu.cuDeviceTotalMem(handle))),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        clock_khz=attribute("CLOCK_RATE"),
        memory_clock_khz=attribute("MEMORY_CLOCK_RATE"),
        bus_width=attribute("GLOBAL_MEMORY_BUS_WIDTH"),
    )


def current_ordinal() -> int:
    """The GPU of this thread's context, or 0 if it has none."""
    gpu_count()
    status, handle = cu.cuCtxGetDevice()
    return 0 if status else int(handle)


def chosen_ordinal(device: object) -> int:
    """The GPU that a caller's `device` argument names: by default, the current one."""
    if device is None:
        return current_ordinal()
    if not isinstance(device, SupportsIndex):
        raise UsageError(f"`device` is {device!r}, but must be a GPU's number, such as 0")
    return operator.index(device)


class Context:
    """A GPU's primary context, the one that PyTorch and CuPy use. It is current inside a `with` block."""

    def __init__(self, ordinal: int) -> None:
        self.device = describe(ordinal)
        self._handle = check(cu.cuDevicePrimaryCtxRetain(check(cu.cuDeviceGet(ordinal))))
        self._address = int(self._handle)

    @property
    def has_dependent_launch(self) -> bool:
        """Whether a kernel can start before the one ahead of it ends: programmatic dependent launch."""
        return "dependent_launch" in self.device.features

    def __enter__(self) -> "Context":
        check(cu.cuCtxPushCurrent(self._handle))
        return self

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()

    def is_current(self) -> bool:
        return int(cu.cuCtxGetCurrent()[1]) == self._address

    def synchronize(self) -> None:
        """Waits for the GPU, and breaks any stream capture in the process. Only for worker processes."""
        check(cu.cuCtxSynchronize())

    def wait_until_idle(self) -> None:
        """Waits for the GPU without harm to a stream capture, by freeing memory: the driver waits before it does that.

        Synchronizing the streams that were launched on would not do: each may be destroyed or capturing by now.
        """
        try:
            Memory(self, 1).close()
        except OutOfMemoryError:
            self.synchronize()

    def owning(self, owner: object, release: Callable[[Any], object], handle: Any) -> Callable[[], object]:
        """Has `handle` released, in this context, when `owner` is collected or the result is called."""

        def finalize() -> None:
            if fork.inherited_driver:
                _inherited.append(handle)
                return
            with self, capture_exempt():
                release(handle)

        finalizer = weakref.finalize(owner, finalize)
        finalizer.atexit = False  # the driver may be gone by then
        return finalizer


@cache
def context(ordinal: int) -> Context:
    return Context(ordinal)


class capture_exempt:  # a class, since `contextmanager` would add a microsecond to a plan's call
    """Relaxed stream-capture mode: this thread may allocate, load, free and poll without invalidating any capture."""

    def __enter__(self) -> None:
        self._previous = check(cu.cuThreadExchangeStreamCaptureMode(_RELAXED))

    def __exit__(self, *_: object) -> None:
        cu.cuThreadExchangeStreamCaptureMode(self._previous)


def capture_id(stream: int) -> int:
    """The id of the graph capture that `stream` is in, or 0."""
    result = cu.cuStreamIsCapturing(stream)
    if not result[0] and not result[1]:  # the fast path, since every launch calls this
        return 0
    check(result)
    return int(cu.cuStreamGetCaptureInfo(stream)[2])


def is_in_capture(stream: int, capture: int) -> bool:
    """Whether work on `stream` now goes into the capture with that id or, for 0, straight to the GPU."""
    try:
        return capture_id(stream) == capture
    except DeviceError:  # the legacy stream is out of use while a blocking stream is captured
        return False


class Event:
    """A CUDA event with timing disabled."""

    def __init__(self, where: Context) -> None:
        self._handle = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self.close = where.owning(self, cu.cuEventDestroy, self._handle)

    def record(self, stream: int) -> None:
        check(cu.cuEventRecord(self._handle, stream))

    def order(self, earlier: int, later: int) -> None:
        """Has the stream `later` wait for the work that is now in the stream `earlier`."""
        self.record(earlier)
        check(cu.cuStreamWaitEvent(later, self._handle, 0))

    def is_pending(self) -> bool:
        """Whether the GPU has yet to reach the event. Call it under `capture_exempt`."""
        return bool(cu.cuEventQuery(self._handle)[0] == cu.CUresult.CUDA_ERROR_NOT_READY)


class Memory:
    """A device allocation."""

    def __init__(self, where: Context, size: int) -> None:
        self.size = size
        with where, capture_exempt():
            self.address = int(check(cu.cuMemAlloc(max(size, 1))))
        self.close = where.owning(self, cu.cuMemFree, self.address)


def free_memory() -> int:
    return int(cu.cuMemGetInfo()[1])


def set_bytes(address: int, value: int, size: int, stream: int) -> None:
    check(cu.cuMemsetD8Async(address, value, size, stream))


def upload(address: int, host_address: int, size: int) -> None:
    check(cu.cuMemcpyHtoD(address, host_address, size))


def download(address: int, size: int) -> bytearray:
    data = bytearray(size)
    check(cu.cuMemcpyDtoH(data, address, size))
    return data


def encode_tensor_map(
    address: int,
    dim: Sequence[int],
    byte_strides: Sequence[int],
    box: Sequence[int],
    steps: Sequence[int],
    encoding: Sequence[str],
) -> bytes:
    """A TMA descriptor. `dim` and `box` count elements, and `encoding` names the five enum arguments in order."""
    data_type, interleave, swizzle, l2_promotion, out_of_bounds_fill = encoding
    tiling = check(
        cu.cuTensorMapEncodeTiled(
            getattr(cu.CUtensorMapDataType, data_type),
            len(dim),
            address,
            [cu.cuuint64_t(size) for size in dim],
            [cu.cuuint64_t(stride) for stride in byte_strides],
            [cu.cuuint32_t(size) for size in box],
            [cu.cuuint32_t(step) for step in steps],
            getattr(cu.CUtensorMapInterleave, interleave),
            getattr(cu.CUtensorMapSwizzle, swizzle),
            getattr(cu.CUtensorMapL2promotion, l2_promotion),
            getattr(cu.CUtensorMapFloatOOBfill, out_of_bounds_fill),
        )
    )
    return ctypes.string_at(tiling.getPtr(), 128)


class Module:
    """A loaded cubin."""

    def __init__(self, where: Context, cubin: bytes) -> None:
        self.context = where
        self.handle = check(cu.cuModuleLoadData(cubin))
        self.close = where.owning(self, cu.cuModuleUnload, self.handle)


@dataclass(slots=True)
class KernelCall:
    """One launch of a kernel. It owns the host memory that the launch reads."""

    kernel: "Kernel"
    config: Any
    arguments: Sequence[Any]
    pointers: Any  # the array of the arguments' addresses


# A call that launches a kernel and returns a status for `check`, and what must be kept alive for it.
PreparedKernel = tuple[Callable[[], tuple[Any, ...]], KernelCall]


class Kernel:
    """A function of a module."""

    def __init__(self, module: Module, entry: str, shared_bytes: int = 0) -> None:
        self._module, self.shared_bytes = module, shared_bytes
        self._dependent_launch = module.context.has_dependent_launch
        self.function = check(cu.cuModuleGetFunction(module.handle, entry.encode()))

    def set_attribute(self, name: str, value: int) -> None:
        """`name` is a member of CUfunction_attribute."""
        check(cu.cuFuncSetAttribute(self.function, getattr(cu.CUfunction_attribute, name), value))

    def own_config(self, block: int, stream: int) -> Any:
        """A CUlaunchConfig that nothing else uses, so that its grid may be set."""
        return _configure.__wrapped__(1, block, self.shared_bytes, stream, self._dependent_launch)

    def prepare(self, grid: int, block: int, arguments: Sequence[Any], stream: int) -> PreparedKernel:
        """`arguments` are ctypes objects, which are read at each launch."""
        return self.prepare_with(_configure(grid, block, self.shared_bytes, stream, self._dependent_launch), arguments)

    def prepare_with(self, config: Any, arguments: Sequence[Any]) -> PreparedKernel:
        """`config` is read at each launch too."""
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        call = partial(cu.cuLaunchKernelEx, config, self.function, ctypes.addressof(pointers), 0)
        return call, KernelCall(self, config, arguments, pointers)


@lru_cache(1024)
def _configure(grid: int, block: int, shared_bytes: int, stream: int, dependent_launch: bool) -> Any:
    config = cu.CUlaunchConfig()
    config.gridDimX, config.blockDimX, config.sharedMemBytes = grid, block, shared_bytes
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.hStream = cu.CUstream(stream)
    if dependent_launch:
        # Programmatic dependent launch: every generated kernel runs `griddepcontrol.wait` before it touches memory.
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs = [attribute]
        config.numAttrs = 1
    return config


class Stream:
    """A non-blocking CUDA stream."""

    def __init__(self, where: Context) -> None:
        self._context = where
        self.handle = int(check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        self.close = where.owning(self, cu.cuStreamDestroy, self.handle)

    def capture(self, work: Callable[[], object]) -> "Replay":
        """Captures what `work` launches on this stream. Only for worker processes: it disturbs other threads."""
        check(cu.cuStreamBeginCapture(self.handle, _RELAXED))
        try:
            work()
        finally:
            ended = cu.cuStreamEndCapture(self.handle)
        graph = check(ended)
        try:
            return Replay(self._context, check(cu.cuGraphInstantiate(graph, 0)))
        finally:
            cu.cuGraphDestroy(graph)

    def time(self, work: Callable[[], object]) -> float:
        """The microseconds of device time that `work` takes on this stream."""
        start, end = (check(cu.cuEventCreate(0)) for _ in range(2))
        try:
            check(cu.cuEventRecord(start, self.handle))
            work()
            check(cu.cuEventRecord(end, self.handle))
            check(cu.cuEventSynchronize(end))
            return 1e3 * float(check(cu.cuEventElapsedTime(start, end)))
        finally:
            cu.cuEventDestroy(start)
            cu.cuEventDestroy(end)


class Replay:
    """An instantiated CUDA graph."""

    def __init__(self, where: Context, handle: Any) -> None:
        self._handle = handle
        self.close = where.owning(self, cu.cuGraphExecDestroy, handle)

    def launch(self, stream: int) -> None:
        check(cu.cuGraphLaunch(self._handle, stream))

    def prepare(self, stream: int) -> Callable[[], tuple[Any, ...]]:
        """A call that launches the graph and returns a status for `check`. It does not keep the graph alive."""
        return partial(cu.cuGraphLaunch, self._handle, cu.CUstream(stream))
