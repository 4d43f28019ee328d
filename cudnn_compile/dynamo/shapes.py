"""Finds or builds the plans for a call's sizes: static ones, or ones with ranges where the sizes keep changing."""

import threading
import time
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from cudnn_compile.dynamo import building, gpu
from cudnn_compile.dynamo.arranging import Arranged, arrange
from cudnn_compile.dynamo.cuda_graphs import Replays
from cudnn_compile.dynamo.forecast import Cause, Forecast, Group, Values
from cudnn_compile.dynamo.ranges import Scope, with_ranges
from cudnn_compile.dynamo.symbols import places_of_symbols
from cudnn_compile.dynamo.traced import Boxed, Traced, bytes_of, device_of, owner_of
from cudnn_compile.dynamo.whole_ops import needs_our_kernels
from cudnn_compile.importing.aten.sizes import Sizes

_CROWDING_SHARE = 0.25  # of the GPU's free memory
_REMEMBERED = 1024  # sets of sizes that plans with ranges have served
_MOST_FAILURES = 3  # to give the plans ranges. One size may be a special case, so it is tried again.


class _Ranged(NamedTuple):
    scope: Scope
    settings: Hashable
    run: Boxed


class ByShape:
    """A traced graph as a `Boxed` call. It compiles for sizes, or settings of PyTorch's, that no plan serves yet."""

    def __init__(self, traced: Traced, replays: Replays | None, cause: Cause, forward: "ByShape | None" = None) -> None:
        """A backward pass is given its `forward`, and takes the same ranges."""
        self._boxed_call = True
        self._traced, self._replays, self._forward = traced, replays, forward
        places = places_of_symbols(traced.module.graph)
        self._readers = {symbol: readers[0] for symbol, readers in places.items()}
        self._forecast = Forecast(traced.module.graph, places, cause)
        self._static: dict[Hashable, Boxed] = {}
        self._ranged: list[_Ranged] = []
        self._recent: dict[Hashable, Boxed] = {}
        self._failures = 0
        self._past_the_limit: Boxed | None = None
        self._lock = threading.Lock()
        self._backward: ByShape | None = None
        if forward:
            forward._backward = self

    def __call__(self, arguments: list[Any]) -> Any:
        key = tuple([reader.read(arguments[reader.position]) for reader in self._readers.values()]), _settings()
        return (self._static.get(key) or self._recent.get(key) or self._find(*key))(arguments)

    def _find(self, numbers: tuple[int, ...], settings: Hashable) -> Boxed:
        key, values = (numbers, settings), dict(zip(self._readers, numbers, strict=True))
        with self._lock:
            if key in self._static:
                return self._static[key]
            for each in self._ranged:
                if each.settings == settings and values in each.scope:
                    if len(self._recent) >= _REMEMBERED:
                        self._recent.clear()
                    return self._recent.setdefault(key, each.run)
            count, graph = len(self._static) + len(self._ranged), self._traced.module.graph
            if count >= self._traced.options.max_shapes and not any(map(needs_our_kernels, graph.nodes)):
                if self._past_the_limit is None:
                    reason = f"it has met more sets of sizes than max_shapes, which is {count}"
                    self._past_the_limit = building.leave_whole(self._traced, reason, self._replays)
                return self._past_the_limit
            return self._build(values, settings)

    def _build(self, values: Values, settings: Hashable) -> Boxed:
        started, device = time.perf_counter(), device_of(self._traced.module.graph)
        if device:
            gpu.check_is_not_capturing(device, "compile a graph")
        self._forecast.add(values)
        static = arrange(self._traced, Sizes(values))
        if (run := self._build_ranged(static, settings, started)) is None:
            run = self._static[tuple(values.values()), settings] = building.build_static(static, self._replays, started)
        backward = self._backward
        if backward and backward._readers.keys() <= values.keys() and _crowds_the_gpu(static):
            backward._find(tuple(values[symbol] for symbol in backward._readers), settings)
        return run

    def _build_ranged(self, static: Arranged, settings: Hashable, started: float) -> Boxed | None:
        may_try = self._traced.options.ranges and self._failures < _MOST_FAILURES
        if not may_try or not (groups := self._groups(static.sizes.symbols)):
            return None
        if found := with_ranges(static, self._readers, groups):
            arranged, scope = found
            if not self._forward and not self._forecast.is_worth_a_range(scope.fixed):
                return None
            if run := building.build_ranged(arranged, self._replays, started):
                self._ranged.append(_Ranged(scope, settings, run))
                return run
        self._failures += 1
        return None

    def _groups(self, values: Values) -> list[Group]:
        if self._forward is None:
            return self._forecast.groups()
        for scope, *_ in self._forward._ranged:
            groups = list(filter(None, (group.among(values) for group in scope.groups.values())))
            is_inside = all(group.holds(values) for group in groups)
            if is_inside and all(values.get(symbol, value) == value for symbol, value in scope.fixed.items()):
                return groups
        return []


def _crowds_the_gpu(forward: Arranged) -> bool:
    """Whether what it saves may leave too little memory to tune and verify the backward pass afterwards."""
    results = set(map(owner_of, forward.graph.output_node().all_input_nodes))
    saved = sum(bytes_of(node, forward.sizes) for node in results if node.op != "placeholder")
    device = device_of(forward.graph)
    return device is not None and saved > _CROWDING_SHARE * gpu.free_bytes(device)


def _settings() -> Hashable:
    """Those that a plan follows. Dynamo guards only some of them, and none in a backward pass."""
    precision = torch._C._get_fp32_precision_getter
    return precision("cuda", "matmul"), precision("cuda", "conv"), building.must_be_deterministic()
