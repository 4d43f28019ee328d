"""A program's dynamic sizes: their names, and their values in one translation."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.export import ExportedProgram

from cudnn_compile.diagnostics import UsageError
from cudnn_compile.importing.sizes import comparing_values, fixed, largest, smallest, whole
from cudnn_compile.importing.values import Refused
from cudnn_compile.spec.limits import RANGE_BOUND

# SymPy's and PyTorch's functions of integers, by the names of their classes.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Max": largest,
    "Min": smallest,
    "Pow": lambda *operands: math.prod(operands[:1] * fixed(operands[1])),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
}
_guards: WeakKeyDictionary[ExportedProgram, Any] = WeakKeyDictionary()


@dataclass(frozen=True)
class Sizes:
    """A value for each of PyTorch's symbols."""

    symbols: Mapping[Any, int] = field(default_factory=dict)

    def one(self, size: int | torch.SymInt) -> int:
        if isinstance(size, int):
            return size
        if not size.node.expr.free_symbols <= self.symbols.keys():
            raise Refused("a size depends on a tensor's values")
        return self._evaluate(size.node.expr)

    def _evaluate(self, expression: Any) -> int:
        """In Python's arithmetic, through which a Size keeps its own expression."""
        if expression.is_Symbol:
            return self.symbols[expression]
        function = _FUNCTIONS.get(type(expression).__name__)
        if function and all(operand.is_integer for operand in expression.args):
            return whole(function(*map(self._evaluate, expression.args)))
        return int(expression.subs({symbol: fixed(self.symbols[symbol]) for symbol in expression.free_symbols}))

    def of(self, sizes: Iterable[int | torch.SymInt]) -> tuple[int, ...]:
        return tuple(map(self.one, sizes))

    def knowing(self, traced: Iterable[int | torch.SymInt], values: Iterable[int]) -> "Sizes":
        """With the symbols that PyTorch takes to depend on data, but that the translation has found from constants."""
        pairs = zip(traced, values, strict=False)  # if the ranks differ, the result is refused
        found = {size.node.expr: value for size, value in pairs if isinstance(size, torch.SymInt)}
        new = {symbol: value for symbol, value in found.items() if symbol.is_Symbol and symbol not in self.symbols}
        return Sizes({**self.symbols, **new}) if new else self


def named_sizes(program: ExportedProgram) -> dict[str, int | None]:
    """Each dynamic size, with its value in the example that the program was exported with."""
    return dict(_symbols(program).values())


def declared_bounds(program: ExportedProgram) -> dict[str, tuple[int, int]]:
    """The least and the most of each dynamic size that has a most."""
    ranges = {name: program.range_constraints.get(symbol) for symbol, (name, _) in _symbols(program).items()}
    bounded = {name: each for name, each in ranges.items() if each is not None and each.upper < RANGE_BOUND - 1}
    return {name: (_least(each), int(each.upper)) for name, each in bounded.items()}


def _least(bounds: Any) -> int:
    """PyTorch traces as if no size were 1, but lets a program whose lower bound is 2 run at 1."""
    return int(bounds.lower) if bounds.lower > 2 else 1


def bind(program: ExportedProgram, given: Mapping[str, int]) -> Sizes:
    """The program's sizes: those given, and else the example's. It must have been exported for them."""
    values = {}
    for symbol, (name, example) in _symbols(program).items():
        value = given.get(name, example)
        if value is None:
            raise UsageError(f"the size {name} has no value: give one with --set {name}=N")
        bounds = program.range_constraints.get(symbol)
        is_low = bounds is not None and _least(bounds) > 1 and value < _least(bounds)
        if is_low or (bounds is not None and bounds.upper.is_Integer and value > int(bounds.upper)):
            upper = f"to {bounds.upper}" if bounds.upper.is_Integer else "up"
            raise UsageError(f"{name} is {value}, but the program was exported for sizes from {bounds.lower} {upper}")
        values[symbol] = value
    sizes = Sizes(values)
    if values:
        _check_guards(program, sizes)
    return sizes


def _inputs(program: ExportedProgram) -> Iterator[tuple[str, Any]]:
    """The name and the traced example of each of the user's inputs."""
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if spec.kind.name == "USER_INPUT":
            yield node.name, node.meta.get("val")


def _symbols(program: ExportedProgram) -> dict[Any, tuple[str, int | None]]:
    """Each symbol's name and example. A program does not keep the names of its Dims, so they come from its inputs."""
    places = []
    for name, example in _inputs(program):
        if isinstance(example, torch.Tensor):
            places += [(f"{name}_{axis}", size) for axis, size in enumerate(example.shape)]
        else:
            places.append((name, example))
    dynamic = [(name, size.node) for name, size in places if isinstance(size, torch.SymInt)]
    symbols: dict[Any, tuple[str, int | None]] = {}
    for name, size in dynamic:
        if size.expr.is_Symbol:
            symbols.setdefault(size.expr, (name, None if size.hint is None else int(size.hint)))
    for name, size in dynamic:
        for symbol in size.expr.free_symbols - symbols.keys():  # It is seen only in a size such as 2 * n + 1.
            offset, factor = size.expr.subs(symbol, 0), size.expr.coeff(symbol)
            solvable = size.hint is not None and offset.is_Integer and factor.is_Integer and factor != 0
            symbols[symbol] = (f"{name}_root", int((size.hint - offset) // factor) if solvable else None)
    return symbols


@dataclass(frozen=True)
class _Packed:
    """What a guard may ask of an input."""

    shape: tuple[int, ...]

    def size(self) -> tuple[int, ...]:
        return self.shape

    def stride(self) -> tuple[int, ...]:
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    def storage_offset(self) -> int:
        return 0


def _check_guards(program: ExportedProgram, sizes: Sizes) -> None:
    """Runs PyTorch's check of what tracing assumed about the sizes, such as that one is even."""
    if program not in _guards:
        _guards[program] = getattr(program.module(), "_guards_fn", None)
    if (guards := _guards[program]) is None:
        return

    def stand_in(example: Any) -> Any:
        if isinstance(example, torch.Tensor):
            return _Packed(sizes.of(example.shape))
        return sizes.one(example) if isinstance(example, torch.SymInt) else example

    try:
        with comparing_values(list(sizes.symbols.values())):
            guards(*(stand_in(example) for _, example in _inputs(program)))
    except AssertionError as error:
        raise UsageError(f"the program was not exported for these sizes: {error}") from None
