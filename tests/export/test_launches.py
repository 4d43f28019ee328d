"""Both runtimes make the same calls: to the driver of an emulated Hopper GPU, and to the real cuDNN."""

import ctypes
import json
import struct
from ctypes import POINTER, c_int, c_int64, c_void_p
from dataclasses import replace
from unittest import mock

import pytest

pytest.importorskip("cuda.bindings")

import cudnn_compile
from benchmarks.export import Created
from cudnn_compile import DeviceError, Plan, PlanError, devices
from cudnn_compile.cuda import cudnn, cudnn_backend, driver
from cudnn_compile.cuda.cudnn_enums import ENUMS
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Tensor
from cudnn_compile.passes.assembly import executable
from cudnn_compile.runtime.loaded import Loaded
from cudnn_compile.runtime.scalars import Scalar
from tests.candidates import candidates
from tests.emulator import c_library, fake_driver
from tests.export.building import Memory, exported
from tests.lowering.graphs import SUITE, graph, matmul
from tests.plans import assert_right, build, ledger
from tests.random_graphs import random_inputs

pytestmark = pytest.mark.usefixtures("compilers", "emulated")

_COUNTED = ("cudnnBackendCreateDescriptor", "cudnnBackendDestroyDescriptor")  # by `ledger`


def launch_attributes(config):
    """Each one's id and first word. The binding does not read them from a structure that C filled."""
    address, count = struct.unpack("40xQI", ctypes.string_at(config.getPtr(), 52))
    return [struct.unpack("i4xi", ctypes.string_at(address + 72 * index, 12)) for index in range(count)]


@pytest.fixture
def calls(monkeypatch):
    """What the driver is told of each kernel: its attributes, its tensor maps, and its launches or nodes."""
    seen, real_work = [], fake_driver._kernel_work

    def kernel_work(config, handle, parameters):
        sizes = fake_driver.objects[int(handle)][1].argument_sizes
        values = map(ctypes.string_at, ctypes.cast(parameters, POINTER(c_void_p))[: len(sizes)], sizes)
        settings = launch_attributes(config) if hasattr(config, "attrs") else None
        seen.append((config.gridDimX, config.blockDimX, config.sharedMemBytes, settings, list(values)))
        return real_work(config, handle, parameters)

    def watch(name, summary):
        real = getattr(driver.cu, name)
        monkeypatch.setattr(driver.cu, name, lambda *given: seen.append((name, summary(*given))) or real(*given))

    monkeypatch.setattr(fake_driver, "_kernel_work", kernel_work)
    watch("cuFuncSetAttribute", lambda function, *setting: setting)
    watch("cuTensorMapEncodeTiled", lambda *given: [list(map(int, x)) if type(x) is list else x for x in given])
    watch("cuGraphInstantiate", lambda built, flags: [edge[2:] for edge in fake_driver.objects[int(built)][1].edges])
    return seen


def test_tensor_maps_attributes_and_dependent_launch_are_as_in_python(pools, machine, calls, monkeypatch, tmp_path):
    whole, hopper = (
        graph({"a": [64, 64], "b": [64, 64]}, matmul("a", "b"), io="HALF"),
        replace(pools.device, capability=90),
    )
    schedule = next(each for each in candidates(whole, hopper, "hopper")[1] if "cluster" not in each.engine)
    built, plain = pools.compile(schedule), build(whole, pools)
    (step,) = built.steps
    step = replace(step, launches=(replace(step.launches[0], carveout=50), *step.launches[1:]))
    content = replace(plain, device=hopper.model, steps=(step, step), workspace=executable(built).workspace)
    assert step.launches[0].maps
    monkeypatch.setitem(fake_driver._ATTRIBUTES, "COMPUTE_CAPABILITY_MAJOR", 9)
    monkeypatch.setattr(machine, "device", hopper)
    inputs = random_inputs(whole, 0)
    memory = Memory(Plan(content), inputs)

    calls.clear()
    with Created(exported(content, tmp_path)) as created:
        memory.run(created)
        memory.run(created)
    assert_right(whole, inputs, memory.results())
    from_c = calls.copy()

    calls.clear()
    with machine:
        launches = Loaded(machine, content.executable).prepare(memory.given, {}, memory.workspace, 0)
        launches()
        launches.as_graphs(machine, 0)()
    assert from_c == calls
    assert any(each[3:4] == ([(6, 1)],) for each in calls)  # programmatic stream serialization
    assert calls[-1][1] and set(calls[-1][1]) == {(1, 1)}  # programmatic edges


@pytest.fixture(scope="module")
def with_cudnn(libraries, machine):
    """cuDNN's plan for an H100, which is given two more scalars and a constant than it reads, and run twice."""
    content = cudnn_compile.compile(SUITE / "wgrad_stem.yaml", target="h100", whole_graph=True).content
    ((launch,),) = (step.launches for step in content.steps)
    scalars = Tensor("real", (1,), (1,), DType.FLOAT, "scalar"), Tensor("whole", (1,), (1,), DType.INT32, "scalar")
    more = {"uids": (*launch.uids, 71, 72), "operands": (*launch.operands, "real", "whole")}
    launch = replace(launch, **more, constants=((73, struct.pack("<f", -1e-5)),))
    step = replace(content.steps[0], launches=(launch, launch))
    return replace(content, device=machine.device.model, tensors=(*content.tensors, *scalars), steps=(step,))


@pytest.fixture
def cudnn_calls(monkeypatch):
    """The real cuDNN, but for what needs a driver: an H100's properties stand for the handle, and nothing runs.

    Returns what each execution was given, and a library that gives C the same.
    """
    library, seen, streams, packs = cudnn_backend.library(), [], [0], {}
    properties = cudnn._properties_descriptor(devices.load_target("h100").properties)
    attributes, types, real_set = ENUMS["ATTRIBUTE"], ENUMS["TYPE"], library.cudnnBackendSetAttribute

    def set_attribute(descriptor, name, kind, count, values):
        if kind in (types["INT64"], types["VOID_PTR"]):  # cuDNN does not let a variant pack be read back
            packs[getattr(descriptor, "value", descriptor), name] = ctypes.cast(values, POINTER(c_int64))[:count]
        if name != attributes["EXECUTION_PLAN_HANDLE"]:
            return real_set(descriptor, name, kind, count, values)
        assert (kind, count) == (types["HANDLE"], 1)
        in_its_place = attributes["EXECUTION_PLAN_DEVICEPROP"], types["BACKEND_DESCRIPTOR"]
        return real_set(descriptor, *in_its_place, 1, ctypes.byref(properties.pointer))

    def execute(handle, plan, pack):
        parts = (attributes[f"VARIANT_PACK_{part}"] for part in ("UNIQUE_IDS", "DATA_POINTERS", "WORKSPACE"))
        uids, pointers, workspace = (packs[getattr(pack, "value", pack), part] for part in parts)
        bound = {
            uid: ctypes.string_at(at, 4) if 71 <= uid <= 73 else at for uid, at in zip(uids, pointers, strict=True)
        }
        needed, size = c_int64(), (attributes["EXECUTION_PLAN_WORKSPACE_SIZE"], types["INT64"])
        assert not library.cudnnBackendGetAttribute(plan, *size, 1, c_int64(), ctypes.byref(needed))
        seen.append((bound, workspace, needed.value, streams[-1]))
        return 0

    stand_ins = {
        "cudnnCreate": ([POINTER(c_void_p)], lambda handle: handle.__setitem__(0, 64) or 0),
        "cudnnDestroy": ([c_void_p], lambda handle: 0),
        "cudnnSetStream": ([c_void_p] * 2, lambda handle, stream: streams.append(stream or 0) or 0),
        "cudnnBackendSetAttribute": ([c_void_p, c_int, c_int, c_int64, c_void_p], set_attribute),
        "cudnnBackendExecute": ([c_void_p] * 3, execute),
        **{name: (each.argtypes, each) for name in _COUNTED for each in [getattr(library, name)]},
    }
    for name, (_, function) in stand_ins.items():
        monkeypatch.setattr(library, name, function)
    looked_up = {
        name: (kinds, lambda *given, n=name: getattr(library, n)(*given)) for name, (kinds, _) in stand_ins.items()
    }
    return seen, c_library.shared_library(looked_up)


def test_cudnn_is_given_the_same_plan_and_variant_pack_as_in_python(with_cudnn, cudnn_calls, machine, tmp_path):
    seen, stand_ins = cudnn_calls
    addresses = {tensor.name: (index + 1) << 32 for index, tensor in enumerate(with_cudnn.tensors[:-2])}
    moves = [(addresses, 0.1, 0), (addresses, 0.25, 2), ({**addresses, "x": 9 << 32}, 0.25, 0)]
    export = exported(with_cudnn, tmp_path, libraries=[stand_ins])
    with ledger() as held, Created(export) as created:
        for given, real, stream in moves:
            created.run(given | {"real": real, "whole": -7}, {}, 8 << 32, stream)
        assert held["descriptors"] == 5  # one plan, and a pack for each launch on each stream
    assert not held["descriptors"]
    from_c = seen.copy()

    seen.clear()
    scalars = {"real": Scalar(DType.FLOAT), "whole": Scalar(DType.INT32)}
    scalars["whole"].set(-7)
    with mock.patch("cudnn_compile.runtime.cudnn_loader.cudnn_handle") as handle:
        handle.return_value = mock.MagicMock(pointer=c_void_p(64), stream=0)
        loaded = Loaded(machine, with_cudnn.executable)
    for given, real, stream in moves:
        scalars["real"].set(real)
        loaded.prepare(given, scalars, 8 << 32, stream)()
    assert from_c == seen and len(seen) == 6 and seen[0][0][71] == struct.pack("<f", 0.1) and seen[0][2] > 0


def test_another_cudnn_and_its_failures_are_reported(with_cudnn, cudnn_calls, tmp_path):
    with pytest.raises(PlanError, match=f"with cuDNN 9.1.0, but this process has cuDNN {cudnn.version()}; compile"):
        Created(exported(replace(with_cudnn, cudnn_version="9.1.0"), tmp_path / "older"))
    (step,) = with_cudnn.steps
    damaged = replace(step, launches=(replace(step.launches[0], plan=json.dumps({"a": 1}).encode()),))
    export = exported(replace(with_cudnn, steps=(damaged,)), tmp_path / "damaged", libraries=[cudnn_calls[1]])
    with ledger() as held, pytest.raises(DeviceError, match=r"^cudnnBackend\w+ failed: CUDNN_STATUS_\w+"):
        Created(export)
    assert not held["descriptors"]
