"""The table of onnxruntime's own operators. `onnx` has no schemas for them, so a use is checked by its converter."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cudnn_compile.importing.onnx.calls import Converter, Registered
from cudnn_compile.importing.values import Refused, Value

_SWITCHED_OFF = (0, "NONE")  # the values with which an attribute that the converter does not know asks for nothing


@dataclass(frozen=True)
class Extension:
    """`attributes` has each one's default, or its type if it is required."""

    converter: Converter
    attributes: Mapping[str, Any]

    def checked_attributes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        for name, value in given.items():
            default = self.attributes.get(name)
            if default is None and value not in _SWITCHED_OFF:
                raise Refused(f"the attribute `{name}` is not supported")
            if default is not None and not isinstance(value, default if isinstance(default, type) else type(default)):
                raise Refused(f"it has no attribute `{name}` of that type")
        attributes = {**self.attributes, **given}
        for name, value in attributes.items():
            if isinstance(value, type):
                raise Refused(f"the attribute `{name}` is missing")
        return attributes

    def checked_inputs(self, given: Sequence[Value | None]) -> list[Value | None]:
        _call, *formals = inspect.signature(self.converter).parameters.values()
        for position, value in enumerate(given[len(formals) :], len(formals)):
            if value is not None:
                raise Refused(f"its input {position} is not supported")
        inputs = [*given, *[None] * len(formals)][: len(formals)]
        for position, (formal, value) in enumerate(zip(formals, inputs, strict=True)):
            if value is None and formal.annotation is Value:
                raise Refused(f"its input {position} is missing")
        return inputs


EXTENSIONS: dict[str, Extension] = {}


def extends(operator: str, **attributes: Any) -> Callable[[Registered], Registered]:
    def register(converter: Registered) -> Registered:
        EXTENSIONS[operator] = Extension(converter, attributes)
        return converter

    return register
