"""Named dimensions as `params`: an imported graph is right at every value that it does not refuse."""

import operator

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from cudnn_compile import GraphError, spec
from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import indexing, layers, reductions, views
from cudnn_compile.importing.builder import Builder
from cudnn_compile.importing.parameters import with_params
from cudnn_compile.importing.sizes import Dimensions, happen_equal, largest, smallest, written
from cudnn_compile.importing.values import constant
from cudnn_compile.spec import expressions
from tests.importing.running import run

OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, smallest, largest, max]
OPERATIONS += [lambda a, b: a if a > b + 2 else b, lambda a, b: 3 if happen_equal(a, b) else a]
formulas = st.recursive(
    st.sampled_from(["a", "b"]) | st.integers(-4, 9),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=7,
)
points = st.fixed_dictionaries({"a": st.integers(1, 12), "b": st.integers(1, 12)})


def computed(formula, values):
    if isinstance(formula, tuple):
        return formula[0](computed(formula[1], values), computed(formula[2], values))
    return values.get(formula, formula)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(formulas, points, st.lists(points, min_size=5, max_size=5))
def test_a_size_has_its_expression_wherever_its_conditions_hold(formula, first, others):
    dimensions = Dimensions(first)
    try:
        expected = [computed(formula, point) for point in (first, *others)]
    except ZeroDivisionError:
        assume(False)
    expression = expressions.parse(str(written(computed(formula, dimensions.sizes()))))
    assert dimensions.allow(first)
    for point, value in zip((first, *others), expected, strict=True):
        least, most = dimensions.narrowed("a", 1, 12)
        assert least <= point["a"] <= most or not dimensions.allow(point)
        assert all(eval(text, {}, point) for text in dimensions.requirements()) == dimensions.allow(point)
        if dimensions.allow(point):
            assert expression.evaluate(point) == value


def translator(function):
    def translate(sizes):
        builder = Builder()
        builder.output("y", function(builder.input("x", (sizes["B"], sizes["T"], 4), DType.FLOAT)))
        return builder.finish()

    return translate


def windowed_attention(x):
    distance = ew.sub(views.iota(x.dim[1:2] * 2, 0), views.iota(x.dim[1:2] * 2, 1))
    return layers.attention(x, x, x, mask=ew.logical_and(ew.ge(distance, 0), ew.lt(distance, 6)))


def pooled(x):
    return layers.pool("max", views.move_axis(x, 1, 2), [3], stride=[2], before=[1], after=[1], ceil_mode=True)


# Each model, the params that it keeps, and the lengths from 1 to 9 that it is refused at.
MODELS = {
    "flatten": (lambda x: views.reshape(x, (-1, 2)), "BT", []),
    "last token": (lambda x: views.select(x, 1, -1), "BT", []),
    "reversed": (lambda x: views.slice_axis(x, 1, None, None, -2), "BT", []),
    "all but the first": (lambda x: views.slice_axis(x, 1, 1), "BT", [1]),
    "the last six": (lambda x: views.slice_axis(x, 1, -6), "BT", [7, 8, 9]),
    "pairs": (lambda x: views.reshape(x, (x.dim[0], -1, 8)), "BT", [1, 3, 5, 7, 9]),
    "mean by its count": (lambda x: ew.div(reductions.reduce("ADD", x, [1]), x.dim[1]), "BT", []),
    "shape": (lambda x: constant(x.dim), "BT", []),
    "positions": (lambda x: indexing.take(constant(np.arange(7.0)), ew.arange(0, x.dim[1]), 0), "BT", [8, 9]),
    "wrapping positions": (lambda x: ew.cast(ew.mul(ew.arange(0, x.dim[1]), 20), DType.INT8), "BT", []),
    "window": (windowed_attention, "BT", []),
    "pooling": (pooled, "BT", []),
    "root of the length": (lambda x: ew.mul(x, x.dim[1] ** -0.5), "B", None),
    "loop": (lambda x: views.concatenate([x for _ in range(x.dim[1])], 2), "B", None),
}


@pytest.mark.parametrize("case", MODELS)
def test_a_graph_is_right_or_refused_at_other_sizes(case):
    function, params, refused = MODELS[case]
    imported = with_params(translator(function), {"B": 1, "T": 4})
    assert (list(imported.document["params"]), imported.fixed) == (list(params), {} if "T" in params else {"T": 4})
    for length in range(1, 10) if "T" in params else [4]:
        sizes = {"B": 1 + length % 3, "T": length}
        given_params = {name: sizes[name] for name in params}
        if length in (refused or ()):
            with pytest.raises(GraphError):
                spec.load(imported.document, given_params)
            continue
        inputs = {"x": np.random.default_rng(length).standard_normal((*sizes.values(), 4))}
        (expected,) = run(translator(function)(sizes), inputs)
        np.testing.assert_allclose(run(imported, inputs, given_params)[0], expected, rtol=1e-6, strict=True)
