"""The sizes of one call to a plan with ranges."""

from collections.abc import Callable, Mapping
from functools import lru_cache

from cudnn_compile.diagnostics import UsageError
from cudnn_compile.ir import Shape, Tensor
from cudnn_compile.sizes import Band, at
from cudnn_compile.sizes.bands import Setting
from cudnn_compile.sizes.reading import Reading, read_setting, readings_of

_REMEMBERED = 256  # settings


class SizeReader:
    """Finds the varying parameters from the shapes of a call's inputs, and the plan's tensors at those values."""

    def __init__(self, ranges: Band, tensors: Mapping[str, Tensor]) -> None:
        self._ranges, self._tensors = ranges, tensors
        self._readings = readings_of({name: t.dim for name, t in tensors.items() if t.role == "input"})
        self._remembered = lru_cache(_REMEMBERED)(lambda items: at(tensors, dict(items)))

    def read(self, shape_of: Callable[[str], Shape]) -> dict[str, int]:
        """In the order of the ranges. The shapes have yet to be checked against `tensors_at` this setting."""

        def size_of(reading: Reading) -> int:
            shape, dim = shape_of(reading.tensor), self._tensors[reading.tensor].dim
            if len(shape) != len(dim):
                raise UsageError(f"`{reading.tensor}` has shape {list(shape)}, but the plan takes {list(dim)}")
            return shape[reading.axis]

        setting = read_setting(self._readings, size_of)
        if reason := self._ranges.why_outside(setting):
            names = dict.fromkeys(each.tensor for each in self._readings)
            raise UsageError(f"{reason}: {', '.join(f'`{name}` has shape {list(shape_of(name))}' for name in names)}")
        return {each.name: setting[each.name] for each in self._ranges.ranges}

    def tensors_at(self, setting: Setting) -> Mapping[str, Tensor]:
        return self._remembered(tuple(setting.items()))
