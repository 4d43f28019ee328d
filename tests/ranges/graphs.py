"""Small graphs with ranges."""

from tests.lowering.graphs import pointwise


def ranged(ranges, tensors, *nodes, outputs=("y",), io="HALF", **keys):
    """`ranges` gives each parameter as (least, typical, most). A tensor may be given by its dims alone."""
    return {
        "name": "ranged",
        "params": {name: typical for name, (_, typical, _) in ranges.items()},
        "ranges": {name: [low, high] for name, (low, _, high) in ranges.items()},
        "io_data_type": io,
        "tensors": {name: entry if isinstance(entry, dict) else {"dim": entry} for name, entry in tensors.items()},
        "nodes": list(nodes),
        "outputs": list(outputs),
        **keys,
    }


def node(tag, x, y="y", **attributes):
    """One that reads X, or these ports, and writes Y."""
    return {"tag": tag, "inputs": x if isinstance(x, dict | list) else {"X": x}, "outputs": {"Y": y}, **attributes}


def scaled_softmax(most=40):
    """A softmax along the axis that varies, of rows times something that is computed from a weight."""
    tensors = {"x": ["T", 8], "w": {"dim": [8], "weight": True}}
    nodes = pointwise("EXP", ["w"], "scale"), pointwise("MUL", ["x", "scale"], "t"), node("SOFTMAX", "t", axis=0)
    return ranged({"T": (1, 5, most)}, tensors, *nodes)
