"""Launching again and again, on tensors that may lie elsewhere at each call."""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import compress, groupby
from typing import Any

from cudnn_compile.cuda import driver
from cudnn_compile.diagnostics import DeviceError
from cudnn_compile.plan.steps import Launch
from cudnn_compile.runtime.launches import Prepared, as_graph
from cudnn_compile.runtime.loaded import Loaded
from cudnn_compile.runtime.scalars import Scalar

Place = tuple[int | None, int]  # a position among a call's addresses and the bytes past it, or None and an address

_REMEMBERED = 8  # the sets of addresses that a launch stays prepared for: allocators hand out a few blocks in turn
_FIRST_REVIEW, _LONGEST_REVIEW = 4, 1024  # in calls


class _Followed:
    """One launch, which follows its tensors."""

    def __init__(self, launch: Launch, places: Mapping[str, Place]) -> None:
        self.launch = launch
        self.places = {name: places[name] for name in launch.tensors if name in places}
        self.slots = sorted({slot for slot, _ in self.places.values() if slot is not None})
        self.own_addresses = operator.itemgetter(*self.slots) if self.slots else lambda addresses: ()
        self.remembered: dict[Any, Prepared | None] = {}
        self.prepared: Prepared | None = None  # None for a copy onto itself
        self.position: int | None = None  # among the launcher's calls; None if it has no call of its own
        self.has_moved = False  # since the last review

    @property
    def fits_a_graph(self) -> bool:
        return not self.has_moved and (self.prepared is None or self.prepared.graph_node is not None)


class Launcher:
    """An executable's launches on one stream. It is called with its context current, by one thread at a time.

    Only the launches whose tensors have moved are prepared again. Now and then, consecutive kernels whose tensors have
    stayed in place become one CUDA graph, which lasts until one of them moves.
    """

    def __init__(
        self,
        loaded: Loaded,
        names: Sequence[str],
        fixed: Mapping[str, int],
        scalars: Mapping[str, Scalar],
        stream: int,
    ) -> None:
        """A call gives the addresses of `names`, and then the workspace's. `fixed` has those of any other tensors."""
        self._loaded, self._scalars, self._stream = loaded, scalars, stream
        workspace = loaded.executable.workspace
        places: dict[str, Place] = {name: (None, address) for name, address in fixed.items()}
        places |= {name: (slot, 0) for slot, name in enumerate(names)}
        places |= {name: (len(names), offset) for name, offset in workspace.offsets.items()}
        places |= {name: (places[base][0], places[base][1] + offset) for name, base, offset in workspace.windows}
        self._launches = [_Followed(launch, places) for launch in loaded.executable.launches]
        self._users: list[list[_Followed]] = [[] for _ in range(len(names) + 1)]  # by slot
        for followed in self._launches:
            for slot in followed.slots:
                self._users[slot].append(followed)
        self._addresses: tuple[int, ...] | None = None  # None until every launch is prepared for the same call
        self._graphs: dict[tuple[_Followed, ...], Prepared] = {}
        self._calls: list[Callable[[], Any]] = []
        self._review_period = self._calls_to_review = _FIRST_REVIEW

    def __call__(self, addresses: tuple[int, ...]) -> None:
        if addresses != self._addresses:
            self._move(addresses)
        self._calls_to_review -= 1
        if not self._calls_to_review:
            self._review()
        for call in self._calls:
            status = call()
            if status and status[0]:
                driver.check(status)

    def _move(self, addresses: tuple[int, ...]) -> None:
        before, self._addresses = self._addresses, None
        if before is None:
            moved = set(self._launches)
        else:
            moved = set().union(*compress(self._users, map(operator.ne, addresses, before)))
        has_own_calls = before is not None
        for followed in moved:
            followed.prepared, followed.has_moved = self._prepare(followed, addresses), before is not None
            if followed.position is None or followed.prepared is None:
                has_own_calls = False
            else:
                self._calls[followed.position] = followed.prepared.call
        if not has_own_calls:
            self._graphs = {members: graph for members, graph in self._graphs.items() if moved.isdisjoint(members)}
            self._list_calls()
        self._addresses = addresses

    def _prepare(self, followed: _Followed, addresses: tuple[int, ...]) -> Prepared | None:
        key, remembered = followed.own_addresses(addresses), followed.remembered
        if key not in remembered:
            if len(remembered) == _REMEMBERED:
                del remembered[next(iter(remembered))]
            located = {
                name: offset if slot is None else addresses[slot] + offset
                for name, (slot, offset) in followed.places.items()
            }
            remembered[key] = self._loaded.prepare_launch(followed.launch, located, self._scalars, self._stream)
        return remembered[key]

    def _review(self) -> None:
        self._review_period = self._calls_to_review = min(2 * self._review_period, _LONGEST_REVIEW)
        if self._scalars:  # a graph would freeze them
            return
        runs = [tuple(run) for fits, run in groupby(self._launches, operator.attrgetter("fits_a_graph")) if fits]
        earlier, self._graphs = self._graphs, {}
        for run in runs:
            kernels = [followed.prepared for followed in run if followed.prepared]
            if len(kernels) > 1:
                with suppress(DeviceError):  # direct launches do the same work
                    self._graphs[run] = earlier.get(run) or as_graph(kernels, self._loaded.context, self._stream)
        for followed in self._launches:
            followed.has_moved = False
        self._list_calls()

    def _list_calls(self) -> None:
        starts = {members[0]: graph for members, graph in self._graphs.items()}
        in_graphs = set().union(*self._graphs)
        self._calls = []
        for followed in self._launches:
            followed.position = None
            if followed in starts:
                self._calls.append(starts[followed].call)
            elif followed.prepared and followed not in in_graphs:
                followed.position = len(self._calls)
                self._calls.append(followed.prepared.call)
