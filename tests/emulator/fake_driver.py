"""The functions of `cuda.bindings.driver` that we call, over host memory. Work is done at once, unless its stream
is captured or stalled."""

import ctypes
import itertools
import re
import struct
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from graphlib import TopologicalSorter

from cuda.bindings import driver as cu

from tests.emulator import compiler, memory, streams

ARCHITECTURE = "sm_80"
_DEFAULT_SHARED_BYTES = 48 << 10
_ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": 8,
    "COMPUTE_CAPABILITY_MINOR": 0,
    "MULTIPROCESSOR_COUNT": 4,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 163 << 10,
    "L2_CACHE_SIZE": 64 << 10,
    "CLOCK_RATE": 1_410_000,
    "MEMORY_CLOCK_RATE": 1_215_000,
    "GLOBAL_MEMORY_BUS_WIDTH": 192,
}
_CONTEXT = 0xC0
_BUILT_IN_STREAMS = (0, 1, 2)  # default, legacy, per-thread
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED

FUNCTIONS = {}
objects = {}  # by handle: every live module, stream, event and graph
_handles = itertools.count(0x1000, 16)
_captures = {}  # by stream
_launching = threading.Lock()


class _Thread(threading.local):
    def __init__(self):
        self.contexts = []
        self.capture_mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


_thread = _Thread()


class _Failure(Exception):
    """Its argument is a CUresult."""


def _require(condition, error):
    if not condition:
        raise _Failure(getattr(cu.CUresult, f"CUDA_ERROR_{error}"))


def fake(results=0, needs_context=True):
    """Registers a fake that returns its `results` values after a status, as the binding does."""

    def register(function):
        real, checked = getattr(cu, function.__name__), set()

        def call(*arguments):
            # The real binding converts its arguments, and so rejects wrong types, before it misses the driver.
            if (types := tuple(map(type, arguments))) not in checked:
                with suppress(RuntimeError):
                    real(*arguments)
                checked.add(types)
            try:
                _require(_thread.contexts or not needs_context, "INVALID_CONTEXT")
                values = function(*arguments)
            except _Failure as failure:
                return (*failure.args, *[None] * results)
            return (cu.CUresult.CUDA_SUCCESS, *(values if results > 1 else [values] * results))

        FUNCTIONS[function.__name__] = call
        return function

    return register


def _create(kind, value):
    handle = next(_handles)
    objects[handle] = kind, value
    return kind(handle)


def _find(kind, handle):
    found, value = objects.get(int(handle), (None, None))
    _require(found is kind, "INVALID_HANDLE")
    return value


def _destroy(kind, handle):
    _find(kind, handle)
    del objects[int(handle)]


# Devices and contexts


@fake(1, needs_context=False)
def cuDriverGetVersion():
    return 13000


@fake(1, needs_context=False)
def cuDeviceGetCount():
    return 1


@fake(1, needs_context=False)
def cuDeviceGet(ordinal):
    _require(ordinal == 0, "INVALID_DEVICE")
    return cu.CUdevice(0)


@fake(1, needs_context=False)
def cuDeviceGetName(length, device):
    return b"Emulated GPU".ljust(length, b"\0")


@fake(1, needs_context=False)
def cuDeviceGetAttribute(attribute, device):
    return _ATTRIBUTES[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]


@fake(1, needs_context=False)
def cuDeviceTotalMem(device):
    return memory.TOTAL_BYTES


@fake(1, needs_context=False)
def cuDevicePrimaryCtxRetain(device):
    return cu.CUcontext(_CONTEXT)


@fake(needs_context=False)
def cuDevicePrimaryCtxRelease(device):
    _require(int(device) == 0, "INVALID_DEVICE")


@fake(needs_context=False)
def cuCtxPushCurrent(context):
    _require(int(context) == _CONTEXT, "INVALID_CONTEXT")
    _thread.contexts.append(_CONTEXT)


@fake(1)
def cuCtxPopCurrent():
    return cu.CUcontext(_thread.contexts.pop())


@fake(1, needs_context=False)
def cuCtxGetCurrent():
    return cu.CUcontext(_CONTEXT if _thread.contexts else 0)


@fake(1)
def cuCtxGetDevice():
    return cu.CUdevice(0)


@fake()
def cuCtxSynchronize():
    _spoil(list(_captures.values()))
    streams.finish()


# Streams, events and graphs


@dataclass
class _Capture:
    mode: object
    id: int = field(default_factory=lambda: next(_handles))
    work: list = field(default_factory=list)
    is_spoiled: bool = False


@dataclass
class _Event:
    mark: object = None  # of its last record outside a capture
    capture: object = None  # that of its last record
    time: float | None = None


@dataclass
class Graph:
    work: dict = field(default_factory=dict)  # by node
    edges: list = field(default_factory=list)  # (from, to, type, port)


def _spoil(captures, error="STREAM_CAPTURE_UNSUPPORTED"):
    """Fails the call if there are such captures, and they fail too."""
    for capture in captures:
        capture.is_spoiled = True
    _require(not captures, error)


def _capture_of(stream):
    if int(stream) not in _BUILT_IN_STREAMS:
        _find(cu.CUstream, stream)
    return _captures.get(int(stream))


def _captures_that_bar(stream):
    """The legacy stream waits for all blocking streams, so it cannot be used while one is captured."""
    if int(stream) not in _BUILT_IN_STREAMS[:2]:
        return []
    return [capture for handle, capture in _captures.copy().items() if not _find(cu.CUstream, handle)]


def _submit(stream, work):
    _spoil(_captures_that_bar(stream), "STREAM_CAPTURE_IMPLICIT")
    if capture := _capture_of(stream):
        capture.work.append(work)
    else:
        streams.submit(int(stream), work)


def _require_no_strict_capture():
    if _thread.capture_mode != _RELAXED:
        _spoil([capture for capture in _captures.copy().values() if capture.mode != _RELAXED])


@fake(1)
def cuStreamCreate(flags):
    return _create(cu.CUstream, int(flags))


@fake()
def cuStreamDestroy(stream):
    _destroy(cu.CUstream, stream)


@fake()
def cuStreamSynchronize(stream):
    _require(not _capture_of(stream), "STREAM_CAPTURE_UNSUPPORTED")
    streams.finish()


@fake(1, needs_context=False)
def cuThreadExchangeStreamCaptureMode(mode):
    previous, _thread.capture_mode = _thread.capture_mode, mode
    return previous


@fake()
def cuStreamBeginCapture(stream, mode):
    _require(int(stream) not in _BUILT_IN_STREAMS[:2], "STREAM_CAPTURE_UNSUPPORTED")
    _require(not _capture_of(stream), "ILLEGAL_STATE")
    _captures[int(stream)] = _Capture(mode)


@fake(1)
def cuStreamIsCapturing(stream):
    _require(not _captures_that_bar(stream), "STREAM_CAPTURE_IMPLICIT")
    return cu.CUstreamCaptureStatus(1 if _capture_of(stream) else 0)


@fake(5)
def cuStreamGetCaptureInfo(stream):
    capture = _capture_of(stream)
    return cuStreamIsCapturing(stream), cu.cuuint64_t(capture.id if capture else 0), cu.CUgraph(0), [], 0


@fake(1)
def cuStreamEndCapture(stream):
    capture = _capture_of(stream)
    _require(capture, "ILLEGAL_STATE")
    for member in [member for member, joined in _captures.items() if joined is capture]:
        del _captures[member]
    _require(not capture.is_spoiled, "STREAM_CAPTURE_INVALIDATED")
    edges = [(a, b, 0, 0) for a, b in itertools.pairwise(range(len(capture.work)))]
    return _create(cu.CUgraph, Graph(dict(enumerate(capture.work)), edges))


@fake(1)
def cuGraphCreate(flags):
    return _create(cu.CUgraph, Graph())


def _add_dependencies(graph, sources, targets, edge_data, count):
    edges = zip(sources[:count], targets[:count], edge_data[:count], strict=True)
    _find(cu.CUgraph, graph).edges += [(int(a), int(b), data.type, data.from_port) for a, b, data in edges]


_add_dependencies.__name__ = "cuGraphAddDependencies" + ("_v2" if hasattr(cu, "cuGraphAddDependencies_v2") else "")
fake()(_add_dependencies)


@fake(1)
def cuGraphInstantiate(graph, flags):
    _require_no_strict_capture()
    found = _find(cu.CUgraph, graph)
    return _create(cu.CUgraphExec, Graph(dict(found.work), found.edges))


@fake()
def cuGraphLaunch(graph, stream):
    found = _find(cu.CUgraphExec, graph)
    # Nodes that no edge orders run backwards, so that a missing edge shows.
    earlier = {node: [a for a, b, *_ in found.edges if b == node] for node in reversed(found.work)}
    for node in TopologicalSorter(earlier).static_order():
        _submit(stream, found.work[node])


@fake(needs_context=False)
def cuGraphDestroy(graph):
    _destroy(cu.CUgraph, graph)


@fake(needs_context=False)
def cuGraphExecDestroy(graph):
    _destroy(cu.CUgraphExec, graph)


@fake(1)
def cuEventCreate(flags):
    return _create(cu.CUevent, _Event())


@fake()
def cuEventDestroy(event):
    _destroy(cu.CUevent, event)


@fake()
def cuEventRecord(event, stream):
    found = _find(cu.CUevent, event)
    _submit(stream, lambda: setattr(found, "time", time.perf_counter()))
    found.capture = _capture_of(stream)
    found.mark = None if found.capture else streams.mark(int(stream))


@fake()
def cuEventQuery(event):
    _require_no_strict_capture()
    found = _find(cu.CUevent, event)
    _spoil([found.capture] if found.capture else [], "CAPTURED_EVENT")
    _require(found.mark is None or found.mark.is_set(), "NOT_READY")


@fake()
def cuEventSynchronize(event):
    _find(cu.CUevent, event)
    streams.finish()


@fake()
def cuStreamWaitEvent(stream, event, flags):
    _spoil(_captures_that_bar(stream), "STREAM_CAPTURE_IMPLICIT")
    capture, found = _capture_of(stream), _find(cu.CUevent, event)
    if capture and found.capture is not capture:
        _spoil([capture], "STREAM_CAPTURE_ISOLATION")
    elif found.capture:
        _spoil([found.capture] * (int(stream) in _BUILT_IN_STREAMS[:2]), "STREAM_CAPTURE_IMPLICIT")
        _captures[int(stream)] = found.capture
    elif found.mark:
        streams.submit(int(stream), found.mark)


@fake(1)
def cuEventElapsedTime(start, end):
    started, ended = _find(cu.CUevent, start).time, _find(cu.CUevent, end).time
    _require(started and ended, "INVALID_HANDLE")
    return 1e3 * (ended - started)


# Memory


def _device_bytes(address, size):
    _require(size == 0 or memory.holds(int(address), size), "INVALID_VALUE")
    return int(address)


def _host_bytes(data, size):
    """The binding takes an address or a buffer."""
    if isinstance(data, int):
        return data
    _require(size <= memoryview(data).nbytes, "INVALID_VALUE")
    return data if isinstance(data, bytes) else (ctypes.c_char * size).from_buffer(data)


@fake(1)
def cuMemAlloc(size):
    _require_no_strict_capture()
    _require(size > 0, "INVALID_VALUE")
    _require(size <= memory.free_bytes(), "OUT_OF_MEMORY")
    return cu.CUdeviceptr(memory.allocate(size))


@fake()
def cuMemFree(address):
    _require_no_strict_capture()
    streams.finish()
    _require(memory.allocations.pop(int(address), None), "INVALID_VALUE")


@fake(2)
def cuMemGetInfo():
    return memory.free_bytes(), memory.TOTAL_BYTES


@fake()
def cuMemsetD8Async(address, value, size, stream):
    _submit(stream, partial(ctypes.memset, _device_bytes(address, size), value, size))


@fake()
def cuMemcpyDtoDAsync(to, source, size, stream):
    _submit(stream, partial(ctypes.memmove, _device_bytes(to, size), _device_bytes(source, size), size))


@fake()
def cuMemcpyHtoD(to, source, size):
    _require_no_strict_capture()
    ctypes.memmove(_device_bytes(to, size), _host_bytes(source, size), size)


@fake()
def cuMemcpyHtoDAsync(to, source, size, stream):
    _submit(stream, partial(ctypes.memmove, _device_bytes(to, size), _host_bytes(source, size), size))


@fake()
def cuMemcpyDtoH(to, source, size):
    _require_no_strict_capture()
    ctypes.memmove(_host_bytes(to, size), _device_bytes(source, size), size)


# Kernels


@dataclass
class _Function:
    module: int
    run: object
    argument_sizes: list
    cluster: int
    shared_limit: int = _DEFAULT_SHARED_BYTES


@dataclass
class _Module:
    library: ctypes.CDLL
    functions: list = field(default_factory=list)


@fake(1)
def cuModuleLoadData(cubin):
    try:
        return _create(cu.CUmodule, _Module(compiler.load(bytes(cubin))))
    except OSError as error:
        if "undefined symbol" in str(error):
            raise
        raise _Failure(cu.CUresult.CUDA_ERROR_INVALID_IMAGE) from None


@fake()
def cuModuleUnload(module):
    _require_no_strict_capture()
    for function in _find(cu.CUmodule, module).functions:
        _destroy(cu.CUfunction, function)
    _destroy(cu.CUmodule, module)


@fake(1)
def cuModuleGetFunction(module, name):
    loaded, name = _find(cu.CUmodule, module), name.decode()
    _require(hasattr(loaded.library, f"{name}_run"), "NOT_FOUND")
    sizes = list(itertools.takewhile(bool, map(loaded.library[f"{name}_size"], itertools.count())))
    function = _Function(int(module), loaded.library[f"{name}_run"], sizes, loaded.library[f"{name}_cluster"]())
    loaded.functions.append(_create(cu.CUfunction, function))
    return loaded.functions[-1]


@fake()
def cuFuncSetAttribute(function, attribute, value):
    if attribute == cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
        _require(value <= _ATTRIBUTES["MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"], "INVALID_VALUE")
        _find(cu.CUfunction, function).shared_limit = value


@fake(1)
def cuTensorMapEncodeTiled(data_type, rank, address, dim, byte_strides, box, steps, interleave, swizzle, *_):
    dim, byte_strides, box, steps = (list(map(int, each)) for each in (dim, byte_strides, box, steps))
    size, swizzle_bytes = (int(re.findall(r"\d+", each.name)[0]) for each in (data_type, swizzle))
    size //= 8
    _require(rank == 4 and box[0] * size == swizzle_bytes and max(box) <= 256 and max(steps) <= 8, "INVALID_VALUE")
    _require(all(each % 16 == 0 for each in (address, *byte_strides)) and min(*dim, *box) > 0, "INVALID_VALUE")
    tiling, encoded = cu.CUtensorMap(), struct.pack("5Q13I", address, size, *byte_strides, *dim, *box, *steps, size)
    ctypes.memmove(tiling.getPtr(), encoded, len(encoded))
    return tiling


def _kernel_work(config, handle, parameters):
    function, shape = _find(cu.CUfunction, handle), (config.gridDimX, config.blockDimX, config.sharedMemBytes)
    _require(config.gridDimY == config.gridDimZ == config.blockDimY == config.blockDimZ == 1, "NOT_SUPPORTED")
    _require(0 < shape[0] < 2**31 and 0 < shape[1] <= 1024 and shape[2] <= function.shared_limit, "INVALID_VALUE")
    _require(shape[0] % function.cluster == 0, "INVALID_CLUSTER_SIZE")
    # The driver copies the arguments at the launch, or when it makes a graph's node.
    addresses = ctypes.cast(parameters, ctypes.POINTER(ctypes.c_void_p))
    arguments = [ctypes.string_at(addresses[i], size) for i, size in enumerate(function.argument_sizes)]

    def run():
        _find(cu.CUmodule, function.module)
        copies = (ctypes.c_char_p * len(arguments))(*arguments)
        with _launching:
            if fault := compiler.scheduler().emulator_launch(function.run, copies, *shape, function.cluster):
                raise _Failure(cu.CUresult(fault))

    return run


@fake()
def cuLaunchKernelEx(config, handle, parameters, extra):
    _submit(config.hStream, _kernel_work(config, handle, parameters))


@fake(1)
def cuGraphAddKernelNode(graph, dependencies, count, node):
    found, handle = _find(cu.CUgraph, graph), next(_handles)
    found.work[handle] = _kernel_work(node, node.func, node.kernelParams)
    found.edges += [(int(earlier), handle, 0, 0) for earlier in dependencies[:count]]
    return cu.CUgraphNode(handle)


@fake()
def cuGraphExecKernelNodeSetParams(graph, handle, node):
    found = _find(cu.CUgraphExec, graph)
    _require(int(handle) in found.work, "INVALID_VALUE")
    found.work[int(handle)] = _kernel_work(node, node.func, node.kernelParams)
