"""Simplification, partition and assembly. Kernels are generated but not compiled."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cudnn_compile import devices, reference, spec
from cudnn_compile.backends import generated
from cudnn_compile.ir.regions import anonymize
from cudnn_compile.passes.assembly import clobbering_outputs, compose, executable, lay_out, protect_aliases
from cudnn_compile.passes.partition import cuts, partition
from cudnn_compile.passes.simplify import simplify
from tests.lowering.graphs import graph, matmul, pointwise
from tests.plans import mlp
from tests.random_graphs import random_inputs
from tests.random_graphs.graphs import random_graph  # without views, whose regions share memory

H100 = devices.load_target("h100")


def solve(region):
    part = anonymize(region)
    return part, generated.plain(part.region, H100)


def schedule_of(whole):
    simple = simplify(whole)
    return compose(simple, map(solve, partition(simple, ambitious=False)))


def evaluate_in_turn(regions, inputs):
    """Each region may read only what is given or already written, and nothing is written twice."""
    values = dict(inputs)
    for region in regions:
        assert not values.keys() & {tensor.name for tensor in region.having("output")}
        given = {tensor.name: values[tensor.name] for tensor in region.having("input", "scalar")}
        values |= reference.evaluate(region, given, rounded=True)
    return values


@pytest.mark.parametrize("seed", range(40))
def test_no_way_of_cutting_a_graph_changes_its_result(seed):
    whole = spec.load(random_graph(seed))
    inputs = random_inputs(whole, seed)
    simple, expected = simplify(whole), reference.evaluate(whole, inputs, rounded=True)
    modest, ambitious = partition(simple, ambitious=False), partition(simple)
    assert all(map(generated.has_plain_kernel, modest))
    for region in ambitious:
        patterns = [node.op.pattern for node in region.nodes]
        assert patterns.count("contraction") <= 1
        assert generated.has_plain_kernel(region) or next(cuts(region), None)
    others = [[*ambitious[:i], *cut.parts, *ambitious[i + 1 :]] for i, r in enumerate(ambitious) for cut in cuts(r)]
    for regions in (modest, ambitious, *others):
        values = evaluate_in_turn(regions, inputs)
        for name, result in expected.items():
            np.testing.assert_allclose(np.float64(values[name]), np.float64(result), rtol=1e-5, atol=1e-6)


@given(
    sizes=st.lists(st.integers(1, 3000), min_size=1, max_size=8),
    uses=st.lists(st.lists(st.integers(0, 9), max_size=4), max_size=10),
)
def test_buffers_that_live_together_do_not_overlap(sizes, uses):
    sizes, uses = {str(i): size for i, size in enumerate(sizes)}, [list(map(str, names)) for names in uses]
    workspace = lay_out(sizes, uses)
    lives = {name: [i for i, names in enumerate(uses) if name in names] for name in sizes}
    assert workspace.offsets.keys() == {name for name in sizes if lives[name]}
    assert all(at % 256 == 0 and at + sizes[name] <= workspace.size for name, at in workspace.offsets.items())
    for (a, at_a), (b, at_b) in combinations(workspace.offsets.items(), 2):
        if lives[a][0] <= lives[b][-1] and lives[b][0] <= lives[a][-1]:
            assert at_a + sizes[a] <= at_b or at_b + sizes[b] <= at_a


def test_32_blocks_need_no_more_workspace_than_3():
    """Only a block in the middle has both its input and its output in the workspace."""
    three, many = (executable(schedule_of(mlp(blocks, 64, 128))).workspace.size for blocks in (3, 32))
    assert 0 < many <= three


def test_equal_blocks_are_equal_regions():
    assert len({anonymize(region).key for region in partition(simplify(mlp(32)))}) <= 4


def test_dead_nodes_are_dropped_and_repeats_shared():
    nodes = [pointwise("EXP", "a", name) for name in "tuz"] + [pointwise("LOG", "a", "dead"), pointwise("ADD", "tu")]
    simple = simplify(graph({"a": [4]}, *nodes, outputs="yz"))
    assert [node.outputs["OUT_0"] for node in simple.nodes] == ["t", "z", "y"]
    assert dict(simple.nodes[-1].inputs) == {"IN_0": "t", "IN_1": "t"}


def test_nodes_that_differ_in_an_attribute_or_a_type_are_not_repeats():
    nodes = [
        pointwise("ELU_FWD", "a", "t"),
        pointwise("ELU_FWD", "a", "u", elu_alpha=2),
        pointwise("ELU_FWD", "a", "v"),
        pointwise("BINARY_SELECT", "tuv"),
    ]
    assert len(simplify(graph({"a": [4], "v": {"data_type": "INT8"}}, *nodes)).nodes) == 4


SQUARES = {"a": [8, 8], "b": [8, 8]}
IN_PLACE = {
    "element by element": (False, {}, [pointwise("ADD", "ab")]),
    "after the last read": (False, {}, [matmul(result="t"), matmul("t")]),
    "transposed": (True, {"layout": "column_major"}, [pointwise("NEG", "a")]),
    "an operand of the product": (True, {}, [matmul()]),
    "read by a later step": (True, {}, [matmul("b"), matmul("y", "a", "z")]),
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_an_output_is_staged_only_if_it_would_clobber_its_alias(name):
    staged, layout, nodes = IN_PLACE[name]
    outputs = "yz" if "later" in name else "y"
    whole = simplify(graph({**SQUARES, "y": {"alias": "a", **layout}}, *nodes, outputs=outputs))
    direct = schedule_of(whole)
    protected = protect_aliases(whole, direct, solve)
    assert len(protected.steps) == len(direct.steps) + staged
    assert clobbering_outputs(whole, protected) == []
    assert [launch for launch in protected.launches if "y" in launch.writes]


@pytest.mark.parametrize("seed", range(100, 106))
def test_generated_kernels_compile_for_an_h100(seed, for_h100):
    regions = partition(simplify(spec.load(random_graph(seed))), ambitious=False)
    for region in regions:
        for schedule in (generated.plain(region, H100), *generated.fast(region, H100)[:1]):
            assert all(launch.cubin.startswith(b"\x7fELF") for launch in for_h100.compile(schedule).launches)
