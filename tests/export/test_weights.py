"""How exported C takes its weights."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")

from benchmarks.export import TYPES, CArray, Created
from cudnn_compile import UsageError, reference
from cudnn_compile.arrays import elements_in
from cudnn_compile.cuda import driver
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Tensor, packed_strides
from cudnn_compile.plan.steps import Workspace
from cudnn_compile.reference.conversion import storage_type
from tests.emulator.arrays import DeviceArray
from tests.export.building import (
    Memory,
    assert_runs_as_python_does,
    assert_same_bits,
    both_runtimes,
    exported,
    host_weights,
)
from tests.plans import assert_right, build, ledger
from tests.random_graphs import random_inputs
from tests.weights import low_rank_layers

pytestmark = pytest.mark.usefixtures("compilers")

FLOATS = [dtype for dtype in TYPES if dtype.is_float]
COUNT = 2**16


@pytest.fixture(scope="module")
def whole():
    return low_rank_layers(2)


@pytest.fixture(scope="module")
def export(whole, pools, tmp_path_factory):
    return exported(build(whole, pools, exclude=["cudnn"]), tmp_path_factory.mktemp("layers"))


def test_only_what_calls_read_stays_on_the_gpu(export, whole, emulated, tmp_path):
    inputs = random_inputs(whole, 0)
    with both_runtimes(export, whole, inputs, tmp_path) as (model, _), Created(export) as created:
        memory = Memory(model, inputs)
        with pytest.raises(UsageError, match="has no weights yet"):
            memory.run(created)
        with ledger() as held:
            created.set_weights([CArray.on_host("unread", np.zeros(3)), *host_weights(whole, inputs)])
        assert (held["memory"], held["modules"]) == (4, 0)  # each layer's merged matrix, and its bias
        memory.run(created)
        assert_right(whole, inputs, memory.results())
        for name, message in (("w0", "does not hold `w0` as it is"), ("x0", "has no weight `x0`")):
            with pytest.raises(UsageError, match=message):
                created.get_weight(name)
        with pytest.raises(UsageError, match="has its weights already"):
            created.set_weights(host_weights(whole, inputs))


def test_a_plan_with_the_persistent_kernel_runs_as_in_python(whole, pools, tmp_path):
    content = build(whole, pools, engines=["persistent"], exclude=["cudnn", "hopper", "cluster"])
    assert content.has_runs
    assert_runs_as_python_does(content, whole, tmp_path)


def test_weights_on_the_gpu_are_used_where_they_are(export, whole, machine, tmp_path):
    inputs = random_inputs(whole, 0)
    with both_runtimes(export, whole, inputs, tmp_path) as (model, first):
        own = DeviceArray.like(machine, whole.tensors["w0"], inputs["w0"])
        arrays = {array.name: array for array in host_weights(whole, inputs)}
        arrays[b"w0"] = CArray.of("w0", own.address, True, DType.HALF, own.tensor.dim)
        arrays[b"bias1"] = first.get_weight("bias1")
        memories = Memory(model, inputs), Memory(model, inputs)
        with Created(export) as second:
            second.set_weights(list(arrays.values()))
            assert second.get_weight("bias1").data == first.get_weight("bias1").data
            memories[0].run(second)
        memories[1].run(first)  # the second freed nothing of the first's
        assert_same_bits(*(memory.results() for memory in memories))


def test_one_message_has_every_fault_and_the_call_may_be_repeated(export, whole, emulated):
    inputs = random_inputs(whole, 0)
    faulty = [
        CArray.on_host("w0", np.zeros((16, 15), np.float16)),
        CArray.on_host("a0", np.zeros((16, 8), np.int8)),
        CArray.of("b0", 4096, True, DType.FLOAT, (8, 16)),
        CArray.of("w1", 4096, True, DType.HALF, (16, 16), (1, 16)),
        CArray.of("a1", 4098, True, DType.HALF, (16, 8)),
        CArray.of("b1", None, False, DType.HALF, (8, 16)),
        CArray.on_host("bias0", np.zeros(16)),
    ]
    with Created(export) as created, ledger() as held:
        with pytest.raises(UsageError) as caught:
            created.set_weights(faulty)
        assert "7 of the 8 weights" in str(caught.value)
        assert sorted(str(caught.value).splitlines()[1:]) == [
            "  `a0` is INT8, but the plan takes HALF",
            "  `a1` is not aligned to 16 bytes",
            "  `b0` is FLOAT, but the plan takes HALF",
            "  `b1` lacks its data, its shape or its type",
            "  `bias1` is missing",
            "  `w0` has shape [16, 15], but the plan takes [16, 16]",
            "  `w1` has strides [1, 16], but the plan takes [16, 1]",
        ]
        with pytest.raises(UsageError, match="two arrays have the name `w0`"):
            created.set_weights([*host_weights(whole, inputs), faulty[0]])
        last = [each for each in host_weights(whole, inputs) if each.name != b"bias1"]
        with pytest.raises(UsageError, match=r"`bias1` is HALF, which cannot hold the value at \[3\]"):
            created.set_weights([*last, CArray.on_host("bias1", np.where(np.arange(16) == 3, 1e5, 0))])
        assert not held["memory"] and not held["modules"]
        created.set_weights(host_weights(whole, inputs))


LAYOUTS = {"channels last": (60, 1, 15, 3), "gaps": (100, 30, 7, 1), "repeats": (0, 20, 5, 1)}


@pytest.fixture(scope="module")
def convert(export, machine, tmp_path_factory):
    """Gives one array to a plan that holds a weight of each type and layout, and returns it as it lies on the GPU."""
    tensors = [Tensor(dtype.name, (COUNT,), (1,), dtype, "input", weight=True) for dtype in TYPES]
    tensors += [Tensor(name, (2, 3, 4, 5), s, DType.HALF, "input", 512, weight=True) for name, s in LAYOUTS.items()]
    by_name, step = {tensor.name: tensor for tensor in tensors}, export.content.steps[-1]
    reading = replace(step, launches=(replace(step.launches[0], pointers=tuple(by_name), maps=()),))  # it never runs
    content = replace(export.content, tensors=tuple(tensors), steps=(reading,), workspace=Workspace(0, {}))
    holder = exported(content, tmp_path_factory.mktemp("weights"), flags=["-O1"])
    others = {t.name: CArray.of(t.name, 4096, True, t.dtype, t.dim, t.stride) for t in tensors}

    def convert(name, values):
        tensor = by_name[name]
        with machine, Created(holder) as created:
            created.set_weights(list((others | {name: CArray.on_host(name, values)}).values()))
            address = created.get_weight(name).data
            assert address % tensor.alignment == 0
            memory = np.frombuffer(driver.download(address, tensor.nbytes), np.uint8)
        return elements_in(memory, tensor).copy().view(storage_type(tensor.dtype))

    return convert


def floats_of(dtype, target):
    """Every value of a narrow type. For a wide one: random bits, and the target's values with the ties between them."""
    rng, words = np.random.default_rng(0), f"u{dtype.size}"
    if dtype.size <= 2:
        return np.arange(COUNT).astype(words).view(storage_type(dtype))
    bits = rng.integers(0, 2 ** (8 * dtype.size), COUNT, words)
    if target.size < dtype.size:
        below = rng.integers(0, 2 ** (8 * target.size), COUNT // 2, f"u{target.size}")
        a, b = (each.view(storage_type(target)).astype(np.float64) for each in (below, below + 1))
        bits[::2] = ((a + b) / 2).astype(storage_type(dtype)).view(words)
        if dtype is DType.FLOAT or target in (DType.FLOAT, DType.HALF):  # ml_dtypes rounds a DOUBLE twice
            bits[::2] += rng.integers(-1, 2, COUNT // 2).astype(words)
    return bits.view(storage_type(dtype))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_floats_are_rounded_as_numpy_rounds_them_and_none_overflows(convert):
    for dtype, target in permutations(FLOATS, 2):
        values = floats_of(dtype, target)
        wide, rounded = values.astype(np.float64), reference.to_storage(values, target).astype(np.float64)
        overflows = np.isfinite(wide) & (abs(wide) > target.largest if target.is_fp8 else np.isinf(rounded))
        converted = convert(target.name, np.where(overflows, np.zeros_like(values), values)).astype(np.float64)
        np.testing.assert_array_equal(converted[~overflows], rounded[~overflows], f"{dtype} to {target}")
        assert (np.signbit(converted) == np.signbit(rounded))[~overflows & ~np.isnan(wide)].all()
        if overflows.any():
            least = values[overflows][abs(wide[overflows]).argmin()]
            with pytest.raises(UsageError, match="cannot hold"):
                convert(target.name, np.full(COUNT, least))


def test_integers_change_type_only_if_they_keep_their_values(convert):
    values = np.resize(np.arange(-128, 128), COUNT)
    np.testing.assert_array_equal(convert("INT8", values), values)
    np.testing.assert_array_equal(convert("INT64", values.astype(np.int8)), values)
    np.testing.assert_array_equal(convert("INT32", values.astype(np.uint8)), values % 256)
    np.testing.assert_array_equal(convert("BOOLEAN", values % 2), values % 2)
    for name, given in (("INT8", values + 1), ("UINT8", values.astype(np.int8)), ("BOOLEAN", values % 3)):
        with pytest.raises(UsageError, match="cannot hold"):
            convert(name, given)


def test_a_weight_is_laid_out_with_the_plans_strides(convert):
    values = np.arange(120, dtype=np.float16).reshape(2, 3, 4, 5)
    assert LAYOUTS["channels last"] == packed_strides(values.shape, (0, 2, 3, 1))
    for name in ("channels last", "gaps"):
        for given in (values, values.astype(np.float32), np.asfortranarray(values), values[:, ::-1]):
            np.testing.assert_array_equal(convert(name, given), given)
    np.testing.assert_array_equal(convert("repeats", values[[1, 1]]), values[[1, 1]])
    with pytest.raises(UsageError, match="strides that repeat elements, but its data does not"):
        convert("repeats", values)
