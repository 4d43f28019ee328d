"""SCAN: each of its kernels against the reference."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cudnn_compile import Error, reference
from cudnn_compile.backends import generated
from cudnn_compile.passes.simplify import simplify
from tests.lowering.graphs import graph
from tests.schedules import run_schedule

# Dims, axis, mode and type: short rows, rows in several segments, a ragged last chunk, and an outer axis.
SCANS = [
    ([37, 5], 1, "ADD", "BFLOAT16"),
    ([2, 9001], 1, "ADD", "FLOAT"),
    ([3, 700], 1, "MUL", "INT64"),
    ([2, 130, 3], 1, "MAX", "FLOAT"),
    ([600, 2], 0, "MIN", "INT32"),
]


def scan(dim, axis, mode, io):
    node = {"tag": "SCAN", "mode": mode, "axis": axis, "inputs": {"X": "x"}, "outputs": {"Y": "y"}}
    return graph({"x": dim}, node, io=io)


def check_every_kernel(dim, axis, mode, io, pools):
    """The terms are small integers, so that every order of summation is exact. Odd factors never wrap to 0."""
    rng = np.random.default_rng(0)
    x = rng.choice([-3, -1, 1, 3], dim) if mode in ("ADD", "MUL") else rng.integers(-1000, 1000, dim)
    whole = scan(dim, axis, mode, io)
    expected = reference.evaluate(whole, {"x": x}, rounded=True)["y"]
    for source in generated.fast(simplify(whole), pools.device):
        found = run_schedule(whole, pools.compile(source), {"x": x}, pools)["y"]
        np.testing.assert_array_equal(found.astype(expected.dtype), expected, source.engine)


@pytest.mark.parametrize(("dim", "axis", "mode", "io"), SCANS)
def test_every_kernel_matches_the_reference(dim, axis, mode, io, pools):
    check_every_kernel(dim, axis, mode, io, pools)


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1, max_size=6))
def test_integer_sums_wrap_around(terms):
    expected = [(total + 2**63) % 2**64 - 2**63 for total in itertools.accumulate(terms)]
    assert reference.evaluate(scan([len(terms)], 0, "ADD", "INT64"), {"x": terms})["y"].tolist() == expected


def test_a_maximum_passes_nan_on():
    found = reference.evaluate(scan([4], 0, "MAX", "FLOAT"), {"x": [1, 0, np.nan, 2]})["y"]
    np.testing.assert_array_equal(found, [1, 1, np.nan, np.nan])


def test_a_missing_axis_is_a_fault():
    with pytest.raises(Error, match="no such axis"):
        scan([4, 8], 2, "ADD", "FLOAT")
