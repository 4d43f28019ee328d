"""Products whose rows of results start or end anywhere within a 16-byte vector."""

import pytest

from cudnn_compile import devices
from tests.candidates import assert_family_right, candidates
from tests.lowering.graphs import graph, matmul, pointwise
from tests.tensor_core_graphs import biased, matrix


def two_results(n, pitch):
    tensors = {"a": [66, 16], "b": matrix(16, n, "column"), "residual": [66, n], "y": {"stride": [pitch, 1]}}
    return graph(tensors, matmul(result="c"), pointwise("ADD", ["c", "residual"]), outputs=["c", "y"], io="HALF")


CASES = {
    "odd": lambda: biased(70, 161, 16),
    "even, in batches": lambda: biased(65, 68, 16, batch=(2,)),
    "one result with padded rows": lambda: two_results(97, 104),
    "whole vectors at an odd pitch": lambda: two_results(72, 75),
}


@pytest.mark.parametrize("family", ["hopper", "mma"])
@pytest.mark.parametrize("name", CASES)
def test_they_are_right_and_stay_in_their_rows(name, family, pools):
    assert_family_right(CASES[name](), pools, family, chosen=slice(1))


@pytest.mark.parametrize(("n", "expected"), [(50257, True), (50264, False)])
def test_only_an_odd_vocabulary_needs_them(n, expected):
    best, *_ = candidates(biased(8192, n, 768), devices.load_target("h100"), "hopper")[1]
    assert ("RaggedRow<" in next(best.launches).source) == expected


def test_an_epilogue_that_also_finds_the_largest_magnitude(pools):
    amax = {"tag": "REDUCTION", "mode": "AMAX", "axes": [0, 1], "inputs": {"X": "y"}, "outputs": {"Y": "top"}}
    tensors = {"a": [70, 16], "b": matrix(16, 97, "column"), "top": {"data_type": "FLOAT"}}
    whole = graph(tensors, matmul(), amax, outputs=["y", "top"], io="HALF")
    assert_family_right(whole, pools, "mma", chosen=slice(1))
