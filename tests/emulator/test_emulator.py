"""The emulator runs each kind of generated kernel, and fails where a GPU would."""

import ctypes
import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")

from cudnn_compile import reference
from cudnn_compile.backends import generated
from cudnn_compile.backends.cudnn import lowering
from cudnn_compile.backends.generated.codegen.source import with_headers
from cudnn_compile.cuda import cudnn, driver, nvrtc
from cudnn_compile.diagnostics import DeviceError
from cudnn_compile.dtypes import DType
from cudnn_compile.reference.accuracy import wrong_outputs
from tests import emulator
from tests.emulator.arrays import DeviceArray, _capsule_pointer, _Head
from tests.lowering.graphs import graph, matmul, norm, pointwise, wgrad


@pytest.fixture
def emulated(machine):
    if not emulator.is_plugged_in():
        pytest.skip("tests the emulator, and there is a real GPU")
    with machine:
        yield machine


def launch(context, source, entry, addresses, grid=1, block=32, shared_bytes=0, stream=0):
    """Returns the module, which must outlive the launch."""
    module = driver.Module(context, nvrtc.compile_kernel(source, context.device.architecture))
    arguments = [ctypes.c_uint64(address) for address in addresses]
    kernel = driver.Kernel(module, entry, shared_bytes)
    kernel.set_attribute("CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES", shared_bytes)
    call, _kept_alive = kernel.prepare(grid, block, arguments, stream)
    driver.check(call())
    return module


def run(context, body, array, **shape):
    source = with_headers(f'#include "types.cuh"\nextern "C" __global__ void k(float* p) {{ {body} }}')
    return launch(context, source, "k", [array.address], **shape)


def channels_last(*dim):
    return {"dim": list(dim), "layout": "channels_last"}


PADDED = wgrad(2, pre_padding=[1, 1], post_padding=[1, 1])
REGIONS = {
    "map": lambda: graph(
        {"a": [33, 64], "b": [64]}, pointwise("ADD", "ab", "t"), pointwise("GELU_FWD", "t"), io="HALF"
    ),
    "rows": lambda: graph({"x": [5, 1024], "scale": [1, 1024], "eps": {"value": 1e-5}}, norm(), io="BFLOAT16"),
    "gemm": lambda: graph({"a": [40, 50], "b": [50, 24]}, matmul()),
    "depthwise": lambda: graph(
        {"x": channels_last(2, 64, 9, 9), "dy": channels_last(2, 64, 9, 9), "y": [64, 1, 3, 3]}, PADDED, io="HALF"
    ),
    "narrow": lambda: graph(
        {"x": channels_last(2, 3, 16, 16), "dy": channels_last(2, 32, 16, 16), "y": [32, 3, 3, 3]}, PADDED, io="HALF"
    ),
}


@pytest.mark.parametrize("name", REGIONS)
def test_each_template_matches_the_reference(name, emulated):
    region, random = REGIONS[name](), np.random.default_rng(0)
    schedules = generated.fast(region, emulated.device)
    schedule = next(s for s in schedules if s.engine.startswith(name))
    inputs = {tensor.name: random.normal(size=tensor.dim) for tensor in region.having("input")}
    arrays = {
        t.name: DeviceArray.like(emulated, t, inputs.get(t.name, np.nan)) for t in region.having("input", "output")
    }
    memory = arrays | {buffer: driver.Memory(emulated, size) for buffer, size in schedule.buffers.items()}
    for step in schedule.launches:
        addresses = [memory[tensor].address for tensor in step.pointers]
        launch(emulated, step.source, step.entry, addresses, step.grid, step.block, step.shared_bytes)
    expected = (reference.evaluate(region, inputs, rounded=rounded) for rounded in (False, True))
    assert wrong_outputs(region, {"y": arrays["y"].numpy().astype(np.float64)}, *expected) == {}


@pytest.mark.parametrize(("dtype", "storage"), [(DType.HALF, "f16"), (DType.BFLOAT16, "bf16")])
def test_16_bit_rounding(dtype, storage, emulated):
    bits = np.random.default_rng(0).integers(0, 2**32, 2**14, np.uint32)
    values = np.concatenate([bits, bits & 0xFFFFF000, bits & 0xFFFF8000]).view(np.float32)  # the last two hold ties
    array = DeviceArray(emulated, values, DType.FLOAT)
    body = f"p += blockIdx.x * 32 + threadIdx.x; *p = widen(narrow<{storage}>(*p));"
    run(emulated, body, array, grid=values.size // 32)
    np.testing.assert_array_equal(array.numpy(), reference.to_storage(values, dtype).astype(np.float32))


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("p[0] = load<4>(p + 1)[0];", "MISALIGNED_ADDRESS"),
        ("const float zeros[2] = {}; store(p + 1, zeros);", "MISALIGNED_ADDRESS"),
        ("p[64 + threadIdx.x] = 0;", "ILLEGAL_ADDRESS"),
        ("__shared__ float s[16]; s[threadIdx.x] = 1; p[0] = s[0];", "ILLEGAL_ADDRESS"),
        ("DYNAMIC_SHARED(s); s[threadIdx.x] = 1;", "ILLEGAL_ADDRESS"),
        ("if (threadIdx.x) __syncthreads(); else __shfl_sync(~0u, 1, 0);", "LAUNCH_FAILED"),
    ],
)
def test_a_fault_fails_its_launch_alone(body, error, emulated):
    array = DeviceArray(emulated, np.zeros(64), DType.FLOAT)
    with pytest.raises(DeviceError, match=error):
        run(emulated, body, array)
    run(emulated, "p[threadIdx.x] = __shfl_xor_sync(~0u, threadIdx.x, 1);", array, block=64)
    assert array.numpy().tolist() == [thread ^ 1 for thread in range(64)]


def test_captured_work_runs_at_each_replay(emulated):
    array, stream, modules = DeviceArray(emulated, np.zeros(32), DType.FLOAT), driver.Stream(emulated), []

    def work():
        modules.append(run(emulated, "p[threadIdx.x] += 1;", array, stream=stream.handle))
        assert driver.capture_id(stream.handle)

    replay = stream.capture(work)
    assert not array.numpy().any() and not driver.capture_id(stream.handle)
    assert stream.time(lambda: [replay.launch(stream.handle) for _ in range(3)]) >= 0
    assert (array.numpy() == 3).all()


def test_mistakes_in_driver_calls_show(emulated):
    memory = driver.Memory(emulated, 16)
    with pytest.raises(DeviceError, match="INVALID_VALUE"):
        driver.download(memory.address, 17)
    with pytest.raises(TypeError):
        driver.set_bytes(memory.address, 0, "16", 0)
    with pytest.raises(driver.OutOfMemoryError):
        driver.Memory(emulated, 2**50)
    with pytest.raises(DeviceError, match="INVALID_IMAGE"):
        driver.Module(emulated, b"not a kernel")


def test_cudnn_offers_no_engine(emulated):
    with cudnn.Handle() as handle, cudnn.OperationGraph(lowering.lower(REGIONS["map"]()).description, handle) as fused:
        assert fused.engines() == [] and "emulator" in fused.refusal


def test_subprocesses_see_it(emulated, tmp_path):
    script = "from cudnn_compile.cuda import driver; print(driver.describe(0).model)"
    assert (
        subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip()
        == emulated.device.model
    )


def test_arrays_export_dlpack(machine):
    array = DeviceArray(machine, np.arange(6).reshape(2, 3), DType.BFLOAT16, stride=(1, 2), offset=2)
    assert array.numpy().tolist() == [[0, 1, 2], [3, 4, 5]]
    capsule = array.__dlpack__(stream=None)
    head = _Head.from_address(_capsule_pointer(capsule, b"dltensor"))
    assert (head.data, head.device_type, head.rank, head.code) == (array.address, 2, 2, 4)
