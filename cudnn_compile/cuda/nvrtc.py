"""Compiling CUDA source with NVRTC, which needs no driver."""

from functools import cache
from typing import Any

from cudnn_compile.diagnostics import DeviceError, InstallationError

INSTALL_HELP = "install the cu12 or cu13 extra of cudnn-compile, or the torch extra where PyTorch is installed"
_OPTIONS = (
    b"--std=c++17",
    b"--device-as-default-execution-space",  # or generic lambdas are host functions
    b"--diag-suppress=177",  # an unused variable
    b"--minimal",  # declares no textures and no device runtime, which saves 8% of the time
)


@cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise InstallationError(f"NVRTC is missing ({str(error).splitlines()[0]}): {INSTALL_HELP}") from None
    return nvrtc


def _value(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise DeviceError(f"NVRTC failed: {result[0].name}")
    return result[-1]


def version() -> str:
    _, major, minor = _library().nvrtcVersion()
    return f"{major}.{minor}"


def compile_kernel(source: str, architecture: str) -> bytes:
    """The cubin of `source`, which includes no headers, for an architecture such as `sm_90a`."""
    nvrtc = _library()
    program = _value(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        options = [f"--gpu-architecture={architecture}".encode(), *_OPTIONS]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytearray(_value(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise DeviceError("NVRTC could not compile a kernel: " + log.decode(errors="replace").strip("\0\n"))
        cubin = bytearray(_value(nvrtc.nvrtcGetCUBINSize(program)))
        _value(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
