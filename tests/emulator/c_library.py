"""The fake driver as a shared library, for C code that is loaded into this process.

Each of its functions calls the one of that name in `cuda.bindings.driver`, so a mock there sees C's calls too. It is
not called libcuda.so.1, since cuDNN and the bindings would then find it.

    python -m tests.emulator.c_library PROGRAM [ARGUMENT]...

calls the `main` of a program that was built as a shared library and linked with this one.
"""

import ctypes
import struct
import sys
import traceback
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_ulonglong
from functools import cache

from cuda.bindings import driver as cu

from tests.emulator import compiler

_WORDS = ", ".join(f"long {letter}" for letter in "abcdefghijkl")  # as many as any function takes
_callbacks = []  # they must outlive the libraries


def shared_library(functions):
    """The path of a library whose functions call those of Python. Each is given with the C types of its arguments,
    which must be integers or pointers, and returns an int."""
    lines = [f'extern "C" {{ int (*targets[{len(functions)}])({_WORDS});']
    for index, name in enumerate(functions):
        lines.append(f"int {name}({_WORDS}) {{ return targets[{index}]({_WORDS.replace('long ', '')}); }}")
    path = compiler.build("\n".join([*lines, "}"]), ["-Wl,-Bsymbolic"])
    targets = (ctypes.c_void_p * len(functions)).in_dll(ctypes.CDLL(path), "targets")
    for index, (types, function) in enumerate(functions.values()):
        _callbacks.append(ctypes.CFUNCTYPE(c_int, *types)(_reporting(function)))
        targets[index] = ctypes.cast(_callbacks[-1], ctypes.c_void_p)
    return path


def _reporting(function):
    def call(*arguments):
        try:
            return int(function(*arguments))
        except Exception:  # ctypes would return any number
            traceback.print_exc()
            return int(cu.CUresult.CUDA_ERROR_UNKNOWN)

    return call


def _elf_at(address):
    """An ELF file ends with one of its two tables of headers."""
    header = ctypes.string_at(address, 64)
    programs, sections, program_size, program_count, section_size, section_count = struct.unpack("32x2Q6x4H2x", header)
    return ctypes.string_at(
        address, max(programs + program_size * program_count, sections + section_size * section_count)
    )


# How C passes an argument: its type there, and what the binding takes in its place.
_INT, _UINT, _WORD, _TEXT = ((kind, lambda value: value) for kind in (c_int, c_uint, c_uint64, c_char_p))


def _member(enum):
    return c_int, enum


def _handle(kind):
    return c_uint64, kind


def _structure(kind):
    return c_uint64, lambda address: kind(_ptr=address)


def _one(kind):
    """An array, of which only the first handle is read."""
    return POINTER(c_uint64), lambda array: [kind(array[0])]


_STREAM, _GRAPH, _EXEC = _WORD, _handle(cu.CUgraph), _handle(cu.CUgraphExec)
_NODE = _structure(cu.CUDA_KERNEL_NODE_PARAMS)
_EDGES = c_uint64, lambda address: [cu.CUgraphEdgeData(_ptr=address)]

# By the symbol that cuda.h gives each: the type of the result that its first argument points to, and the others.
_RESULT_FIRST = {
    "cuInit": (None, _UINT),
    "cuDriverGetVersion": (c_int,),
    "cuDeviceGetCount": (c_int,),
    "cuDeviceGet": (c_int, _INT),
    "cuDeviceGetAttribute": (c_int, _member(cu.CUdevice_attribute), _INT),
    "cuDevicePrimaryCtxRetain": (c_uint64, _INT),
    "cuDevicePrimaryCtxRelease_v2": (None, _INT),
    "cuCtxPushCurrent_v2": (None, _handle(cu.CUcontext)),
    "cuCtxPopCurrent_v2": (c_uint64,),
    "cuCtxSynchronize": (None,),
    "cuStreamCreate": (c_uint64, _UINT),
    "cuStreamDestroy_v2": (None, _STREAM),
    "cuStreamSynchronize": (None, _STREAM),
    "cuMemAlloc_v2": (c_uint64, _WORD),
    "cuMemFree_v2": (None, _WORD),
    "cuMemcpyHtoDAsync_v2": (None, _WORD, _WORD, _WORD, _STREAM),
    "cuMemcpyDtoH_v2": (None, _WORD, _WORD, _WORD),
    "cuModuleLoadData": (c_uint64, (c_uint64, _elf_at)),
    "cuModuleUnload": (None, _handle(cu.CUmodule)),
    "cuModuleGetFunction": (c_uint64, _handle(cu.CUmodule), _TEXT),
    "cuFuncSetAttribute": (None, _handle(cu.CUfunction), _member(cu.CUfunction_attribute), _INT),
    "cuLaunchKernelEx": (None, _structure(cu.CUlaunchConfig), _handle(cu.CUfunction), _WORD, _WORD),
    "cuGraphCreate": (c_uint64, _UINT),
    "cuGraphDestroy": (None, _GRAPH),
    "cuGraphAddKernelNode_v2": (c_uint64, _GRAPH, _one(cu.CUgraphNode), _WORD, _NODE),
    "cuGraphAddDependencies_v2": (None, _GRAPH, _one(cu.CUgraphNode), _one(cu.CUgraphNode), _EDGES, _WORD),
    "cuGraphInstantiateWithFlags": (c_uint64, _GRAPH, (c_ulonglong, int)),
    "cuGraphExecKernelNodeSetParams_v2": (None, _EXEC, _handle(cu.CUgraphNode), _NODE),
    "cuGraphLaunch": (None, _EXEC, _STREAM),
    "cuGraphExecDestroy": (None, _EXEC),
}


def _forwarding(symbol, result, *parameters):
    name = symbol if hasattr(cu, symbol) and "Dependencies" in symbol else symbol.removesuffix("_v2")

    def call(*arguments):
        given = zip(parameters, arguments[bool(result) :], strict=True)
        status, *values = getattr(cu, name.removesuffix("WithFlags"))(*(convert(each) for (_, convert), each in given))
        if result and not status:
            arguments[0][0] = int(values[0])
        return status

    return [*([POINTER(result)] if result else []), *(kind for kind, _ in parameters)], call


_error_names = {int(result): ctypes.create_string_buffer(result.name.encode()) for result in cu.CUresult}


def _error_name(result, name):
    name[0] = ctypes.addressof(_error_names[result])
    return 0


def _device_name(name, length, device):
    status, text = cu.cuDeviceGetName(length, device)
    ctypes.memmove(name, text, length)
    return status


def _exchange_capture_mode(mode):
    status, mode[0] = cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode(mode[0]))
    return status


def _is_capturing(stream, capture):
    status, found = cu.cuStreamIsCapturing(stream)
    capture[0] = int(found or 0)
    return status


def _encode_tiled(result, data_type, rank, address, dim, strides, box, steps, interleave, swizzle, promotion, fill):
    status, encoded = cu.cuTensorMapEncodeTiled(
        cu.CUtensorMapDataType(data_type),
        rank,
        address,
        *(list(map(cu.cuuint64_t, each)) for each in (dim[:rank], strides[: rank - 1])),
        *(list(map(cu.cuuint32_t, each[:rank])) for each in (box, steps)),
        cu.CUtensorMapInterleave(interleave),
        cu.CUtensorMapSwizzle(swizzle),
        cu.CUtensorMapL2promotion(promotion),
        cu.CUtensorMapFloatOOBfill(fill),
    )
    if not status:
        ctypes.memmove(result, encoded.getPtr(), 128)
    return cu.CUresult.CUDA_ERROR_INVALID_VALUE if result % 64 else status


@cache
def path():
    arrays = [POINTER(c_uint64)] * 2 + [POINTER(c_uint)] * 2
    return shared_library(
        {
            **{symbol: _forwarding(symbol, *signature) for symbol, signature in _RESULT_FIRST.items()},
            "cuGetErrorName": ([c_int, POINTER(c_size_t)], _error_name),
            "cuDeviceGetName": ([c_size_t, c_int, c_int], _device_name),
            "cuThreadExchangeStreamCaptureMode": ([POINTER(c_int)], _exchange_capture_mode),
            "cuStreamIsCapturing": ([c_size_t, POINTER(c_int)], _is_capturing),
            "cuTensorMapEncodeTiled": ([c_size_t, c_int, c_uint, c_size_t, *arrays, *[c_int] * 4], _encode_tiled),
        }
    )


if __name__ == "__main__":
    path()
    words = [word.encode() for word in sys.argv[1:]]
    sys.exit(ctypes.CDLL(sys.argv[1]).main(len(words), (c_char_p * (len(words) + 1))(*words)))
