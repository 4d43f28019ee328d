"""Plans on PyTorch's and CuPy's arrays, streams and CUDA graphs."""

import ctypes
import gc
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest

import cudnn_compile
from cudnn_compile import Plan, UsageError, devices, spec
from cudnn_compile.plan import plan_file
from tests.lowering.graphs import graph, matmul, pointwise, wgrad
from tests.plans import assert_right, bias_relu, build, ledger, mlp
from tests.random_graphs import random_inputs

pytestmark = pytest.mark.usefixtures("gpu")

NHWC = {"layout": "channels_last"}
KINDS = {
    "one step": lambda: bias_relu(64, 128),
    "three steps": lambda: mlp(1, 64, 128),
    "cudnn matmul": lambda: graph(
        {"a": [64, 128], "b": [128, 64], "bias": [64]}, matmul(result="c"), pointwise("ADD", ["c", "bias"]), io="HALF"
    ),
    "cudnn wgrad": lambda: graph(
        {"x": {"dim": [4, 32, 10, 10], **NHWC}, "dy": {"dim": [4, 64, 8, 8], **NHWC}, "y": [64, 32, 3, 3]},
        wgrad(2),
        io="HALF",
        deterministic=True,
    ),
}


def compiled(kind, pools):
    region, expected = KINDS[kind](), "cudnn" if kind.startswith("cudnn") else "generated"
    content = build(region, pools, engines=[expected])
    assert {step.kind for step in content.steps} == {expected}, [step.trials for step in content.steps]
    return region, content


def on_gpu(torch, region, inputs):
    def tensor(t):
        empty = torch.empty_strided(t.dim, t.stride, dtype=getattr(torch, t.dtype.array_name), device="cuda")
        return empty.copy_(torch.from_numpy(inputs[t.name].astype(np.float32)))

    return {t.name: tensor(t) for t in region.having("input")}


def on_host(outputs):
    return {name: tensor.float().cpu().numpy() for name, tensor in outputs.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_pytorch_tensors_on_the_current_stream(kind, pools, torch):
    region, content = compiled(kind, pools)
    inputs = random_inputs(region, 0)
    real = on_gpu(torch, region, inputs)
    late = {name: torch.zeros_like(tensor) for name, tensor in real.items()}
    with Plan(content) as plan:
        outputs = plan(**real)
        assert_right(region, inputs, on_host(outputs))
        launch, side = plan.bind({**late, **outputs}), torch.cuda.Stream()
        for _ in range(3):  # launched directly, as a new CUDA graph, and as that graph again
            for tensor in (*late.values(), *outputs.values()):
                tensor.zero_()
            torch.cuda.synchronize()
            with torch.cuda.stream(side):
                torch.cuda._sleep(20_000_000)  # a launch on any other stream would read zeros
                for name, tensor in real.items():
                    late[name].copy_(tensor)
                launch()
            side.synchronize()
            assert_right(region, inputs, on_host(outputs))


@pytest.mark.parametrize("io", ["BFLOAT16", "FP8_E4M3", "INT8"])
def test_pytorchs_types_and_a_tensor_left_on_the_cpu(io, pools, torch):
    region = graph({"x": [16, 32]}, pointwise("NEG", "x"), io=io)
    inputs = random_inputs(region, 0)
    (x,) = on_gpu(torch, region, inputs).values()
    with Plan(build(region, pools)) as plan:
        outputs = plan(x=x)
        assert outputs["y"].dtype == x.dtype
        assert_right(region, inputs, on_host(outputs))
        with pytest.raises(UsageError, match="`x` is not on a GPU"):
            plan(x=x.cpu())


@pytest.mark.parametrize("kind", ["three steps", "cudnn matmul"])
def test_cupy_arrays_on_the_current_stream(kind, pools):
    cupy = pytest.importorskip("cupy")
    region, content = compiled(kind, pools)
    inputs = random_inputs(region, 0)
    with Plan(content) as plan, cupy.cuda.Stream(non_blocking=True) as stream:
        arrays = {name: cupy.asarray(values) for name, values in inputs.items()}
        y = plan(**arrays)["y"]
        assert isinstance(y, cupy.ndarray)
        assert_right(region, inputs, {"y": y.get()})
        stream.begin_capture()
        plan.execute({**arrays, "y": y})
        captured = stream.end_capture()
        y.data.memset_async(0, y.nbytes, stream)
        captured.launch(stream)  # it is empty unless the plan followed the current stream
        assert_right(region, inputs, {"y": y.get()})


def capture_and_replay(kind, data, warm):
    import torch

    region = KINDS[kind]()
    tensors = on_gpu(torch, region, random_inputs(region, 0))
    with Plan(plan_file.decode(data, kind)) as plan:
        if warm:
            plan(**tensors)
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            outputs = plan(**tensors)
        for seed in (1, 2):
            inputs = random_inputs(region, seed)
            for name, tensor in on_gpu(torch, region, inputs).items():
                tensors[name].copy_(tensor)
            captured.replay()
            assert_right(region, inputs, on_host(outputs))
        captured.reset()


@pytest.mark.parametrize("first", [False, True], ids=["after a call", "as the process's first call"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_cuda_graph_replays_a_plan(kind, first, pools, torch):
    data = plan_file.encode(compiled(kind, pools)[1])
    if first:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            fresh.submit(capture_and_replay, kind, data, warm=False).result()
    else:
        capture_and_replay(kind, data, warm=True)


@pytest.mark.parametrize("kind", ["three steps", "cudnn wgrad"])
def test_threads_with_streams_of_their_own(kind, pools, torch):
    region, content = compiled(kind, pools)
    inputs = [random_inputs(region, seed) for seed in range(4)]

    def work(values):
        with torch.cuda.stream(torch.cuda.Stream()):
            tensors = on_gpu(torch, region, values)
            torch.cuda._sleep(50_000_000)  # so that the streams' calls pile up, and then run side by side
            results = [plan(**tensors)["y"] for _ in range(50)]
            launch = plan.bind({**tensors, "y": results[0]})
            for _ in range(50):
                launch()
            assert all(torch.equal(each, results[0]) for each in results)
            return on_host({"y": results[0]})

    with Plan(content) as plan, ThreadPoolExecutor(4) as threads:
        for values, results in zip(inputs, threads.map(work, inputs), strict=True):
            assert_right(region, values, results)


@pytest.mark.parametrize("kind", ["three steps", "cudnn matmul", "cudnn wgrad"])
def test_a_plan_built_for_a_target_is_finished_on_load(kind, gpu, torch, tmp_path):
    target = next((t for t in devices.known_targets() if devices.load_target(t).model == gpu.device.model), None)
    if target is None:
        pytest.skip(f"no bundled target is {gpu.device.model}")
    region = KINDS[kind]()
    engines = ["cudnn"] * ("cudnn" in kind)
    untuned = cudnn_compile.compile(spec.to_document(region), target=target, engines=engines, cache=False)
    untuned.save(tmp_path / "p.plan")
    assert not untuned.content.verified
    inputs = random_inputs(region, 0)
    with cudnn_compile.load(tmp_path / "p.plan", cache=False) as plan:
        assert plan.content.verified and not plan.content.tuned and all(step.finished for step in plan.content.steps)
        assert ("cudnn" in kind) <= any(step.kind == "cudnn" for step in plan.content.steps)
        assert_right(region, inputs, on_host(plan(**on_gpu(torch, region, inputs))))


class _Heap(ctypes.Structure):
    """glibc's mallinfo2."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in ("arena", "chunks", "fast", "maps", "mapped", "peak", "fast_free", "used", "free", "top")
    )


def usage(torch):
    """This process's C heap and Python objects, and the memory that all processes hold on the GPU."""
    gc.collect()
    torch.cuda.synchronize()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Heap
    heap, (free, total) = mallinfo(), torch.cuda.mem_get_info()
    return heap.used + heap.mapped, sys.getallocatedblocks(), total - free


def assert_no_leak(torch, work, times):
    """Driver and cuDNN objects are counted exactly. Memory leaks only if it grows in every tenth of the run, which
    neither a cache that fills nor another process's work on the GPU does."""
    with ledger() as held:
        for _ in range(10):
            work()
        marks, before = [usage(torch)], dict(held)
        for _ in range(10):
            for _ in range(times // 10):
                work()
            marks.append(usage(torch))
        assert dict(held) == before
    growth = np.array([np.subtract(later, earlier) for earlier, later in pairwise(marks)])
    assert (growth.min(0) < [16 * times // 10, times // 20, 1]).all(), f"heap, objects, GPU: {growth.T.tolist()}"


@pytest.mark.parametrize("kind", ["three steps", "cudnn matmul"])
def test_100000_calls_leak_nothing(kind, pools, torch):
    region, content = compiled(kind, pools)
    tensors = on_gpu(torch, region, random_inputs(region, 0))
    with Plan(content) as plan:
        launch = plan.bind({**tensors, **plan(**tensors)})
        assert_no_leak(torch, lambda: (plan(**tensors), launch()), 50_000)


@pytest.mark.parametrize("kind", ["three steps", "cudnn matmul"])
def test_1000_loads_and_closes_leak_nothing(kind, pools, torch, tmp_path):
    region, content = compiled(kind, pools)
    tensors = on_gpu(torch, region, random_inputs(region, 0))
    plan_file.write(content, tmp_path / "p.plan")

    def cycle():
        with cudnn_compile.load(tmp_path / "p.plan") as plan:
            plan.bind({**tensors, **plan(**tensors)})()

    assert_no_leak(torch, cycle, 1000)
