"""Engines for fixed sizes in plans with ranges. The emulator has none of cuDNN's, so our own kernels stand in."""

from dataclasses import asdict, replace

import pytest

from cudnn_compile import devices, spec
from cudnn_compile.backends import generated
from cudnn_compile.backends.cudnn import lowering
from cudnn_compile.backends.cudnn.backend import CudnnBackend
from cudnn_compile.backends.interface import Candidate, Offer, Priority
from cudnn_compile.dtypes import DType
from cudnn_compile.ir.regions import anonymize, extract
from cudnn_compile.ops import by_tag
from cudnn_compile.ops.attention_drafts import Draft, prepared_port, ragged_port
from cudnn_compile.ops.attention_extents import PAGE_TABLES, SIDES
from cudnn_compile.ops.base import connected_inputs
from cudnn_compile.passes.assembly import compose
from cudnn_compile.passes.editing import Editor
from cudnn_compile.passes.padding import handicap, padding_of
from cudnn_compile.passes.partition import cuts, partition
from cudnn_compile.passes.simplify import simplify
from cudnn_compile.plan.calling import copied_pair
from cudnn_compile.sizes import Band, Range, band_of, in_band
from cudnn_compile.tune.search import Search
from cudnn_compile.tune.settings import Settings
from cudnn_compile.verify.verification import Verdict
from cudnn_compile.workers.threads import Once
from tests import plans
from tests.attention_graphs import (
    BOTH_OFFSETS,
    FUSED_RANGES,
    TOP_LEFT,
    cudnn_part,
    gradient,
)
from tests.lowering.graphs import graph, matmul, norm, pointwise, varying, wgrad
from tests.ranges.checking import faults_of_plan
from tests.ranges.cuts import faults_of_cut, faults_of_draft, with_source_changed

H100 = devices.load_target("h100")
(T,) = varying(T=(3, 12, 5))


def tokens(*more_nodes):
    """A product with a residual, over a batch and a length that do not reach their largest together."""
    batch, length = varying(B=(1, 8, 2), T=(1, 8, 3))
    tensors = {"a": [batch, length, 8], "b": [8, 5], "r": [batch, length, 5]}
    whole = graph(tensors, matmul(result="c"), *more_nodes, pointwise("ADD", "cr"))
    return in_band(whole, Band((Range("B", 1, 8, 2), Range("T", 1, 8, 3)), (), ("B", "T"), 2, 8))


PADDED = {
    "rows": tokens,
    "K": lambda: graph(
        {"a": [4, T], "b": {"dim": [T, T], "layout": "column_major"}}, matmul(result="c"), pointwise("EXP", "c")
    ),
    "a weight gradient": lambda: graph({"x": [T, 2, 5], "dy": [T, 3, 3], "y": [3, 2, 3]}, wgrad(1)),
}


@pytest.mark.parametrize("name", PADDED)
def test_padding_is_exact(name, pools):
    region = simplify(PADDED[name]())
    (cut,) = (each for each in cuts(region) if each.is_padded)
    assert [part.band for part in cut.parts if part.contraction] == [None]
    assert faults_of_cut(region, cut, pools, generated.plain) == {}


def test_a_batch_and_a_length_are_padded_as_one_axis_unless_an_index_tells_them_apart():
    def padded_dim(whole):
        (product,) = (part for part in padding_of(whole).parts if part.contraction)
        return product.tensors[product.contraction.inputs["A"]].dim

    assert padded_dim(tokens()) == (1, 8, 8)
    assert padded_dim(tokens(pointwise("GEN_INDEX", "c", "unused", axis=1))) == (8, 8, 8)


INEXACT = {
    "a sum over the padding": (norm("c"), {"scale": [1, T], "eps": {"value": 1e-5}}),
    "a value that varies": (pointwise("MUL", "cn"), {"n": {"value": T}}),
}


@pytest.mark.parametrize("name", INEXACT)
def test_other_work_is_not_padded(name):
    node, tensors = INEXACT[name]
    assert padding_of(graph({"a": [4, 8], "b": [8, T], **tensors}, matmul(result="c"), node)) is None


def offer_in_place_of_cudnn(monkeypatch, estimated_us):
    """For a product of fixed sizes, the plain kernel, under cuDNN's name."""

    def offer(self, region, toolchain, is_allowed):
        def build():
            (step,) = (schedule := toolchain.compile(toolchain.plain(region))).steps
            return replace(schedule, steps=(replace(step, kind="cudnn", engine="cudnn:0"),))

        candidate = Candidate("cudnn", "cudnn:0", "cudnn:0", estimated_us, Priority.ALWAYS, build)
        return Offer([candidate] if region.contraction and not region.band else [])

    monkeypatch.setattr(CudnnBackend, "offer", offer)


def test_no_copy_is_run_between_two_padded_steps(pools, monkeypatch):
    offer_in_place_of_cudnn(monkeypatch, 1)
    whole = graph({"a": [T, 8], "b": [8, 16], "c": [16, 4]}, matmul(result="p"), matmul("p", "c"))
    content = plans.build(whole, pools, engines=["cudnn"])
    (plan,) = content.executables
    addresses = plan.workspace.locate({"a": -4096, "b": -3072, "c": -2048, "y": -1024}, 0)
    pairs = filter(None, map(copied_pair, plan.launches))
    assert [addresses[copy] == addresses[source] for copy, source in pairs] == [False, True, True, False]
    assert faults_of_plan(content, spec.to_document(whole), [{"T": 3}, {"T": 12}]) == {}


def large_product(low, high, typical):
    (rows,) = varying(T=(low, high, typical))
    return graph({"a": [rows, 2048], "b": [2048, 2048]}, matmul(), io="HALF")


def test_padding_has_a_handicap_only_if_it_is_timed_above_the_middle_of_its_band():
    assert handicap(large_product(1025, 8192, 1025), H100) == 1
    assert 2.5 < handicap(large_product(1025, 8192, 8192), H100) < 8**0.5


@pytest.mark.parametrize(("padded_us", "is_taken"), [(9e5, False), (2e5, True)])
def test_padding_must_win_over_its_band(padded_us, is_taken, for_h100, monkeypatch):
    def judge(region, executables, timed, proven_us=()):
        return [Verdict(padded_us if any(map(copied_pair, each.launches)) else 1e6) for each in executables]

    def compare(fixed, executables, estimate_us):
        share = fixed.having("output")[0].dim[0] / 8192
        return [padded_us if any(map(copied_pair, each.launches)) else 1e6 * share for each in executables]

    offer_in_place_of_cudnn(monkeypatch, 1)
    stand_ins = {"ordinal": 0, "once": Once(), "compile": lambda schedule: schedule, "verification": id}
    stand_ins |= {"judge": judge, "compare": compare}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(for_h100, name, stand_in)
    _, winner = Search(for_h100, Settings()).solve(large_product(1025, 8192, 8192))
    assert ("cudnn" in winner.engine) == is_taken


def static_attention(draft, device):
    """The plain kernel for the draft of fixed sizes, with only what cuDNN is given: prepared inputs and offsets.

    Like cuDNN, it leaves the rows past a sequence's length unwritten.
    """
    fixed = lowering.with_fixed_sizes(draft.nodes[0].op, draft.nodes[0], draft) if draft.band else draft
    (node,), editor = fixed.nodes, Editor(replace(fixed, options=replace(fixed.options, max_workspace=0)))
    inputs = {port.name: name for port, name in connected_inputs(node)}
    inputs |= {table: node.inputs[prepared_port(table)] for table in PAGE_TABLES.values() if table in inputs}
    for side in SIDES:
        if offsets := node.inputs.get(ragged_port(side.tensors[0])):
            row = editor.constant(fixed.tensors[inputs[side.tensors[0]]].stride[2], DType.INT32, offsets)
            inputs[side.offsets] = editor.pointwise(node, "DIV", editor.tensor_like(offsets), offsets, row)
    editor.add(replace(node, op=by_tag()[node.op.tag](**asdict(node.op)), inputs=inputs))
    whole = editor.result()
    schedule = compose(
        whole, ((p, generated.plain(p.region, device)) for p in map(anonymize, partition(whole, ambitious=False)))
    )
    return with_source_changed(schedule, "  return rows;", "  rows.owned = rows.used;\n  return rows;")


@pytest.mark.parametrize(("name", "number"), [("encoder", 0), ("head by head", 1), ("serving", 0)])
def test_a_draft_of_the_largest_sizes_serves_every_setting(name, number, pools):
    region = simplify(FUSED_RANGES[name](32))
    assert faults_of_draft(region, list(cuts(region))[number], pools, static_attention) == {}


def test_cudnn_is_never_given_a_callers_tensor_that_varies():
    for cut in cuts(simplify(FUSED_RANGES["prefill"](4096))):
        (draft,) = (node for node in cut.graph.nodes if isinstance(node.op, Draft))
        given = [cut.graph.tensors[name] for name in (*map(draft.inputs.get, "QKV"), draft.outputs["O"])]
        assert all(each.role == "virtual" and not each.alias for each in given if band_of(each))


def test_a_prefill_gives_cudnn_its_own_tensors_in_the_workspace():
    region = simplify(FUSED_RANGES["prefill"](4096))
    virtual = {name: replace(tensor, role="virtual") for name, tensor in region.tensors.items() if name in "QKVO"}
    ragged, _ = cuts(extract(replace(region, tensors=region.tensors | virtual), region.nodes, ["O"]))
    _, draft, _ = (part.contraction for part in ragged.parts)
    assert [draft.inputs[port] for port in "QKV"] == list("QKV")
    assert ragged.graph.tensors[draft.outputs["O"]].alias == "O"


def test_a_gradient_with_ranges_has_the_descriptors_of_packed_sequences():
    packed = gradient(128, 128, *BOTH_OFFSETS, batch=3, heads=(2, 2), packed_rows=3 * 128, **TOP_LEFT)
    ranged = FUSED_RANGES["gradient"](128)
    assert lowering.lower(cudnn_part(ranged)).description == lowering.lower(cudnn_part(packed)).description
