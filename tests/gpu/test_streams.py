"""Launches on other streams than the arrays' own, and on arrays of several libraries.

Loading a kernel or freeing GPU memory may wait for the GPU, and so hide a race. Each test does those before it stalls.
"""

import gc
import os
import weakref

import numpy as np
import pytest

from cudnn_compile import Plan, UsageError
from tests.gpu.small_plans import SIZE, addition, filled, product_operands, products, stall, values

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.fixture
def plan(pools, torch):
    gc.collect()
    with Plan(addition(pools)) as opened:
        opened(a=filled(torch, 0).fill_(1), b=filled(torch, 1))
        torch.cuda.synchronize()
        yield opened
        torch.cuda.synchronize()


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture(scope="module")
def jax(gpu):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX with CUDA")
    return jax


@pytest.fixture(params=["torch.cuda.Stream", "torch.Stream", "handle"])
def side(request, torch):
    """A stream as `stream=` takes it, and as a torch.cuda.Stream."""
    stream = torch.cuda.Stream()
    if request.param == "torch.Stream":
        ids = {"stream_id": stream.stream_id, "device_index": stream.device_index, "device_type": stream.device_type}
        return torch.Stream(**ids), stream
    return (stream.cuda_stream if request.param == "handle" else stream), stream


def cupy_filled(cupy, value):
    array = cupy.asarray(np.full((SIZE, SIZE), value, np.float32))
    cupy.cuda.get_current_stream().synchronize()
    return array


def copy_into(target, source, stream):
    target.data.copy_from_device_async(source.data, source.nbytes, stream)


def allocation_stream(torch, tensor):
    segments = torch.cuda.memory_snapshot()
    (owner,) = (each for each in segments if 0 <= tensor.data_ptr() - each["address"] < each["total_size"])
    return owner["stream"]


class Foreign:
    """An array of a library that we know only through DLPack."""

    def __init__(self, array):
        self._array, self.told = array, []

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options):
        self.told.append(options["stream"])
        return self._array.__dlpack__(**options)


def test_a_result_on_another_stream_is_not_overwritten(plan, side, torch):
    a, b, earlier = filled(torch, 1), filled(torch, 2), filled(torch, 0)
    plan(a=a, b=b, stream=side[0])
    torch.cuda.synchronize()
    stall(torch, 0)
    earlier.fill_(-1)
    del earlier  # its memory is free for the current stream alone
    y = plan(a=a, b=b, stream=side[0])["y"]
    torch.cuda.synchronize()
    assert values(y) == {3}
    assert allocation_stream(torch, y) == side[1].cuda_stream


def test_the_default_streams_handle_owns_its_outputs_too(plan, torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        y = plan(a=filled(torch, 1), b=filled(torch, 2), stream=0)["y"]
    assert values(y) == {3} and allocation_stream(torch, y) == 0


def test_another_stream_waits_for_the_current_one(plan, side, torch):
    tensors = {"a": filled(torch, 0), "b": filled(torch, 2), "y": filled(torch, 0)}
    launch = plan.bind(tensors)
    is_stalled = stall(torch, 0)
    tensors["a"].fill_(1)
    launch(stream=side[0])
    assert is_stalled()
    torch.cuda.synchronize()
    assert values(tensors["y"]) == {3}


def test_pytorch_does_not_reuse_an_input_or_workspace_under_a_launch(side, pools, torch):
    with Plan(products(pools)) as plan:
        tensors = product_operands(torch)
        workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cuda")
        plan.execute(tensors, workspace=workspace)
        y, addresses = tensors["y"].zero_(), {tensors["a"].data_ptr(), workspace.data_ptr()}
        sizes = [tensors["a"].nbytes, workspace.nbytes] * 100
        torch.cuda.synchronize()
        is_stalled = stall(torch, side[1].cuda_stream)
        plan.execute(tensors, stream=side[0], workspace=workspace)
        del tensors, workspace
        later = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]
        assert is_stalled() and not addresses & {tensor.data_ptr() for tensor in later}
        torch.cuda.synchronize()
        assert values(y) == {8}


@pytest.mark.parametrize("as_handle", [False, True])
def test_cupy_on_another_stream(as_handle, plan, cupy, torch):
    side = cupy.cuda.Stream(non_blocking=True)
    named = side.ptr if as_handle else side
    with cupy.cuda.Stream(non_blocking=True) as current:
        a, b, one, earlier = (cupy_filled(cupy, value) for value in (0, 2, 1, 0))
        plan(a=a, b=b, stream=named)
        torch.cuda.synchronize()
        freed = earlier.data.ptr
        del earlier
        is_stalled = stall(torch, current.ptr)
        copy_into(a, one, current)
        y = plan(a=a, b=b, stream=named)["y"]
        assert y.data.ptr != freed and cupy.cuda.get_current_stream().ptr == current.ptr
        address = a.data.ptr
        del a
        later = [cupy.empty((SIZE, SIZE), np.float32) for _ in range(3)]
        assert is_stalled() and address not in [array.data.ptr for array in later]
        torch.cuda.synchronize()
        assert values(y) == {3}


@pytest.mark.parametrize("late", ["pytorch", "cupy"])
@pytest.mark.parametrize("first", ["pytorch", "cupy"])
def test_a_call_that_mixes_libraries_is_ordered_with_both(first, late, plan, cupy, torch):
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True) as cupys:
        ours, theirs, two = filled(torch, 0), cupy_filled(cupy, 0), cupy_filled(cupy, 2)
        # The output is of the library whose stream the launch does not take.
        if first == "pytorch":
            tensors = {"a": ours, "b": theirs, "y": cupy_filled(cupy, 0)}
        else:
            tensors = {"a": theirs, "b": ours, "y": filled(torch, 0)}
        launch = plan.bind(tensors)
        torch.cuda.synchronize()
        stall(torch, torch.cuda.current_stream().cuda_stream if late == "pytorch" else cupys.ptr)
        ours.fill_(1)
        copy_into(theirs, two, cupys)
        launch()
        assert values(tensors["y"]) == {3}
        torch.cuda.synchronize()


def test_a_dlpack_producer_is_told_each_stream_and_its_array_outlasts_the_launch(plan, cupy, torch):
    with cupy.cuda.Stream(non_blocking=True) as producers:
        inner, one = cupy_filled(cupy, 0), cupy_filled(cupy, 1)
        a, b, y, side = Foreign(inner), filled(torch, 2), filled(torch, 0), torch.cuda.Stream()
        launch, alive = plan.bind({"a": a, "b": b, "y": y}), weakref.ref(a)
        torch.cuda.synchronize()
        is_stalled = stall(torch, producers.ptr)
        copy_into(inner, one, producers)
        with torch.cuda.stream(side):
            launch()
        assert a.told[-1] == side.cuda_stream
        del a, launch
        plan(a=b, b=b)
        assert is_stalled() and alive() is not None
        torch.cuda.synchronize()
        plan(a=b, b=b)
        assert alive() is None and values(y) == {3}


def test_a_jax_array_is_an_input_only_and_outlasts_the_launch(plan, jax, torch):
    def jax_filled(value):
        return jax.device_put(np.full((SIZE, SIZE), value, np.float32)).block_until_ready()

    b, y, side = filled(torch, 2), filled(torch, 0), torch.cuda.Stream()
    with pytest.raises(UsageError, match="writes `y`, but JAX arrays are immutable"):
        plan.execute({"a": b, "b": b, "y": jax_filled(0)})
    a = jax_filled(1)
    address = a.unsafe_buffer_pointer()
    torch.cuda.synchronize()
    is_stalled = stall(torch, side.cuda_stream)
    plan.execute({"a": a, "b": b, "y": y}, stream=side)
    assert is_stalled()
    del a
    later = [jax_filled(-1) for _ in range(4)]
    assert address not in [array.unsafe_buffer_pointer() for array in later]
    torch.cuda.synchronize()
    assert values(y) == {3}


@pytest.mark.parametrize("bound", [False, True])
@pytest.mark.parametrize("library", ["jax", "cupy", "dlpack"])
def test_a_pytorch_capture_takes_other_libraries_arrays(library, bound, plan, torch, request):
    if library == "jax":
        a = request.getfixturevalue("jax").device_put(np.ones((SIZE, SIZE), np.float32)).block_until_ready()
    else:
        a = cupy_filled(request.getfixturevalue("cupy"), 1)
    tensors = {"b": filled(torch, 2), "a": Foreign(a) if library == "dlpack" else a, "y": filled(torch, 0)}
    launch = plan.bind(tensors) if bound else lambda: plan.execute(tensors)
    launch()
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        launch()
    tensors["y"].zero_()
    captured.replay()
    assert values(tensors["y"]) == {3}
    captured.reset()


def test_a_capture_may_branch_to_the_named_stream(plan, side, torch):
    a, b = filled(torch, 0), filled(torch, 2)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        side[1].wait_stream(torch.cuda.current_stream())
        y = plan(a=a, b=b, stream=side[0])["y"]
        torch.cuda.current_stream().wait_stream(side[1])
    a.fill_(1)
    captured.replay()
    assert values(y) == {3}
    captured.reset()
