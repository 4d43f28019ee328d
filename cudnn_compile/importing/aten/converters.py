"""The table of converters, and the decompositions that bring every other operator down to them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from cudnn_compile.importing.aten import (  # noqa: F401 (they register)
    activations,
    attention,
    convolutions,
    experts,
    fourier,
    functions,
    indexing,
    norms,
    ordering,
    pointwise,
    pooling,
    products,
    reductions,
    resizing,
    sampling,
    shapes,
)
from cudnn_compile.importing.aten.calls import CONVERTERS, Converter

Table = dict[Any, Callable[..., Any]]

LOSS_GRADIENTS = (torch.ops.aten.nll_loss_backward.default, torch.ops.aten.nll_loss2d_backward.default)  # see joint.py

# PyTorch can decompose these, but does not by default.
_ALSO_DECOMPOSED = (
    "_addmm_activation",
    "_native_batch_norm_legit",
    "as_strided_copy",
    "dist",
    "ldexp",
    "narrow_copy",
    "permute_copy",
    "rrelu_with_noise_backward",
    "tril_indices",
    "triu_indices",
    "unbind_copy",
    "view_copy",
)


def operators() -> list[str]:
    """The operators that have a converter. Any that PyTorch decomposes into these is supported too."""
    return sorted({name.partition(".")[0].replace("::", ".") for name in CONVERTERS})


def converter_of(target: Any) -> Converter | None:
    return CONVERTERS.get(target.name()) if isinstance(target, torch._ops.OpOverload) else None


@cache
def _core_decompositions() -> Table:
    return _to_converters(dict(core_aten_decompositions().items()))


def decompositions() -> Table:
    """For AOTAutograd: PyTorch's own, except for the operators that stay whole, such as attention and norms."""
    return {operator: rule for operator, rule in _core_decompositions().items() if operator not in LOSS_GRADIENTS}


def export_decompositions() -> Table:
    """Likewise for an exported program, which still has composite operators such as `linear`."""
    return _to_converters(dict(torch.export.default_decompositions().items())) | fourier.DECOMPOSITIONS


def _to_converters(table: Table) -> Table:
    extra = get_decompositions([getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED])
    table |= {operator: rule for operator, rule in extra.items() if not operator._schema.is_mutable}
    return {operator: rule for operator, rule in table.items() if converter_of(operator) is None}
