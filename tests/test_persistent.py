"""The persistent kernel: its results in any order of blocks, how runs are cut, and its contest."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from cudnn_compile import Plan, spec
from cudnn_compile.backends.generated.persistent import runs
from cudnn_compile.backends.generated.persistent.kernel import PersistentKernel
from cudnn_compile.backends.generated.persistent.members import BLOCK_SHAPES, TEMPLATES
from cudnn_compile.cli import main
from cudnn_compile.devices import load_target
from cudnn_compile.diagnostics import DeviceError
from cudnn_compile.ir import Graph
from cudnn_compile.passes.partition import partition
from cudnn_compile.pipeline import building
from cudnn_compile.pipeline.running import run_on_host_arrays
from cudnn_compile.plan import plan_file
from cudnn_compile.plan.steps import KernelLaunch, Schedule, Step
from cudnn_compile.tune import members, persistent
from tests import emulator, models
from tests.emulator import compiler
from tests.expert_graphs import grouped
from tests.lowering.graphs import graph, matmul, norm, pointwise, reduction
from tests.models import LLAMA, SMALL_LLAMA
from tests.plans import EPS, assert_right, build, mlp
from tests.random_graphs import random_inputs
from tests.weights import assert_right_both_ways

PINNED = {"engines": ["persistent"]}


@pytest.fixture(scope="module")
def decoder(pools):
    """Its graph, its plan, and inputs."""
    whole = spec.load(LLAMA, SMALL_LLAMA | {"TIED": 0})
    return whole, build(whole, pools, **PINNED), models.random_weights(whole) | models.llama_inputs(whole, [9], [1])


def results_of(content, inputs):
    with Plan(content) as plan:
        return {name: values.tobytes() for name, values in run_on_host_arrays(plan, inputs).items()}


def test_a_decoder_is_two_launches_and_is_right(decoder, tmp_path):
    whole, content, inputs = decoder
    content = plan_file.decode(plan_file.encode(content), "")
    entries = [launch.entry for launch in content.executable.calls.launches if not launch.is_copy]
    assert entries == ["cudnn_compile_persistent_start", "cudnn_compile_persistent_kernel"]
    assert_right_both_ways(content, whole, inputs, tmp_path)


@pytest.mark.parametrize("resident", [1, 2, 4])
def test_any_number_of_blocks_in_any_order_give_the_bits_of_separate_launches(resident, decoder):
    if not emulator.is_plugged_in():
        pytest.skip("only the emulator can order blocks")
    _, content, inputs = decoder
    expected = results_of(content.separately, inputs)
    for seed in range(3):
        compiler.scheduler().emulator_share_gpu(resident, seed)
        assert results_of(content, inputs) == expected


def templates_inside(content):
    steps = (step for run in content.persistent.runs for step in content.steps[run.first : run.end])
    return {launch.entry.removeprefix("cudnn_compile_").replace("_", "/") for step in steps for launch in step.launches}


def test_every_listed_template_runs_inside(decoder, pools):
    """With a host scalar, and with teams that each have their own static shared memory."""
    tensors = {"x": [96, 64], "w": [64, 64], "gain": {"is_pass_by_value": True, "data_type": "FLOAT"}}
    tensors |= {"p": [1100, 2, 2], "q": [1100, 2, 2], "long": [40000, 2], "wide": [40, 2048]}
    nodes = matmul("x", "w", "t"), pointwise("MUL", ["t", "gain"], "u"), matmul("u", "w"), matmul("p", "q", "small")
    nodes += reduction("ADD", [0], "long", "columns"), reduction("MAX", [1], "wide", "rows")
    tensors |= {"Q": [1, 1, 1, 16], "K": [1, 1, 300, 16], "V": [1, 1, 300, 16]}
    nodes += (
        {
            "tag": "SDPA",
            "attn_scale_value": 0.25,
            "inputs": {port: port for port in "QKV"},
            "outputs": {"O": "attended"},
        },
    )
    mixed = graph(tensors, *nodes, outputs=("y", "small", "columns", "rows", "attended"), io="HALF")
    found = templates_inside(decoder[1])
    for whole in (mixed, grouped("COMBINE", 6, 3, 64, 32)):
        content = build(whole, pools, engines=["persistent"], exclude=["cudnn", "hopper", "cluster"])
        inputs = random_inputs(whole, 0)
        with Plan(content) as plan:
            assert_right(whole, inputs, run_on_host_arrays(plan, inputs))
        found |= templates_inside(content)
        assert whole is not mixed or ("gain",) in {run.launches[-1].scalars for run in content.persistent.runs}
    if emulator.is_plugged_in():  # a larger GPU has no need to slice these
        assert found == set(TEMPLATES)


def test_a_kernel_that_does_not_wait_loses_and_fails_verify(pools, monkeypatch, caplog):
    if not emulator.is_plugged_in():
        pytest.skip("on a GPU the race may go either way")
    whole = mlp(2)
    assert building.find_fault(build(whole, pools, **PINNED), pools) is None
    monkeypatch.setattr(runs.Memory, "conflict", lambda *_: False)
    refused = build(whole, pools, **PINNED)
    assert not refused.has_runs and "differ from those of separate launches" in refused.persistent.trials[0].lost
    assert "the persistent kernel is pinned, but" in caplog.text

    monkeypatch.setattr(pools, "disagreements", lambda *_: [None])
    racy = build(whole, pools, **PINNED)
    monkeypatch.undo()
    assert building.find_fault(racy, pools).startswith("with the persistent kernel")


def test_the_commands_work_on_its_plans(decoder, tmp_path):
    _, content, inputs = decoder
    path = tmp_path / "decoder.plan"
    plan_file.write(content, path)
    arrays = {name: np.asarray(values) for name, values in inputs.items()}
    floats = {name: np.nan_to_num(values.astype(np.float32)) for name, values in arrays.items() if values.dtype != int}
    np.savez(tmp_path / "in.npz", **arrays | floats)

    def output(command, *options):
        result = CliRunner().invoke(main, [command, str(path), *map(str, options)])
        assert result.exit_code == 0, result.output
        return result.stdout

    assert f"steps 1 to {len(content.steps)} as persistent 1x512 threads" in output("inspect")
    described = json.loads(output("inspect", "--format", "json"))
    assert described["persistent"]["runs"] == [{"first_step": 1, "last_step": len(content.steps)}]
    assert "every step agrees" in output("run", "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz", "--check")


def test_bench_times_the_runs_and_then_each_step(decoder, pools, monkeypatch):
    _, content, _ = decoder
    monkeypatch.setattr(pools, "time", lambda _, whole, parts: [len(each.launches) for each in (whole, *parts)])
    total, times = building.measure(content, pools)
    assert total == len(content.executable.launches)
    assert times == [None if step.once else len(step.launches) + 1 for step in content.steps]


class TestContest:
    """The steps are really tuned. Only the times of whole plans are made up."""

    @pytest.fixture(autouse=True)
    def _any_step_is_small(self, monkeypatch):
        monkeypatch.setattr(members, "_LONGEST_US", np.inf)
        monkeypatch.setattr(members, "_MOST_LOSS_US", np.inf)
        monkeypatch.setattr(persistent, "_HOPED_US", 1e9)

    def tuned(self, pools, monkeypatch, time_of, whole=None, **settings):
        def compare(graph, plans, estimate_us):
            return [time_of(plan.launches[-1].block, plan.launches[-1].entry) for plan in plans]

        monkeypatch.setattr(pools, "compare", compare)
        return build(whole or mlp(4), pools, "default", **{"exclude": ["cudnn"], **settings})

    def test_the_fastest_configuration_wins(self, pools, monkeypatch):
        content = self.tuned(pools, monkeypatch, lambda block, entry: block / 100 if "persistent" in entry else 10)
        assert content.persistent.engine.startswith("persistent 2x256") and content.persistent.time_us == 2.56
        assert sorted(trial.time_us for trial in content.persistent.trials) == [2.56] * 3 + [5.12] * 4 + [10]
        assert building.find_fault(content, pools) is None

    def test_a_timed_candidate_stands_in_for_a_winner_that_cannot_run_inside(self, pools, monkeypatch):
        def cannot_take_winners(step, *others):
            return step.engine not in products and runs.can_be_in_a_run(step, *others)

        exclude = ["cudnn", "hopper"]  # beside `hopper`, only one candidate that can run inside may be timed
        separate = self.tuned(pools, monkeypatch, lambda *_: 1, exclude=exclude)
        products = {step.engine for step in separate.steps if "matmul" in "".join(step.nodes)}
        monkeypatch.setattr(members, "can_be_in_a_run", cannot_take_winners)
        content = self.tuned(pools, monkeypatch, lambda _, entry: 1 if "persistent" in entry else 10, exclude=exclude)
        stand_ins = [step for step in content.steps if step.trials and step.trials[0].engine in products]
        assert content.has_runs and stand_ins and all(step.time_us for step in stand_ins)
        assert products.isdisjoint(step.engine for step in content.steps)
        assert building.find_fault(content, pools) is None

    def test_separate_launches_keep_a_tie(self, pools, monkeypatch):
        content = self.tuned(pools, monkeypatch, lambda _, entry: 9.95 if "persistent" in entry else 10)
        assert not content.has_runs and content.executable == content.separately.executable
        assert {trial.lost for trial in content.persistent.trials} == {"it was slower, or tied"}

    def test_it_is_not_kept_if_it_cannot_be_timed(self, pools, monkeypatch):
        def out_of_memory(*_):
            raise DeviceError("out of memory")

        assert not self.tuned(pools, monkeypatch, out_of_memory).has_runs

    def test_it_can_be_excluded(self, pools, monkeypatch):
        assert self.tuned(pools, monkeypatch, lambda *_: 1, exclude=["cudnn", "persistent"]).persistent is None

    def test_an_untuned_plan_does_not_take_it(self, pools):
        assert build(mlp(4), pools).persistent is None


def test_a_region_that_was_cut_runs_inside_as_its_parts(pools):
    tensors = {"x": [1, 64], "scale": [1, 64], "b": {"dim": [64, 32], "layout": "column_major"}, **EPS}
    whole = graph(tensors, norm(result="a"), matmul(), io="HALF")
    content = build(whole, pools, exclude=["cudnn", "hopper", "cluster", "thin"], **PINNED)
    assert len(partition(whole)) == 1 and [run.step_count(content.steps) for run in content.persistent.runs] == [2]


def test_it_stays_within_max_workspace(pools):
    needed = build(mlp(2), pools, exclude=["cudnn"]).workspace.size
    content = build(mlp(2, max_workspace=needed), pools, exclude=["cudnn"], **PINNED)
    assert content.workspace.size <= needed and "past max_workspace" in content.persistent.trials[0].lost


def test_layers_share_their_code_and_a_deep_model_is_several_runs(for_h100):
    few, many = (build(spec.load(LLAMA, SMALL_LLAMA | {"LAYERS": layers}), for_h100, **PINNED) for layers in (3, 48))
    (short,), long = ([run.launches[-1] for run in each.persistent.runs] for each in (few, many))
    assert len(long) == 2 and all(8 * len(launch.tensors) <= 4096 for launch in long)
    assert all(len(launch.cubin) < 1.5 * len(short.cubin) for launch in long)
    assert many.workspace.size < 2 * few.workspace.size + 128 * len(many.steps)  # a counter for each phase


def _launch(reads, written, tiles, is_copy=False):
    parameters = ", ".join(f"float* t{i}" for i in range(len(reads) + 1))
    source = f'extern "C" __global__ void __launch_bounds__(128) kernel({parameters}) {{}}'
    in_place = ((written, reads[0]),) if is_copy else ()
    return KernelLaunch(
        "cudnn_compile_pointwise_map",
        tiles,
        128,
        (*reads, written),
        (written,),
        in_place=in_place,
        is_copy=is_copy,
        source=source,
    )


_NAMES = st.sampled_from("abcdefgh")


@given(st.lists(st.tuples(st.lists(_NAMES, max_size=2), _NAMES, st.integers(1, 1000)), min_size=2, max_size=12))
def test_launches_of_one_phase_share_no_memory_that_any_of_them_writes(drawn):
    device, launches = load_target("h100"), [_launch(*each) for each in drawn]
    steps = tuple(Step("generated", "map", (), (launch,)) for launch in launches)
    schedule = Schedule(steps, dict.fromkeys("abcdefg", 1000), (("h", "a", 512),))
    memory = runs.Memory(Graph("", {}, ()), schedule)
    (span,) = runs.spans(schedule, memory, BLOCK_SHAPES[0], device)
    kernel, phases = PersistentKernel(span, memory, BLOCK_SHAPES[0], device, "run"), span.phases(memory)

    def bytes_of(names):
        starts = (kernel.place(memory.owner(name))[1] for name in names)
        return {byte for start in starts for byte in range(start, start + 1000, 8)}

    assert [launch for phase in phases for launch in phase] == launches
    for phase in phases:
        for number, launch in enumerate(phase):
            others = phase[:number] + phase[number + 1 :]
            assert bytes_of(launch.writes).isdisjoint(bytes_of(name for other in others for name in other.tensors))
    assert max(bytes_of(name for launch in launches for name in launch.tensors)) < kernel.buffer_bytes


def test_a_copy_that_may_be_left_out_goes_first_or_starts_a_new_run():
    whole = spec.load(LLAMA, SMALL_LLAMA)
    output = next(tensor for tensor in whole.having("output") if tensor.alias)
    copy = _launch([output.alias], output.name, 1, is_copy=True)

    def spans(*launches):
        schedule = Schedule(tuple(Step("generated", "map", (), (launch,)) for launch in launches))
        found = runs.spans(schedule, runs.Memory(whole, schedule), BLOCK_SHAPES[0], load_target("h100"))
        return [(span.copies, span.members) for span in found]

    other, reader, last = _launch(["ids"], "x", 1), _launch([output.alias], "x", 1), _launch([output.name], "y", 1)
    assert spans(other, copy, last) == [([copy], [other, last])]
    assert spans(reader, copy, last) == [([], [reader]), ([copy], [last])]
