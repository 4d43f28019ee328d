"""`run --dump` and `run --check`."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from cudnn_compile import Plan, reference, spec
from cudnn_compile.cache.compiling import Compiler
from cudnn_compile.data_files import open_file
from cudnn_compile.pipeline import building
from cudnn_compile.pipeline.observing import observe
from cudnn_compile.pipeline.running import run_on_host_arrays
from cudnn_compile.plan import plan_file
from cudnn_compile.reference import evaluation
from cudnn_compile.reference.debugging import Run
from cudnn_compile.tune.settings import Settings
from tests.expert_graphs import dequantize
from tests.lowering.graphs import graph, matmul, pointwise
from tests.plans import build, mlp
from tests.random_graphs import random_graph, random_inputs
from tests.test_plan_commands import cli, write
from tests.weights import low_rank_layers


def run(folder, source, inputs, *options):
    np.savez(folder / "in.npz", **inputs)
    result = cli("run", source, "--inputs", folder / "in.npz", "-o", folder / "out.npz", *options)
    return result, dict(np.load(folder / "out.npz")) if (folder / "out.npz").exists() else None


@pytest.fixture(scope="module")
def stack(pools):
    whole = mlp(blocks=3)
    return whole, build(whole, pools), random_inputs(whole, 0)


def test_a_dump_changes_no_result_whether_the_tensor_is_stored_or_fused(stack, tmp_path):
    whole, plan, inputs = stack
    plan_file.write(plan, path := tmp_path / "stack.plan")
    _, plain = run(tmp_path, path, inputs)
    result, dumped = run(tmp_path, path, inputs, "--dump", "r1", "--dump", "u1", "--check")
    assert result.exit_code == 0 and "every step agrees" in result.output
    assert dumped.keys() == {"y", "r1", "u1"} and dumped["y"].tobytes() == plain["y"].tobytes()
    expected = {tensor.name: values for tensor, values in reference.trace(whole, inputs)}
    for name in ("r1", "u1"):
        np.testing.assert_allclose(dumped[name], expected[name], atol=0.02, rtol=0.01)


def test_a_check_names_the_step_that_makes_an_error_and_not_those_that_pass_it_on(stack, tmp_path):
    _, plan, inputs = stack
    (number,) = (number for number, step in enumerate(plan.steps) if "r1" in step.launches[-1].writes)
    step = plan.steps[number]
    mistaken = replace(step, launches=tuple(launch.renamed({"up1": "up0"}) for launch in step.launches))
    steps = (*plan.steps[:number], mistaken, *plan.steps[number + 1 :])
    plan_file.write(replace(plan, steps=steps), path := tmp_path / "stack.plan")
    result, outputs = run(tmp_path, path, inputs, "--check")
    assert result.exit_code == 1 and "y" in outputs
    assert f"step {number + 1}, " in result.output and "first node that is wrong, in `r1`" in result.output


def test_a_plan_of_another_release_is_checked_as_a_whole(stack, tmp_path):
    _, plan, inputs = stack
    plan_file.write(replace(plan, placement=None), path := tmp_path / "stack.plan")
    result, outputs = run(tmp_path, path, inputs, "--check", "--dump", "r1")
    assert result.exit_code == 0 and outputs["r1"].any()


def with_exchanged_names(whole, first, second):
    text = json.dumps(spec.to_document(whole))
    exchanged = re.sub(f'"({first}|{second})"', lambda found: f'"{second if found[1] == first else first}"', text)
    return spec.load(json.loads(exchanged))


def test_a_cached_plan_shows_its_steps_to_a_graph_with_other_virtual_names(pools, tmp_path):
    whole = low_rank_layers(3)
    renamed = with_exchanged_names(whole, "x1", "x2")
    with Compiler(tmp_path) as compiler:
        compiler.compile(whole, Settings.of("heuristic", (), ()))
        content, was_cached = compiler.compile(renamed, Settings.of("heuristic", (), ()))
    content, inputs = plan_file.decode(plan_file.encode(content), "renamed"), random_inputs(renamed, 0)
    with Plan(content) as plan:
        stored = observe(plan, renamed, inputs)
    assert was_cached and stored["x2"].step < stored["x1"].step
    assert Run(renamed, inputs, stored).first_wrong() is None
    (number,) = (number for number, step in enumerate(content.steps) if "y" in step.launches[-1].writes)
    mistaken = tuple(launch.renamed({"bias2": "w2"}) for launch in content.steps[number].launches)
    steps = (*content.steps[:number], replace(content.steps[number], launches=mistaken))
    assert building.find_fault(content, pools) is None
    assert "in the steps up to" in building.find_fault(replace(content, steps=steps), pools)


@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_a_view_of_an_int4_input_is_dumped_and_raises_no_alarm(suffix, machine, tmp_path):
    tensors = {"x": [4, 128], "square": [128, 128], "w": {"dim": [16, 128], "data_type": "INT4"}, "b_scale": [1, 16]}
    turned = {"tag": "TRANSPOSE", "permutation": [1, 0], "inputs": {"X": "w"}, "outputs": {"Y": "b_values"}}
    whole = graph(tensors, matmul("x", "square", "a"), turned, dequantize("b", 128, 1), matmul(), io="HALF")
    rng = np.random.default_rng(0)
    inputs = {tensor.name: rng.integers(-2, 3, tensor.dim) for tensor in whole.having("input")}
    np.savez(tmp_path / "in.npz", **inputs)
    files = "--inputs", tmp_path / "in.npz", "-o", tmp_path / f"out.{suffix}"
    result = cli("run", write(tmp_path, "int4", whole), *files, "--check", "--dump", "b_values")
    assert result.exit_code == 0, result.output
    np.testing.assert_array_equal(open_file(files[-1]).read("b_values"), inputs["w"].T)


@pytest.mark.parametrize("where", [["--reference"], []])
def test_a_check_names_the_node_that_makes_nan(where, machine, tmp_path):
    nodes = matmul(result="p"), pointwise("SQRT", ["p"], "root"), pointwise("NEG", ["root"], "q"), matmul("q", "b")
    source = write(tmp_path, "roots", graph({"a": [4, 8], "b": [8, 8]}, *nodes))
    inputs = {"a": np.array([[1], [1], [-1], [1]]) * np.ones((4, 8)), "b": np.ones((8, 8))}
    result, outputs = run(tmp_path, source, inputs, "--check", "--dump", "root", *where)
    assert result.exit_code == 1 and np.isnan(outputs["root"]).sum() == 8
    assert "(SQRT" in result.output and "gives NaN, in `root`: 8 of 32 elements are NaN" in result.output
    inputs["a"][2] = [np.nan, *[1] * 7]
    assert "its input `a` holds NaN" in run(tmp_path, source, inputs, "--check", *where)[0].output


def test_the_reference_evaluates_each_node_once_though_it_finds_nan(tmp_path, monkeypatch):
    source = write(
        tmp_path, "roots", graph({"a": [4]}, pointwise("SQRT", ["a"], "root"), pointwise("NEG", ["root"], "y"))
    )
    applied, apply = [], evaluation.apply
    monkeypatch.setattr(evaluation, "apply", lambda op, ports: applied.append(op.mode) or apply(op, ports))
    result, _ = run(tmp_path, source, {"a": np.array([1.0, -1, 4, 9])}, "--reference", "--check")
    assert "gives NaN, in `root`: 1 of 4" in result.output and applied == ["SQRT", "NEG"]


@pytest.mark.parametrize(("update", "status"), [(1.0, 0), (np.nan, 1)])
def test_nan_in_the_unused_rows_of_a_cache_is_no_fault(update, status, tmp_path):
    tensors = {"cache": [4, 8], "row": [1, 8], "at": {"dim": [1], "data_type": "INT32"}, "y": {"alias": "cache"}}
    node = {
        "tag": "SCATTER",
        "axis": 0,
        "inputs": {"X": "cache", "INDEX": "at", "UPDATES": "row"},
        "outputs": {"Y": "y"},
    }
    inputs = {"cache": np.array([[1], [0], [np.nan], [np.nan]]) * np.ones(8), "row": np.full((1, 8), update), "at": [1]}
    result, _ = run(tmp_path, write(tmp_path, "cache", graph(tensors, node)), inputs, "--reference", "--check")
    assert result.exit_code == status


@pytest.mark.parametrize(("name", "reason"), [("x0", "is not computed by a node"), ("r9", "is not a tensor")])
def test_only_a_computed_tensor_can_be_dumped(name, reason, tmp_path):
    result, outputs = run(tmp_path, write(tmp_path, "stack", mlp()), {}, "--reference", "--dump", name)
    assert result.exit_code == 2 and reason in result.output and outputs is None


@pytest.mark.parametrize("seed", range(4, 64, 5))
def test_a_right_plan_of_a_random_graph_passes_step_by_step(seed, pools):
    whole = spec.load(random_graph(seed))
    inputs = random_inputs(whole, seed)
    with Plan(build(whole, pools)) as plan:
        stored, outputs = observe(plan, whole, inputs), run_on_host_arrays(plan, inputs)
    assert Run(whole, inputs, stored).first_wrong() is None
    np.testing.assert_equal({name: stored[name].values for name in outputs}, outputs)


def test_the_reference_looks_each_weight_up_once_at_its_first_reader():
    nodes = [pointwise("MUL", ["x", "a"], "t"), pointwise("MUL", ["t", "b"], "u"), pointwise("ADD", ["u", "a"])]
    tensors = {"x": {"dim": [2]}, "a": {"dim": [2], "weight": True}, "b": {"dim": [2], "weight": True}}
    chain = spec.load({"io_data_type": "FLOAT", "tensors": tensors, "nodes": nodes, "outputs": ["y"]})
    traced = list(reference.trace(chain, {"x": [1, 2], "a": [3, 3], "b": [5, 5]}))
    assert [tensor.name for tensor, _ in traced] == ["x", "a", "t", "b", "u", "y"]
    assert traced[-1][1].tolist() == [18, 33]
