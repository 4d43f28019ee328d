"""No call disturbs another thread's work or stream capture."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")

from cuda.bindings import driver as cu

from cudnn_compile import Plan
from cudnn_compile.cuda import driver
from cudnn_compile.pipeline.running import run_on_host_arrays
from cudnn_compile.runtime.launches import Launches, Prepared
from cudnn_compile.runtime.loaded import Loaded
from tests.emulator import fake_driver, streams
from tests.plans import ledger
from tests.streams.libraries import capturing, operands


def test_a_repeated_call_is_one_graph_launch_that_needs_no_capture(plan, monkeypatch):
    tensors = operands()
    launch = plan.bind(tensors)
    monkeypatch.delattr(cu, "cuStreamBeginCapture")
    with ledger() as held:
        for factor in (1, 2, 3):
            tensors["a"].set_late(factor, 0)
            launch()
            assert tensors["y"].factor() == 8 * factor
    assert held["graphs"] == 1


@pytest.mark.parametrize(("capability", "kind_and_port"), [(80, (0, 0)), (90, (1, 1))])
def test_a_graphs_kernels_overlap_where_direct_launches_do(capability, kind_and_port, plan, context, monkeypatch):
    monkeypatch.setattr(context, "device", replace(context.device, capability=capability))
    launch, before = plan.bind(operands()), set(fake_driver.objects)
    launch()
    launch()
    made = [each for handle, each in fake_driver.objects.items() if handle not in before]
    (graph,) = (value for kind, value in made if kind is cu.CUgraphExec)
    assert len(graph.work) == 3
    assert graph.edges == [(earlier, later, *kind_and_port) for earlier, later in pairwise(graph.work)]


def test_a_launch_that_is_not_our_kernel_stays_between_the_graphs(content, context):
    tensors, workspace = operands(), driver.Memory(context, content.workspace.size)
    addresses = {name: array.address for name, array in tensors.items()}
    kernels = Loaded(context, content.executable).prepare(addresses, {}, workspace.address, 0)
    seen = []

    def between():
        seen.append(tensors["y"].factor())
        tensors["a"].set_late(3, 0)

    mixed = Launches([*kernels.prepared, Prepared(between), Prepared(lambda: seen.append("next")), *kernels.prepared])
    merged = mixed.as_graphs(context, 0)
    merged()
    assert (len(merged.prepared), seen, tensors["y"].factor()) == (4, [8, "next"], 24)


def load_and_call(content, tensors, stream):
    plan = Plan(content)
    launch = plan.bind(tensors)
    for _ in range(3):
        launch(stream=stream)
    return plan


ENDINGS = {"closed": Plan.close, "dropped": lambda plan: None}


@pytest.mark.parametrize("blocking", [False, True], ids=["non-blocking", "blocking"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_plans_whole_life_leaves_another_threads_capture_alone(ending, blocking, content, context):
    tensors, ours = operands(), driver.Stream(context)
    for array in tensors.values():
        array.stream = ours.handle
    theirs = int(driver.check(cu.cuStreamCreate(0 if blocking else 1)))
    with ledger() as held, capturing(theirs), ThreadPoolExecutor(1) as other:
        other.submit(lambda: ENDINGS[ending](load_and_call(content, tensors, ours.handle))).result()
        assert held and not +held
    assert tensors["y"].factor() == 8


def test_running_on_host_arrays_leaves_a_capture_alone(plan, context):
    stream = driver.Stream(context)
    with capturing(stream.handle):
        results = run_on_host_arrays(plan, {"a": np.eye(8), "b": 2 * np.eye(8)})
    assert results["y"][0, 0] == 8


@pytest.mark.parametrize("ending", ENDINGS)
def test_kernels_outlast_their_launches(ending, content, context):
    tensors, stream = operands(), driver.Stream(context)
    streams.stall(stream.handle)
    ENDINGS[ending](load_and_call(content, tensors, stream.handle))
    assert tensors["y"].factor_now() == 8
