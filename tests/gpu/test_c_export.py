"""Exported C where cuDNN's engines, TMA, clusters and the driver's graphs are real. tests/export runs on a GPU too."""

from functools import partial

import pytest
import yaml

pytest.importorskip("cuda.bindings")

from cudnn_compile import spec
from cudnn_compile.cuda import driver
from tests import models
from tests.export import campaign
from tests.export.building import Memory, assert_runs_as_python_does, assert_same_bits, both_runtimes, exported
from tests.export.conftest import compilers  # noqa: F401 (a fixture)
from tests.export.programs import assert_run_example_matches, assert_server_matches, build_example
from tests.lowering.graphs import graph, matmul, pointwise
from tests.plans import build, mlp
from tests.random_graphs import random_inputs
from tests.weights import low_rank_layers, marked, save_shards

pytestmark = pytest.mark.usefixtures("gpu", "compilers")

DECODER = {"CACHE": 256, "VOCAB": 1000, "H": 256, "F": 512, "LAYERS": 4, "HEADS": 4, "KV_HEADS": 2, "D": 64}


@pytest.mark.parametrize("ranges", [{}, {"T": [1, 64]}], ids=["fixed", "ranges"])
def test_a_cpp_program_serves_the_decoder(ranges, pools, tmp_path):
    document = yaml.safe_load(models.LLAMA.read_text())
    document.pop("ranges", None)
    sizes = {"deterministic": True, **({"ranges": ranges} if ranges else {})}
    whole = spec.load(document | sizes, DECODER | {"T": 1 if ranges else 16})
    content, checkpoint = build(whole, pools), save_shards(tmp_path / "checkpoint", models.random_weights(whole))
    prompts = [list(range(70)), [5], list(range(100, 117))]
    assert_server_matches(build_example("generate", content, tmp_path, ["-O2"]), content, whole, checkpoint, prompts, 8)


def test_a_cpp_program_runs_resnet50(pools, tmp_path):
    whole = spec.load({**yaml.safe_load(models.RESNET.read_text()), "deterministic": True}, {"N": 2}).typical
    values = models.random_weights(whole) | models.resnet_inputs(whole)
    assert_run_example_matches(build(whole, pools), whole, tmp_path, values)


def test_cudnn_prepares_weights_and_reads_them(pools, tmp_path):
    whole = low_rank_layers(2, rows=64, width=64, deterministic=True)
    content = build(whole, pools, engines=["cudnn"])
    assert {step.once for step in content.steps if step.kind == "cudnn"} == {True, False}
    assert_runs_as_python_does(content, whole, tmp_path)


def test_cudnn_is_given_a_host_scalar_and_a_constant(pools, tmp_path):
    tensors = {"a": [64, 64], "b": [64, 64], "c": {"value": 0.25}}
    tensors["s"] = {"dim": [1, 1], "data_type": "FLOAT", "is_pass_by_value": True}
    nodes = matmul("a", "b", "p"), pointwise("MUL", "ps", "q"), pointwise("ADD", "qc")
    whole = graph(tensors, *nodes, io="HALF", deterministic=True)
    content = build(whole, pools, engines=["cudnn"])
    assert any("s" in launch.operands for launch in content.executable.launches if launch.kind == "cudnn")
    assert_runs_as_python_does(content, whole, tmp_path)


@pytest.mark.parametrize("engine", ["hopper", "cluster", "cudnn"])
def test_queued_calls_and_a_capture_keep_their_own_tensors(engine, pools, gpu, tmp_path):
    """The host runs ahead, so a graph's nodes are updated while its earlier launches still wait."""
    if engine != "cudnn" and "wgmma" not in pools.device.features:
        pytest.skip("needs a Hopper GPU")
    whole = marked(mlp(3, rows=128, width=512, deterministic=True), lambda name: name != "x0")
    content = build(whole, pools, engines=[engine])
    assert any(engine in step.engine for step in content.steps)
    with gpu, both_runtimes(exported(content, tmp_path), whole, random_inputs(whole, 0), tmp_path) as (model, created):
        inputs = [{"x0": random_inputs(whole, seed)["x0"]} for seed in range(6)]
        *queued, captured = memories = [Memory(model, each) for each in inputs]
        stream, filler = driver.Stream(gpu), driver.Memory(gpu, 1 << 30)
        gpu.synchronize()
        for _ in range(100):
            driver.set_bytes(filler.address, 0, filler.size, stream.handle)
        for memory in queued:
            created.run(memory.given, {}, captured.workspace, stream.handle)
        stream.capture(partial(captured.run, created, stream.handle)).launch(stream.handle)
        for each, memory in zip(inputs, memories, strict=True):
            model.execute((in_python := Memory(model, each)).views)
            assert_same_bits(memory.results(), in_python.results())


@pytest.mark.parametrize("has_ranges", [False, True], ids=["fixed", "ranges"])
@pytest.mark.parametrize("seed", range(8))
def test_a_random_graph_gives_the_same_bits(seed, has_ranges, pools, tmp_path):
    if not campaign.check(seed, has_ranges, pools, tmp_path):
        pytest.skip("none of this graph's sizes can vary")
