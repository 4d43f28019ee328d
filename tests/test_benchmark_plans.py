"""The graphs that the benchmarks build, and how their plans are made and compared."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

import cudnn_compile
from benchmarks import compare, layers, plans
from benchmarks.documents import write_graphs
from benchmarks.finishing import finish_plans
from benchmarks.layers import builders
from benchmarks.stacks import mlp_stack
from cudnn_compile import spec
from cudnn_compile.plan import plan_file


def test_the_single_layers_are_valid_and_distinct(tmp_path):
    graphs = [spec.load(path) for path in write_graphs(layers.documents(), tmp_path)]
    assert len(graphs) >= 80
    assert len({str(layer) for layer in layers.LAYERS.values()}) == len(graphs)
    tags = {node.op.tag for graph in graphs for node in graph.nodes}
    assert tags >= {"MATMUL", "CONV_FPROP", "CONV_DGRAD", "CONV_WGRAD", "SDPA", "RMS_NORM", "LAYER_NORM", "SOFTMAX"}


def test_each_block_of_a_stack_has_weights_of_its_own():
    assert len(spec.load(mlp_stack(3)).having("input")) == 1 + 3 * 4


def small_graph(folder, name, rows=2):
    (path,) = write_graphs([{"name": name, **builders.gated_activation(rows, 8, "SWISH_FWD")}], folder)
    return path


def test_graphs_of_one_name_get_a_plan_each_and_a_bad_one_stops_nothing(libraries, tmp_path):
    paths = [small_graph(tmp_path / "a", "same", 2), small_graph(tmp_path / "b", "same", 3)]
    paths += [small_graph(tmp_path, "own", 4), tmp_path / "same.yaml"]
    paths[-1].write_text("nodes: 1")
    names, folder = plans.plan_names(paths), tmp_path / "plans"
    plans.compile_missing(names, folder, ["--target", "h100"])
    assert names[paths[2]] == "own"
    made = [cudnn_compile.load(folder / f"{names[path]}.plan") for path in paths[:3]]
    assert [plan.tensors["y"].dim[0] for plan in made] == [2, 3, 4]
    assert sum(plans.backends(made[0]).values()) == len(plans.engines(made[0]).split(" + "))

    (folder / "own.plan").write_bytes(b"")
    plans.compile_missing({paths[2]: "own"}, folder, ["--target", "h100"])
    assert (folder / "own.plan").read_bytes() == b""


def test_an_untuned_plan_is_finished_and_stays_untuned(machine, tmp_path):
    graph, untuned, damaged = small_graph(tmp_path, "small"), tmp_path / "untuned.plan", tmp_path / "damaged.plan"
    tuned = cudnn_compile.compile(graph)  # the user's cache now holds it
    plan_file.write(replace(tuned.content, tuned=False, verified=False), untuned)
    damaged.write_text("no plan")
    ready = finish_plans([untuned, damaged], tmp_path, pytest.fail)
    finished = plan_file.read(ready[untuned])
    assert (finished.verified, finished.tuned, ready[damaged]) == (True, False, damaged)


def test_an_earlier_releases_obsolete_plan_can_be_timed(tmp_path):
    stored = plan_file.read(Path(__file__).parent / "data/format-2/obsolete/rounding_remainder.plan")
    plan_file.write(replace(stored, verified=True), old := tmp_path / "old.plan")
    copy = plan_file.read(finish_plans([old], tmp_path, pytest.fail)[old])
    assert stored.obsolete and not copy.obsolete and copy.steps == stored.steps


def timed_by_name(first, second, seconds, back_to_back):
    if first.stem == "broken":
        raise ValueError("it does not load")
    time = {"slow": 8.0, "fast": 1.0}[first.stem]
    return {"us": [time, 2.0], "ratio": time / 2, "engines": ["map", "cudnn:0"]}


def test_compare_prints_each_ratio_the_mean_and_the_worst(tmp_path, monkeypatch):
    monkeypatch.setattr(compare, "time_pair", timed_by_name)
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir()
    for name in ("broken", "fast", "slow"):
        (first / f"{name}.plan").touch()
    shutil.copytree(first, second)
    (second / "lonely.plan").touch()
    result = CliRunner().invoke(compare.main, [str(first), str(second)])
    assert result.exit_code == 1
    assert result.stdout.splitlines()[2:] == [
        "| broken | - | - | - | ValueError: it does not load | - |",
        "| fast | 1.00 | 2.00 | 0.500 | map | cudnn:0 |",
        "| slow | 8.00 | 2.00 | 4.000 | map | cudnn:0 |",
        "",
        "First / second over 2 graphs: 1.414 in the geometric mean.",
        "The worst is slow, at 4.000. The best is fast, at 0.500.",
        "Failed: broken",
        "In one folder only: lonely",
    ]
