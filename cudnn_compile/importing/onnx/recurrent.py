"""RNN, GRU and LSTM, written out step by step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import layers, views
from cudnn_compile.importing.onnx.calls import Call, converts
from cudnn_compile.importing.onnx.control import check_steps, stacked
from cudnn_compile.importing.sizes import fixed
from cudnn_compile.importing.values import Refused, Value

_ACTIVATIONS = {"sigmoid": "SIGMOID_FWD", "tanh": "TANH_FWD", "relu": "RELU_FWD"}


@dataclass(frozen=True)
class Direction:
    """What the steps of one direction share."""

    call: Call
    recurrence: Value
    bias: Value | None  # of the recurrence
    peepholes: Value | None
    modes: Sequence[str]

    def activated(self, which: int, x: Value) -> Value:
        limit = self.call["clip"]
        return ew.pointwise(self.modes[which], ew.clip(x, -limit, limit) if limit else x)

    def fed_back(self, hidden: Value, first: int, count: int) -> list[Value]:
        """The hidden state's share of so many gates."""
        size = hidden.dim[-1]
        rows = partial(views.slice_axis, axis=0, start=first * size, stop=(first + count) * size)
        return views.split(
            layers.linear(hidden, rows(self.recurrence), self.bias and rows(self.bias)), -1, [size] * count
        )


Cell = Callable[[Direction, list[Value], list[Value]], list[Value]]  # from the input's gates and a state to the next


def _plain_cell(direction: Direction, gates: list[Value], state: list[Value]) -> list[Value]:
    return [direction.activated(0, ew.add(gates[0], *direction.fed_back(state[0], 0, 1)))]


def _gru_cell(direction: Direction, gates: list[Value], state: list[Value]) -> list[Value]:
    (hidden,) = state
    update, reset = (direction.activated(0, total) for total in map(ew.add, gates, direction.fed_back(hidden, 0, 2)))
    if direction.call["linear_before_reset"]:
        remembered = ew.mul(reset, *direction.fed_back(hidden, 2, 1))
    else:
        (remembered,) = direction.fed_back(ew.mul(reset, hidden), 2, 1)
    new = direction.activated(1, ew.add(gates[2], remembered))
    return [ew.add(ew.mul(ew.sub(1, update), new), ew.mul(update, hidden))]


def _lstm_cell(direction: Direction, gates: list[Value], state: list[Value]) -> list[Value]:
    hidden, memory = state
    totals = list(map(ew.add, gates, direction.fed_back(hidden, 0, 4)))  # input, output, forget, candidate
    peepholes = direction.peepholes and views.split(direction.peepholes, 0, [hidden.dim[-1]] * 3)

    def gate(which: int, seen: Value) -> Value:
        return direction.activated(
            0, ew.add(totals[which], ew.mul(peepholes[which], seen)) if peepholes else totals[which]
        )

    admitted = gate(0, memory)
    kept = ew.sub(1, admitted) if direction.call["input_forget"] else gate(2, memory)
    memory = ew.add(ew.mul(kept, memory), ew.mul(admitted, direction.activated(1, totals[3])))
    return [ew.mul(gate(1, memory), ew.pointwise(direction.modes[2], memory)), memory]


def _recurrent(
    cell: Cell,
    activations: list[str],
    call: Call,
    x: Value,
    weights: Value,
    recurrence: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    memory: Value | None = None,
    peepholes: Value | None = None,
) -> list[Value]:
    initial = [hidden, memory] if cell is _lstm_cell else [hidden]
    if call["layout"]:  # the batch comes first
        x, initial = views.move_axis(x, 0, 1), [each and views.move_axis(each, 0, 1) for each in initial]
    steps, size = fixed(x.dim[0]), recurrence.dim[-1]
    check_steps(steps)
    orders = call.choice("direction", {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]})
    names = [name.lower() for name in call["activations"] or activations * len(orders)]
    if not set(names) <= _ACTIVATIONS.keys():
        raise Refused("of the activations, only Sigmoid, Tanh and Relu are supported")
    sequences, finals = [], []
    for index, order in enumerate(orders):
        own = partial(views.select, axis=0, index=index)
        input_bias, bias = views.split(own(biases), 0, [weights.dim[1]] * 2) if biases else (None, None)
        modes = [_ACTIVATIONS[name] for name in names[index * len(activations) :]]
        direction = Direction(call, own(recurrence), bias, peepholes and own(peepholes), modes)
        projected = layers.linear(x, own(weights), input_bias)
        state = [own(each) if each else ew.full((x.dim[1], size), 0, x.dtype) for each in initial]
        outputs = {}
        for step in range(steps)[::order]:
            gates = views.split(views.select(projected, 0, step), -1, [size] * (weights.dim[1] // size))
            is_used = True if lengths is None else ew.gt(views.unsqueeze(ew.cast(lengths, DType.INT64), [1]), step)
            after = cell(direction, gates, state)
            state, outputs[step] = list(map(partial(ew.where, is_used), after, state)), ew.where(is_used, after[0], 0)
        sequences.append(stacked([outputs[step] for step in range(steps)], 0))
        finals.append(state)
    y, ends = stacked(sequences, 1), [stacked(list(parts), 0) for parts in zip(*finals, strict=True)]
    return [views.move_axis(y, 2, 0), *(views.move_axis(each, 0, 1) for each in ends)] if call["layout"] else [y, *ends]


@converts("RNN")
def plain(call: Call, x: Value, weights: Value, recurrence: Value, *optional: Value | None) -> list[Value]:
    return _recurrent(_plain_cell, ["tanh"], call, x, weights, recurrence, *optional)


@converts("GRU")
def gru(call: Call, x: Value, weights: Value, recurrence: Value, *optional: Value | None) -> list[Value]:
    return _recurrent(_gru_cell, ["sigmoid", "tanh"], call, x, weights, recurrence, *optional)


@converts("LSTM")
def lstm(call: Call, x: Value, weights: Value, recurrence: Value, *optional: Value | None) -> list[Value]:
    return _recurrent(_lstm_cell, ["sigmoid", "tanh", "tanh"], call, x, weights, recurrence, *optional)
