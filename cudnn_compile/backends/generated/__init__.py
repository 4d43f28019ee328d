"""Generated CUDA kernels. Every region has a plain one, for any strides and types; the fast ones are candidates."""

from cudnn_compile.backends.generated.proposals import fast, has_plain_kernel, plain
from cudnn_compile.discovery import import_submodules

__all__ = ["fast", "has_plain_kernel", "plain"]

import_submodules(__name__)
