"""The backend of `torch.compile(model, backend="cudnn_compile")`. Importing this package imports PyTorch."""

from cudnn_compile.diagnostics import InstallationError

try:
    import torch._dynamo
except ImportError as error:
    raise InstallationError(f"cudnn_compile.dynamo needs PyTorch: {error}") from error

from cudnn_compile.dynamo.compiling import stop_workers
from cudnn_compile.dynamo.reporting import Report, reports
from cudnn_compile.dynamo.tracing import backend

__all__ = ["Report", "backend", "reports", "stop_workers"]

if "cudnn_compile" not in torch._dynamo.list_backends(exclude_tags=()):  # a checkout has no entry point
    torch._dynamo.register_backend(backend, name="cudnn_compile")
