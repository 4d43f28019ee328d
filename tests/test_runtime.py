"""Loading and calling plans."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cudnn_compile
from cudnn_compile import DeviceError, InstallationError, Plan, PlanError, UsageError, ir, spec
from cudnn_compile.dtypes import DType
from cudnn_compile.plan import plan_file
from cudnn_compile.runtime import arrays, checks
from tests.lowering.graphs import graph, matmul, pointwise
from tests.plans import assert_right, build, ledger, with_cudnn_step
from tests.random_graphs import random_inputs

driver = pytest.importorskip("cudnn_compile.cuda.driver", exc_type=cudnn_compile.InstallationError)
from tests.emulator.arrays import DeviceArray  # noqa: E402

SQUARE = [8, 8]
# In place, with a host scalar.
UPDATE = graph(
    {"w": SQUARE, "g": SQUARE, "rate": {"is_pass_by_value": True}, "y": {"alias": "w"}},
    pointwise("MUL", ["g", "rate"], "t"),
    pointwise("SUB", "wt"),
)
# Several steps, with a workspace. It may run in place too, through a staged copy.
CHAIN = graph({"a": SQUARE, "b": SQUARE, "y": {"alias": "b"}}, matmul(result="t"), matmul("t"))


@pytest.fixture(scope="module")
def contents(pools):
    return {"update": build(UPDATE, pools), "chain": build(CHAIN, pools)}


@pytest.fixture
def update(contents):
    with Plan(contents["update"]) as plan:
        yield plan


@pytest.fixture
def chain(contents):
    with Plan(contents["chain"]) as plan:
        yield plan


@pytest.fixture
def place(machine):
    """Random inputs of a graph, and those as arrays on the GPU beside room for y."""

    def place(region, seed=0):
        inputs = random_inputs(region, seed)
        tensors = {
            t.name: DeviceArray.like(machine, t, inputs.get(t.name, 0)) for t in region.having("input", "output")
        }
        return inputs, tensors

    return place


def check(region, inputs, y):
    assert_right(region, inputs, {"y": y.numpy()})


def moved(array, **changes):
    return arrays.view_of("", array)._replace(**changes)


WRONG = {
    "`g` has dtype float16, but the plan takes FLOAT": lambda m, t: {"g": DeviceArray(m, np.zeros(SQUARE), DType.HALF)},
    r"`g` has shape \[64\], but the plan takes \[8, 8\]": lambda m, t: {"g": DeviceArray(m, np.zeros(64), DType.FLOAT)},
    r"`y` has strides \[1, 8\]": lambda m, t: {"y": DeviceArray(m, np.zeros(SQUARE), DType.FLOAT, (1, 8))},
    "`g` has an alignment of 4 bytes": lambda m, t: {"g": DeviceArray(m, np.zeros(SQUARE), DType.FLOAT, offset=4)},
    "`g` is not on a GPU": lambda m, t: {"g": np.zeros(SQUARE, np.float32)},
    "`g` is a list": lambda m, t: {"g": [1.0]},
    "`g` is on device 1, but `w` is on device 0": lambda m, t: {"g": moved(t["g"], ordinal=1)},
    "no tensor `gee`; it takes": lambda m, t: {"gee": t["g"]},
    "`y` overlaps `g` in memory; to work in place, declare `alias: g`": lambda m, t: {"y": t["g"]},
    "`y` overlaps `w` in memory$": lambda m, t: {"y": moved(t["w"], address=t["w"].address + 16)},
    "`y` overlaps `g`": lambda m, t: {"y": t["w"], "g": t["w"]},
    "host scalar `rate` is FLOAT and takes a number, not '1'": lambda m, t: {"rate": "1"},
}


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_tensor_is_named(message, update, place, machine):
    _, tensors = place(UPDATE)
    with pytest.raises(UsageError, match=message):
        update.execute({**tensors, "rate": 1, **WRONG[message](machine, tensors)})


def test_a_call_names_what_is_missing_before_it_allocates(chain, place):
    _, tensors = place(CHAIN)
    with pytest.raises(UsageError, match="no tensor was given for `a`, `b`"):
        chain()
    with pytest.raises(UsageError, match="`a` is not on a GPU"):
        chain(a=np.zeros(SQUARE, np.float32), b=tensors["b"])
    with pytest.raises(UsageError, match="pass `y` to `execute`"):
        chain(a=tensors["a"], b=tensors["b"])


@pytest.mark.parametrize("stream", ["12", 1.5, -1, True, object()])
def test_only_a_stream_passes_for_one(stream, chain, place):
    with pytest.raises(UsageError, match="not a CUDA stream"):
        chain.execute(place(CHAIN)[1], stream=stream)


@st.composite
def placed(draw, name, role):
    dim, stride = (tuple(draw(st.lists(st.integers(1, most), min_size=2, max_size=2))) for most in (4, 12))
    dtype = draw(st.sampled_from([DType.INT8, DType.HALF]))
    return ir.Tensor(name, dim, stride, dtype, role), draw(st.integers(0, 24))


@given(placed("x", "input"), placed("y", "output"))
def test_no_shared_byte_goes_unnoticed(x, y):
    def bytes_of(tensor, address):
        starts = [address + tensor.dtype.size * np.dot(index, tensor.stride) for index in np.ndindex(tensor.dim)]
        return {start + byte for start in starts for byte in range(tensor.dtype.size)}

    try:
        checks.check_overlaps([x, y])
    except UsageError:
        assert x[1] < y[1] + y[0].nbytes and y[1] < x[1] + x[0].nbytes
    else:
        assert not bytes_of(*x) & bytes_of(*y)


def test_column_slices_of_one_matrix_do_not_overlap():
    x, y = (ir.Tensor(role, (4, 8), (16, 1), DType.FLOAT, role) for role in ("input", "output"))
    checks.check_overlaps([(x, 0), (y, 32)])
    with pytest.raises(UsageError):
        checks.check_overlaps([(x, 0), (y, 36)])


@pytest.mark.parametrize(
    ("dtype", "given", "fault"),
    [
        ("INT32", 1.5, "an integer"),
        ("INT8", 128, "cannot hold"),
        ("UINT8", -1, "cannot hold"),
        ("FLOAT", None, "a number"),
    ],
)
def test_a_host_scalar_must_fit_its_type(dtype, given, fault):
    with pytest.raises(UsageError, match=fault):
        checks.scalar_value(ir.Tensor("s", (1,), (1,), DType[dtype], "scalar"), given)


def test_host_scalars_are_read_at_each_call_in_place(update, place):
    inputs, tensors = place(UPDATE)
    launch = update.bind({**tensors, "y": tensors["w"], "rate": 0.5})
    launch()
    launch(rate=2)
    launch({"rate": np.float32(1)})
    launch()
    np.testing.assert_allclose(tensors["w"].numpy(), inputs["w"] - 4 * inputs["g"], atol=1e-5)
    with pytest.raises(UsageError, match="no host scalar `speed`"):
        launch(speed=1)
    with pytest.raises(UsageError, match="`rate` has no value"):
        update.execute(tensors)


def test_a_product_in_place_reads_its_inputs_first(chain, place):
    inputs, tensors = place(CHAIN)
    chain.execute({**tensors, "y": tensors["b"]})
    check(CHAIN, inputs, tensors["b"])


def test_the_callers_workspace_is_the_only_one(chain, place, machine):
    inputs, tensors = place(CHAIN)
    size = chain.workspace_bytes
    workspace = DeviceArray(machine, np.zeros(size), DType.UINT8)
    with ledger() as held:
        chain.execute(tensors, workspace=workspace)
    assert held["memory"] <= 0 and workspace.numpy().any()
    check(CHAIN, inputs, tensors["y"])
    for message, changes in {
        f"has {size - 1} bytes, but the plan takes {size}": {"dim": (size - 1,)},
        "contiguous": {"stride": (2,)},
        "aligned": {"address": workspace.address + 8},
        "not on device 0": {"ordinal": None},
        "overlaps `.` in memory$": {"address": tensors["a"].address},
    }.items():
        with pytest.raises(UsageError, match=f"`workspace` .*{message}"):
            chain.execute(tensors, workspace=moved(workspace, **changes))


def test_a_binding_keeps_its_tensors_and_repeats_its_result(chain, place):
    inputs, tensors = place(CHAIN)
    launch, y = chain.bind(tensors), tensors["y"]
    del tensors
    for _ in range(3):
        launch()
    check(CHAIN, inputs, y)


def test_a_plan_whose_graph_cannot_be_built_is_launched_directly(chain, place, monkeypatch):
    refusal = driver.cu.CUresult.CUDA_ERROR_NOT_SUPPORTED, None
    monkeypatch.setattr(driver.cu, "cuGraphInstantiate", lambda *_: refusal)
    test_a_binding_keeps_its_tensors_and_repeats_its_result(chain, place)


def test_capture_records_the_work_and_refuses_host_scalars(chain, update, place, machine):
    (inputs, tensors), (_, others) = place(CHAIN), place(UPDATE)
    with machine:
        stream = driver.Stream(machine)
        replay = stream.capture(lambda: chain.execute(tensors, stream=stream.handle))
        assert not tensors["y"].numpy().any()
        replay.launch(stream.handle)
        check(CHAIN, inputs, tensors["y"])
        with pytest.raises(UsageError, match=r"freeze the host scalar `rate`.*one-element device tensor"):
            stream.capture(lambda: update.execute({**others, "rate": 1}, stream=stream.handle))


def test_each_threads_stream_has_a_workspace_of_its_own(chain, place, machine):
    with machine:
        jobs = [(*place(CHAIN, seed), driver.Stream(machine)) for seed in range(4)]

    def work(job):
        launch = chain.bind(job[1])
        for _ in range(10):
            launch(stream=job[2].handle)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, jobs))
    for inputs, tensors, _ in jobs:
        check(CHAIN, inputs, tensors["y"])
    assert len({chain.on_gpu(0).workspace(stream.handle) for *_, stream in jobs}) == 4


@pytest.fixture
def two_gpus(machine, monkeypatch):
    """Gives the two GPUs these models. Both are `machine`; the result lists the ordinals that get used."""

    def install(*devices):
        used = []
        monkeypatch.setattr(driver, "gpu_count", lambda: 2)
        monkeypatch.setattr(driver, "describe", devices.__getitem__)
        monkeypatch.setattr(driver, "context", lambda ordinal: used.append(ordinal) or machine)
        return used

    return install


def test_a_plan_runs_on_the_gpu_of_its_tensors(chain, place, machine, two_gpus):
    inputs, tensors = place(CHAIN)
    used = two_gpus(machine.device, machine.device)
    for ordinal in (1, 0, 1):
        chain.execute({name: moved(array, ordinal=ordinal) for name, array in tensors.items()})
    assert used == [1, 0]
    check(CHAIN, inputs, tensors["y"])


def test_a_plan_loads_if_any_gpu_suits_it_and_refuses_the_other(chain, place, machine, two_gpus, tmp_path):
    _, tensors = place(CHAIN)
    chain.save(tmp_path / "p.plan")
    used = two_gpus(replace(machine.device, name="Other"), machine.device)
    with cudnn_compile.load(tmp_path / "p.plan") as plan:
        plan.execute({name: moved(array, ordinal=1) for name, array in tensors.items()})
        with pytest.raises(PlanError, match="GPU 0 is Other"):
            plan.execute({name: moved(array) for name, array in tensors.items()})
    assert used == [1]


@pytest.mark.parametrize("change", [{"device": "NVIDIA B9 (sm_200, 1 SMs)"}, {"cudnn_version": "9.1.0"}])
def test_a_plan_for_another_machine_is_refused_with_its_command(change, contents, tmp_path):
    path = tmp_path / "my plan.plan"
    plan_file.write(replace(with_cudnn_step(contents["chain"]), **change), path)
    with pytest.raises(PlanError) as refusal:
        cudnn_compile.load(path)
    assert next(iter(change.values())) in str(refusal.value)
    assert str(refusal.value).endswith(f"cudnn-compile compile '{path}' -o {tmp_path}")


def made_with_nvrtc(content, version):
    return replace(content, libraries={**content.libraries, "nvrtc": version})


def test_a_plan_from_a_newer_cuda_than_the_drivers_names_both(contents, place, tmp_path):
    major = int(driver.version().split(".")[0])
    Plan(made_with_nvrtc(contents["chain"], f"{major}.99")).execute(place(CHAIN)[1])
    newer = made_with_nvrtc(contents["chain"], f"{major + 1}.0")
    plan_file.write(newer, tmp_path / "p.plan")
    message = rf"NVRTC {major + 1}\.0 needs a driver for CUDA {major + 1}, and this one is for CUDA {major}\..*rebuild"
    for use in (lambda: cudnn_compile.load(tmp_path / "p.plan"), lambda: Plan(newer).on_gpu(0)):
        with pytest.raises(PlanError, match=message):
            use()


def test_a_plan_of_cudnns_alone_is_too_new_only_if_it_does_not_load(contents, monkeypatch):
    def refuse(*_):
        raise DeviceError("cuDNN could not finalize EXECUTION_PLAN")

    no_kernels = made_with_nvrtc(replace(contents["chain"], steps=()), "99.0")
    assert Plan(no_kernels).on_gpu(0).loaded
    monkeypatch.setattr("cudnn_compile.runtime.loaded.Loaded.__init__", refuse)
    with pytest.raises(PlanError, match=r"NVRTC 99\.0 needs a driver for CUDA 99"):
        Plan(no_kernels).on_gpu(0)


def test_compiling_with_too_new_an_nvrtc_names_it(machine, monkeypatch):
    monkeypatch.setattr("cudnn_compile.cuda.nvrtc.version", lambda: "99.0")
    with pytest.raises(InstallationError, match=r"NVRTC 99\.0 needs a driver for CUDA 99.*upgrade the driver"):
        cudnn_compile.compile(spec.to_document(UPDATE), cache=False, effort="heuristic")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_use_after_fork_names_the_cause(chain, contents, place):
    inputs, tensors = place(CHAIN)
    launch, forking = chain.bind(tensors), multiprocessing.get_context("fork")
    messages = forking.SimpleQueue()
    uses = launch, lambda: chain.execute(tensors), lambda: chain(tensors), lambda: Plan(contents["update"]).on_gpu(0)

    def child():
        for use in uses:
            try:
                messages.put(f"it returned {use()}")
            except Exception as error:
                messages.put(repr(error))
        chain.close()

    process = forking.Process(target=child, daemon=True)
    process.start()
    process.join(30)
    assert process.exitcode == 0
    for message in (messages.get() for _ in uses):
        assert message.startswith("UsageError") and "forked after CUDA had started" in message and "spawn" in message
    launch()
    check(CHAIN, inputs, tensors["y"])


def test_a_driver_that_another_library_started_before_a_fork_names_the_cause(monkeypatch):
    monkeypatch.setattr(driver.cu, "cuInit", lambda flags: (driver.cu.CUresult.CUDA_ERROR_NOT_INITIALIZED,))
    with pytest.raises(InstallationError, match=r"forked after CUDA had started.*spawn"):
        driver.gpu_count.__wrapped__()


def test_an_unverified_plan_is_verified_on_load_and_replaced_if_wrong(contents, place, tmp_path):
    right = contents["chain"]
    plan_file.write(replace(right, verified=False, steps=right.steps[1:]), tmp_path / "p.plan")
    inputs, tensors = place(CHAIN)
    with cudnn_compile.load(tmp_path / "p.plan") as plan:
        assert plan.content.verified
        plan.execute(tensors)
        check(CHAIN, inputs, tensors["y"])


def test_closing_frees_everything_and_ends_all_calls(contents, place):
    _, tensors = place(CHAIN)
    with ledger() as held:
        with Plan(contents["chain"]) as plan:
            launch = plan.bind(tensors)
            for _ in range(3):
                launch()
            assert held["memory"] and held["modules"]
        plan.close()
        for call in (launch, lambda: plan.execute(tensors)):
            with pytest.raises(UsageError, match="closed"):
                call()
        del launch, call
        assert not +held


def test_a_dropped_plan_frees_everything(contents, place):
    _, tensors = place(CHAIN)
    with ledger() as held:
        Plan(contents["chain"]).execute(tensors)
        assert held and not +held


def test_loading_imports_none_of_the_compiler(chain, tmp_path):
    chain.save(tmp_path / "p.plan")
    script = (
        "import sys, cudnn_compile; cudnn_compile.load(sys.argv[1]).on_gpu(0);"
        "print({'pydantic', 'yaml', 'click', 'cudnn_compile.tune', 'cudnn_compile.spec'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, tmp_path / "p.plan"]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True) == "set()\n"
