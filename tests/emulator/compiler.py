"""g++ in place of NVRTC. An emulated "cubin" is a shared object, which links against the scheduler when loaded."""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import cudnn_compile
from cudnn_compile.diagnostics import DeviceError

_FOLDER = Path(__file__).parent
_HEADERS = Path(cudnn_compile.__file__).parent / "backends" / "generated" / "include"
_WGMMA = re.compile(
    r'asm volatile\("\{.reg .pred keep.*?\.f32\.(\w+)\.(\w+) .*?keep, 1, 1((?:, \d)*);.*?\(accumulate\)\);', re.S
)
_ENTRY = re.compile(
    r"__global__\s+void\s+(?:__cluster_dims__\((\d), 1, 1\)\s+)?(?:__launch_bounds__\(.*?\)\s+)?(\w+)\("
)
_COMMAND = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-exceptions", "-U_FORTIFY_SOURCE", "-x", "c++", "-"]
_KERNEL_FLAGS = [
    *("-Og", "-w", "-nostdlib", "-fvisibility=hidden", "-fno-gnu-unique", "-fno-threadsafe-statics"),
    *("-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off"),
    *("-fsanitize=alignment,bounds", "-fno-sanitize-recover=all"),  # scheduler.cpp has the handlers
]


@cache
def _store():
    """Where compiled objects are kept between runs. They get loaded, so the folder must be ours alone."""
    folder = Path(tempfile.gettempdir()) / f"cudnn-compile-emulator-{os.getuid()}"
    folder.mkdir(0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    return folder


def _stored(key, write):
    path = _store() / f"{hashlib.sha256(key).hexdigest()[:32]}.so"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=_store()) as scratch:
            write(Path(scratch) / path.name)
            os.replace(Path(scratch) / path.name, path)
    return path


def build(source, flags):
    def write(path):
        result = subprocess.run([*_COMMAND, *flags, "-o", path], input=source, capture_output=True, encoding="utf-8")
        if result.returncode:
            raise DeviceError(f"g++ could not compile a kernel: {result.stderr}")

    return _stored(repr((_COMMAND, flags, source)).encode(), write)


def _read(name):
    return (_FOLDER / name).read_text("utf-8")


def _without_ptx(source):
    def wgmma(found):
        *_, a_transposed, b_transposed = ["0", "0", *re.findall(r"\d", found[3])]
        return f"wgmma<{found[1]}, {found[2]}>(sums, a, b, accumulate, {a_transposed}, {b_transposed});"

    for name in ("intrinsics", "hopper", "pairs", "copy_barrier", "tf32", "sizes", "grid_sync"):
        ptx = (_HEADERS / f"{name}.cuh").read_text("utf-8")
        source = source.replace(ptx, _read(f"{name}.h") + '#line 1 "kernel.cu"\n')
    return _WGMMA.sub(wgmma, source)


def compile_kernel(source):
    entries = _ENTRY.findall(source)
    parts = [
        _read("scheduler.h"),
        _read("builtins.h"),
        '#line 1 "kernel.cu"',
        _without_ptx(source),
        *(f"EXPORT_KERNEL({entry}, {cluster or 1})" for cluster, entry in entries),
    ]
    return build("\n".join(parts), _KERNEL_FLAGS).read_bytes()


@cache
def scheduler():
    source = _read("scheduler.h") + _read("scheduler.cpp")
    library = ctypes.CDLL(
        str(build(source, ["-O3", "-ffp-contract=off", "-Wl,--no-as-needed", "-lm"])), ctypes.RTLD_GLOBAL
    )
    library.emulator_launch.argtypes = [ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_uint] * 4]
    return library


def load(cubin):
    """Raises OSError for anything but what `compile_kernel` returned."""
    scheduler()
    return ctypes.CDLL(str(_stored(cubin, lambda path: path.write_bytes(cubin))))
