"""Translates a torch.export program. Importing this package imports PyTorch."""

from cudnn_compile.importing.aten.converters import operators
from cudnn_compile.importing.aten.files import load
from cudnn_compile.importing.aten.programs import translate
from cudnn_compile.importing.aten.sizes import declared_bounds, named_sizes

__all__ = ["declared_bounds", "load", "named_sizes", "operators", "translate"]
