"""Which of a traced graph's symbols should vary within one plan, and how far."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from torch.fx import Graph

from cudnn_compile.dynamo import gpu
from cudnn_compile.dynamo.symbols import Reader, Symbol
from cudnn_compile.dynamo.traced import bytes_of, device_of, is_view, owner_of
from cudnn_compile.importing.aten.sizes import Sizes
from cudnn_compile.spec.limits import RANGE_BOUND

Values = Mapping[Symbol, int]
Cause = Literal["changed", "marked", "all"]  # why PyTorch made symbols: a change, `mark_dynamic` or `dynamic=True`

_STATIC_SHAPES = 2  # an epoch's last batch must not cost all the others their static plan
_HEADROOM, _LEAST_GUESS = 16, 256
_LARGEST_BOUND = 2**20  # past this, a bound comes from a type's limit, and says nothing of the sizes to expect
_GUESSED_BYTES = 2**30  # what a guess may cost: each band is verified at its largest sizes
_SHARE_OF_FREE_MEMORY = 0.25


def rounded_up(size: int) -> int:
    return 1 << (size - 1).bit_length()


@dataclass(frozen=True, eq=False)
class Group:
    """Symbols that vary as one parameter, from `least` to `most`. Each is its offset above it; the first has none.

    PyTorch gives the cache of each layer a symbol of its own, and their mask another.
    """

    offsets: Mapping[Symbol, int]
    least: int
    most: int

    @property
    def first(self) -> Symbol:
        return next(iter(self.offsets))

    def at(self, value: int) -> dict[Symbol, int]:
        return {symbol: value + offset for symbol, offset in self.offsets.items()}

    def holds(self, values: Values) -> bool:
        value = values[self.first]
        return self.least <= value <= self.most and self.at(value).items() <= values.items()

    def among(self, symbols: Collection[Symbol]) -> "Group | None":
        """The same ranges, for those of its symbols alone."""
        kept = {symbol: offset for symbol, offset in self.offsets.items() if symbol in symbols}
        shift = next(iter(kept.values()), 0)
        offsets = {symbol: offset - shift for symbol, offset in kept.items()}
        return Group(offsets, self.least + shift, self.most + shift) if kept else None


class Forecast:
    """It hears of each set of values that no plan serves."""

    def __init__(self, graph: Graph, places: Mapping[Symbol, Sequence[Reader]], cause: Cause) -> None:
        self._graph, self._places, self._cause = graph, places, cause
        self._missed: list[Values] = []

    def add(self, values: Values) -> None:
        """They may have come before, under other settings of PyTorch's."""
        self._missed = [*(each for each in self._missed if each != values), values]

    def groups(self) -> list[Group]:
        """The ranges that the next plans should have. There are none while static plans are the better bet."""
        if self._cause == "changed" and len(self._missed) <= _STATIC_SHAPES:
            return []
        now = self._missed[-1]
        highs = {group: group.most for group in self._declared_groups()}
        guessed = [group for group in highs if group.most > _LARGEST_BOUND]
        for group in guessed:
            seen = max(values[group.first] for values in self._missed)
            highs[group] = min(group.most, rounded_up(max(_HEADROOM * seen, _LEAST_GUESS)))
        if highs and (device := device_of(self._graph)):
            highs |= self._within(max(_GUESSED_BYTES, 4 * self._bytes({})), {each: highs[each] for each in guessed})
            highs = self._within(_SHARE_OF_FREE_MEMORY * gpu.free_bytes(device), highs)
        return [replace(group, most=most) for group, most in highs.items() if now[group.first] <= most]

    def _declared_groups(self) -> Iterator[Group]:
        """Symbols are tied if they have always been equal, or have always changed alike."""
        now, tied = self._missed[-1], defaultdict(list)
        for symbol in self._places:
            changes = tuple(values[symbol] - now[symbol] for values in self._missed)
            if now[symbol] > 0 and (any(changes) or self._is_expected_to_change(symbol)):
                tied[changes if any(changes) else now[symbol]].append(symbol)
        for symbols in tied.values():
            symbols.sort(key=now.__getitem__)
            offsets = {symbol: now[symbol] - now[symbols[0]] for symbol in symbols}
            ends = ([end - offset for end in self._declared(symbol)] for symbol, offset in offsets.items())
            lows, highs = zip(*ends, strict=True)
            yield Group(offsets, max(lows), min(highs))

    def is_worth_a_range(self, fixed: Values) -> bool:
        """Not if the symbols that stay `fixed` change at each call too, since each value would get all the bands."""
        earlier = self._missed[:-1]
        return not earlier or any(fixed.items() <= values.items() for values in earlier)

    def _is_expected_to_change(self, symbol: Symbol) -> bool:
        """Kernels gain most from a fixed stride or row, so those vary only once they have changed."""
        placeholders = self._graph.find_nodes(op="placeholder")
        places = (each for each in self._places[symbol] if each.part == "size")
        axes = [(placeholders[each.position].meta["val"], each.axis) for each in places]
        if self._cause != "all" or not all(tensor.is_floating_point() for tensor, _ in axes):
            return bool(axes)
        return bool(axes) and not any(0 < axis == tensor.ndim - 1 for tensor, axis in axes)

    def _declared(self, symbol: Symbol) -> tuple[int, int]:
        """By `mark_dynamic`, or by the guards of the model's own code."""
        bounds = self._places[symbol][0].example.node.shape_env.var_to_range[symbol]
        return int(max(bounds.lower, 1)), int(min(bounds.upper, RANGE_BOUND))

    def _within(self, budget: float, highs: dict[Group, int]) -> dict[Group, int]:
        """Halves whichever is furthest above its present value, until a call takes no more bytes than that."""
        now = {group: self._missed[-1][group.first] for group in highs}
        while any(highs[group] > now[group] for group in highs) and self._bytes(highs) > budget:
            group = max(highs, key=lambda each: highs[each] / now[each])
            highs = highs | {group: max(highs[group] // 2, now[group])}
        return highs

    def _bytes(self, setting: Mapping[Group, int]) -> int:
        """About what a call needs beside its weights: its inputs and outputs, and two of its largest tensors."""
        changed = {symbol: size for group, value in setting.items() for symbol, size in group.at(value).items()}
        sizes, graph = Sizes({**self._missed[-1], **changed}), self._graph
        placeholders = graph.find_nodes(op="placeholder")
        inputs = {placeholders[each.position] for places in self._places.values() for each in places}
        work = [node for node in graph.nodes if node.op == "call_function" and not is_view(node)]
        outputs = set(map(owner_of, graph.output_node().all_input_nodes)).intersection(work)
        largest = max((bytes_of(node, sizes) for node in work), default=0)
        return sum(bytes_of(node, sizes) for node in inputs | outputs) + 2 * largest
