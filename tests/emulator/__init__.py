"""A CPU stand-in for a small sm_80 GPU, so that generated kernels, the tuner and the runtime run without one.

Kernels are compiled by g++ and run at launch, block after block. A fault (a misaligned or wild access, an index past
a local array, a barrier that cannot complete) fails that launch with the driver's error and a line on stderr; unlike on
a GPU, the context survives. cuDNN offers no engine. Nothing here says anything about speed, or about races between
blocks, except that the persistent kernel's take turns in a random order. A race between streams shows only where a test
stalls a stream.
"""

import os
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

_FOLDER = Path(__file__).parent
_plugged = False


def is_plugged_in():
    return _plugged


def plug_in():
    """Gives this process the emulated GPU."""
    _install()
    _set_plugged(True)


@contextmanager
def plugged_in():
    """Gives this process, and the Python processes that it starts, the emulated GPU for a while."""
    paths = [_FOLDER / "startup", _FOLDER.parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
    before = _plugged
    plug_in()
    try:
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(map(str, paths))):
            yield
    finally:
        _set_plugged(before)


def _set_plugged(plugged):
    global _plugged
    from cudnn_compile.cuda import driver

    _plugged = plugged
    for remembered in (driver.gpu_count, driver.describe, driver.context):
        remembered.cache_clear()


@cache
def _install():
    """The fakes stay for good, since memory and modules may be collected at any later time. Unplugging restores only
    the calls through which a GPU is found or compiled for."""
    from ctypes import c_void_p

    from cuda.bindings import driver as cu

    from cudnn_compile.cuda import cudnn, cudnn_backend, nvrtc
    from cudnn_compile.devices import load_target
    from tests.emulator import compiler, fake_driver

    def while_plugged(fake, real):
        return lambda *arguments: (fake if _plugged else real)(*arguments)

    for name, fake in fake_driver.FUNCTIONS.items():
        setattr(cu, name, fake)
    cu.cuInit = while_plugged(lambda flags: (cu.CUresult.CUDA_SUCCESS,), cu.cuInit)

    real_compile = nvrtc.compile_kernel

    def compile_kernel(source, architecture):
        emulated = _plugged and architecture == fake_driver.ARCHITECTURE
        return compiler.compile_kernel(source) if emulated else real_compile(source, architecture)

    for name, module in list(sys.modules.items()):
        if name.startswith("cudnn_compile.") and vars(module).get("compile_kernel") is real_compile:
            module.compile_kernel = compile_kernel

    def create_handle(handle):
        cudnn_backend.Resource.__init__(handle, c_void_p(), lambda address: None)

    real_finalize = cudnn.OperationGraph._finalize

    def finalize(graph, *arguments):
        if graph._handle:
            raise cudnn.CudnnError("run on the emulator", "NOT_SUPPORTED", "")
        return real_finalize(graph, *arguments)

    def device_properties(ordinal):
        """Those of another Ampere GPU, without the keys that cuDNN 9.19 leaves out."""
        newer = ("smCountOrigin", "oversizedSharedMemoryPerBlock", "memoryBusWidth")
        return {key: value for key, value in load_target("a100").properties.items() if key not in newer}

    cudnn.device_properties = while_plugged(device_properties, cudnn.device_properties)
    cudnn.Handle.__init__ = while_plugged(create_handle, cudnn.Handle.__init__)
    cudnn.OperationGraph._finalize = while_plugged(finalize, real_finalize)
