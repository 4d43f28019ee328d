"""Exported C, run beside the Python runtime."""

import ctypes
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")

from benchmarks.export import Created
from cudnn_compile import DeviceError, InstallationError, PlanError, UsageError, spec
from cudnn_compile.cuda import driver
from cudnn_compile.sizes.samples import corners
from tests.export import campaign
from tests.export.building import (
    Memory,
    assert_runs_as_python_does,
    assert_same_bits,
    both_runtimes,
    exported,
    host_weights,
)
from tests.lowering.graphs import graph, pointwise
from tests.plans import build, ledger, mlp
from tests.random_graphs import random_inputs
from tests.weights import marked

pytestmark = pytest.mark.usefixtures("compilers")


@pytest.fixture(scope="module")
def whole():
    return marked(mlp(2), lambda name: name != "x0")


@pytest.fixture(scope="module")
def export(whole, pools, tmp_path_factory):
    return exported(build(whole, pools, exclude=["cudnn"]), tmp_path_factory.mktemp("mlp"))


@pytest.fixture
def runtimes(export, whole, tmp_path):
    with both_runtimes(export, whole, random_inputs(whole, 0), tmp_path) as both:
        yield both


def expected(model, inputs):
    model.execute((memory := Memory(model, inputs)).views)
    return memory.results()


def watching(name):
    return mock.patch.object(driver.cu, name, wraps=getattr(driver.cu, name))


def test_a_random_graph_gives_the_same_bits(pools, tmp_path):
    assert campaign.check(0, False, pools, tmp_path, ["-O0"])


def test_calls_follow_their_tensors_through_any_sequence_of_moves(whole, runtimes):
    (model, created), rng = runtimes, random.Random(0)
    inputs = [random_inputs(whole, seed) for seed in range(3)]
    results, memories = [expected(model, each) for each in inputs], [Memory(model, each) for each in inputs]
    chosen = [0, 0, 0]
    for _ in range(40):
        chosen = [rng.randrange(3) if rng.random() < 0.3 else each for each in chosen]
        read, written, scratch = (memories[each] for each in chosen)
        with driver.context(0):
            driver.set_bytes(written.given["y"], 0xFF, whole.tensors["y"].nbytes, 0)
        created.run({"x0": read.given["x0"], "y": written.given["y"]}, {}, scratch.workspace)
        assert_same_bits(written.results(), results[chosen[0]])


def test_a_repeated_call_is_one_graph_whose_nodes_are_updated(whole, runtimes, emulated):
    model, created = runtimes
    first, second = (Memory(model, random_inputs(whole, 0)) for _ in range(2))
    names = ("cuLaunchKernelEx", "cuGraphInstantiate", "cuGraphExecKernelNodeSetParams", "cuGraphLaunch")

    def counts(given):
        with watching(names[0]) as a, watching(names[1]) as b, watching(names[2]) as c, watching(names[3]) as d:
            created.run(given, {}, first.workspace)
        return [each.call_count for each in (a, b, c, d)]

    assert counts(first.given) == [len(model.content.executable.calls.launches), 0, 0, 0]
    assert [counts(first.given), counts(first.given)] == [[0, 1, 0, 1], [0, 0, 0, 1]]
    assert counts(first.given | {"y": second.given["y"]}) == [0, 0, 1, 1]
    assert_same_bits(second.results(), first.results())


@pytest.mark.parametrize("refused", ["cuGraphAddKernelNode", "cuGraphInstantiate", "cuGraphExecKernelNodeSetParams"])
def test_without_graphs_the_kernels_are_launched_one_by_one(refused, whole, runtimes, emulated):
    (model, created), inputs = runtimes, random_inputs(whole, 0)
    first, second, right = Memory(model, inputs), Memory(model, inputs), expected(model, inputs)
    with mock.patch.object(driver.cu, refused, return_value=(driver.cu.CUresult.CUDA_ERROR_NOT_SUPPORTED, 0)) as fake:
        for y in (first, first, second, second):
            created.run(first.given | {"y": y.given["y"]}, {}, first.workspace)
            assert_same_bits(y.results(), right)
    assert fake.call_count == 1


def test_a_call_is_captured_into_the_callers_graph(whole, runtimes, machine):
    (model, created), inputs = runtimes, random_inputs(whole, 1)
    warm, memory = Memory(model, inputs), Memory(model, inputs)
    with machine:
        stream = driver.Stream(machine)
        for _ in range(3):
            warm.run(created, stream.handle)
        replay = stream.capture(partial(created.run, memory.given, {}, warm.workspace, stream.handle))
        warm.run(created, stream.handle)  # the capture keeps its own addresses
        replay.launch(stream.handle)
    assert_same_bits(memory.results(), expected(model, inputs))


def test_threads_share_a_plan_and_each_has_its_own_error(whole, runtimes, machine):
    model, created = runtimes

    def serve(seed):
        memory = Memory(model, random_inputs(whole, seed))
        with machine:
            stream = driver.Stream(machine)
        for _ in range(4):
            memory.run(created, stream.handle)
            with pytest.raises(UsageError, match=f"alignment of {2**seed} bytes"):
                created.run(memory.given | {"y": memory.given["y"] + 2**seed}, {}, memory.workspace, stream.handle)
        return memory.results()

    with ThreadPoolExecutor(4) as threads:
        for seed, results in enumerate(threads.map(serve, range(4))):
            assert_same_bits(results, expected(model, random_inputs(whole, seed)))


def test_a_wrong_call_launches_nothing_and_spoils_no_later_one(whole, runtimes):
    (model, created), inputs = runtimes, random_inputs(whole, 0)
    memory = Memory(model, inputs)
    x, weight = memory.given["x0"], created.get_weight("scale").data
    for change, workspace, message in [
        ({"x0": None}, memory.workspace, "no memory was given for `x0`"),
        ({}, None, "no memory was given for the workspace"),
        ({}, memory.workspace + 8, "the workspace has an alignment of 8 bytes, but the plan takes 16"),
        ({"y": x + 16}, memory.workspace, "`y` overlaps `x0` in memory; to work in place, declare `alias: x0`"),
        ({"y": weight}, memory.workspace, "`y` overlaps `scale`"),
        ({"x0": memory.workspace + 16}, memory.workspace, "the workspace overlaps `x0` in memory$"),
    ]:
        memory.run(created)
        with watching("cuLaunchKernelEx") as launch, pytest.raises(UsageError, match=message):
            created.run(memory.given | change, {}, workspace)
        assert not launch.called
    memory.run(created)
    assert_same_bits(memory.results(), expected(model, inputs))
    export = created.export
    assert export.function("run")(None, None, None) == export.function("run")(created.handle, None, None) == 1
    assert export.function("create")(0, None) == export.function("find_tensor")(None) + 2 == 1
    export.function("destroy")(None)


def test_all_is_given_back_whichever_call_to_the_driver_fails(export, whole, emulated, tmp_path):
    inputs = random_inputs(whole, 0)
    with both_runtimes(export, whole, inputs, tmp_path) as (model, _):
        memory = Memory(model, inputs)

    def use():
        with Created(export) as created:
            created.set_weights(host_weights(whole, inputs))
            for stream in (0, 0, 2, 2):
                memory.run(created, stream)

    with ledger() as held:
        use()
    assert held["graphs"] == 0 and "graphs" in held and not any(held.values())
    for name in ("cuModuleGetFunction", "cuMemcpyHtoDAsync", "cuLaunchKernelEx", "cuGraphLaunch"):
        real, results = getattr(driver.cu, name), iter([None, (driver.cu.CUresult.CUDA_ERROR_LAUNCH_FAILED, 0)])
        failing = mock.patch.object(driver.cu, name, lambda *given, r=real, it=results: next(it) or r(*given))
        with ledger() as held, failing, pytest.raises(DeviceError, match=f"^{name} failed: CUDA_ERROR_LAUNCH_FAILED"):
            use()
        assert not any(held.values()), name


def test_many_workspaces_hold_no_more_than_so_many_graphs(whole, runtimes, emulated, machine):
    model, created = runtimes
    memory, room = Memory(model, random_inputs(whole, 0)), driver.Memory(machine, model.workspace_bytes + 16 * 70)
    with ledger() as held, mock.patch("tests.emulator.streams.submit"):
        for offset in range(2 * 70):
            created.run(memory.given, {}, room.address + offset // 2 * 16)
    assert held["graphs"] == 64


def test_the_machine_is_checked_as_load_checks_it(export, emulated):
    from tests.emulator import fake_driver

    with pytest.raises(InstallationError, match="there is no GPU 1: 1 are visible"):
        Created(export, device=1)
    smaller = mock.patch.dict(fake_driver._ATTRIBUTES, MULTIPROCESSOR_COUNT=2)
    with smaller, pytest.raises(PlanError, match=r"4 SMs\), but GPU 0 is Emulated GPU \(sm_80, 2 SMs\); compile"):
        Created(export)
    older = mock.patch.object(driver.cu, "cuDriverGetVersion", return_value=(0, 11080))
    with older, pytest.raises(PlanError, match=r"too new for the driver: .* this one is for CUDA 11\.8"):
        Created(export)
    absent = mock.patch.object(driver.cu, "cuInit", return_value=(driver.cu.CUresult.CUDA_ERROR_NO_DEVICE,))
    with absent, pytest.raises(InstallationError, match=r"no usable GPU \(CUDA_ERROR_NO_DEVICE"):
        Created(export)


def test_host_scalars_and_a_copy_that_is_left_out_in_place(pools, machine, tmp_path):
    scalar = {"dim": [1], "is_pass_by_value": True}
    tensors = {"table": [6, 4], "rows": {"dim": [2], "data_type": "INT32"}, "x": [2, 4], "new": {"alias": "table"}}
    tensors |= {"rate": {**scalar, "data_type": "DOUBLE"}, "shift": {**scalar, "data_type": "INT8"}}
    scatter = {"tag": "SCATTER", "axis": 0, "inputs": {"X": "table", "INDEX": "rows", "UPDATES": "u"}}
    nodes = pointwise("MUL", ["x", "rate"], "t"), pointwise("ADD", ["t", "shift"], "u")
    whole = graph(tensors, *nodes, {**scatter, "outputs": {"Y": "new"}}, outputs=["new"], io="FLOAT")
    inputs = {"table": np.zeros((6, 4)), "rows": np.array([4, 1]), "x": np.ones((2, 4)), "rate": 0.5, "shift": 3}
    export = exported(build(whole, pools), tmp_path)
    assert any(launch.is_copy for launch in export.content.executable.launches)
    with both_runtimes(export, whole, inputs, tmp_path) as (model, created):
        apart, in_place = Memory(model, inputs), Memory(model, inputs, in_place=True)
        for step, memory in enumerate([apart, apart, apart, in_place, in_place, apart, apart]):
            created.run(memory.given | {"rate": step // 2, "shift": -128}, {}, apart.workspace)
            assert memory.results()["new"][:, 0].tolist() == [0, step // 2 - 128, 0, 0, step // 2 - 128, 0]
        with pytest.raises(UsageError, match="`shift` is INT8, which cannot hold 128"):
            created.run(apart.given | {"shift": 128}, {}, apart.workspace)
        with machine, pytest.raises(UsageError, match="a CUDA graph would freeze the host scalar"):
            (stream := driver.Stream(machine)).capture(partial(apart.run, created, stream.handle))


def test_column_slices_of_one_matrix_do_not_overlap(pools, machine, tmp_path):
    sliced = {"dim": [4, 8], "stride": [24, 1]}
    whole = graph({"x": sliced, "y": sliced}, pointwise("NEG", "x"), io="FLOAT")
    values = np.arange(96, dtype=np.float32).reshape(4, 24)
    matrix = driver.Memory(machine, values.nbytes + 96)
    with machine, Created(exported(build(whole, pools), tmp_path)) as created:
        driver.upload(matrix.address, values.ctypes.data, values.nbytes)
        for columns in (4, 20):
            with pytest.raises(UsageError, match="overlaps"):
                created.run({"x": matrix.address, "y": matrix.address + 4 * columns}, {}, None)
        created.run({"x": matrix.address + 64, "y": matrix.address}, {}, None)
        after = np.frombuffer(driver.download(matrix.address, values.nbytes), np.float32).reshape(4, 24)
    np.testing.assert_array_equal(after, np.hstack([-values[:, 16:], values[:, 8:]]))


RANGED = {
    "params": {"T": 9, "B": 2},
    "ranges": {"T": [1, 20], "B": [1, 3]},
    "requires": ["B * T <= 48"],
    "io_data_type": "HALF",
    "tensors": {"x": {"dim": ["B", "T", 8]}, "w": {"dim": [8], "weight": True}, "n": {"value": "T // 2 + 1"}},
    "nodes": [
        pointwise("EXP", "w", "e"),
        pointwise("MUL", "xe", "h"),
        {"tag": "SOFTMAX", "axis": 1, "inputs": {"X": "h"}, "outputs": {"Y": "p"}},
        {"tag": "SLICE", "slices": [[0, "B"], ["T - 1", "T"], [0, 8]], "inputs": {"X": "p"}, "outputs": {"Y": "l"}},
        pointwise("MUL", "ln"),
    ],
    "outputs": ["y", "p"],
}


def test_one_export_serves_every_size_in_its_ranges_and_names_one_outside(pools, tmp_path):
    whole = spec.load(RANGED)
    content = build(whole, pools)
    settings = [setting for each in content.bands for setting in corners(each.band)]
    assert len(content.bands) > 1
    export = assert_runs_as_python_does(content, whole, tmp_path, [*settings, {"T": 7, "B": 2}, *settings[::-3]])
    index = export.function("find_tensor")(b"p")
    tensor = export.describe("tensor", index, export.params({"T": 7, "B": 2}))
    assert (tensor.dim[: tensor.rank], tensor.stride[: tensor.rank], tensor.bytes) == ([2, 7, 8], [56, 8, 1], 224)
    assert export.describe("tensor", index, None).bytes >= 48 * 16
    inputs = random_inputs(whole.typical, 0)
    with both_runtimes(export, whole, inputs, tmp_path) as (model, created):
        memory = Memory(model, inputs)
        for setting, message in [
            ({"T": 21, "B": 1}, "T is 21, but its range is 1 to 20"),
            ({"T": 1, "B": 0}, "B is 0, but its range is 1 to 3"),
            ({"T": 17, "B": 3}, r"the graph requires B \* T <= 48, but has T=17, B=3"),
        ]:
            with pytest.raises(UsageError, match=message):
                created.run(memory.given, setting, memory.workspace)
        arguments = export.arguments(memory.given, memory.params, memory.workspace)
        arguments.params = None
        with pytest.raises(UsageError, match="the parameter T has no value"):
            export.check(export.function("run")(created.handle, ctypes.byref(arguments), None))
        # The same addresses, at sizes where they overlap.
        close = memory.given | {"y": memory.given["p"] + 64}
        created.run(close, {"T": 2, "B": 2}, memory.workspace)
        with pytest.raises(UsageError, match="overlaps"):
            created.run(close, {"T": 3, "B": 2}, memory.workspace)
