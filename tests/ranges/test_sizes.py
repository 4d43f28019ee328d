"""The arithmetic of sizes that vary, against plain integers at every setting of a small band."""

import itertools
import operator
import pickle

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from cudnn_compile import sizes
from cudnn_compile.backends.generated.codegen.index import variable
from cudnn_compile.backends.generated.codegen.sizes import KernelSize
from cudnn_compile.rounding import ceil_div, round_up
from cudnn_compile.sizes import Band, Range, Requirement
from cudnn_compile.sizes.reading import read_setting, readings_of
from cudnn_compile.sizes.samples import corners, edges, odd_setting

BOX = Band((Range("B", 1, 5, 2), Range("T", 1, 19, 4)))
CAPPED = Band(BOX.ranges, measure=("B", "T"), least_measure=3, most_measure=24)
B, T = sizes.parameters_of(BOX).values()
REQUIRED = Band(
    BOX.ranges,
    (Requirement(B.polynomial, "<", T.polynomial), Requirement((B * T + T).polynomial, "<=", (B + 40).polynomial)),
)


def settings_of(band):
    every = itertools.product(*(range(each.low, each.high + 1) for each in band.ranges))
    return [setting for values in every if (setting := dict(zip("BT", values, strict=True))) in band]


def combined(trees):
    by_number = st.tuples(st.sampled_from([operator.floordiv, operator.mod, ceil_div]), trees, st.integers(1, 9))
    by_size = st.tuples(st.sampled_from([operator.floordiv, operator.mod]), st.sampled_from(["T", 12]), st.just("B"))
    return st.tuples(st.sampled_from([operator.add, operator.sub, operator.mul]), trees, trees) | by_number | by_size


TREES = st.recursive(st.sampled_from("BT") | st.integers(0, 9), combined, max_leaves=5)


def value_of(tree, leaves):
    if isinstance(tree, tuple):
        return tree[0](value_of(tree[1], leaves), value_of(tree[2], leaves))
    return leaves.get(tree, tree)


def as_python(source):
    """C's integer arithmetic, for operands that are not negative."""
    return source.replace("/", "//").replace("(i64)", "").replace("(int)", "").replace("(u64)", "")


def functions(setting):
    return {"size0": lambda: setting["B"], "size1": lambda: setting["T"]}


@given(TREES, st.sampled_from([BOX, CAPPED, REQUIRED]))
@settings(max_examples=150)
def test_a_size_has_the_value_of_its_expression_and_stays_within_its_bounds(tree, band):
    size = value_of(tree, sizes.parameters_of(band))
    source = as_python(str(KernelSize.of(size.polynomial, band))) if sizes.varies(size) else str(size)
    for setting in settings_of(band):
        expected = value_of(tree, setting)
        assert sizes.at(size, setting) == expected == eval(source, functions(setting))
        assert sizes.least(size) <= expected <= sizes.most(size)
        assert expected % (sizes.gcd(size) or 1) == 0


@given(TREES, TREES)
def test_what_is_said_to_hold_always_does(first, second):
    a, b = (value_of(tree, {"B": B, "T": T}) for tree in (first, second))
    pairs = [(value_of(first, setting), value_of(second, setting)) for setting in settings_of(BOX)]
    assert a != b or all(left == right for left, right in pairs)
    assert not sizes.is_always_less(a, b) or all(left < right for left, right in pairs)


def test_the_bounds_that_kernels_rely_on_are_tight():
    assert (sizes.least(T % 8), sizes.most(T % 8)) == (0, 7)
    assert (sizes.least(round_up(T, 8) - T), sizes.most(round_up(T, 8) - T)) == (0, 7)
    assert sizes.least(B * T - T) == 0
    assert (sizes.least(B * (20 - T)), sizes.most(B * (20 - T))) == (1, 95)
    assert (B * T * 6 // T, B * T * 6 % (2 * B), (T - 1) // T, ceil_div(T, 32)) == (6 * B, 0, 0, 1)
    batch, length = sizes.parameters_of(CAPPED).values()
    assert (sizes.least(batch * length * 2), sizes.most(batch * length * 2)) == (6, 48)


def test_what_is_required_bounds_a_size_and_its_tiles():
    batch, length = sizes.parameters_of(REQUIRED).values()
    assert (sizes.least(length - batch), sizes.least(ceil_div(length - batch, 4))) == (1, 1)
    assert ceil_div(length - batch, 32) == 1


def test_a_guarded_index_is_within_its_bound_at_sizes_where_its_condition_never_holds():
    guarded = (variable("i", T) - B).clamped(T)
    assert all(sizes.at(guarded.high, setting) >= 0 for setting in settings_of(BOX))


def test_strides_sort_as_they_do_at_large_sizes():
    strides = [8, B * T * 8, 1, T * 8]
    assert sorted(strides) == [1, 8, T * 8, B * T * 8]
    assert sorted(strides, key=operator.neg) == [B * T * 8, T * 8, 8, 1]


@pytest.mark.parametrize("use", [range, float, int, abs, lambda size: size / 2, lambda size: 0.5 * size])
def test_no_number_is_ever_taken_for_a_size(use):
    with pytest.raises(TypeError):
        use(T)


def test_a_size_survives_pickling_and_prints_as_an_expression():
    size = (T + 1) // 2 * B
    assert pickle.loads(pickle.dumps(size)) == size
    assert repr(size) == "((T + 1) // 2) * B"


@given(
    st.sampled_from(["T", "B", "B*T", "4*T", "T+1", "6"]), st.sampled_from(["T", "B", "2*T", "4"]), st.integers(-3, 3)
)
def test_an_index_over_sizes_divides_and_compares_as_integers_do(count, divisor, shift):
    def evaluated(text, leaves):
        return eval(text, dict(leaves))

    leaves = {"B": KernelSize.of(B.polynomial, BOX), "T": KernelSize.of(T.polynomial, BOX)}
    size, by = evaluated(count, leaves), evaluated(divisor, leaves)
    assume(sizes.varies(size, by))
    index = variable("i", size) * 2 + variable("e", 2) + shift
    quotient, remainder = (compile(as_python(str(each)), "", "eval") for each in (index // by, index % by))
    is_unchecked = not index.within(by).tests
    for setting in settings_of(BOX)[::7]:
        for i, e in itertools.product(range(evaluated(count, setting)), range(2)):
            names, value = {"i": i, "e": e, **functions(setting)}, 2 * i + e + shift
            assert (eval(quotient, names), eval(remainder, names)) == divmod(value, evaluated(divisor, setting))
            assert not is_unchecked or 0 <= value < evaluated(divisor, setting)


def test_each_parameter_is_read_from_a_dim_once_those_before_it_are_known():
    readings = readings_of({"halves": (T // 2,), "rows": (2 * B * T + 1, 8), "lengths": (B + 1,)})
    shapes = {"rows": (31, 8), "lengths": (4,)}
    assert read_setting(readings, lambda each: shapes[each.tensor][each.axis]) == {"B": 3, "T": 5}
    assert readings_of({"rows": (B * T,), "halves": (T // 2,)}) == []


def test_a_parameter_is_not_read_from_a_dim_that_may_hide_it():
    readings = readings_of({"batch": (B,), "hidden": (B * T - T + 1,), "shown": (T + B + 1,)})
    assert [each.tensor for each in readings] == ["batch", "shown"]


@pytest.mark.parametrize("band", [BOX, CAPPED, Band(BOX.ranges, (Requirement(B.polynomial, "<=", T.polynomial),))])
def test_the_settings_that_are_checked_lie_in_the_band_and_reach_its_bounds(band):
    inside = settings_of(band)
    for chosen in (corners(band), list(edges(band))):
        assert all(setting in inside for setting in [*chosen, odd_setting(band)])
        assert all(max(each[name] for each in chosen) == max(each[name] for each in inside) for name in "BT")
