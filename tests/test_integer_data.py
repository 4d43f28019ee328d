"""The indices and offsets that ports are verified and timed on."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Tensor
from cudnn_compile.ops.integers import Indices, Offsets
from cudnn_compile.verify.integers import draw_integers, integer_memory
from cudnn_compile.verify.tools import Data


@given(count=st.integers(1, 50), size=st.integers(1, 120), seed=st.integers(0, 9))
def test_distinct_indices_repeat_only_once_all_have_come(count, size, seed):
    values = draw_integers(Indices(count, distinct=True), (size,), seed, awkward=True)
    assert values.min() >= 0 and values.max() < count
    assert len(set(values[:count])) == min(count, size)


def test_strays_come_only_where_the_port_takes_them():
    wanted = Indices(10, takes_strays=True)
    assert set(draw_integers(wanted, (400,))) == set(range(10))
    assert {-11, -10, -1, 10, 2**32, 2**63 - 1, -(2**63)} <= set(draw_integers(wanted, (4000,), awkward=True))


@given(
    total=st.integers(1, 300),
    parts=st.integers(1, 20),
    longest=st.none() | st.integers(1, 60),
    unit=st.integers(1, 3),
    awkward=st.booleans(),
)
def test_offsets_are_sorted_and_cover_all_that_fits(total, parts, longest, unit, awkward):
    closed = draw_integers(Offsets(total, True, longest, unit, True), (parts + 1,), 1, awkward=awkward)
    lengths = np.diff(closed) / unit
    assert closed[0] == 0 and lengths.min() >= 0 and lengths.max() <= (longest or total) and lengths.sum() <= total
    if not awkward:
        assert lengths.sum() == min(total, parts * (longest or total))
        assert lengths.min() > 0 or total < parts
    elif parts > 1:
        assert lengths.min() == 0
    starts = draw_integers(Offsets(total, False, longest, unit, True), (parts, 1, 1), 2, awkward=awkward)
    assert list(starts.ravel()) == list(closed[:-1])


def test_offsets_start_late_only_at_a_port_that_takes_it():
    assert list(draw_integers(Offsets(70, closed=True, takes_late_start=True), (2,), late=True)) == [1, 70]
    assert list(draw_integers(Offsets(70, closed=True), (2,), late=True)) == [0, 70]


def test_a_padded_tensor_gets_its_values_on_the_device(machine):
    from cudnn_compile.cuda import driver, nvrtc
    from cudnn_compile.verify.tools import Tools
    from cudnn_compile.verify.tools_source import tools_source

    tensor = Tensor("pages", (3, 4), (6, 1), DType.INT32, "input")
    data = Data(0, 0, memory=integer_memory(Indices(12, distinct=True), tensor))
    with machine:
        tools = Tools(machine, nvrtc.compile_kernel(tools_source(), machine.device.architecture))
        memory = driver.Memory(machine, tensor.nbytes)
        tools.fill(memory.address, tensor, data)
        found = np.frombuffer(driver.download(memory.address, tensor.nbytes), np.int32)
        assert sorted(found[np.arange(16) % 6 < 4]) == list(range(12))
        assert tools.still_holds(memory.address, tensor, data)
        tools.poison(memory.address, 4, 0xFF)
        assert not tools.still_holds(memory.address, tensor, data)
