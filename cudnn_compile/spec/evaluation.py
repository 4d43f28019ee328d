"""Puts numbers in place of an entry's expressions."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from cudnn_compile.codes import Code
from cudnn_compile.spec.declarations import Entry
from cudnn_compile.spec.expressions import Expression
from cudnn_compile.spec.faults import Faults, Refusal, Where, describe, did_you_mean

E = TypeVar("E", bound=Entry)


def evaluated(entry: E, params: Mapping[str, int], faults: Faults, subject: str | None = None) -> E:
    """A copy of `entry` with no expressions, which the caller may change. `subject` renames it in messages."""
    entry = replace(entry, values=dict(entry.values), subject=subject or entry.subject)
    for where, expression in list(entry.expressions()):
        key = str(where[len(entry.where)])
        try:
            value = expression.evaluate(params)
        except (Refusal, KeyError) as error:
            if isinstance(error, Refusal):  # an unknown parameter is reported once, by `report_unknown_parameter`
                faults.add(error.code, where, f"{entry.subject}, `{key}`: {error.message}")
            entry.values.pop(key, None)
            entry.doubted |= {key}
            continue
        if key in entry.values:
            entry.values[key] = _substituted(entry.values[key], expression, value)
    return entry


def _substituted(old: Any, expression: Expression, value: int | float) -> Any:
    if type(old) is tuple:
        return tuple(_substituted(item, expression, value) for item in old)
    return value if old is expression else old


def report_unknown_parameter(name: str, where: Where, subject: str, known: Collection[str], faults: Faults) -> None:
    help = did_you_mean(faults.nearest(name, known), f"add `{name}` and its default under `params`")
    faults.add(Code.UNKNOWN_PARAMETER, where, f"{subject}: {describe(name)} is not a parameter", help)
