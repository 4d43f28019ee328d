"""A random graph with blocks equals the flat graph that a plain recursion writes out."""

from hypothesis import given, settings
from hypothesis import strategies as st

from cudnn_compile import spec

from .block_samples import op

PORTS = {"inputs": ["x0", "x1"], "outputs": ["y0", "y1"]}
CARRIES = [{}, {"y0": "x0"}, {"y1": "x0"}, {"y0": "x0", "y1": "x1"}, {"y0": "x1", "y1": "x0"}]


@st.composite
def bodies(draw, blocks, readable):
    """Nodes that end by writing y0 and y1. They may use `blocks`."""
    readable, nodes = list(readable), []
    for index, result in enumerate([*(f"t{i}" for i in range(draw(st.integers(0, 2)))), "y0", "y1"]):
        a, b = (draw(st.sampled_from(readable)) for _ in range(2))
        node = op(draw(st.sampled_from(["ADD", "MUL"])), a, b, out=result)
        if blocks and draw(st.booleans()):
            port = draw(st.sampled_from(PORTS["outputs"]))
            node = {"block": draw(st.sampled_from(blocks)), "inputs": {"x0": a, "x1": b}, "outputs": {port: result}}
            if draw(st.booleans()):
                node["params"] = {"P": draw(st.sampled_from([7, "P + 1", "R"]))}
            if draw(st.booleans()):
                node["carry"] = draw(st.sampled_from(CARRIES))
                node["repeat"] = draw(st.sampled_from([1, 2, "R", *([0] if port in node["carry"] else [])]))
                node["first_index"] = draw(st.integers(0, 1))
        nodes.append(node | {"name": f"n{index}"})
        readable.append(result)
    return draw(st.permutations(nodes))


@st.composite
def documents(draw):
    blocks = {}
    for index in range(draw(st.integers(1, 3))):
        tensors = {"w": {"dim": [4]}, "c": {"value": "P"}}
        nodes = draw(bodies(list(blocks), ["x0", "x1", "w", "c", "common"]))
        if draw(st.booleans()):
            tensors |= {"cache": {"dim": [4]}, "updated": {"alias": "cache"}}
            nodes.append(op("ADD", "cache", "x0", out="updated", name="update"))
        blocks[f"b{index}"] = PORTS | {"tensors": tensors, "nodes": nodes}
        if draw(st.booleans()):
            blocks[f"b{index}"]["params"] = {"P": "2 * P"}
    return {
        "params": {"P": 3, "R": draw(st.integers(1, 2))},
        "io_data_type": "FLOAT",
        "tensors": {"first": {"dim": [4]}, "common": {"dim": [4]}},
        "blocks": blocks,
        "nodes": draw(bodies(list(blocks), ["first", "common"])),
        "outputs": ["y0", "y1"],
    }


def value_of(expression, params):
    return eval(str(expression), {}, params)


def write_out(body, prefix, ports, params, blocks, flat):
    def rename(name):
        return name if name == "common" else ports.get(name, prefix + name)

    for name, entry in body["tensors"].items():
        if "value" in entry:
            entry = {"value": value_of(entry["value"], params)}
        if "alias" in entry:
            entry = {"alias": rename(entry["alias"])}
            flat["outputs"].append(rename(name))
        flat["tensors"][rename(name)] = entry
    for node in body["nodes"]:
        sides = {side: {port: rename(name) for port, name in node[side].items()} for side in PORTS}
        node = node | sides | {"name": prefix + node["name"]}
        if "block" in node:
            write_copies(node, params, blocks, flat)
        else:
            flat["nodes"].append(node)


def write_copies(node, params, blocks, flat):
    block, inputs = blocks[node["block"]], node["inputs"]
    own = node.get("params") or block.get("params", {})
    inside = params | {name: value_of(value, params) for name, value in own.items()}
    if "repeat" not in node:
        write_out(block, f"{node['name']}.", inputs | node["outputs"], inside, blocks, flat)
        return
    count = value_of(node["repeat"], params)
    for index in range(count):
        prefix = f"{node['name']}.{node['first_index'] + index}."
        write_out(block, prefix, inputs | (node["outputs"] if index == count - 1 else {}), inside, blocks, flat)
        inputs = inputs | {into: prefix + output for output, into in node["carry"].items()}
    if count == 0:
        for port, name in node["outputs"].items():
            flat["nodes"].append(op("IDENTITY", inputs[node["carry"][port]], out=name, name=f"{node['name']}.{port}"))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(documents())
def test_a_graph_with_blocks_equals_its_flat_form(document):
    flat = document | {"blocks": None, "tensors": {}, "nodes": [], "outputs": list(document["outputs"])}
    write_out(document, "", {}, document["params"], document["blocks"], flat)
    graph, expected = spec.load(document), spec.load(flat)
    assert graph == expected
    assert list(graph.tensors) == list(expected.tensors)
    assert spec.load(spec.to_document(graph)) == graph
