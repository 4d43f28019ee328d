"""Where a plan's time goes."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cudnn_compile import spec
from cudnn_compile.cli.attribution import attribute
from cudnn_compile.cli.profiles import Profile
from cudnn_compile.plan import plan_file
from cudnn_compile.plan.steps import Step
from tests.lowering.graphs import graph, matmul, pointwise
from tests.models import LLAMA, RESNET, SMALL_LLAMA, SMALL_RESNET
from tests.plans import build, mlp
from tests.test_plan_commands import cli


def step(*nodes, time_us=3.0, floor_us=1.0, engine="engine", once=False):
    return Step("generated", engine, nodes, (), floor_us=floor_us, time_us=None if once else time_us, once=once)


def profile_of(whole, steps):
    return Profile(SimpleNamespace(params={}, graph=spec.to_document(whole), steps=steps))


def products(names, widths=None):
    """A chain of products with those names, and results of those widths."""
    widths = [8, *(widths or [8] * len(names))]
    weights = {f"w{i}": widths[i : i + 2] for i in range(len(names))}
    nodes = [{**matmul(f"x{i}", f"w{i}", f"x{i + 1}"), "name": name} for i, name in enumerate(names)]
    return graph({"x0": [4, 8], **weights}, *nodes, outputs=(f"x{len(names)}",))


def names_in(totals):
    return [(each.name, names_in(each.parts)) if each.parts else each.name for each in totals]


def test_each_node_of_the_models_has_its_kind():
    kinds = {}
    for whole in spec.load(LLAMA, SMALL_LLAMA), spec.load(RESNET, SMALL_RESNET):
        alone = attribute(whole, [step(node.name) for node in whole.nodes])
        kinds |= {node.op.tag: each.kind for node, each in zip(whole.nodes, alone, strict=True)}
    assert kinds.items() >= {("SDPA", "attention"), ("CONV_FPROP", "convolutions"), ("MATMUL", "products")}
    assert {kinds[tag] for tag in ("RMS_NORM", "REDUCTION", "RESAMPLE")} == {"norms and sums"}
    assert {kinds[tag] for tag in ("ROPE", "SCATTER", "GATHER", "POINTWISE")} == {"elementwise and copies"}


def test_a_fused_step_is_a_product_and_the_repacking_of_its_operand_is_a_copy():
    whole = mlp()
    names = [node.name for node in whole.nodes]
    steps = [step(names[1], engine="transpose 64x64"), step(*names[:3]), step(names[0], once=True), step("unknown")]
    found = attribute(whole, steps)
    assert [(each.number, each.kind) for each in found] == [
        (1, "elementwise and copies"),
        (2, "products"),
        (4, "elementwise and copies"),
    ]
    assert (found[1].work, found[1].dim) == ("RMS_NORM, MATMUL, RELU_FWD", (8, 32))


def test_blocks_come_by_loss_and_not_by_time_and_only_like_copies_are_one():
    names = ["net.layers.0.up.m", "net.layers.0.down.m", "net.layers.1.up.m", "net.layers.1.down.m"]
    names += ["net.layers.2.up.m", "head.m"]
    steps = [step(name, time_us=5.0 if "down" in name else 3.0) for name in names[:-1]]
    profile = profile_of(products(names, [16, 8, 16, 8, 32, 8]), [*steps, step("head.m", time_us=50.0, floor_us=49.0)])
    alike = "net.layers.[0-1]", ["net.layers.[0-1].down", "net.layers.[0-1].up"]
    assert names_in(profile.whole.parts) == [("net.layers", [alike, "net.layers.2.up"]), "head"]
    assert profile.steps[0].name == "net.layers.[0-1].down: MATMUL [4, 8] on engine"
    assert "        8.0      10.0       2.0   14%      2      down" in list(profile.lines())


def test_a_flat_graph_takes_its_blocks_from_its_tensors_and_neighbours():
    tensors = {"inputs.0": [8, 8], "layers.0.up.weight": [8, 8], "tied.weight": [8, 8]}
    nodes = [
        pointwise("ABS", ["inputs.0"], "a"),
        matmul("a", "layers.0.up.weight", "b"),
        pointwise("RELU_FWD", "b", "c"),
        matmul("c", "tied.weight", "layers.0.down.matmul"),
        matmul("layers.0.down.matmul", "tied.weight", "y"),
    ]
    whole = graph(tensors, *nodes)
    scopes = [".".join(each.scope) for each in attribute(whole, [step(node.name) for node in whole.nodes])]
    assert scopes == ["", "layers.0.up", "layers.0", "layers.0.down", ""]


def test_sibling_products_are_in_the_block_that_holds_them_both():
    names = ["layer.attention.q.m", "layer.attention.k.m"]
    assert attribute(products(names), [step(*names)])[0].scope == ("layer", "attention")


_NAMES = st.lists(st.sampled_from(["a", "b", "0", "1", "12", "01", "", "[0-1]"]), max_size=4).map(".".join)


@given(st.lists(st.tuples(_NAMES, st.floats(0, 100), st.floats(0, 100)), min_size=1, max_size=16))
def test_every_table_counts_each_step_once(described):
    steps = [step(f"{scope}.m{i}", time_us=took, floor_us=floor) for i, (scope, took, floor) in enumerate(described)]
    profile = profile_of(products([each.nodes[0] for each in steps]), steps)
    tables, numbers = profile.to_json(), list(range(1, len(steps) + 1))

    def numbers_in(entries):
        assert [entry["loss_us"] for entry in entries] == sorted((each["loss_us"] for each in entries), reverse=True)
        for entry in entries:
            assert entry["time_us"] == pytest.approx(sum(steps[number - 1].time_us for number in entry["steps"]))
            inner = numbers_in(entry.get("blocks", []))
            assert len(set(inner)) == len(inner) and set(inner) <= set(entry["steps"])
        return sorted(number for entry in entries for number in entry["steps"])

    assert numbers_in(tables["by_kind"]) == numbers_in(tables["by_step"]) == numbers_in(tables["by_block"]) == numbers
    assert any("all steps" in line for line in profile.lines())


def test_bench_times_what_inspect_cannot_profile(pools, tmp_path):
    path, content = tmp_path / "model.plan", build(products(["layers.0.m", "layers.1.m", "head.m"]), pools)
    plan_file.write(content, path)
    refused = cli("inspect", path, "--profile")
    assert refused.exit_code == 2 and "bench" in refused.stderr
    (found,) = json.loads(cli("bench", path, "--format", "json").stdout)
    assert {entry["name"]: entry["steps"] for entry in found["by_block"]} == {"layers.[0-1]": [1, 2], "head": [3]}
    assert found["by_kind"][0]["time_us"] == pytest.approx(sum(each["time_us"] for each in found["steps"]))
    text = cli("bench", path, "--steps").stdout
    assert "by block" in text and "step 3: head.m" in text

    timed = tuple(replace(each, time_us=7.0) for each in content.steps)
    plan_file.write(replace(content, steps=timed, tuned=True), path)
    assert json.loads(cli("inspect", path, "--profile", "--format", "json").stdout)["by_kind"][0]["time_us"] == 21
    assert "layers.[0-1]" in cli("inspect", path, "--profile").stdout
    assert cli("inspect", path, "--profile", "--format", "html").exit_code == 2
