"""Expressions in a tensor's `value` and in attributes that are real numbers."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cudnn_compile import spec
from cudnn_compile.spec import expressions
from cudnn_compile.spec.faults import Refusal
from cudnn_compile.spec.models import TensorModel

from .samples import one_node, pointwise

PARAMS = {"D": 64, "sqrt": 9}
ARITHMETIC = st.recursive(
    st.sampled_from(["0", "3", "17", "0.5", "2.", ".25", "1e-3", "1.5E+2", "D"]),
    lambda inner: (
        st.tuples(inner, st.sampled_from(["+", "-", " * ", "/", " // "]), inner).map("".join)
        | inner.map("({})".format)
        | inner.map("-{}".format)
        | inner.map("sqrt({})".format)
        | inner.map("sqrt ({})".format)
    ),
    max_leaves=8,
)


@settings(max_examples=300)
@given(ARITHMETIC)
def test_an_expression_has_pythons_value_and_type(text):
    try:
        expected = eval(text, {"sqrt": math.sqrt}, {"D": 64})
    except (ZeroDivisionError, ValueError):
        with pytest.raises(Refusal, match=r"divides by zero|negative"):
            expressions.parse(text, "number").evaluate(PARAMS)
    else:
        assert repr(expressions.parse(text, "number").evaluate(PARAMS)) == repr(expected)
        assert repr(expressions.parse(text, "real").evaluate(PARAMS)) == repr(float(expected))


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*"+-*/()~ D019e_.²", "sqrt", "sqrt(", "1e308"]), max_size=10).map("".join))
def test_any_text_gives_a_finite_number_or_a_refusal(text):
    try:
        expression = expressions.parse(text, "real")
        assert math.isfinite(expression.evaluate(dict.fromkeys(expression.names, 2)))
    except Refusal as refusal:
        assert str(refusal.code) == "invalid-expression"


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        *((1, 1), ("0", 0), ("+7", 7), ("0x10", 16), ("2 * D", 128), ("D // 3", 21), ("sqrt + 1", 10)),
        *((1.0, 1.0), ("1.0", 1.0), ("1e3", 1000.0), ("-0", -0.0), ("-inf", -math.inf), ("D / 2", 32.0)),
        *(("sqrt(sqrt)", 3.0), ("1.0 * D", 64.0), ("9007199254740993 + 0 * D", 2**53 + 1)),
    ],
)
def test_a_value_is_an_integer_only_if_it_is_written_as_one(written, expected):
    value = TensorModel.model_validate({"value": written}).value
    if isinstance(value, expressions.Expression):
        value = value.evaluate(PARAMS)
    assert repr(value) == repr(expected)


def attention(scale, **top):
    heads = {port: [1, 2, 8, "D"] for port in "QKV"}
    return one_node("SDPA", heads, {"O": None}, attn_scale_value=scale, top={"params": {"D": 64}, **top})


def test_an_attribute_and_a_value_follow_the_parameters():
    assert spec.load(attention("1 / sqrt(D)")) == spec.load(attention(0.125))
    assert spec.load(attention("1 / sqrt(D)"), {"D": 16}).nodes[0].op.attn_scale_value == 0.25
    assert repr(spec.load(attention("D")).nodes[0].op.attn_scale_value) == "64.0"
    graph = pointwise("MUL", [4], {"value": "1 / N"}, top={"params": {"N": 2}})
    assert spec.load(graph, {"N": 8}).tensors["in_1"].value == 0.125


@pytest.mark.parametrize(
    ("graph", "code", "words"),
    [
        (attention("1 / sqrt(E)"), "unknown-parameter", "`E` is not a parameter"),
        (attention("1 / sqrt(D - 64)"), "invalid-expression", "divides by zero"),
        (attention("sqrt(D - 32)", sweep={"D": [64, 16]}), "invalid-expression", "negative number (at D=16)"),
        (attention("D ** -0.5"), "invalid-expression", "`sqrt(...)`"),
        (attention("1 / log(D)"), "invalid-expression", "`log` is not a function"),
        (attention("1 / (1e308 * D)"), "invalid-expression", "DOUBLE"),
        (attention("-1 / D"), "invalid-value", "above 0"),
        (pointwise("ABS", ["sqrt(16)"]), "invalid-expression", "real number"),
        (pointwise("ABS", ["2 * 1.5"]), "invalid-expression", "whole number"),
        (pointwise("ABS", {"value": "1 / 2", "data_type": "INT32"}), "invalid-constant", "whole numbers"),
        (pointwise("ABS", {"value": "1 / N"}, top={"params": {"N": 0}}), "invalid-expression", "divides by zero"),
    ],
)
def test_a_faulty_expression_gives_one_diagnostic(graph, code, words, check):
    (fault,) = check(graph)
    assert fault.code == code and words in str(fault)


def test_an_attribute_of_minus_zero_is_not_taken_for_its_default():
    pad = {"tag": "PAD", "post_padding": [1], "value": -0.0, "inputs": {"X": "x"}, "outputs": {"Y": "y"}}
    padded = spec.load({"io_data_type": "FLOAT", "tensors": {"x": {"dim": [2]}}, "nodes": [pad], "outputs": ["y"]})
    assert repr(spec.load(spec.to_document(padded)).nodes[0].op.value) == "-0.0"
