"""These tests stall the emulator's streams, so that each race has one outcome. tests/gpu has their real kin."""

import gc

import pytest

from cudnn_compile import Plan
from tests import emulator
from tests.lowering.graphs import graph, matmul
from tests.plans import build


@pytest.fixture(scope="module")
def emulated(machine):
    if not emulator.is_plugged_in():
        pytest.skip("stalls the emulator's streams, and there is a real GPU")
    return machine


@pytest.fixture(autouse=True)
def context(emulated):
    gc.collect()  # freeing an earlier test's memory would end a stall
    with emulated:
        yield emulated
        emulated.synchronize()


@pytest.fixture(scope="module")
def content(emulated, pools):
    """y = a @ b @ b @ b, in three launches with a workspace."""
    products = matmul(result="t"), matmul("t", result="u"), matmul("u")
    return build(graph({"a": [8, 8], "b": [8, 8]}, *products), pools)


@pytest.fixture
def plan(content):
    with Plan(content) as opened:
        yield opened
