"""What a translator keeps while it walks a model: inputs, weights, outputs, and the operators that it refused."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from cudnn_compile.diagnostics import UnsupportedError
from cudnn_compile.dtypes import DType
from cudnn_compile.importing.document import write_document
from cudnn_compile.importing.naming import short_names
from cudnn_compile.importing.recognizing import recognize
from cudnn_compile.importing.sizes import Dimensions, present, varies, whole
from cudnn_compile.importing.values import Refused, Value, constant, dtype_of, label, upstream
from cudnn_compile.ir import Shape
from cudnn_compile.reference.conversion import Array

_PLACES_SHOWN = 3


@dataclass(frozen=True)
class Imported:
    """A model as a graph and its weights.

    `inputs` and `outputs` have the model's own order and shapes: a tensor of rank 0 is `[1]` in the graph.
    The graph leaves out an input that nothing reads. `fixed` has the named dimensions that could not become `params`,
    and `not_ranged` the reason for each bounded one that could not go under `ranges`.
    """

    document: dict[str, Any]
    weights: dict[str, Array]
    inputs: dict[str, Shape]
    outputs: dict[str, Shape]
    fixed: dict[str, int] = field(default_factory=dict)
    not_ranged: dict[str, str] = field(default_factory=dict)
    dimensions: Dimensions | None = field(default=None, repr=False)  # what was assumed of the params
    places: dict[str, str] = field(default_factory=dict, repr=False)  # the model's name for each output's operator


class Builder:
    def __init__(self) -> None:
        self._inputs: dict[str, Value] = {}
        self._outputs: dict[str, Value] = {}
        self._states: dict[str, Array] = {}
        self._aliases: dict[str, str] = {}
        self._refusals: dict[tuple[str, str], dict[str, None]] = {}  # the places, by operator and reason

    def input(self, name: str, dim: Iterable[int], dtype: DType) -> Value:
        sizes = tuple(map(whole, dim))
        value = Value(sizes, dtype, "inputs", name=name, varies=varies(sizes))
        if value.size == 0:
            raise Refused(f"the input `{name}` has no elements")
        self._inputs[name] = value
        return value

    def weight(self, name: str, array: Array) -> Value:
        """Work on a weight is never folded, so that the graph takes other checkpoints too."""
        if array.size == 0:
            return constant(array)
        return Value(array.shape, dtype_of(array.dtype), "weights", data=array, name=name)

    def state(self, name: str, array: Array) -> Value:
        """An input that the model updates. Its first value is saved with the weights."""
        self._states[name] = array
        return self.input(name, array.shape, dtype_of(array.dtype))

    def unknown(self, dim: Iterable[int], dtype: DType) -> Value:
        """Stands for the result of a refused operator, so that those after it are still tried."""
        return Value(tuple(map(whole, dim)), dtype, "inputs", name="unknown")

    def output(self, name: str, value: Value, alias: str | None = None) -> None:
        """`alias` names the input that this is the new value of."""
        with self.operator("output", name):
            if value.size == 0:
                raise Refused("it has no elements")
            if name in self._outputs:
                raise Refused("another output has its name")
            self._outputs[name] = value
            if alias is not None:
                self._aliases[name] = alias

    def label(self, value: Value, name: str, is_own: bool = False) -> None:
        """`name` is `MODULE.OPERATOR`, which is shortened, or else the tensor's own name."""
        label(value, name, None if is_own else name.rpartition(".")[0])

    @contextmanager
    def operator(self, name: str, place: str) -> Iterator[None]:
        """Records a refusal inside the block, which it ends."""
        try:
            yield
        except Refused as refusal:
            self._refusals.setdefault((name, str(refusal)), {})[place] = None  # a loop meets one place many times

    def finish(self, allow_tf32: bool = False) -> Imported:
        """Raises one UnsupportedError with every refusal."""
        if self._refusals:
            raise UnsupportedError("\n".join(["the model cannot be imported:", *self._refusal_lines()]))
        if not self._outputs:
            raise UnsupportedError("the model has no outputs")
        recognize(self._outputs)
        for value, name in short_names(upstream(self._outputs.values())).items():
            value.name = name
        document, weights, names = write_document(self._inputs.values(), self._outputs, allow_tf32)
        tensors = document["tensors"]
        for name, alias in self._aliases.items():
            if alias in tensors:  # else the model overwrites it without reading it
                tensors.setdefault(names[name], {})["alias"] = alias
        weights |= {name: array.reshape(array.shape or 1) for name, array in self._states.items() if name in tensors}
        inputs = {name: present(value.dim) for name, value in self._inputs.items()}
        outputs = {names[name]: present(value.dim) for name, value in self._outputs.items()}
        places = {names[name]: value.name for name, value in self._outputs.items() if value.source and value.name}
        return Imported(document, weights, inputs, outputs, places=places)

    def _refusal_lines(self) -> Iterator[str]:
        for (name, reason), places in self._refusals.items():
            yield f"  {name}: {reason}"
            yield from (f"    at {place}" for place in list(places)[:_PLACES_SHOWN])
            if len(places) > _PLACES_SHOWN:
                yield f"    and at {len(places) - _PLACES_SHOWN} more"
