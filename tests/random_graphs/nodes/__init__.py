"""Random graphs around one family of nodes. Each module here is a family, and is found by scanning.

A module defines `start(rng)`, which returns a builder, a first tensor and the stages to apply to it. If its ports need
particular values, it also defines `draw(graph, tensor, rng)`, which returns them, or None for any other input.
It may also have a `MOST_NODES` of its own.
"""

import importlib
import pkgutil
import random
from functools import cache

MOST_NODES = 10


@cache
def families():
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return {name: importlib.import_module(f"{__name__}.{name}") for name in names}


def random_family_graph(family: str, seed: int) -> dict:
    rng = random.Random(seed)
    while True:
        builder, x, stages = families()[family].start(rng)
        for stage in stages:
            x = stage(builder, x)
        if 1 <= len(builder.nodes) <= getattr(families()[family], "MOST_NODES", MOST_NODES):
            return builder.document(f"{family}_{seed}")


def particular_values(graph, tensor, rng):
    """The values that some family's port needs in this input, or None."""
    for module in families().values():
        if hasattr(module, "draw") and (values := module.draw(graph, tensor, rng)) is not None:
            return values
    return None
