"""A graph's `requires`: comparisons that its parameters must satisfy."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, cast

from cudnn_compile.codes import Code
from cudnn_compile.sizes.bands import RELATIONS
from cudnn_compile.spec import expressions
from cudnn_compile.spec.faults import Faults, Refusal, describe


@dataclass(frozen=True)
class Requirement:
    text: str
    left: expressions.Expression
    relation: str
    right: expressions.Expression

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.left.names, *self.right.names]))

    def sides(self, params: Mapping[str, int]) -> tuple[int, int]:
        return cast(int, self.left.evaluate(params)), cast(int, self.right.evaluate(params))


def read_requirement(value: Any) -> Requirement:
    parts = re.split(f"({'|'.join(RELATIONS)})", value) if isinstance(value, str) else []
    if len(parts) != 3:
        help = f"compare two integer expressions with one of {' '.join(RELATIONS)}"
        raise Refusal(Code.INVALID_EXPRESSION, f"{describe(value)} is not one comparison", help)
    left, relation, right = (part.strip() for part in parts)
    return Requirement(value, expressions.parse(left), relation, expressions.parse(right))


def check_requirements(requirements: Iterable[Requirement], params: Mapping[str, int], faults: Faults) -> None:
    for index, each in enumerate(requirements):
        if not all(name in params for name in each.names):
            continue  # an unknown parameter is reported once, when the file is read
        try:
            if not RELATIONS[each.relation](*each.sides(params)):
                values = "".join(f", but {name} is {params[name]}" for name in each.names[:1])
                others = "".join(f" and {name} is {params[name]}" for name in each.names[1:])
                message = f"the graph requires {describe(each.text)}{values}{others}"
                faults.add(Code.UNMET_REQUIREMENT, ("requires", index), message)
        except Refusal as refusal:
            faults.add(refusal.code, ("requires", index), f"`requires`: {refusal.message}")
