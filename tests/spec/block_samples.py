"""Small graphs with blocks, as dicts."""


def op(mode, *inputs, out, **keys):
    ports = {f"IN_{index}": name for index, name in enumerate(inputs)}
    return {"tag": "POINTWISE", "mode": mode, "inputs": ports, "outputs": {"OUT_0": out}, **keys}


def use(block, x="x", y="y", **keys):
    return {"block": block, "inputs": {"x": x}, "outputs": {"y": y}, **keys}


def block_of(*nodes, **keys):
    return {"inputs": ["x"], "outputs": ["y"], "nodes": list(nodes), **keys}


LAYER = block_of(op("MUL", "x", "w", out="h"), op("ADD", "h", "x", out="y"), tensors={"w": {"dim": ["H"]}})
LAYERS = use("layer", "first", "last", name="layers", repeat="L", carry={"y": "x"})


def stack(layer=None, node=None, **top):
    """L copies of LAYER. The arguments replace keys of the block, of the node that uses it, and of the graph."""
    return {
        "params": {"H": 4, "L": 3},
        "io_data_type": "HALF",
        "tensors": {"first": {"dim": ["H"]}},
        "blocks": {"layer": LAYER | (layer or {})},
        "nodes": [LAYERS | (node or {})],
        "outputs": ["last"],
    } | top


def nested(depth, width=1, **keys):
    """Blocks `depth` deep, each of which uses the next `width` times in a row."""
    blocks = {"b0": block_of(op("ABS", "x", out="y"))}
    names = ["x", *(f"t{index}" for index in range(1, width)), "y"]
    for level in range(1, depth):
        uses = (use(f"b{level - 1}", names[index], names[index + 1], **keys) for index in range(width))
        blocks[f"b{level}"] = block_of(*uses)
    return stack(blocks=blocks, nodes=[use(f"b{depth - 1}", "first", "last")])
