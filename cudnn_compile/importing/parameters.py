"""Makes a model's named dimensions the graph's `params`, as far as one graph is right for all their values."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np

from cudnn_compile.importing.builder import Imported
from cudnn_compile.importing.sizes import Dimensions
from cudnn_compile.reference.conversion import Array

Translate = Callable[[Mapping[str, int]], Imported]

_TRIED_SINGLY = 8  # the most named dimensions among which those that can vary are looked for
_NEIGHBOURS = 64  # how far from its value another one is looked for, which meets the conditions


def with_params(translate: Translate, values: Mapping[str, int]) -> Imported:
    """The model at these sizes. A dimension that cannot be a param keeps its size, and is listed in `fixed`."""
    names = [name for name, size in values.items() if size]  # what is empty is not in the graph
    best = _general(translate, values, names) if names else None
    kept = names if best else []
    if best is None:
        best = translate(values)
        for name in names if 1 < len(names) <= _TRIED_SINGLY else ():
            if general := _general(translate, values, [*kept, name]):
                best, kept = general, [*kept, name]
    return replace(best, fixed={name: size for name, size in values.items() if name not in kept})


def _general(translate: Translate, values: Mapping[str, int], names: Collection[str]) -> Imported | None:
    """The graph with these params. It must come out the same at other sizes: else some size was read unseen."""
    first = Dimensions({name: values[name] for name in names})
    try:
        imported = translate({**values, **first.sizes()})
        second = Dimensions(_other_values(first))
        if any(second.values[name] == values[name] for name in names):
            return None
        again = translate({**values, **second.sizes()})
    except Exception:  # whatever is wrong with the model itself is raised again when it is translated at plain sizes
        return None
    if (repr(imported.document), first.requirements()) != (repr(again.document), second.requirements()):
        return None
    if not all(_are_equal(array, again.weights[name]) for name, array in imported.weights.items()):
        return None
    axes = {size for entry in imported.document["tensors"].values() for size in entry.get("dim", ())}
    requires = [*first.requirements(), *(f"{name} >= 1" for name in names if name not in axes)]
    heading = {"params": dict(first.values), **({"requires": requires} if requires else {})}
    return replace(imported, document=heading | imported.document)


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
