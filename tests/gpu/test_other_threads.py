"""No call disturbs another thread, and a binding's graph is the one that stream capture would give."""

import ctypes
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from cudnn_compile import Plan
from cudnn_compile.plan.steps import Schedule, Workspace
from cudnn_compile.rounding import round_up
from tests.gpu.small_plans import product_operands, products, stall, values
from tests.plans import ledger

pytestmark = pytest.mark.usefixtures("gpu")


def test_another_thread_may_synchronize_while_bindings_warm_up(pools, torch):
    tensors, done, failures = product_operands(torch), threading.Event(), []

    def synchronize():
        while not done.is_set():
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                failures.append(error)

    with Plan(products(pools)) as plan:
        other = threading.Thread(target=synchronize)
        other.start()
        try:
            for _ in range(100):
                launch = plan.bind(tensors)
                for _ in range(3):
                    launch()
        finally:
            done.set()
            other.join()
        assert not failures and values(tensors["y"]) == {8}


@pytest.mark.parametrize("ending", ["closed", "dropped"])
@pytest.mark.parametrize("engine", ["generated", "cudnn"])
def test_a_plans_whole_life_leaves_another_threads_capture_alone(engine, ending, pools, torch):
    content, tensors, side = products(pools, engine), product_operands(torch), torch.cuda.Stream()
    counter, capturing = torch.zeros(1, device="cuda").add_(0), torch.cuda.Stream()

    def live():
        plan = Plan(content)
        launch = plan.bind(tensors)
        for _ in range(3):
            launch(stream=side.cuda_stream)
        y = plan(a=tensors["a"], b=tensors["b"], stream=side)["y"]
        if ending == "closed":
            plan.close()
        return y

    gc.collect()
    with ThreadPoolExecutor(1) as other, torch.cuda.graph(captured := torch.cuda.CUDAGraph(), stream=capturing):
        counter.add_(1)
        y = other.submit(live).result()
        counter.add_(1)
    captured.replay()
    torch.cuda.synchronize()
    assert counter.item() == 2 and values(y) == values(tensors["y"]) == {8}


@pytest.mark.parametrize("ending", ["closed", "dropped"])
def test_the_end_of_a_plan_waits_for_its_work(ending, pools, torch):
    plan, tensors, side = Plan(products(pools)), product_operands(torch), torch.cuda.Stream()
    workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cuda")  # so that the plan frees none
    plan.on_gpu(0)
    torch.cuda.synchronize()
    is_stalled = stall(torch, side.cuda_stream)
    with torch.cuda.stream(side):
        plan.execute(tensors, workspace=workspace)
    if ending == "closed":
        plan.close()
    del plan
    assert not is_stalled() and values(tensors["y"]) == {8}


def edges_of(graph):
    """The bytes of each edge's data. They are read without the bindings, whose versions differ here."""
    get_edges, count = ctypes.CDLL("libcuda.so.1").cuGraphGetEdges_v2, ctypes.c_size_t(64)
    sources, targets, data = ((ctypes.c_uint64 * count.value)() for _ in range(3))
    assert get_edges(ctypes.c_void_p(int(graph)), sources, targets, data, ctypes.byref(count)) == 0
    return data[: count.value]


def test_a_bindings_graph_has_the_edges_that_capture_gives(gpu, pools, torch, monkeypatch):
    from cudnn_compile.cuda import driver

    content, tensors, edges, instantiate = products(pools), product_operands(torch), [], driver.cu.cuGraphInstantiate

    def noting_edges(graph, flags):
        edges.append(edges_of(graph))
        return instantiate(graph, flags)

    monkeypatch.setattr(driver.cu, "cuGraphInstantiate", noting_edges)
    with gpu, Plan(content) as plan:
        launch, stream = plan.bind(tensors), driver.Stream(gpu)
        for _ in range(3):
            tensors["y"].zero_()
            launch()
            assert values(tensors["y"]) == {8}
        stream.capture(lambda: plan.execute(tensors, stream=stream.handle))
    built, captured = edges
    assert built == captured and len(built) == len(content.executable.launches) - 1


def test_cudnns_launches_keep_their_place_between_graphs(pools, torch):
    ours, cudnns = products(pools), products(pools, "cudnn")
    parts = (ours, "a", "first"), (cudnns, "first", "second"), (ours, "second", "y")  # each reads the one before
    steps, offsets, size = [], {"first": 0, "second": 2**16}, 2**17
    for number, (content, source, result) in enumerate(parts):
        assert not content.workspace.windows
        names = {"a": source, "y": result} | {name: f"{number}:{name}" for name in content.workspace.offsets}
        offsets |= {names[name]: size + offset for name, offset in content.workspace.offsets.items()}
        size += round_up(content.workspace.size, 1024)
        steps += Schedule(content.steps).renamed(names).steps
    tensors = product_operands(torch)
    with Plan(replace(ours, steps=tuple(steps), workspace=Workspace(size, offsets))) as plan, ledger() as held:
        launch = plan.bind(tensors)
        for value in (1, 2, 3):
            tensors["a"].fill_(value)
            launch()
            assert values(tensors["y"]) == {512 * value}
        assert held["graphs"] >= 2
