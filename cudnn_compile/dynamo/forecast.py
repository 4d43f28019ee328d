"""Which of a traced graph's symbols should vary within one plan, and how far."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal

from torch.fx import Graph

from cudnn_compile.dynamo import gpu
from cudnn_compile.dynamo.symbols import Reader, Symbol
from cudnn_compile.dynamo.traced import bytes_of, device_of, is_view, owner_of
from cudnn_compile.importing.aten.sizes import Sizes
from cudnn_compile.spec.limits import RANGE_BOUND

Values = Mapping[Symbol, int]
Bounds = dict[Symbol, tuple[int, int]]
Cause = Literal["changed", "marked", "all"]  # why PyTorch made symbols: a change, `mark_dynamic` or `dynamic=True`

_STATIC_SHAPES = 2  # an epoch's last batch must not cost all the others their static plan
_HEADROOM, _LEAST_GUESS = 16, 256
_LARGEST_BOUND = 2**20  # past this, a bound comes from a type's limit, and says nothing of the sizes to expect
_GUESSED_BYTES = 2**30  # what a guess may cost: each band is verified at its largest sizes
_SHARE_OF_FREE_MEMORY = 0.25


def rounded_up(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Forecast:
    """It hears of each set of values that no plan serves."""

    def __init__(self, graph: Graph, places: Mapping[Symbol, Sequence[Reader]], cause: Cause) -> None:
        self._graph, self._places, self._cause = graph, places, cause
        self._missed: list[Values] = []

    def add(self, values: Values) -> None:
        """They may have come before, under other settings of PyTorch's."""
        self._missed = [*(each for each in self._missed if each != values), values]

    def bounds(self) -> Bounds:
        """The ranges that the next plans should have. There are none while static plans are the better bet."""
        if self._cause == "changed" and len(self._missed) <= _STATIC_SHAPES:
            return {}
        now = self._missed[-1]
        varying = [symbol for symbol in self._places if now[symbol] > 0 and self._will_change(symbol)]
        declared = {symbol: self._declared(symbol) for symbol in varying}
        guessed = {symbol for symbol in varying if declared[symbol][1] > _LARGEST_BOUND}
        highs = {symbol: declared[symbol][1] for symbol in varying}
        for symbol in guessed:
            seen = max(values[symbol] for values in self._missed)
            highs[symbol] = min(highs[symbol], rounded_up(max(_HEADROOM * seen, _LEAST_GUESS)))
        if varying and (device := device_of(self._graph)):
            guess = {**now, **{symbol: highs[symbol] for symbol in guessed}}
            guess = self._within(max(_GUESSED_BYTES, 4 * self._bytes(now)), guess, guessed)
            highs |= {symbol: guess[symbol] for symbol in guessed}
            highs = self._within(_SHARE_OF_FREE_MEMORY * gpu.free_bytes(device), {**now, **highs}, varying)
        return {symbol: (declared[symbol][0], highs[symbol]) for symbol in varying if now[symbol] <= highs[symbol]}

    def are_worth_a_range(self, symbols: Collection[Symbol]) -> bool:
        """Not if the others change at each call too, since each of their values would then get all the bands."""
        *earlier, now = self._missed
        others = now.keys() - symbols
        return not earlier or any(all(values[each] == now[each] for each in others) for values in earlier)

    def _has_changed(self, symbol: Symbol) -> bool:
        return len({values[symbol] for values in self._missed}) > 1

    def _will_change(self, symbol: Symbol) -> bool:
        """Kernels gain most from a fixed stride or row, so those vary only once they have changed."""
        if self._has_changed(symbol):
            return True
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

    def _within(self, budget: float, highs: dict[Symbol, int], free: Collection[Symbol]) -> dict[Symbol, int]:
        """Halves whichever is furthest above its present value, until a call takes no more bytes than that."""
        now = self._missed[-1]
        while (above := [each for each in self._places if each in free and highs[each] > now[each]]) and (
            self._bytes(highs) > budget
        ):
            symbol = max(above, key=lambda each: highs[each] / now[each])
            highs = highs | {symbol: max(highs[symbol] // 2, now[symbol])}
        return highs

    def _bytes(self, values: Values) -> int:
        """About what a call needs beside its weights: its inputs and outputs, and two of its largest tensors."""
        sizes, graph = Sizes(values), self._graph
        placeholders = graph.find_nodes(op="placeholder")
        inputs = {placeholders[each.position] for places in self._places.values() for each in places}
        work = [node for node in graph.nodes if node.op == "call_function" and not is_view(node)]
        outputs = set(map(owner_of, graph.output_node().all_input_nodes)).intersection(work)
        largest = max((bytes_of(node, sizes) for node in work), default=0)
        return sum(bytes_of(node, sizes) for node in inputs | outputs) + 2 * largest
