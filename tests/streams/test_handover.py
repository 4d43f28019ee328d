"""A launch waits for its arrays, and they outlast it, whichever stream it is on."""

import sys
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")

from cudnn_compile import UsageError
from cudnn_compile.cuda import driver
from cudnn_compile.dtypes import DType
from tests.emulator import streams
from tests.emulator.arrays import DeviceArray
from tests.streams.libraries import IS_COPIED, READ_ONLY, Array, CuPyArray, FakeCuPy, capturing, operands


@pytest.fixture
def side(context):
    """Two streams' handles."""
    made = driver.Stream(context), driver.Stream(context)
    yield [stream.handle for stream in made]


@pytest.fixture
def cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", FakeCuPy())
    return sys.modules["cupy"]


class JaxArray(Array):
    """As JAX's, it has only unversioned capsules, and takes -1 for a stream's handle."""

    def __dlpack__(self, *, stream=None, max_version=None):
        assert stream != -1
        return super().__dlpack__(stream=stream)


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", SimpleNamespace(Array=JaxArray))


def test_a_producer_is_told_the_stream_of_the_launch(plan, side):
    tensors = operands(a=Array(stream=side[0]))
    tensors["a"].set_late(3, side[0])
    plan.execute(tensors, stream=side[1])
    assert tensors["y"].factor() == 24
    assert [array.told for array in tensors.values()] == [[side[1]]] * 3


def test_a_binding_waits_for_its_producers_at_each_call_on_any_stream(plan, side):
    tensors = operands(a=Array(stream=side[0]))
    launch = plan.bind(tensors)
    for factor, stream in enumerate([None, side[1], side[1], side[1], None], start=1):
        tensors["a"].set_late(factor, side[0])
        launch(stream=stream)
        assert tensors["y"].factor() == 8 * factor


def test_a_producer_is_told_the_current_stream_of_the_library_beside_it(plan, side, cupy):
    cupy.current, tensors = side[1], operands(CuPyArray, a=Array(stream=side[0]))
    tensors["a"].set_late(3, side[0])
    plan.execute(tensors)
    assert tensors["y"].factor() == 24


def test_a_named_stream_waits_for_the_current_one_and_owns_the_outputs(plan, side, cupy):
    cupy.current, a, b = side[0], CuPyArray(0), CuPyArray(2)
    y = plan(a=a, b=b, stream=side[1])["y"]
    assert (cupy.allocated_on, cupy.current) == ([side[1]], side[0])
    a.set_late(3, side[0])
    plan.execute({"a": a, "b": b, "y": y}, stream=side[1])
    assert y.factor() == 24


@pytest.mark.parametrize("bound", [False, True])
@pytest.mark.parametrize("kind", [Array, CuPyArray])
def test_arrays_are_held_until_the_work_is_done_and_no_longer(kind, bound, plan, side, cupy):
    tensors, others = operands(kind), operands(kind)
    a, y = weakref.ref(tensors["a"]), tensors["y"]
    streams.stall(side[0])
    if bound:
        plan.bind(tensors)(stream=side[0])
    else:
        plan.execute(tensors, stream=side[0])
    del tensors
    plan.execute(others)
    assert a() is not None and not streams.is_idle()
    assert y.factor() == 8
    plan.execute(others)
    assert a() is None


def test_a_workspace_is_held_too_and_closing_releases_all(plan, side, context):
    tensors, workspace = operands(), DeviceArray(context, np.zeros(plan.workspace_bytes), DType.UINT8)
    held = weakref.ref(workspace)
    streams.stall(side[0])
    plan.execute(tensors, stream=side[0], workspace=workspace)
    del workspace
    assert held() is not None
    plan.close()
    assert held() is None and tensors["y"].factor_now() == 8


def test_arrays_on_their_librarys_current_stream_are_not_held(plan, side, cupy):
    cupy.current, tensors = side[0], operands(CuPyArray)
    a = weakref.ref(tensors["a"])
    plan.execute(tensors)
    del tensors
    assert a() is None


@pytest.mark.parametrize("bound", [False, True])
@pytest.mark.parametrize("kind", [Array, JaxArray, CuPyArray])
def test_a_capture_survives_arrays_of_other_streams_and_keeps_them(kind, bound, plan, side, cupy, jax):
    tensors = operands(a=kind(3))
    a, y = weakref.ref(tensors["a"]), tensors["y"]
    cupy.current = side[1]
    launch = plan.bind(tensors) if bound else partial(plan.execute, tensors)
    with capturing(side[0]) as graphs:
        launch(stream=side[0])
    del tensors, launch
    plan.execute(operands())
    assert a() is not None and y.factor() == 0
    graphs[0].launch(side[0])
    assert y.factor() == 24
    plan.close()
    assert a() is None


def test_read_only_and_immutable_inputs_are_taken(plan, jax):
    tensors = operands(a=Array(3, flags=READ_ONLY), b=JaxArray(2))
    plan.execute(tensors)
    assert tensors["y"].factor() == 24


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (JaxArray, "JAX arrays are immutable"),
        (lambda: Array(flags=READ_ONLY), "it is read-only"),
        (lambda: Array(flags=IS_COPIED), "it exports only a copy"),
    ],
)
def test_an_array_that_must_not_change_is_never_written(make, reason, plan, jax):
    for use in (plan, plan.execute, plan.bind):
        with pytest.raises(UsageError, match=f"writes `y`, but {reason}"):
            use(operands(y=make()))
    with pytest.raises(UsageError, match=f"writes `workspace`, but {reason}"):
        plan.execute(operands(), workspace=make())


def test_a_producer_from_before_dlpack_1_is_taken(plan, side):
    class Old(Array):
        def __dlpack__(self, stream=None):
            return super().__dlpack__(stream=stream)

    tensors = operands(Old)
    plan.execute(tensors, stream=side[0])
    assert tensors["y"].factor() == 8 and tensors["a"].told == [side[0]]


def test_a_failed_export_names_the_tensor(plan):
    class Deleted(Array):
        def __dlpack__(self, **_):
            raise RuntimeError("Array has been deleted")

    class NoCapsule(Array):
        def __dlpack__(self, **_):
            return None

    with pytest.raises(UsageError, match="`a` cannot be exported through DLPack: Array has been deleted"):
        plan.execute(operands(a=Deleted()))
    with pytest.raises(UsageError, match="`a` exported None, which is no unused DLPack capsule"):
        plan.execute(operands(a=NoCapsule()))
