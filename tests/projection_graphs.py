"""Projections, as the models write them."""

from tests.lowering.graphs import graph, matmul, norm, pointwise


def view(tag, x, y, **attributes):
    return {"tag": tag, "inputs": {"X": x}, "outputs": {"Y": y}, **attributes}


def sliced(x, y, dim, axis, start, stop):
    return view("SLICE", x, y, slices=[[start, stop] if i == axis else [0, size] for i, size in enumerate(dim)])


def _spelled_out(x, y, dim):
    low, high, negated, turned, a, b = (f"{x}_{part}" for part in ("low", "high", "negated", "turned", "a", "b"))
    return [
        sliced(x, low, dim, 3, 0, dim[3] // 2),
        sliced(x, high, dim, 3, dim[3] // 2, dim[3]),
        pointwise("NEG", [high], negated),
        {"tag": "CONCATENATE", "axis": 3, "inputs": [negated, low], "outputs": {"Y": turned}},
        pointwise("MUL", [x, "cos"], a),
        pointwise("MUL", [turned, "sin"], b),
        pointwise("ADD", [a, b], y),
    ]


def qkv(batch=1, tokens=1, heads=3, kv_heads=2, size=64, hidden=64, **form):
    """Q, and the caches with K and V written to them.

    It may be `normed` first, have weights that are not `joined`, have ROPE for its `rotation`, and `keeps_kv`.
    """
    counts, x = {"q": heads, "k": kv_heads, "v": kv_heads}, "x"
    tensors, nodes = {"x": [batch, tokens, hidden], "position": {"dim": [tokens], "data_type": "INT32"}}, []
    if form.get("normed"):
        tensors |= {"scale": [1, 1, hidden], "eps": {"value": 1e-5}}
        nodes.append(norm("x", x := "normed"))

    def project(name, count):
        tensors[f"{name}_weight"] = {"dim": [hidden, count * size], "layout": "column_major"}
        nodes.append(matmul(x, f"{name}_weight", f"{name}_rows"))
        nodes.append(view("RESHAPE", f"{name}_rows", f"{name}_split", dim=[batch, tokens, count, size]))
        nodes.append(view("TRANSPOSE", f"{name}_split", name, permutation=[0, 2, 1, 3]))

    start, total = 0, sum(counts.values())
    if form.get("joined", True):
        project("qkv", total)
    for name, count in counts.items():
        if form.get("joined", True):
            nodes.append(sliced("qkv", name, (batch, total, tokens, size), 1, start, start := start + count))
        else:
            project(name, count)
    for name in "qk":
        if form.get("rotation") == "ROPE":
            tensors["angles"] = {"dim": [tokens, 1, 1, size // 2], "data_type": "FLOAT"}
            ports = {"inputs": {"INPUT": name, "FREQS": "angles"}, "outputs": {"OUTPUT": f"{name}_rotated"}}
            nodes.append({"tag": "ROPE", **ports})
        else:
            tensors |= {"cos": [tokens, size], "sin": [tokens, size]}
            nodes += _spelled_out(name, f"{name}_rotated", (batch, counts[name], tokens, size))
    for cache, updates in (("keys", "k_rotated"), ("values", "v")):
        tensors |= {f"old_{cache}": [batch, kv_heads, tokens + 7, size], cache: {"alias": f"old_{cache}"}}
        inputs = {"X": f"old_{cache}", "INDEX": "position", "UPDATES": updates}
        nodes.append({"tag": "SCATTER", "axis": 2, "inputs": inputs, "outputs": {"Y": cache}})
    outputs = ["q_rotated", "keys", "values", *(("k_rotated", "v") if form.get("keeps_kv") else ())]
    return graph(tensors, *nodes, outputs=outputs, io="BFLOAT16")


def gated(rows=8, hidden=64, width=128, outputs=("y",)):
    """One product for the gate and its value."""
    return graph(
        {"x": [rows, hidden], "weight": {"dim": [hidden, 2 * width], "layout": "column_major"}},
        matmul("x", "weight", "both"),
        sliced("both", "gate", (rows, 2 * width), 1, 0, width),
        sliced("both", "value", (rows, 2 * width), 1, width, 2 * width),
        pointwise("SWISH_FWD", ["gate"], "activated"),
        pointwise("MUL", ["activated", "value"]),
        outputs=outputs,
        io="BFLOAT16",
    )
