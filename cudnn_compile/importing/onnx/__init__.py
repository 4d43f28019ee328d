"""Translates ONNX models. It needs the `onnx` package."""

from cudnn_compile.discovery import import_submodules
from cudnn_compile.importing.onnx import loading
from cudnn_compile.importing.onnx.files import Model, load
from cudnn_compile.importing.onnx.translation import translate

__all__ = ["Model", "guessed_sizes", "load", "named_sizes", "translate"]

_BATCH, _LENGTH = 1, 64

import_submodules(__name__)


def named_sizes(model: Model) -> dict[str, int | None]:
    """The dimensions that the inputs leave open. ONNX records no value for them."""
    return dict.fromkeys(loading.named_sizes(model.proto.graph))


def guessed_sizes(model: Model) -> dict[str, int]:
    """A decoder's lengths must add up, so it is given one new token."""
    named = loading.named_sizes(model.proto.graph)
    if not any(name.startswith("past") for name in named):
        return {name: _BATCH if is_batch else _LENGTH for name, is_batch in named.items()}
    totals = {name: _LENGTH + 1 for name in named if name.startswith("total") or "_plus_" in name}
    return {name: _LENGTH if name.startswith("past") else 1 for name in named} | totals
