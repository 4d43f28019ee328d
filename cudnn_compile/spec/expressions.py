"""Arithmetic over parameters, with Python's precedence, types and rounding.

An integer takes `+ - * //` and brackets. A real number also takes `/`, `sqrt(...)` and decimal fractions.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from cudnn_compile.codes import Code
from cudnn_compile.sizes import Size, band_of, least, varies
from cudnn_compile.sizes.reals import applied
from cudnn_compile.spec import limits
from cudnn_compile.spec.faults import Refusal, describe

IDENTIFIER = re.compile(r"[^\W\d]\w*")
INT64 = range(-(2**63), 2**63)

Number = int | float
# What the result must be. A `number` is an int if only integer arithmetic made it, and otherwise a float.
Kind = Literal["integer", "real", "number"]

_TOKEN = re.compile(r"//|\*\*|[0-9.]+[eE][-+][0-9]+|[^\W\d]\w*\s*\(|[\w.]+|\S")
_WHOLE = re.compile(r"[0-9]+(_[0-9]+)*|0[xX][0-9a-fA-F]+")
_FRACTION = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_BINARY = ("+", "-", "*", "/", "//")
_NEGATE, _SQRT = "~", "sqrt("  # neither can be the name of a parameter, which `sqrt` alone can
_PRECEDENCE = {"(": 0, "+": 1, "-": 1, "*": 2, "/": 2, "//": 2, _NEGATE: 3, _SQRT: 4}


@dataclass(frozen=True)
class Expression:
    text: str
    postfix: tuple[Number | str, ...]
    kind: Kind

    @property
    def names(self) -> list[str]:
        return [item for item in self.postfix if isinstance(item, str) and item not in _PRECEDENCE]

    def evaluate(self, params: Mapping[str, int]) -> Number:
        """`params` must hold each of `names`."""
        try:
            result = self._compute(params)
            if self.kind == "real" and not band_of(result):  # one that varies is refused with its attribute
                return float(result)
        except ZeroDivisionError:
            raise self._refusal("divides by zero") from None
        except Refusal:
            raise
        except ValueError:
            raise self._refusal("takes the square root of a negative number") from None
        except OverflowError:
            raise self._refusal("does not fit in a DOUBLE") from None
        if isinstance(result, int) and result not in INT64:
            raise self._refusal("does not fit in 64 bits")
        return result

    def _compute(self, params: Mapping[str, int]) -> Number:
        stack: list[Number] = []
        for item in self.postfix:
            if not isinstance(item, str):
                stack.append(item)
            elif item == _NEGATE:
                stack[-1] = applied("*", -1, stack[-1])
            elif item == _SQRT:
                stack[-1] = applied("sqrt", stack[-1])
            elif item in _BINARY:
                right = stack.pop()
                if item == "//":
                    self._check_quotient(stack[-1], right)
                stack[-1] = applied(item, stack[-1], right)
            else:
                stack.append(params[item])
            if isinstance(stack[-1], float) and math.isinf(stack[-1]):
                raise OverflowError
        return stack[0]

    def _check_quotient(self, dividend: Any, divisor: Any) -> None:
        if varies(divisor) and isinstance(dividend, int | Size) and (least(divisor) < 1 or least(dividend) < 0):
            reason = "has a divisor that varies, so that must stay above 0, and its dividend at 0 or more"
            raise Refusal(Code.CANNOT_VARY, f"{describe(self.text)} {reason}")

    def _refusal(self, reason: str) -> Refusal:
        return Refusal(Code.INVALID_EXPRESSION, f"{describe(self.text)} {reason}")


def parse(text: str, kind: Kind = "integer") -> Expression:
    if len(text) > limits.EXPRESSION_LENGTH:
        raise Refusal(Code.LIMIT, f"the expression is over the limit of {limits.EXPRESSION_LENGTH:,} characters")
    try:
        return Expression(text, _postfix(text, takes_reals=kind != "integer"), kind)
    except Refusal as refusal:
        expected = "an integer expression" if kind == "integer" else "a number or an expression"
        raise Refusal(refusal.code, f"{describe(text)} is not {expected}: {refusal.message}", refusal.help) from None


def _postfix(text: str, takes_reals: bool) -> tuple[Number | str, ...]:
    """Dijkstra's shunting yard, which needs no recursion."""
    output: list[Number | str] = []
    waiting: list[str] = []
    wants_operand = True
    for token in _TOKEN.findall(text):
        if wants_operand:
            if token in ("(", "-"):
                waiting.append("(" if token == "(" else _NEGATE)
            elif token.endswith("("):
                _check_function(token.removesuffix("(").strip(), takes_reals)
                waiting += [_SQRT, "("]
            elif token != "+":
                output.append(_operand(token, takes_reals))
                wants_operand = False
        elif token == "/" and not takes_reals:
            raise _malformed("`/` is not an operator", "integer division is `//`")
        elif token in _BINARY or token == ")":
            while waiting and _PRECEDENCE[waiting[-1]] >= _PRECEDENCE.get(token, 1):
                output.append(waiting.pop())
            if token != ")":
                waiting.append(token)
                wants_operand = True
            elif waiting:
                waiting.pop()
            else:
                raise _malformed("`)` closes nothing")
        else:
            operators = "`+`, `-`, `*`, `/`, `//` and `sqrt(...)`" if takes_reals else "`+`, `-`, `*` and `//`"
            raise _malformed(f"{describe(token)} is not an operator", f"the operators are {operators}")
    if wants_operand or "(" in waiting:
        raise _malformed("it ends too soon" if wants_operand else "`(` is never closed")
    return (*output, *reversed(waiting))


def _check_function(name: str, takes_reals: bool) -> None:
    if name != "sqrt":
        raise _malformed(f"{describe(name)} is not a function", "the only function is `sqrt`" if takes_reals else None)
    if not takes_reals:
        raise _malformed("`sqrt` gives a real number")


def _operand(token: str, takes_reals: bool) -> Number | str:
    if IDENTIFIER.fullmatch(token):
        return token
    if _WHOLE.fullmatch(token):
        try:
            return int(token, 0)
        except ValueError:
            raise _malformed("a leading zero is octal to some YAML readers", "drop the zero") from None
    if takes_reals and _FRACTION.fullmatch(token):
        return float(token)
    raise _malformed(f"{describe(token)} is not a {'number' if takes_reals else 'whole number'} or a parameter")


def _malformed(reason: str, help: str | None = None) -> Refusal:
    return Refusal(Code.INVALID_EXPRESSION, reason, help)
