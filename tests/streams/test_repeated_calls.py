"""Calls that repeat: they skip most checks, and prepare only the launches whose tensors have moved."""

import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cudnn_compile import InstallationError, Plan, UsageError

driver = pytest.importorskip("cudnn_compile.cuda.driver", exc_type=InstallationError)
from cudnn_compile.cuda import graphs  # noqa: E402
from cudnn_compile.runtime import checks  # noqa: E402
from cudnn_compile.runtime.loaded import Loaded  # noqa: E402
from tests.streams.libraries import Array, CuPyArray, FakeCuPy, operands  # noqa: E402


@pytest.fixture
def count(monkeypatch):
    """Starts to list the calls of a function."""

    def count(owner, name):
        calls, function = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or function(*arguments))
        return calls

    return count


@pytest.fixture
def cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", FakeCuPy())


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.sampled_from("aby"), st.integers(0, 10), st.integers(1, 9)), min_size=4, max_size=12))
def test_launches_follow_their_tensors_in_and_out_of_graphs(content, moves):
    arrays = {name: [Array(factor + 1) for factor in range(11)] for name in "aby"}
    chosen = dict.fromkeys("aby", 0)
    with Plan(content) as plan:
        for name, choice, repeats in moves:
            chosen[name] = choice
            tensors = {name: arrays[name][choice] for name, choice in chosen.items()}
            for _ in range(repeats):
                plan.execute(tensors)
                assert tensors["y"].factor() == (chosen["a"] + 1) * (chosen["b"] + 1) ** 3


def test_kernels_that_stay_in_place_become_a_graph_beside_one_that_moves(plan, count):
    tensors, outputs, chains = operands(), [Array(), Array()], count(graphs, "chain")
    for call in range(16):
        plan.execute(tensors | {"y": outputs[call % 2]})
    prepared = count(Loaded, "prepare_launch")
    plan.execute(tensors | {"y": outputs[0]})
    assert not prepared and [len(kernels) for _, kernels in chains] == [2]
    plan.execute(tensors)
    assert len(prepared) == 1 and tensors["y"].factor() == 8


def test_a_call_like_the_last_is_checked_only_for_its_addresses(plan, cupy, count):
    plan.execute(operands(CuPyArray))
    checked, tensors = count(checks, "check_array"), operands(CuPyArray, a=CuPyArray(3))
    plan.execute(tensors)
    assert not checked and tensors["y"].factor() == 24
    with pytest.raises(UsageError, match="`y` overlaps `a`"):
        plan.execute(tensors | {"y": tensors["a"]})
    tensors["a"].data.ptr = tensors["a"].address = tensors["a"].address + 4
    with pytest.raises(UsageError, match="`a` has an alignment of 4"):
        plan.execute(tensors)
    plan.close()
    with pytest.raises(UsageError, match="closed"):
        plan.execute(operands(CuPyArray))
