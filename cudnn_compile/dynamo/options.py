"""What `torch.compile` passes on: a `mode`, or `options`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from cudnn_compile.diagnostics import UsageError
from cudnn_compile.pipeline.options import settings_in

_OF_COMPILE = ("effort", "engines", "exclude_engines", "allow_tf32", "deterministic", "max_workspace")
_MODES: Mapping[str, Mapping[str, Any]] = {
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"effort": "thorough", "cuda_graphs": True},
    "max-autotune-no-cudagraphs": {"effort": "thorough"},
}


@dataclass(frozen=True)
class Options:
    freeze: bool = False
    fallback: bool = True
    cuda_graphs: bool = False
    ranges: bool = True
    max_shapes: int = 64
    cache: bool | str | os.PathLike[str] = True
    save_to: str | os.PathLike[str] | None = None
    of_compile: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("freeze", "fallback", "cuda_graphs", "ranges"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        self._require("max_shapes", type(self.max_shapes) is int and self.max_shapes > 0, "a positive integer")
        self._require("cache", isinstance(self.cache, bool | str | os.PathLike), "True, False or a folder")
        self._require("save_to", isinstance(self.save_to, str | os.PathLike | None), "a folder")
        settings_in(self.of_compile)

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise UsageError(f"the option `{name}` is {getattr(self, name)!r}, but must be {wanted}")

    @classmethod
    def of(cls, mode: str | None, options: Mapping[str, Any] | None) -> Self:
        if (mode or "default") not in _MODES:
            raise UsageError(f"mode is {mode!r}, but must be one of {', '.join(_MODES)}")
        given = {**_MODES[mode or "default"], **(options or {})}
        own = [each.name for each in fields(cls) if each.name != "of_compile"]
        for name in given.keys() - {*own, *_OF_COMPILE}:
            raise UsageError(f"the backend has no option `{name}`; it takes {', '.join([*own, *_OF_COMPILE])}")
        of_compile = {name: given[name] for name in _OF_COMPILE if given.get(name) is not None}
        return cls(**{name: given[name] for name in own if name in given}, of_compile=of_compile)
