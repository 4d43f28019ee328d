"""Finding a centred sum in the same pass as its centre.

Each thread, and then each slice, sums its part of the row about that part's own centre. The parts are moved to their
common centre as they are added up. No large mean is ever squared, so this is as accurate as two passes.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from cudnn_compile.backends.generated.codegen.centred import Centred, Exponentials, FirstPosition, SquaredDeviations
from cudnn_compile.backends.generated.codegen.tile import Names, ThreadTile
from cudnn_compile.backends.generated.codegen.values import Axes, Sum, Value, apply, in_order


def sums_by_pass(roots: Iterable[Value]) -> list[list[Sum]]:
    """The sums that `roots` need, in lists that each take one pass over the row. A centred sum follows what it uses."""
    passes: dict[int, list[Sum]] = {}
    after: dict[Value, int] = {}
    for value in in_order(roots):
        if isinstance(value, Centred):
            after[value] = after[value.centre]
        else:
            after[value] = max((after[operand] for operand in value.operands), default=0) + isinstance(value, Sum)
        if isinstance(value, Sum):
            counts = [value.count] if isinstance(value, SquaredDeviations) else []
            passes.setdefault(after[value], []).extend([*counts, value])
    return list(passes.values())


def merged(parts: Mapping[Sum, Value], axes: Axes) -> dict[Sum, Sum]:
    """Each sum of a pass, given its value over a part of the row. `axes` number the parts."""
    wholes: dict[Sum, Sum] = {}
    for total, term in parts.items():
        if isinstance(total, Centred):
            centres = parts[total.centre], wholes[total.centre]
            counts = (parts[total.count], wholes[total.count]) if isinstance(total, SquaredDeviations) else ()
            arguments = term, *centres, *counts
            listed = ", ".join(f"{{{number}}}" for number in range(len(arguments)))
            term = apply(total.ctype, f"recentred_{_kind(total)}({listed})", *arguments)
        wholes[total] = Sum(total.ctype, term, axes, total.combiner)
    return wholes


def _kind(total: Centred) -> str:
    """As the functions of merging.cuh are named."""
    return {SquaredDeviations: "squares", Exponentials: "exponentials", FirstPosition: "position"}[type(total)]


class Accumulation(NamedTuple):
    """How a thread adds an element to some sums: by calling `function` on its `state` and on the element's `terms`."""

    function: str
    state: tuple[Value, ...]
    terms: tuple[Value, ...]
    before: str = ""  # these functions are called on the state once, if they are named
    after: str = ""

    def call(self, function: str, names: Names, *terms: str) -> str:
        return f"{function}({', '.join([*(names[value] for value in self.state), *terms])});"


def start_of(state: Value) -> str:
    """What a register of an accumulation holds at first."""
    return f"neutral<{state.combiner}, {state.ctype}>()" if isinstance(state, Sum) else "0"


def accumulate(steps: Sequence[Accumulation], tile: ThreadTile) -> str:
    """Adds the tile's live elements to the states, which it must know."""
    terms = [term for step in steps for term in step.terms]

    def add(names: Names) -> str:
        calls = (step.call(step.function, tile.known, *(names[term] for term in step.terms)) for step in steps)
        return f"if ({tile.live}) {{ {' '.join(calls)} }}"

    return tile.fetch(terms) + tile.each(terms, add)


def accumulations(sums: Sequence[Sum]) -> list[Accumulation]:
    """Their states hold each sum of the pass once. Any other value there is a register of their own."""
    found = []
    for total in (total for total in sums if isinstance(total, Centred)):
        centre = total.centre
        if isinstance(total, SquaredDeviations):
            state = total, centre, total.count, Value(total.ctype)
            found.append(Accumulation("add_square", state, (centre.term,), after="finish_squares"))
        elif isinstance(total, FirstPosition):
            terms = centre.term, total.position
            found.append(Accumulation(f"add_position<{centre.combiner}>", (total, centre), terms))
        else:
            found.append(Accumulation("add_exponential", (total, centre), (centre.term,), before="start_exponentials"))
    taken = {value for each in found for value in each.state}
    return found + [Accumulation(f"combine<{s.combiner}>", (s,), (s.term,)) for s in sums if s not in taken]
