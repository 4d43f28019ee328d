"""The reference's reading of each pointwise mode, attribute and conversion, against what cuDNN computes."""

import ctypes

import numpy as np
import pytest

from cudnn_compile import reference
from cudnn_compile.backends.cudnn import lowering
from cudnn_compile.cuda import cudnn
from cudnn_compile.dtypes import DType
from cudnn_compile.reference.conversion import storage_type
from tests.lowering.graphs import LOWERED_MODES, graph, one_mode, pointwise

DIM = (2, 16, 32)
STEPS = np.arange(-16, 17) / 4  # exact in every float type, with ties, zero and the clips below
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, 1.0, -2.0]
TOLERANCE = {"rtol": 2e-3, "atol": 1e-3}  # cuDNN uses the GPU's approximate functions; its tanh is good to 2^-11

CLIPS = [
    {"relu_lower_clip": -1.0},
    {"relu_upper_clip": 2.0},
    {"relu_lower_clip_slope": 0.25},
    {"relu_lower_clip": 0.5, "relu_upper_clip": 2.0, "relu_lower_clip_slope": 0.25},
]
ATTRIBUTES = [
    *((f"RELU_{way}", clips) for way in ("FWD", "BWD") for clips in CLIPS),
    *((f"ELU_{way}", {"elu_alpha": 0.5}) for way in ("FWD", "BWD")),
    ("SOFTPLUS_BWD", {"softplus_beta": 2.0}),
    *((f"SWISH_{way}", {"swish_beta": 2.0}) for way in ("FWD", "BWD")),
    *(("GEN_INDEX", {"axis": axis}) for axis in (0, 2)),
]


@pytest.fixture(scope="module")
def run(gpu):
    """Runs a region of row-major tensors on cuDNN's first engine, loaded again from its JSON, and returns y."""
    from cudnn_compile.cuda import driver

    def run(region, inputs):
        try:
            lowered = lowering.lower(region)
        except lowering.Refused as refusal:
            pytest.skip(str(refusal))
        result = region.tensors["y"]
        host = {
            name: reference.to_storage(values, region.tensors[name].dtype).copy() for name, values in inputs.items()
        }
        host["y"] = np.full(result.nbytes, 0x55, np.uint8)
        with gpu, cudnn.Handle() as handle, cudnn.OperationGraph(lowered.description, handle) as operations:
            engines = operations.engines()
            assert engines, operations.refusal
            text, workspace_bytes = operations.build(engines[0])
            memory = {name: driver.Memory(gpu, array.nbytes) for name, array in host.items()}
            for name, array in host.items():
                driver.upload(memory[name].address, array.ctypes.data, array.nbytes)
            constants = {uid: ctypes.create_string_buffer(value) for uid, value in lowered.constants.items()}
            pointers = {uid: ctypes.addressof(value) for uid, value in constants.items()}
            for uid, name in lowered.tensors.items():
                pointers[uid] = (
                    host[name].ctypes.data if region.tensors[name].role == "scalar" else memory[name].address
                )
            workspace, stream = driver.Memory(gpu, workspace_bytes), driver.Stream(gpu)
            gpu.synchronize()
            with cudnn.ExecutionPlan(handle, text) as plan, plan.bind(pointers, workspace.address) as pack:
                plan.execute(handle, pack, stream.handle)
                gpu.synchronize()
            data = driver.download(memory["y"].address, result.nbytes)
        return np.frombuffer(data, storage_type(result.dtype)).astype(np.float64).reshape(result.dim)

    return run


def drawn(region, pool):
    random = np.random.default_rng(0)
    return {tensor.name: random.choice(pool, tensor.dim) for tensor in region.having("input", "scalar")}


def compare(run, region, inputs, rtol=0.0, atol=0.0):
    got, expected = run(region, inputs), reference.evaluate(region, inputs)["y"].astype(np.float64)
    wrong = ~np.isclose(got, expected, rtol, atol, equal_nan=True)
    if wrong.any():
        columns = [np.broadcast_to(values, got.shape)[wrong] for values in (*inputs.values(), got, expected)]
        rows = sorted({" ".join(f"{value:.7g}" for value in row) for row in zip(*columns, strict=True)})
        sample = " | ".join(rows[:: -(-len(rows) // 12)])
        pytest.fail(f"{wrong.sum()} of {wrong.size} differ; {' '.join(inputs)} got expected: {sample}", pytrace=False)


@pytest.mark.parametrize(
    ("mode", "attributes"), [*((mode, {}) for mode in (*LOWERED_MODES, "FLOOR_MOD")), *ATTRIBUTES], ids=str
)
def test_mode(run, mode, attributes):
    region = one_mode(mode, DIM, **attributes)
    compare(run, region, drawn(region, STEPS), **TOLERANCE)


@pytest.mark.parametrize("mode", sorted(set(LOWERED_MODES) - {"EXP", "POW"}))
def test_large_arguments(run, mode):
    region = one_mode(mode, DIM)
    compare(run, region, drawn(region, [sign * size for sign in (1, -1) for size in (11, 97, 1e4, 3e9)]), **TOLERANCE)


@pytest.mark.parametrize("mode", ["MAX", "MIN", "RELU_FWD", "CMP_NEQ", "CMP_GE", "LOGICAL_OR", "BINARY_SELECT"])
def test_nan_and_infinity(run, mode):
    region = one_mode(mode, DIM)
    compare(run, region, drawn(region, SPECIAL))


@pytest.mark.parametrize("virtual", [False, True], ids=["stored", "virtual"])
@pytest.mark.parametrize("dtype", ["INT8", "UINT8", "INT32", "FP8_E4M3", "FP8_E5M2"])
def test_conversion_rounds_and_saturates(run, dtype, virtual):
    edges = np.array(
        [17, 19, 22, 126.5, 127.5, 128.5, 254.5, 255.5, 300, 449, 465, 500, 61440, 1e5, 3e9, 2**-10, 2**-17]
    )
    pool = [*STEPS, *(STEPS + 1 / 16), *edges, *-edges, *SPECIAL]
    tensors = {"a": DIM, "t" if virtual else "y": {"data_type": dtype}}
    nodes = [pointwise("IDENTITY", "a", "t"), pointwise("MUL", "tk")] if virtual else [pointwise("IDENTITY", "a")]
    region = graph({**tensors, "k": {"value": 1.0}} if virtual else tensors, *nodes)
    compare(run, region, drawn(region, pool), rtol=DType.FLOAT.roundoff * virtual)


@pytest.mark.parametrize(
    ("small", "operands"), [((2, 16, 1), "ab"), ((1,), "ab"), ((1, 1, 32), "ba"), ((16, 32), "ba")], ids=str
)
def test_a_broadcast_operand(run, small, operands):
    region = graph({"a": small, "b": DIM}, pointwise("SUB", operands))
    compare(run, region, drawn(region, STEPS))


def test_constants_and_host_scalars_reach_a_reloaded_plan(run):
    tensors = {"a": DIM, "k": {"value": 3.0}, "s": {"is_pass_by_value": True}}
    region = graph(tensors, pointwise("SUB", "ka", "t"), pointwise("MUL", "ts"))
    compare(run, region, drawn(region, STEPS[STEPS > 1]))
