"""Explains a miss: which entry comes nearest, and how it differs."""

import heapq
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from cudnn_compile.cache.entries import Entry
from cudnn_compile.cache.key import BOUND, Request, changed_fields
from cudnn_compile.cache.store import PLANS, Store
from cudnn_compile.diagnostics import PlanError
from cudnn_compile.ir import Graph, Tensor

_EXAMINED = 16  # entries, so that a miss is quick in a cache of any size
_SHOWN = 4  # differences


def _unequal(subject: str, held: Mapping[str, Any], asked: Mapping[str, Any]) -> Iterator[str]:
    for name in asked:
        if name in held and repr(held[name]) != repr(asked[name]):
            old, new = (list(value) if isinstance(value, tuple) else value for value in (held[name], asked[name]))
            yield f"{subject}{name} is {old}, not {new}"


def _context(request: Request) -> dict[str, Any]:
    settings = {name: value for name, value in request.settings.to_json().items() if name != "effort"}
    machine = {"GPU": request.machine.gpu, "cuDNN version": request.machine.cudnn_version}
    requires = sorted(map(str, request.graph.band.requires)) if request.graph.band else []
    return {**machine, "`requires`": requires, **asdict(request.graph.options), **settings}


def _facts(tensor: Tensor) -> dict[str, Any]:
    own = ("alignment", "uid", "alias", "weight") if tensor.role in BOUND else ("value",)
    layout = {"dim": tensor.dim, "stride": tensor.strides_over(tensor.dim), "data_type": tensor.dtype}
    return {"role": tensor.role, **layout, **{name: getattr(tensor, name) for name in own}}


def _tensors(held: Graph, asked: Graph) -> Iterator[str]:
    for name, tensor in asked.tensors.items():
        if name in held.tensors:
            old, new = _facts(held.tensors[name]), _facts(tensor)
            if repr(old["dim"]) != repr(new["dim"]):
                del old["stride"]  # other dims explain other strides
            elif repr(old["stride"]) != repr(new["stride"]):
                old["stride"], new["stride"] = held.tensors[name].stride, tensor.stride
            yield from _unequal(f"`{name}`'s ", old, new)
        elif tensor.role in BOUND:
            yield f"it has no {tensor.role} `{name}`"
    yield from (f"it has the {t.role} `{t.name}`" for t in held.having(*BOUND) if t.name not in asked.tensors)


def _nodes(graph: Graph) -> Counter[str]:
    def describe(tag: str, attributes: Mapping[str, Any]) -> str:
        return " ".join([tag, *(f"{name}={value}" for name, value in attributes.items())])

    return Counter(describe(n.op.tag, {**changed_fields(n.op), "compute_data_type": n.compute}) for n in graph.nodes)


def _params(graph: Graph) -> dict[str, Any]:
    """A parameter that varies stands for its range, whichever value the plan is tuned for."""
    ranges = graph.band.ranges if graph.band else ()
    return {**graph.params, **{name: f"{low} to {high}" for name, low, high, _ in ranges}}


def differences(held: Request, asked: Request) -> list[str]:
    """How `held` differs. Where parameters differ, they are listed in place of the dims that follow from them."""
    tensors = list(_tensors(held.graph, asked.graph))
    old_params, new_params = _params(held.graph), _params(asked.graph)
    if params := list(_unequal("", old_params, new_params)):
        others = [text for text in tensors if "`'s dim is " not in text]
        has_ranges = held.graph.band or asked.graph.band
        tensors = params + others if has_ranges or len(others) < len(tensors) else tensors
    old, new = _nodes(held.graph), _nodes(asked.graph)
    return [
        *_unequal("its ", _context(held), _context(asked)),
        *tensors,
        *(f"it has {node}" for node in old - new),
        *(f"it lacks {node}" for node in new - old),
    ] or ["its nodes are ordered or wired differently, or a constant or a virtual tensor differs"]


def _neighbours(store: Store, request: Request) -> Iterator[Entry | None]:
    """The entries of the request's family that are closest in size or, if it has none, one of some other families."""
    family, size = request.family, request.size
    if sizes := store.sizes(family):
        place = bisect_left(sizes, (size,))
        around = sizes[max(place - _EXAMINED, 0) : place + _EXAMINED]
        closest = heapq.nsmallest(_EXAMINED, around, key=lambda each: abs(each[0] - size))
        yield from (store.peek(family, name) for _, name in closest)
    else:
        for folder in store.folders(PLANS)[:_EXAMINED]:
            yield from (store.peek(folder.name, name) for _, name in store.sizes(folder.name)[:1])


def explain(store: Store, request: Request) -> str:
    found = []
    for entry in filter(None, _neighbours(store, request)):
        with suppress(PlanError):
            held = entry.request()
            if entry.serves_any_cudnn:
                held = held.with_cudnn(request.machine.cudnn_version)
            found.append((entry, differences(held, request)))
    if not found:
        return "it holds no usable plans" if store.folder.is_dir() else "there is no such folder"
    entry, faults = min(found, key=lambda each: (each[0].header["name"] != request.graph.name, len(each[1])))
    more = f"; and {len(faults) - _SHOWN} more" if len(faults) > _SHOWN else ""
    return f"the nearest is {entry}, which differs: {'; '.join(faults[:_SHOWN])}{more}"
