"""The binding against the real library, with no GPU."""

import gc
import json
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from cudnn_compile import spec
from cudnn_compile.backends.cudnn import lowering
from cudnn_compile.cuda import cudnn, cudnn_backend, cudnn_enums
from cudnn_compile.diagnostics import DeviceError, InstallationError
from cudnn_compile.ops.modes import MODES
from tests.attention_graphs import FUSED, FUSED_FEATURES, FUSED_RANGES, cudnn_part, drafts_of
from tests.lowering.graphs import LOWERED_MODES, SUITE, graph, matmul, norm, one_mode, pointwise
from tools import generate_cudnn_enums

PRECOMPILED = ["wgrad_3x3", "wgrad_depthwise", "wgrad_stem", "scale_bias_relu_wgrad"]
COMPILED = ["adam_step", "swiglu", "matmul_bias_gelu", "matmul_decode", "matmul_square"]
NORMS = ["add_rmsnorm", "rmsnorm_backward", "rmsnorm_decode", "rmsnorm_train"]


def description(name):
    return lowering.lower(spec.load(SUITE / f"{name}.yaml")).description


def test_enums_agree_with_the_installed_header(h100):
    header = generate_cudnn_enums.installed_header()
    if not header.exists():
        pytest.skip("this cuDNN is not from a wheel, and has no header beside it")
    installed = generate_cudnn_enums.read_enums(header)
    for enum, members in installed.items():
        shared = members.keys() & cudnn_enums.ENUMS[enum].keys()
        assert shared and all(members[name] == cudnn_enums.ENUMS[enum][name] for name in shared)
    assert installed["POINTWISE_MODE"].keys() <= MODES.keys()
    if cudnn.version() == cudnn_enums.HEADER_VERSION:
        assert generate_cudnn_enums.render(installed, cudnn.version()) == generate_cudnn_enums.TARGET.read_text("utf-8")


def test_importing_is_light():
    script = "import sys, cudnn_compile.cuda.cudnn; print({'numpy', 'pydantic', 'cuda.pathfinder'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=SUITE.parent, text=True) == "set()\n"


def test_the_version_that_is_read_first_is_that_of_the_library_that_loads(libraries):
    script = (
        "from cudnn_compile.cuda import cudnn_backend as b; first = b.version(); "
        "print(first, b._dotted(b._version_of(b.library())))"
    )
    first, loaded = subprocess.check_output([sys.executable, "-c", script], cwd=SUITE.parent, text=True).split()
    assert first == loaded == cudnn.version()


def test_a_missing_or_old_library_names_the_extra(h100, monkeypatch):
    load = cudnn_backend._load.__wrapped__
    monkeypatch.setattr(cudnn_backend, "OLDEST_VERSION", (9, 99, 0))
    with pytest.raises(InstallationError, match=r"9\.99\.0 or later is needed.*cu12"):
        load()
    monkeypatch.setattr("cuda.pathfinder.load_nvidia_dynamic_lib", lambda _: SimpleNamespace(abs_path="absent.so"))
    with pytest.raises(InstallationError, match=r"not found.*cu12"):
        load()


@pytest.mark.parametrize("name", PRECOMPILED)
def test_wgrad_is_built_without_a_driver(name, h100):
    with cudnn.OperationGraph(description(name), h100) as listed:
        engines = listed.engines()
    assert engines and len(set(engines)) == len(engines)
    with cudnn.OperationGraph(description(name), h100) as rebuilt:
        for engine in pickle.loads(pickle.dumps([e for e in engines if "RUNTIME_COMPILATION" not in e.notes])):
            text, workspace = rebuilt.build(engine)
            built = json.loads(text)["engine"]
            assert built["engineId"] == engine.index and workspace >= 0
            assert {(f"CUDNN_KNOB_TYPE_{knob}", value) for knob, value in engine.knobs} <= built["knobChoices"].items()


def test_an_engines_label():
    assert cudnn.Engine(7, (("STAGES", 3), ("TILE_M", 2))).label == "cudnn:7 STAGES=3 TILE_M=2"


def test_a_graph_that_cudnn_rejects_has_a_refusal(h100):
    broken = description("matmul_decode")
    broken[0]["attributes"]["TENSOR_DIMENSIONS"][1][2] += 8
    with cudnn.OperationGraph(broken, h100) as rejected:
        assert rejected.engines() == [] and "BAD_PARAM" in rejected.refusal
        with pytest.raises(cudnn.CudnnError, match="BAD_PARAM"):
            rejected.build(cudnn.Engine(0))


def test_a_failure_has_a_status_and_a_reason_and_survives_pickling(h100):
    with pytest.raises(DeviceError) as failure:
        cudnn_backend.Descriptor("TENSOR", {})
    error = pickle.loads(pickle.dumps(failure.value))
    assert error.status.startswith("BAD_PARAM") and error.reason and error.reason in str(error)


def test_closing_twice_is_safe_and_leaves_a_null_pointer(h100):
    with cudnn.VariantPack({3: 2**40, 5: 4096}, 0) as pack:
        assert pack.pointer.value
    pack.close()
    assert pack.pointer.value is None


@pytest.mark.parametrize("closed", [True, False])
def test_every_descriptor_is_freed_once(closed, h100, monkeypatch):
    library, calls = cudnn_backend.library(), []
    for name, step in (("cudnnBackendCreateDescriptor", 1), ("cudnnBackendDestroyDescriptor", -1)):
        real = getattr(library, name)
        monkeypatch.setattr(library, name, lambda *args, real=real, step=step: calls.append(step) or real(*args))
    gc.disable()  # so that only closing, or the last reference, can free them
    try:
        wgrad = cudnn.OperationGraph(description("wgrad_3x3"), h100)
        wgrad.build(next(engine for engine in wgrad.engines() if "RUNTIME_COMPILATION" not in engine.notes))
        assert sum(calls) > 0
        if closed:
            wgrad.close()
        else:
            del wgrad
        assert sum(calls) == 0
    finally:
        gc.enable()


@pytest.fixture(scope="module")
def with_null_driver(tmp_path_factory):
    """Calls a function in a process whose libcuda.so.1 does nothing."""
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    folder, source = tmp_path_factory.mktemp("driver"), Path(__file__).with_name("null_driver.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", source], check=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LD_LIBRARY_PATH", str(folder), prepend=os.pathsep)
            pool.submit(int).result()
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def first_plan(lowered, properties, build):
    with cudnn.OperationGraph(lowered, properties) as fused:
        engines = fused.engines()
        assert engines, fused.refusal
        return engines[0], fused.build(engines[0])[0] if build else None


@pytest.mark.parametrize("name", COMPILED + NORMS)
def test_suite_graphs_get_a_runtime_compiled_engine(name, h100, with_null_driver):
    engine, _ = with_null_driver(first_plan, description(name), h100, False)
    assert "RUNTIME_COMPILATION" in engine.notes


def test_a_norm_of_a_16_bit_sum_gets_a_fused_engine(h100, with_null_driver):
    tensors = {"x": [64, 512], "r": [64, 512], "scale": [1, 512], "eps": {"value": 1e-5}}
    region = graph(tensors, pointwise("ADD", "xr", "h"), norm("h"), io="BFLOAT16")
    engine, _ = with_null_driver(first_plan, lowering.lower(region).description, h100, False)
    assert "RUNTIME_COMPILATION" in engine.notes


def test_every_mode_gets_an_engine(h100, with_null_driver):
    for mode in LOWERED_MODES:
        engine, _ = with_null_driver(first_plan, lowering.lower(one_mode(mode)).description, h100, False)
        assert "RUNTIME_COMPILATION" in engine.notes


@pytest.mark.parametrize("name", FUSED | FUSED_FEATURES)
def test_attention_gets_a_fused_engine(name, h100, with_null_driver):
    region = cudnn_part((FUSED | FUSED_FEATURES)[name]())
    engine, _ = with_null_driver(first_plan, lowering.lower(region).description, h100, False)
    assert "TENSOR_CORE" in engine.notes and not lowering.forbidden(engine.notes, region)


@pytest.mark.parametrize("name", FUSED_RANGES)
def test_each_draft_of_attention_with_ranges_gets_a_fused_engine(name, h100, with_null_driver):
    drafts = drafts_of(FUSED_RANGES[name](512))
    assert len(drafts) == (1 if name in ("serving", "gradient") else 2)
    for region in drafts:
        engine, _ = with_null_driver(first_plan, lowering.lower(region).description, h100, False)
        assert "TENSOR_CORE" in engine.notes and not lowering.forbidden(engine.notes, region)


FUSIONS = {
    "logic": lambda: graph(
        {"a": [16, 32], "b": [32]},
        pointwise("MAX", "ba", "m"),
        pointwise("CMP_GT", "ab", "t"),
        pointwise("LOGICAL_AND", "ta", "u"),
        pointwise("BINARY_SELECT", "mau"),
    ),
    "saturation": lambda: graph(
        {"a": [16, 32], "b": [16, 32], "y": {"data_type": "FP8_E4M3"}}, pointwise("BINARY_SELECT", "abb")
    ),
    "fp8": lambda: graph(
        {
            "a": [4, 64, 128],
            "b": {"dim": [128, 64], "layout": "column_major"},
            "s": {"dim": [1], "data_type": "FLOAT"},
            "y": {"data_type": "BFLOAT16"},
        },
        matmul(result="c"),
        pointwise("MUL", "cs"),
        io="FP8_E4M3",
    ),
}


@pytest.mark.parametrize("name", FUSIONS)
def test_a_runtime_compiled_plan_holds_its_kernel(name, h100, with_null_driver):
    _, text = with_null_driver(first_plan, lowering.lower(FUSIONS[name]()).description, h100, True)
    assert json.loads(text)["engine"]["payload"]["kernels"][0]["cubin"].startswith("f0VMRg")  # an ELF file in base 64
