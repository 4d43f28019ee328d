"""Makes a model's named dimensions the graph's `params`, as far as one graph is right for all their values."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from cudnn_compile.importing.builder import Imported
from cudnn_compile.importing.sizes import Dimensions
from cudnn_compile.reference.conversion import Array

Translate = Callable[[Mapping[str, int]], Imported]
Content = tuple[str, list[Array]]  # of a translation: its text, and its weights
Result = TypeVar("Result")

_log = logging.getLogger(__name__)

_TRIED_SINGLY = 8  # the most named dimensions among which those that can vary are looked for
_NEIGHBOURS = 64  # how far from its value another one is looked for, which meets the conditions


def with_params(translate: Translate, values: Mapping[str, int]) -> Imported:
    """The model at these sizes. A dimension that cannot be a param keeps its size, and is listed in `fixed`."""
    names = [name for name, size in values.items() if size]  # what is empty is not in the graph
    best, kept = with_most(partial(_with_these_params, translate, values), names)
    return replace(best or translate(values), fixed={name: size for name, size in values.items() if name not in kept})


def with_most(attempt: Callable[[list[str]], Result | None], names: list[str]) -> tuple[Result | None, list[str]]:
    """The attempt with all the names, or else with as many as succeed, and those names."""
    if names and (best := attempt(names)):
        return best, names
    best, kept = None, list[str]()
    for name in names if 1 < len(names) <= _TRIED_SINGLY else ():
        if len(kept) + 1 < len(names) and (result := attempt([*kept, name])):
            best, kept = result, [*kept, name]
    return best, kept


def in_general(
    translate: Callable[[Mapping[str, int]], Result], content: Callable[[Result], Content], values: Mapping[str, int]
) -> tuple[Result, Dimensions] | None:
    """The translation with a Size for each value, and what it assumed of them.

    It must have the same content at other values: else some size was read unseen.
    """
    first = Dimensions(values)
    try:
        result = translate(first.sizes())
        second = Dimensions(_other_values(first))
        if any(second.values[name] == size for name, size in values.items()):
            return None
        (text, arrays), (other_text, other_arrays) = content(result), content(translate(second.sizes()))
    except Exception:  # whatever is wrong with the model itself is raised again when it is translated at plain sizes
        _log.debug("the translation failed with sizes for %s", ", ".join(values), exc_info=True)
        return None
    is_alike = (text, first.requirements()) == (other_text, second.requirements())
    return (result, first) if is_alike and all(map(_are_equal, arrays, other_arrays)) else None


def _with_these_params(translate: Translate, values: Mapping[str, int], names: Collection[str]) -> Imported | None:
    def content(imported: Imported) -> Content:
        return repr(imported.document), list(imported.weights.values())

    found = in_general(lambda sizes: translate({**values, **sizes}), content, {name: values[name] for name in names})
    if found is None:
        return None
    imported, dimensions = found
    axes = {size for entry in imported.document["tensors"].values() for size in entry.get("dim", ())}
    requires = [*dimensions.requirements(), *(f"{name} >= 1" for name in names if name not in axes)]
    heading = {"params": dict(dimensions.values), **({"requires": requires} if requires else {})}
    return replace(imported, document=heading | imported.document, dimensions=dimensions)


def _other_values(dimensions: Dimensions) -> dict[str, int]:
    """Values that meet the conditions, and differ from the present ones as far as that allows."""
    values = {name: 2 * size for name, size in dimensions.values.items()}
    if dimensions.allow(values):
        return values
    values = dict(dimensions.values)
    for name, size in dimensions.values.items():
        nearby = (size + sign * step for step in range(_NEIGHBOURS, 0, -1) for sign in (1, -1))
        allowed = (
            each for each in (2 * size, size // 2, *nearby) if each > 0 and dimensions.allow(values | {name: each})
        )
        values[name] = next(allowed, size)
    return values


def _are_equal(a: Array, b: Array) -> bool:
    """Two translations share the model's weights, which need not be read."""
    if a.shape != b.shape:
        return False
    return a.ctypes.data == b.ctypes.data or np.array_equal(np.ravel(a).view(np.uint8), np.ravel(b).view(np.uint8))
