"""The backends. Of two that are equally fast, the earlier one wins."""

from cudnn_compile.backends.cudnn.backend import CudnnBackend
from cudnn_compile.backends.generated.backend import GeneratedBackend
from cudnn_compile.backends.interface import Backend

BACKENDS: tuple[Backend, ...] = (CudnnBackend(), GeneratedBackend())
