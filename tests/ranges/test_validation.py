"""What `validate` says of a graph with ranges, and how such a graph is cut into bands."""

import itertools
from dataclasses import replace

import pytest

from cudnn_compile import GraphError, UsageError, spec
from cudnn_compile.ops.shapes import packed_like
from cudnn_compile.passes.bands import bands_of
from tests.lowering.graphs import pointwise
from tests.random_graphs import FAMILIES, random_graph
from tests.random_graphs.ranges import settings_to_try, with_ranges
from tests.ranges.graphs import node, ranged

T = {"T": (1, 8, 64)}
RELU = pointwise("RELU_FWD", ["x"])


def relu(ranges=T, dim=("T", 4), **keys):
    return {**ranged(ranges, {"x": list(dim)}, RELU), **keys}


def with_tensor(entry):
    return ranged(T, {"x": ["T"], "other": entry}, pointwise("MUL", ["x", "other"]))


def convolution(w):
    conv = node("CONV_FPROP", {"X": "x", "W": "w"})
    return ranged(T, {"x": {"dim": [2, 1, 3, 4], "layout": "channels_last"}, "w": w}, conv)


def repeated():
    block = {"inputs": ["x"], "outputs": ["y"], "nodes": [RELU]}
    copies = {"block": "layer", "repeat": "T", "carry": {"y": "x"}, "inputs": {"x": "x"}, "outputs": {"y": "y"}}
    return ranged(T, {"x": ["T"]}, copies, blocks={"layer": block})


FAULTY = {
    "unknown": (relu(ranges=T) | {"ranges": {"N": [1, 2]}}, "unknown-parameter", "`N` is not a parameter"),
    "one bound": (relu() | {"ranges": {"T": 64}}, "invalid-value", "expected `[least, most]`"),
    "named bound": (relu() | {"ranges": {"T": [1, "CACHE"]}}, "invalid-value", "a comparison under `requires`"),
    "backwards": (relu({"T": (9, 8, 2)}), "invalid-value", "needs 0 <= least <= most"),
    "default outside": (relu({"T": (1, 80, 64)}), "invalid-value", "leaves out its value under `params`, 80"),
    "huge": (relu({"T": (1, 8, 2**31)}), "limit", "over the limit"),
    "too many": (relu(dict.fromkeys("TABCDEF", (1, 1, 2))), "limit", "7 ranges are over the limit of 6"),
    "too many terms": (
        relu(dict.fromkeys("ABCDEF", (1, 1, 2)), [*"ABCDEF", " * ".join(["(A + B + C + D + E + F)"] * 14)]),
        "limit",
        "over the limit of 2,048 terms",
    ),
    "swept too": (relu(sweep={"T": [1, 2]}), "conflicting-keys", "under both `ranges` and `sweep`"),
    "empty at its least": (relu({"T": (0, 8, 64)}), "invalid-value", "(at T=0)"),
    "empty or one": (
        ranged({"T": (0, 1, 1)}, {"x": ["T", 6]}, node("RESHAPE", "x", "t", dim=["T", 2, 3]), pointwise("ABS", "t")),
        "invalid-value",
        "(at T=0)",
    ),
    "slice past its least": (
        ranged(T, {"x": ["T"]}, node("SLICE", "x", slices=[[0, 4]])),
        "shape-mismatch",
        "0 <= start < stop <= 1",
    ),
    "table too short": (
        ranged(T, {"x": ["T"], "table": [32]}, node("SLICE", "table", "t", slices=[[0, "T"]]), pointwise("ADD", "xt")),
        "shape-mismatch",
        "(at T=64)",
    ),
    "empty between the corners": (
        ranged({"T": (1, 9, 99999)}, {"x": ["T"]}, node("SLICE", "x", slices=[["T // 512 * 512", "T"]])),
        "shape-mismatch",
        "(at T=512)",
    ),
    "zero between the corners": (relu(dim=["T", "(T - 20) * (T - 20)"]), "invalid-value", "(at T=20)"),
    "divisor": (relu(dim=["T", "99 // (T - 1)"]), "cannot-vary", "has a divisor that varies"),
    "equal by chance": (with_tensor([8]), "shape-mismatch", "(at T=64)"),
    "inexact quotient": (
        ranged({"T": (2, 8, 64)}, {"x": ["T"]}, node("RESHAPE", "x", dim=["T // 2", 2]), requires=["T // 2 * 2 == T"]),
        "cannot-vary",
        "a quotient is not known to be exact",
    ),
    "weight": (with_tensor({"dim": ["T"], "weight": True}), "cannot-vary", "since it is a `weight`"),
    "real number": (with_tensor({"value": "T / 1", "data_type": "INT32"}), "cannot-vary", "may not always hold it"),
    "real attribute": (ranged(T, {"x": ["T"]}, node("PAD", "x", value="1 / T")), "cannot-vary", "`value` cannot vary"),
    "pole": (with_tensor({"value": "1 / (T - 1)"}), "invalid-expression", "divides by zero (at T=1)"),
    "whole image": (
        ranged(T, {"x": [1, 2, "T"]}, node("RESAMPLE", "x", resample_mode="MAXPOOL")),
        "cannot-vary",
        "a window of the whole image",
    ),
    "attribute": (ranged(T, {"x": ["T"]}, node("TOP_K", "x", k="T")), "cannot-vary", "`k` cannot vary"),
    "attribute after a faulty node": (
        ranged(T, {"x": ["T"]}, node("TOP_K", "x", "t", k="T"), pointwise("ELU_FWD", "t", elu_alpha="1 / T")),
        "cannot-vary",
        "`k` cannot vary",
    ),
    "filters": (convolution(["T", 1, 1, 1]), "cannot-vary", "the filters cannot vary"),
    "repeat": (repeated(), "cannot-vary", "`repeat` cannot vary"),
    "unreadable": (relu(dim=["(T + 1) // 2"]), "cannot-vary", "cannot tell `T` from its inputs' shapes"),
    "only a product": (relu(T | {"B": (1, 2, 4)}, ["B * T"]), "cannot-vary", "cannot tell"),
}


@pytest.mark.parametrize("case", FAULTY)
def test_a_fault_of_the_ranges_says_why(case):
    document, code, words = FAULTY[case]
    errors = [each for each in spec.GraphFile(document).check() if each.severity == "error"]
    assert {str(each.code) for each in errors} == {code}
    assert words in f"{errors[0].message} {errors[0].help}"
    with pytest.raises(GraphError):
        spec.load(document)


def test_a_range_that_is_unused_or_has_one_value_leaves_the_graph_fixed():
    unused = relu(dim=[4])
    assert [str(each.code) for each in spec.GraphFile(unused).check()] == ["unused-parameter"]
    assert spec.load(unused).band is spec.load(relu({"T": (8, 8, 8)})).band is None


def test_a_parameter_is_set_only_within_its_range():
    assert spec.load(relu(), {"T": 64}).band.typical == {"T": 64}
    with pytest.raises(UsageError, match="T is 65, but its range is 1 to 64"):
        spec.load(relu(), {"T": 65})
    with pytest.raises(UsageError, match="T is 9, but its range is 8 to 8"):
        spec.load(relu({"T": (8, 8, 8)}), {"T": 9})


def test_requires_narrows_the_settings_that_must_be_valid():
    tail = node("SLICE", "cache", "t", slices=[["L - T", "L"]])
    document = ranged(T | {"L": (1, 16, 48)}, {"x": ["T"], "cache": ["L"]}, tail, pointwise("ADD", "xt"))
    assert "(at T=64, L=1)" in spec.GraphFile(document).check()[0].message
    graph = spec.load(document | {"requires": ["T <= L"]})
    assert spec.load(spec.to_document(graph)) == graph
    assert graph.band.why_outside({"T": 9, "L": 8}) == "the graph requires T <= L, but has T=9, L=8"


@pytest.mark.parametrize(
    ("requires", "ends"),
    [
        (["L + T <= 64"], ["L", "L + T"]),
        (["L * T <= 64"], [0, "L * T"]),
        (["T < L"], ["T", "L"]),
        (["T <= L", "2 * L <= 64"], [0, "2 * T"]),
    ],
)
def test_a_slice_may_be_valid_only_by_what_is_required(requires, ends):
    ranges, cut = {"T": (1, 2, 64), "L": (1, 16, 64)}, node("SLICE", "table", "t", slices=[ends])
    document = ranged(ranges, {"x": ["T", "L"], "table": [64]}, cut, RELU, outputs="ty")
    assert spec.GraphFile(document).check()[0].code == "shape-mismatch"
    assert spec.GraphFile(document | {"requires": requires}).check() == []


def test_an_integer_constant_has_a_type_that_holds_its_least_value():
    tensors = {"x": {"dim": ["T"], "data_type": "INT32"}, "c": {"value": "5 - T * T"}}
    graph = spec.load(ranged({"T": (1, 2, 70_000)}, tensors, pointwise("ADD", "xc")))
    assert graph.tensors["c"].dtype.name == "INT64"


def test_a_dim_that_shrinks_leaves_a_result_row_major():
    document = ranged(T | {"B": (1, 2, 4)}, {"x": ["T", "B", "(65 - T) * (65 - T)"]}, RELU)
    assert spec.load(document).at({"T": 62, "B": 2}).tensors["y"].stride == (18, 9, 1)


@pytest.mark.parametrize("seed", range(24))
def test_a_graph_with_ranges_is_the_fixed_graph_at_each_setting(seed):
    documents = (with_ranges(random_graph(n, FAMILIES[n % len(FAMILIES)]), n) for n in itertools.count(seed * 10))
    document = next(filter(None, documents))
    graph, file = spec.load(document), spec.GraphFile(document)
    assert spec.load(spec.to_document(graph)) == graph

    def layouts(each):
        """Of what a call passes. The stride of an axis of size 1 never matters."""
        passed = each.having("input", "output")
        return {t.name: (t.dim, t.dtype, t.strides_over(t.dim)) for t in passed}

    typical = file.resolve(graph.band.typical, fixed=True)
    for setting in settings_to_try(graph.band, seed):
        fixed = file.resolve(setting, fixed=True)
        expected = layouts(fixed)
        for output in fixed.having("output") if 1 in setting.values() else ():
            usual = typical.tensors[output.name]
            if output.axis_order != usual.axis_order and "stride" not in document["tensors"].get(output.name, {}):
                in_order = replace(output, stride=packed_like(usual, output.dim))  # a range keeps one order of axes
                expected[output.name] = output.dim, output.dtype, in_order.strides_over(output.dim)
        assert layouts(graph.at(setting)) == expected


@pytest.mark.parametrize(
    ("ranges", "expected"),
    [
        ({"T": (1, 1, 4096)}, ["T = 1", "T = 2 to 16", "T = 17 to 128", "T = 129 to 1024", "T = 1025 to 4096"]),
        ({"T": (1, 1, 99999)}, ["T = 1", "T = 2 to 16", "T = 17 to 128", "T = 129 to 1024", "T = 1025 to 99999"]),
        (
            {"T": (1, 9, 99999)},
            ["T = 1 to 16", "T = 17 to 128", "T = 129 to 1024", "T = 1025 to 8192", "T = 8193 to 99999"],
        ),
        ({"T": (100, 100, 140)}, ["T = 100 to 140"]),
        ({"T": (1, 9, 20)}, ["T = 1", "T = 2 to 20"]),
    ],
)
def test_a_range_is_cut_into_a_few_bands(ranges, expected):
    assert list(map(str, bands_of(spec.load(relu(ranges))))) == expected


@pytest.mark.parametrize("requires", [[], ["B <= T"], ["T // 4 * 4 == T"], ["B * T <= 100"]])
def test_every_setting_lies_in_one_band(requires):
    graph = spec.load(relu({"B": (1, 2, 12), "T": (1, 8, 150)}, ["B", "T", 4], requires=requires))
    bands = bands_of(graph)
    assert 1 < len(bands) <= 5
    assert all(band.typical in band for band in bands)
    for batch, length in itertools.product(range(1, 13), range(1, 151)):
        setting = {"B": batch, "T": length}
        assert sum(setting in band for band in bands) == (setting in graph.band)
