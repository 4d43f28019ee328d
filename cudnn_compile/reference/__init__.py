"""What a graph means, in NumPy: one module per op family."""

from cudnn_compile.discovery import import_submodules
from cudnn_compile.reference.conversion import to_storage
from cudnn_compile.reference.evaluation import evaluate, trace

__all__ = ["evaluate", "to_storage", "trace"]

import_submodules(__name__)
