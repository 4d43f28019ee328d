"""The verifier rejects planted faults, and accepts right candidates where random data is awkward.

A faulty candidate is the plain kernel of a slightly different graph.
"""

from dataclasses import replace

import pytest

from cudnn_compile.passes.assembly import executable
from cudnn_compile.passes.simplify import simplify
from cudnn_compile.verify.preparation import prepare_verification
from cudnn_compile.workers.threads import in_parallel
from tests.lowering.graphs import graph, matmul, pointwise, reduction
from tests.plans import fast_kernels


@pytest.fixture
def faults(pools):
    """The verifier's objection, or None, to each graph or executable as a candidate for `region`."""

    def built(candidate):
        return executable(pools.compile(pools.plain(candidate))) if hasattr(candidate, "nodes") else candidate

    def faults(region, *candidates):
        return [verdict.fault for verdict in pools.judge(region, in_parallel(built, candidates), timed=False)]

    return faults


def fast(region, pools):
    return executable(pools.compile(fast_kernels(region, pools.device)[1][0]))


def relu(size=1000, *nodes, **tensors):
    return graph({"x": [size], "zero": {"value": 0}, **tensors}, *nodes or [pointwise("RELU_FWD", "x")])


PLANTED = {
    "wrong": (relu(1000, pointwise("RELU_FWD", "x", relu_lower_clip_slope=1e-4)), "far off"),
    "incomplete": (relu(999), "1 of 1000 output elements are unwritten"),
    "overrunning": (relu(1001), "it wrote outside its tensors"),
    "drops NaN": (
        relu(1000, pointwise("CMP_GT", ["x", "zero"], "t"), pointwise("BINARY_SELECT", ["x", "zero", "t"])),
        "on data with NaN",
    ),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_rejected(name, faults):
    candidate, reason = PLANTED[name]
    wrong, right = faults(relu(), candidate, relu())
    assert reason in (wrong or "accepted") and right is None


def test_the_error_of_a_long_chain_on_tensor_cores_is_rejected_in_a_float_output(faults):
    def product(factor):
        wide = {"data_type": "FLOAT"}
        tensors = {"a": [64, 1600], "b": [1600, 64], "factor": {"value": factor}, "p": wide, "y": wide}
        return simplify(graph(tensors, matmul(result="p"), pointwise("MUL", ["p", "factor"]), io="HALF"))

    truncated, close = faults(product(1.0), product(1 - 1.7e-6), product(1 - 5e-7))
    assert "its relative error is" in (truncated or "accepted") and close is None


def test_writing_past_the_workspace_or_to_an_input_is_rejected(faults, pools):
    (launch,) = (right := executable(pools.compile(pools.plain(relu())))).launches

    def also_writing(name, room=0):
        workspace = replace(right.workspace, size=room, offsets={"spare": 0})
        return replace(right, launches=(launch, launch.renamed({"y": name})), workspace=workspace)

    found = faults(relu(), also_writing("spare", 4000), also_writing("spare", 3996), also_writing("x"))
    assert found == [None, "it wrote outside its workspace", "it changed an input"]


def test_writing_the_gaps_of_a_padded_output_is_rejected(faults):
    def padded(columns):
        return graph({"x": {"dim": [4, columns], "stride": [8, 1]}, "y": {"stride": [8, 1]}}, pointwise("NEG", "x"))

    region = padded(7)
    assert faults(region, padded(8)) == ["it wrote outside its tensors"]


def test_a_candidate_that_does_not_load_loses_alone(faults, pools):
    right = fast(relu(), pools)
    broken = replace(right, launches=(replace(right.launches[0], entry="absent"),))
    wrong, fine = faults(relu(), broken, right)
    assert "it failed to run" in wrong and fine is None


def test_it_stays_meaningful_where_random_data_gives_nan(faults, pools):
    def powers(last):
        """Finite only where x is above 1, and b and c are positive."""
        nodes = [pointwise("LOG", "x", "t"), pointwise("SQRT", "t", "u"), pointwise("POW", "bu", "v")]
        return graph({name: [512] for name in "xbc"}, *nodes, pointwise("SQRT", "c", "w"), pointwise(last, "vw"))

    right, wrong = faults(powers("ADD"), fast(powers("ADD"), pools), powers("ADD_SQUARE"))
    assert right is None and "far off" in wrong


def test_a_long_half_sum_that_lacks_a_few_terms_is_rejected(faults, pools):
    def product(terms):
        tensors = {"a": {"dim": [8, terms], "stride": [8192, 1]}, "b": [terms, 8]}
        return graph(tensors, matmul(), io="HALF")

    right, wrong = faults(product(8192), fast(product(8192), pools), product(8190))
    assert right is None and wrong


@pytest.mark.parametrize(
    ("operands", "mode", "is_uneven"),
    [("FP8_E4M3", "SWISH_FWD", True), ("FP8_E4M3", "NEG", False), ("HALF", "SWISH_FWD", False)],
)
def test_only_an_activation_of_an_fp8_product_is_measured_against_its_largest_results(operands, mode, is_uneven):
    tensors = {name: {"dim": [16, 16], "data_type": operands} for name in "ab"}
    region = simplify(graph(tensors, matmul("a", "b", "c"), pointwise(mode, "c", "y"), io="BFLOAT16"))
    assert prepare_verification(region, lambda *_: (None, None, b"")).has_uneven_errors == is_uneven


def test_a_comparison_within_rounding_may_go_either_way(faults):
    def compared(carried, mode="CMP_GT"):
        tensors = {**{name: [4096] for name in "abc"}, "t": {"data_type": carried}}
        return graph(tensors, pointwise("MUL", "ab", "t"), pointwise(mode, "tc"), io="BFLOAT16")

    region = compared("BFLOAT16")
    rounded, wide, wrong = faults(region, region, compared("FLOAT"), compared("FLOAT", "CMP_LT"))
    assert rounded is None and wide is None and wrong


def test_float_computed_at_lower_precision_is_rejected(faults):
    def negated(through):
        return graph({"x": [1000], "t": {"data_type": through}}, pointwise("NEG", "x", "t"), pointwise("ABS", "t"))

    assert faults(negated("FLOAT"), negated("HALF"))[0]


def test_a_cast_that_does_not_round_is_rejected(faults):
    def remainder(high):
        nodes = pointwise("MUL", "xx", "whole"), pointwise("IDENTITY", ["whole"], "high")
        return graph({"x": [4096], "high": {"data_type": high}}, *nodes, pointwise("SUB", ["whole", "high"]))

    right, wrong = faults(remainder("BFLOAT16"), remainder("BFLOAT16"), remainder("FLOAT"))
    assert right is None and wrong


def test_a_maximum_that_is_not_found_is_rejected(faults):
    def hits(top):
        tensors = {"x": [8, 64], "c": {"value": 0.7}, "top": {"data_type": top}}
        nodes = pointwise("DIV", "xc", "l"), reduction("MAX", [-1], "l", "top"), pointwise("CMP_EQ", ["l", "top"])
        return graph(tensors, *nodes)

    right, wrong = faults(hits("FLOAT"), hits("FLOAT"), hits("BFLOAT16"))
    assert right is None and "ties the other way" in wrong


def test_a_16_bit_output_excuses_nothing_in_a_float_one(faults):
    def pair(error):
        tensors = {"x": [4096], "c": {"value": 1 + error}, "z": {"data_type": "BFLOAT16"}}
        return graph(tensors, pointwise("MUL", "xc"), pointwise("NEG", "y", "z"), outputs="yz")

    right, wrong = faults(pair(0), pair(0), pair(1e-6))
    assert right is None and "relative error" in wrong


def test_a_variance_that_cancels_under_a_large_mean_is_rejected(faults):
    def variance(*nodes):
        return graph({"x": [8, 64]}, reduction("AVG", [-1], "x", "mean"), *nodes)

    centred = pointwise("SUB", ["x", "mean"], "c"), pointwise("MUL", "cc", "squares"), reduction("AVG", [-1], "squares")
    one_pass = [pointwise("MUL", "xx", "squares"), reduction("AVG", [-1], "squares", "second")]
    one_pass += [pointwise("MUL", ["mean", "mean"], "square"), pointwise("SUB", ["second", "square"])]
    right, wrong = faults(variance(*centred), variance(*centred), variance(*one_pass))
    assert right is None and "large means" in wrong


def test_attention_that_takes_a_finite_mask_for_minus_infinity_is_rejected(faults):
    def attention(bias, *before, **tensors):
        node = {"tag": "SDPA", "attn_scale_value": 0.25, "inputs": {"Q": "q", "K": "k", "V": "v", "Bias": bias}}
        operands = {"q": [1, 2, 8, 16], "k": [1, 2, 24, 16], "v": [1, 2, 24, 16], "mask": [1, 1, 8, 24]}
        return graph({**operands, **tensors}, *before, {**node, "outputs": {"O": "y"}}, io="BFLOAT16")

    nodes = pointwise("MUL", ["mask", "two"], "doubled"), pointwise("DIV", ["doubled", "two"], "overflowed")
    right, wrong = faults(attention("mask"), attention("mask"), attention("overflowed", *nodes, two={"value": 2}))
    assert right is None and "extreme masks" in wrong
