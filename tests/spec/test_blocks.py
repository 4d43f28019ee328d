"""What blocks expand to."""

import json
import re

import jsonschema
import pytest
import yaml

from cudnn_compile import spec
from cudnn_compile.dtypes import DType
from cudnn_compile.spec.schema import graph_schema

from .block_samples import LAYER, LAYERS, block_of, nested, op, stack, use
from .samples import ROOT


def names(graph, role):
    return [tensor.name for tensor in graph.having(role)]


@pytest.fixture
def load(check):
    """The graph of a dict that has no diagnostics."""

    def load(document, **params):
        assert check(document) == []
        return spec.load(document, params)

    return load


def test_repeat_numbers_the_copies_and_carries_from_each_to_the_next(load):
    graph = load(stack())
    assert names(graph, "input") == ["first", "layers.0.w", "layers.1.w", "layers.2.w"]
    assert [node.name for node in graph.nodes[2:4]] == ["layers.1.pointwise_1", "layers.1.pointwise_2"]
    assert [node.inputs["IN_0"] for node in graph.nodes[::2]] == ["first", "layers.0.y", "layers.1.y"]
    assert graph.nodes[-1].outputs == {"OUT_0": "last"}


def test_only_repeat_gives_an_index(load):
    assert names(load(stack(), L=1), "input") == ["first", "layers.0.w"]
    assert names(load(stack(node={"repeat": None, "carry": None})), "input") == ["first", "layers.w"]


def test_the_default_name_is_the_block_and_a_count(load):
    graph = load(stack(nodes=[use("layer", "first", "middle"), use("layer", "middle", "last")]))
    assert names(graph, "input") == ["first", "layer_1.w", "layer_2.w"]


def test_no_copies_pass_on_what_is_carried(load):
    (node,) = load(stack(params={"H": 4, "L": 0})).nodes
    assert (node.op.mode, node.inputs, node.outputs) == ("IDENTITY", {"IN_0": "first"}, {"OUT_0": "last"})


def test_nodes_share_a_name_with_other_indices(load):
    head = LAYERS | {"repeat": 1, "outputs": {"y": "middle"}}
    tail = LAYERS | {"repeat": "L - 1", "first_index": 1, "inputs": {"x": "middle"}}
    assert names(load(stack(nodes=[head, tail])), "input") == names(load(stack()), "input")


def test_what_is_not_carried_is_read_by_every_copy_and_written_by_the_last(load):
    nodes = [op("ADD", "x", "bias", out="y"), op("NEG", "y", out="extra")]
    ports = {"inputs": {"x": "first", "bias": "first"}, "outputs": {"y": "last", "extra": "negated"}}
    layer = {"inputs": ["x", "bias"], "outputs": ["y", "extra"], "tensors": {}, "nodes": nodes}
    graph = load(stack(layer, ports, outputs=["last", "negated"]))
    assert [node.inputs["IN_1"] for node in graph.nodes[::2]] == ["first"] * 3
    assert [node.outputs["OUT_0"] for node in graph.nodes[1::2]] == ["layers.0.extra", "layers.1.extra", "negated"]


def test_a_copys_tensors_can_be_joined_and_returned(load):
    heads = {"block": "layer", "name": "heads", "repeat": 2, "inputs": {"x": "x"}}
    join = {"tag": "CONCATENATE", "axis": 0, "inputs": ["heads.0.y", "heads.1.y", "x"], "outputs": {"Y": "y"}}
    blocks = {"layer": LAYER, "joined": block_of(heads, join)}
    graph = load(
        stack(blocks=blocks, nodes=[use("joined", "first", "last", name="a")], outputs=["last", "a.heads.1.h"])
    )
    assert list(graph.nodes[-1].inputs.values()) == ["a.heads.0.y", "a.heads.1.y", "first"]
    assert {tensor.name: tensor.dim for tensor in graph.having("output")} == {"last": (12,), "a.heads.1.h": (4,)}


def test_a_block_sees_the_graphs_tensors_unless_it_has_its_own(load):
    tensors = {"first": {"dim": [4]}, "w": {"dim": [4]}}
    assert names(load(stack({"tensors": {}}, tensors=tensors)), "input") == ["first", "w"]
    assert "w" not in spec.load(stack(tensors=tensors)).tensors


def test_a_tensor_with_an_alias_is_an_output_of_the_graph(load):
    document = stack({"tensors": LAYER["tensors"] | {"h": {"alias": "w"}}})
    aliases = [(tensor.name, tensor.alias) for tensor in load(document, L=2).having("output")]
    assert aliases == [("last", None), ("layers.0.h", "layers.0.w"), ("layers.1.h", "layers.1.w")]


def test_a_connected_output_with_an_alias_is_returned_once_under_the_outer_name(load):
    document = stack({"tensors": LAYER["tensors"] | {"y": {"alias": "x"}}}, {"repeat": 1})
    assert [(tensor.name, tensor.alias) for tensor in load(document).having("output")] == [("last", "first")]


def test_the_entries_of_a_port_and_of_its_tensor_join(load):
    inside = LAYER["tensors"] | {"x": {"dim": ["H"]}, "y": {"data_type": "FLOAT"}}
    graph = load(stack({"tensors": inside}, tensors={"first": {"dim": [4]}, "last": {"alignment": 64}}))
    assert (graph.tensors["last"].dtype, graph.tensors["last"].alignment) == (DType.FLOAT, 64)
    assert graph.tensors["layers.0.y"].dtype is DType.FLOAT


@pytest.mark.parametrize(
    ("defaults", "given", "value"),
    [
        ({}, {}, 4),
        ({}, {"H": "H + 1"}, 5),
        ({"H": "2 * H"}, {}, 8),
        ({"H": 7}, {"H": 9}, 9),
        ({"A": "L + 1", "H": "10 * A"}, {}, 40),
        ({"H": "10 * A"}, {"A": 2}, 20),
    ],
)
def test_parameters_come_from_the_node_then_the_block_then_outside(defaults, given, value, load):
    inner = LAYER | {"tensors": {"w": {"value": "H"}}}
    outer = block_of(use("inner", name="inner"), params=defaults)
    graph = load(stack(blocks={"layer": outer, "inner": inner}, node={"params": given}))
    assert graph.tensors["layers.2.inner.w"].value == value
    assert graph.params == {"H": 4, "L": 3}


def test_a_sweep_changes_the_count_of_copies():
    file = spec.GraphFile(stack(sweep={"L": [0, 1, 5]}))
    assert file.check() == []
    assert [len(file.resolve(point).nodes) for point in file.points()] == [1, 2, 10]
    assert file.node_places["layers.4.pointwise_2"] == ("blocks", "layer", "nodes", 1)


def test_blocks_nest_to_the_limit(load):
    (node,) = load(nested(16)).nodes
    assert node.name.count(".") == 16


@pytest.mark.parametrize(("name", "dump"), [("graph.json", json.dumps), ("graph.yaml", yaml.safe_dump)])
def test_a_file_is_read_as_its_dict(name, dump, write):
    assert spec.load(write(dump(stack()), name)) == spec.load(stack())


def test_the_documented_example_has_the_inputs_that_it_says(load):
    example = re.search(r"```yaml.*?\n(.*?)```", (ROOT / "docs/blocks.md").read_text("utf-8"), re.S)[1]
    inputs = load(yaml.safe_load(example)).having("input")
    assert (inputs[1].name, inputs[1].dim) == ("model.layers.0.up.weight", (576, 2304))
    assert (inputs[-1].name, inputs[-1].dim) == ("model.layers.29.down.weight", (2304, 576))


def test_the_schema_knows_blocks():
    validator = jsonschema.Draft7Validator(graph_schema())
    assert validator.is_valid(stack({"params": {"A": "H"}}, {"params": {"A": 1}, "first_index": 1}))
    assert validator.is_valid(nested(3))
    wrong = [stack(node={"repeats": 2}), stack(node={"tag": "MATMUL"}), stack({"nodes": [{"tag": "NOTHING"}]})]
    assert not any(map(validator.is_valid, wrong))
