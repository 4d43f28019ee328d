"""Environments in which no compiler finds anything cached."""

import os
import tempfile
from pathlib import Path

_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME", "CUDNN_COMPILE_CACHE_DIR")


def cold_environment(scratch: Path) -> dict[str, str]:
    """This process's environment, with the driver's cache off and the others in new folders under `scratch`."""
    folders = {name: tempfile.mkdtemp(dir=scratch) for name in _CACHES}
    return {**os.environ, "CUDA_CACHE_DISABLE": "1", **folders}
