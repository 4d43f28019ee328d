"""Finds attention, norms and the like where a model spells them out, and makes each one node.

A rule takes a value and returns an equal one, or None. Equal means up to rounding: the one node keeps FLOAT where the
model may have rounded between its steps. A rule leaves a pattern alone if anything else reads a tensor inside it, as a
backward pass does, since that work would then be done twice.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import views
from cudnn_compile.importing.recognizing import activations, attention, norms, rotary
from cudnn_compile.importing.recognizing.masks import Masks
from cudnn_compile.importing.recognizing.matching import Readers
from cudnn_compile.importing.recognizing.merging import merge_equal_values
from cudnn_compile.importing.values import Refused, Value, label, upstream

Rule = Callable[[Value, Readers], Value | None]


def recognize(outputs: Mapping[str, Value]) -> None:
    """Rewrites, in place, the values that the outputs are computed from."""
    results, masks = list(outputs.values()), Masks()
    merge_equal_values(results)
    _rewrite(results, [activations.softmax, activations.activation, norms.norm, rotary.rotation])
    _rewrite(results, [lambda value, readers: attention.spelled_out(value, readers, masks)])
    for value in upstream(results):
        if value.kind in ("SDPA", "SDPA_BWD"):
            with suppress(Refused):  # the mask stays as it is
                attention.simplify(value, masks)
    merge_equal_values(results)


def _rewrite(results: Sequence[Value], rules: Sequence[Rule]) -> None:
    """Goes from the outputs to the inputs, so that the largest pattern is found first."""
    readers = Counter(results)
    for source in {value.source for value in upstream(results)}:
        readers.update(set(source.inputs.values()) if source else ())
    waiting, seen = list(results), set()
    while waiting:
        value = waiting.pop()
        if value not in seen and value.source:
            seen.add(value)
            if value.dtype.is_float and not value.dtype.is_fp8:
                _apply(rules, value, readers)
            waiting += value.operands


def _apply(rules: Sequence[Rule], value: Value, readers: Readers) -> None:
    for rule in rules:
        with suppress(Refused):  # the node does not take these operands
            if (found := rule(value, readers)) is not None:
                found = ew.cast(views.expand(found, value.dim), value.dtype)
                if found.dim == value.dim:
                    label(found, value.name, value.module)
                    value.source, value.port = found.source, found.port
                    return
