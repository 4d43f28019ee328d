"""What the compiler does with `weight: true`: which steps run once, and how a deep plan is verified."""

import random
from dataclasses import replace
from unittest import mock

import pytest

from cudnn_compile import GraphError, UnsupportedError, spec
from cudnn_compile.cache.key import Machine, Request
from cudnn_compile.compiler import check_fits
from cudnn_compile.devices import load_target
from cudnn_compile.passes import sections
from cudnn_compile.passes.partition import cuts, partition
from cudnn_compile.passes.placement import place_views
from cudnn_compile.passes.simplify import simplify
from cudnn_compile.passes.weights import is_preparation, mark_preparation
from cudnn_compile.pipeline import building
from cudnn_compile.plan import plan_file
from cudnn_compile.tune.settings import Settings
from cudnn_compile.verify.verification import Verdict
from tests.lowering.graphs import graph, matmul, pointwise
from tests.plans import build
from tests.random_graphs import FAMILIES, random_graph, random_inputs
from tests.weights import assert_right_both_ways, conv_norm_relu, low_rank_layers, marked, weight


def regions_of(whole):
    return partition(mark_preparation(place_views(simplify(whole))))


def work(region):
    return [getattr(node.op, "mode", node.op.tag) for node in region.nodes]


def work_of_a_call(whole):
    return [work(region) for region in regions_of(whole) if not is_preparation(region)]


def concatenate(axis, parts, result):
    return {"tag": "CONCATENATE", "axis": axis, "inputs": list(parts), "outputs": {"Y": result}}


@pytest.mark.parametrize(
    ("tensors", "code"),
    [
        ({"b": {"value": 1, "weight": True}}, "conflicting-keys"),
        ({"b": {"is_pass_by_value": True, "weight": True}}, "conflicting-keys"),
        ({"b": [4], "y": {"weight": True}}, "conflicting-keys"),
        ({"b": weight(4), "y": {"alias": "b"}}, "invalid-alias"),
    ],
)
def test_only_an_input_that_no_call_writes_is_a_weight(tensors, code):
    with pytest.raises(GraphError) as caught:
        graph({"a": [4], **tensors}, pointwise("ADD", "ab"))
    assert [each.code for each in caught.value.diagnostics] == [code]


def test_weights_are_part_of_a_plans_key():
    plain = graph({"a": [4, 4], "b": [4, 4]}, matmul())
    graphs = plain, marked(plain, lambda name: name == "a"), marked(plain, lambda name: name == "b")
    assert len({Request(each, Settings(), Machine("GPU", "9")).key for each in graphs}) == 3


def test_a_batch_norm_becomes_a_scale_and_a_shift_in_the_epilogue_of_a_16_bit_convolution():
    assert work_of_a_call(conv_norm_relu("HALF")) == [["CONV_FPROP", "MUL", "ADD", "RELU_FWD"]]


def test_a_float_filter_takes_the_scale(pools, tmp_path):
    whole = conv_norm_relu("FLOAT", channels=8)
    assert work_of_a_call(whole) == [["CONV_FPROP", "ADD", "RELU_FWD"]]
    assert_right_both_ways(build(whole, pools), whole, random_inputs(whole, 0), tmp_path)


def test_a_filter_keeps_its_scale_apart_if_that_varies_or_the_unscaled_result_is_read():
    document = spec.to_document(conv_norm_relu("FLOAT", channels=8))
    assert "MUL" in work_of_a_call(spec.load({**document, "outputs": ["y", "t"]}))[0]
    del document["tensors"]["scale"]["weight"]
    assert "MUL" in work_of_a_call(spec.load(document))[0]


def test_a_filter_is_repacked_once_and_the_image_at_each_call():
    document = spec.to_document(conv_norm_relu())
    document["tensors"]["x"]["stride"] = [4096, 64, 8, 1]
    cut = next(cuts(regions_of(spec.load(document))[-1]))
    copied = [(part.having("input")[0].name, is_preparation(part)) for part in cut.parts[:2]]
    assert copied == [("w", True), ("x", False)] and cut.timed_parts == cut.parts[1:]


def test_the_repacking_of_a_weight_is_not_timed(pools, tmp_path):
    whole = conv_norm_relu()
    content = build(whole, pools)
    assert [step.once for step in content.steps] == [True, True, False]
    total_us, steps_us = building.measure(content, pools)
    assert steps_us == [None, None, total_us]
    assert_right_both_ways(content, whole, random_inputs(whole, 0), tmp_path)


def test_a_row_major_weight_may_be_turned_for_a_product_of_few_rows():
    def turned(rows, b):
        (region,) = regions_of(graph({"a": [rows, 64], "b": b}, matmul(), io="HALF"))
        return [cut.parts[0].having("output")[0].stride for cut in cuts(region)]

    assert turned(1, weight(64, 128)) == [(1, 64)]
    assert turned(64, weight(64, 128)) == turned(1, [64, 128]) == []


def test_weights_are_joined_once_but_only_viewed_at_no_cost():
    tensors = {"x": [8, 16], **{name: weight(16, 16) for name in "qkv"}}
    transpose = {"tag": "TRANSPOSE", "permutation": [1, 0], "inputs": {"X": "joined"}, "outputs": {"Y": "b"}}
    joined = graph(tensors, concatenate(0, "qkv", "joined"), transpose, matmul("x"))
    assert work_of_a_call(joined) == [["MATMUL"]] and len(regions_of(joined)) > 1
    assert len(regions_of(graph({"x": [8, 16], "joined": weight(48, 16)}, transpose, matmul("x")))) == 1


def test_what_a_call_must_write_is_written_at_each_call(pools, tmp_path):
    """`y` depends on weights alone, and `part` shares a buffer with what does not."""
    nodes = pointwise("NEG", "w", "n"), pointwise("ABS", "n"), pointwise("EXP", "n", "part")
    nodes += concatenate(0, ["part", "x"], "rows"), matmul("rows", "w", "z")
    whole = graph({"x": [4, 8], "w": weight(8, 8)}, *nodes, outputs=("y", "z"))
    assert [work(region) for region in regions_of(whole) if is_preparation(region)] == [["NEG"]]
    assert_right_both_ways(build(whole, pools), whole, random_inputs(whole, 0), tmp_path)


def test_a_quantized_weight_stays_quantized():
    tensors = {"a": [8, 32], "w": weight(32, 16, data_type="INT8"), "offset": weight(16)}
    whole = graph(tensors, pointwise("SUB", ["w", "offset"], "b"), matmul(), io="HALF")
    assert not any(map(is_preparation, regions_of(whole)))


@pytest.mark.parametrize("seed", range(5))
def test_a_random_graph_is_right_with_any_inputs_as_weights(seed, pools, tmp_path, monkeypatch):
    monkeypatch.setattr(sections, "_FEWEST_LAUNCHES", 1)
    monkeypatch.setattr(sections, "_MOST_LAUNCHES", 1)
    choice = random.Random(seed)
    whole = marked(spec.load(random_graph(seed, FAMILIES[seed % len(FAMILIES)])), lambda name: choice.random() < 0.7)
    content = build(whole, pools)
    assert not any("whole plan wrong" in (trial.lost or "") for step in content.steps for trial in step.trials)
    assert_right_both_ways(content, whole, random_inputs(whole, seed), tmp_path)


def sections_in(content):
    return sections.Sections(place_views(simplify(spec.load(content.graph))), content.executable).whole()


def test_a_deep_plan_is_verified_a_few_layers_at_a_time(pools):
    shallow, deep = (build(low_rank_layers(layers), pools) for layers in (20, 200))
    assert len(sections_in(deep)) == len(sections_in(shallow)) <= 3
    assert max(len(section.graph.having("input")) for section in sections_in(deep)) <= 1 + 4 * 12
    judged = pools.judged
    assert building.find_fault(plan_file.decode(plan_file.encode(deep), "deep"), pools) is None
    assert pools.judged - judged == len(sections_in(deep))


def test_a_long_plan_without_weights_that_saves_views_of_its_layers_is_verified_in_sections_too(pools):
    """As a training step's forward pass does."""
    layers, nodes = range(40), []
    for i in layers:
        saving = {
            "tag": "TRANSPOSE",
            "permutation": [1, 0],
            "inputs": {"X": f"x{i + 1}"},
            "outputs": {"Y": f"saved{i}"},
        }
        nodes += [matmul(f"x{i}", f"w{i}", f"x{i + 1}"), saving]
    tensors = {"x0": [4, 8], **{f"w{i}": [8, 8] for i in layers}}
    tensors |= {f"saved{i}": {"layout": "column_major"} for i in layers}
    content = build(graph(tensors, *nodes, outputs=[f"saved{i}" for i in layers]), pools)
    assert len(content.steps) == 40
    with mock.patch.object(pools, "judge", wraps=pools.judge) as judge:
        assert building.find_fault(content, pools) is None
    assert max(len(call.args[1][0].launches) for call in judge.call_args_list) <= 24

    steps = list(content.steps)
    (launch,) = steps[30].launches
    steps[30] = replace(steps[30], launches=(launch.renamed({"w30": "w29"}),))
    assert "in the steps up to" in building.find_fault(replace(content, steps=tuple(steps)), pools)


@pytest.mark.parametrize("number", [0, 21, 39])
def test_a_fault_in_any_layer_is_found(number, pools):
    content = build(low_rank_layers(20), pools)
    steps = list(content.steps)
    (launch,) = steps[number].launches
    other = {"w0": "w1"} if number == 0 else {f"bias{number // 2}": f"w{number // 2}"}
    steps[number] = replace(steps[number], launches=(launch.renamed(other),))
    assert "in the steps up to" in building.find_fault(replace(content, steps=tuple(steps)), pools)


def test_a_section_that_fails_is_judged_by_each_two_neighbouring_steps(pools):
    content, judge = build(low_rank_layers(3), pools), pools.judge
    verdicts = iter([[Verdict(fault="its rounding was magnified")]])
    with mock.patch.object(pools, "judge", side_effect=lambda *a, **k: next(verdicts, None) or judge(*a, **k)) as spy:
        assert building.find_fault(content, pools) is None
    assert [len(call.args[1][0].launches) for call in spy.call_args_list][:3] == [6, 2, 2]


def test_a_plan_whose_tensors_have_other_names_than_its_graphs_is_verified_whole(pools):
    content = build(low_rank_layers(2), pools)
    with mock.patch.object(pools, "judge", wraps=pools.judge) as judge:
        assert building.find_fault(replace(content, placement="another"), pools) is None
    assert judge.call_args.args[1] == [content.executable]


def test_weights_that_only_together_exceed_the_gpu_get_a_warning(caplog):
    def chain(width):
        tensors = {"x": [1, width], "a": weight(width, width), "b": weight(width, width)}
        return graph(tensors, matmul("x", "a", "t"), matmul("t"))

    check_fits(chain(2**17), load_target("h100"))
    assert "its tensors take 128.0 GiB" in caplog.text
    with pytest.raises(UnsupportedError, match="its tensors take 512"):
        check_fits(chain(2**18), load_target("h100"))
