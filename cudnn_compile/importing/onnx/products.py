"""Matrix products."""

import string

from cudnn_compile.importing import einsum, layers, views
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing.onnx.calls import Call, as_real, converts
from cudnn_compile.importing.values import Refused, Value


@converts("MatMul")
def matmul(_call: Call, a: Value, b: Value) -> Value:
    return layers.matmul(a, b)


@converts("Gemm")
def gemm(call: Call, a: Value, b: Value, c: Value | None = None) -> Value:
    def scaled(x: Value, factor: float) -> Value:
        return x if factor == 1 else ew.mul(x, factor)

    a, b = (views.move_axis(x, -1, -2) if call[flag] else x for x, flag in ((a, "transA"), (b, "transB")))
    terms = [(layers.matmul(a, b), call["alpha"])]
    if c is not None and call["beta"] != 0:
        terms.append((c, call["beta"]))
    if not a.dtype.is_float and any(factor != 1 for _, factor in terms):
        terms = [(as_real(x), factor) for x, factor in terms]
    product, *bias = (scaled(*term) for term in terms)
    return ew.cast(ew.add(product, *bias) if bias else product, a.dtype)


@converts("Einsum")
def by_equation(call: Call, *operands: Value) -> Value:
    left, arrow, right = call["equation"].replace(" ", "").partition("->")
    terms = left.split(",")
    labelled = [_labels(term, x.rank - len(term.replace("...", ""))) for term, x in zip(terms, operands, strict=True)]
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in string.ascii_letters if left.count(letter) == 1))
    wanted = _labels(right, len({label for labels in labelled for label in labels if label.isdigit()}))
    return einsum.contract(operands, labelled, wanted)


def _labels(term: str, unnamed: int) -> einsum.Labels:
    """The axes of an ellipsis are numbered from the last, as they broadcast."""
    before, ellipsis, after = term.partition("...")
    if not set(before + after) <= set(string.ascii_letters):
        raise Refused(f"{term!r} is not a term of an equation")
    return [*before, *(str(axis) for axis in reversed(range(unnamed if ellipsis else 0))), *after]
