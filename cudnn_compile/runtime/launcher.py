"""Launching again and again, on tensors that may lie elsewhere, or have other sizes, at each call."""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import compress, groupby
from typing import Any, NamedTuple

from cudnn_compile.cuda import driver
from cudnn_compile.diagnostics import DeviceError
from cudnn_compile.plan.steps import Executable, Launch
from cudnn_compile.runtime.launches import Prepared, as_graph
from cudnn_compile.runtime.live_sizes import LiveSizes
from cudnn_compile.runtime.loaded import Loaded
from cudnn_compile.runtime.scalars import Scalar
from cudnn_compile.sizes import at, sizes_in

Place = tuple[int | None, int]  # a position among a call's addresses and the bytes past it, or None and an address

_REMEMBERED = 8  # the sets of addresses that a launch stays prepared for: allocators hand out a few blocks in turn
_FIRST_REVIEW, _LONGEST_REVIEW = 4, 1024  # in calls


class CallLayout(NamedTuple):
    """A call gives a number in each slot: the addresses of `tensors`, the workspace's, and then the `parameters`."""

    tensors: Sequence[str]
    parameters: Sequence[str]  # those that vary
    fixed: Mapping[str, int]  # the addresses of any other tensors


class _Followed:
    """One launch, which follows its tensors and its sizes."""

    def __init__(self, launch: Launch, places: Mapping[str, Place], parameter_slots: Mapping[str, int]) -> None:
        self.launch = launch
        self.places = {name: places[name] for name in launch.tensors if name in places}

        def slots_of(value: object) -> set[int]:
            sizes = sizes_in(value) if parameter_slots else ()
            return {parameter_slots[name] for size in sizes for name in size.polynomial.names}

        # It is prepared again when one of `slots` changes, as a window's offset may. It follows `size_slots` by itself.
        self.slots = sorted({slot for slot, _ in self.places.values() if slot is not None} | slots_of(self.places))
        self.size_slots = slots_of(launch)
        self.own_addresses = operator.itemgetter(*self.slots) if self.slots else lambda addresses: ()
        self.remembered: dict[Any, Prepared | None] = {}
        self.prepared: Prepared | None = None  # None if it has nothing to do
        self.position: int | None = None  # among the launcher's calls; None if it has no call of its own
        self.has_moved = False  # since the last review

    @property
    def fits_a_graph(self) -> bool:
        return not self.has_moved and (self.prepared is None or self.prepared.graph_node is not None)


class Launcher:
    """An executable's launches on one stream. It is called with its context current, by one thread at a time.

    Only the launches whose tensors have moved are prepared again. Now and then, consecutive kernels whose tensors and
    sizes have stayed as they were become one CUDA graph, which lasts until one of them changes.
    """

    def __init__(
        self,
        loaded: Loaded,
        executable: Executable,
        call: CallLayout,
        scalars: Mapping[str, Scalar],
        stream: int,
    ) -> None:
        self._loaded, self._scalars, self._stream = loaded, scalars, stream
        workspace, names = executable.workspace, call.tensors
        places: dict[str, Place] = {name: (None, address) for name, address in call.fixed.items()}
        places |= {name: (slot, 0) for slot, name in enumerate(names)}
        places |= {name: (len(names), offset) for name, offset in workspace.offsets.items()}
        places |= {name: (places[base][0], places[base][1] + offset) for name, base, offset in workspace.windows}
        parameter_slots = {name: slot for slot, name in enumerate(call.parameters, len(names) + 1)}
        self._launches = [_Followed(launch, places, parameter_slots) for launch in executable.launches]
        self._users: list[list[_Followed]] = [[] for _ in range(len(names) + 1 + len(parameter_slots))]  # by slot
        for followed in self._launches:
            for slot in followed.slots:
                self._users[slot].append(followed)
        self._parameter_slots, self._sizes = parameter_slots, LiveSizes({}) if parameter_slots else None
        self._sized = {
            slot: [followed for followed in self._launches if slot in followed.size_slots]
            for slot in parameter_slots.values()
        }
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
        resized = self._resize(before, addresses)
        has_own_calls = before is not None and all(
            followed.position is not None for followed in resized if followed.prepared
        )
        for followed in moved:
            followed.prepared, followed.has_moved = self._prepare(followed, addresses), before is not None
            if followed.position is None or followed.prepared is None:
                has_own_calls = False
            else:
                self._calls[followed.position] = followed.prepared.call
        if not has_own_calls:
            changed = moved.union(resized)
            self._graphs = {members: graph for members, graph in self._graphs.items() if changed.isdisjoint(members)}
            self._list_calls()
        self._addresses = addresses

    def _resize(self, before: tuple[int, ...] | None, now: tuple[int, ...]) -> list[_Followed]:
        """Gives the prepared launches the call's sizes. Returns those that this changes."""
        if self._sizes is None:
            return []
        self._sizes.change({name: now[slot] for name, slot in self._parameter_slots.items()})
        resized = [
            each for slot, users in self._sized.items() if before and before[slot] != now[slot] for each in users
        ]
        for followed in resized:
            followed.has_moved = True
        return resized

    def _prepare(self, followed: _Followed, addresses: tuple[int, ...]) -> Prepared | None:
        key, remembered = followed.own_addresses(addresses), followed.remembered
        if key not in remembered:
            if len(remembered) == _REMEMBERED:
                del remembered[next(iter(remembered))]
            places = at(followed.places, self._sizes.setting) if self._sizes else followed.places
            located = {
                name: offset if slot is None else addresses[slot] + offset for name, (slot, offset) in places.items()
            }
            remembered[key] = self._loaded.prepare_launch(
                followed.launch, located, self._scalars, self._stream, self._sizes
            )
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
