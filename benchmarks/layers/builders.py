"""A graph for each kind of layer, in BFLOAT16. Images are square and channels last."""

from typing import Literal

from benchmarks.documents import Document, linear_weight, matmul, pointwise


def _graph(tensors: Document, nodes: list[Document]) -> Document:
    """Its output is the last node's."""
    outputs = list(nodes[-1]["outputs"].values())
    return {"io_data_type": "BFLOAT16", "tensors": tensors, "nodes": nodes, "outputs": outputs}


def _append(nodes: list[Document], mode: str, *operands: str, result: str) -> None:
    """Adds a pointwise node whose first operand is the last node's result."""
    (previous,) = nodes[-1]["outputs"].values()
    nodes.append(pointwise(mode, previous, *operands, result=result))


def _image(batch: int, channels: int, size: int) -> Document:
    return {"dim": [batch, channels, size, size], "layout": "channels_last"}


def linear(
    rows: int, inputs: int, outputs: int, *, bias: bool = False, activation: str | None = None, residual: bool = False
) -> Document:
    tensors = {"x": {"dim": [rows, inputs]}, "w": linear_weight(inputs, outputs)}
    nodes = [matmul("x", "w", result="product")]
    if bias:
        tensors["bias"] = {"dim": [1, outputs]}
        _append(nodes, "ADD", "bias", result="biased")
    if activation:
        _append(nodes, activation, result="activated")
    if residual:
        tensors["residual"] = {"dim": [rows, outputs]}
        _append(nodes, "ADD", "residual", result="joined")
    return _graph(tensors, nodes)


def _gating(gate: str, up: str, activation: str, result: str) -> list[Document]:
    activated = f"{gate}_activated"
    return [pointwise(activation, gate, result=activated), pointwise("MUL", activated, up, result=result)]


def gated_mlp_parts(x: str, y: str, hidden: int, inner: int, activation: str) -> tuple[Document, list[Document]]:
    """The weights and nodes of a gated MLP from `x` to `y`. The names of its own tensors begin with `y`."""
    gate, up, gated, w_gate, w_up, w_down = (
        f"{y}_{name}" for name in ("gate", "up", "gated", "w_gate", "w_up", "w_down")
    )
    weights = {
        w_gate: linear_weight(hidden, inner),
        w_up: linear_weight(hidden, inner),
        w_down: linear_weight(inner, hidden),
    }
    nodes = [
        matmul(x, w_gate, result=gate),
        matmul(x, w_up, result=up),
        *_gating(gate, up, activation, gated),
        matmul(gated, w_down, result=y),
    ]
    return weights, nodes


def gated_mlp(rows: int, hidden: int, inner: int, activation: str = "SWISH_FWD") -> Document:
    weights, nodes = gated_mlp_parts("x", "y", hidden, inner, activation)
    return _graph({"x": {"dim": [rows, hidden]}, **weights}, nodes)


def gated_activation(rows: int, width: int, activation: str) -> Document:
    tensors = {"gate": {"dim": [rows, width]}, "up": {"dim": [rows, width]}}
    return _graph(tensors, _gating("gate", "up", activation, "y"))


def residual_relu(batch: int, channels: int, size: int) -> Document:
    tensors = {"x": _image(batch, channels, size), "residual": _image(batch, channels, size)}
    nodes = [pointwise("ADD", "x", "residual", result="joined"), pointwise("RELU_FWD", "joined", result="y")]
    return _graph(tensors, nodes)


_CONVOLUTION_PORTS = {"FPROP": ("X", "W", "Y"), "DGRAD": ("DY", "W", "DX"), "WGRAD": ("X", "DY", "DW")}


def convolution(
    direction: Literal["FPROP", "DGRAD", "WGRAD"],
    batch: int,
    channels: int,
    size: int,
    filters: int,
    filter_size: int,
    *,
    stride: int = 1,
    groups: int = 1,
    bias_relu: bool = False,
) -> Document:
    """The sizes are those of the forward convolution, which is padded by half of its filter."""
    shapes = {
        "X": _image(batch, channels, size),
        "W": _image(filters, channels // groups, filter_size),
        "Y": _image(batch, filters, (size - 1) // stride + 1),
    }
    first, second, result = _CONVOLUTION_PORTS[direction]
    tensors = {port.lower(): shapes[port.removeprefix("D")] for port in (first, second, result)}
    nodes = [
        {
            "tag": f"CONV_{direction}",
            "padding": [filter_size // 2] * 2,
            "stride": [stride] * 2,
            "inputs": {first: first.lower(), second: second.lower()},
            "outputs": {result: result.lower()},
        }
    ]
    if bias_relu:
        tensors["bias"] = {"dim": [1, filters, 1, 1]}
        _append(nodes, "ADD", "bias", result="biased")
        _append(nodes, "RELU_FWD", result="activated")
    return _graph(tensors, nodes)


def attention(
    batch: int,
    heads: int,
    key_heads: int,
    queries: int,
    keys: int,
    head_size: int,
    *,
    causal: bool = False,
    lengths: bool = False,
) -> Document:
    """With `lengths`, K and V are a cache, of which each sequence uses its own number of keys."""
    tensors = {
        "q": {"dim": [batch, heads, queries, head_size]},
        "k": {"dim": [batch, key_heads, keys, head_size]},
        "v": {"dim": [batch, key_heads, keys, head_size]},
    }
    inputs = {"Q": "q", "K": "k", "V": "v"}
    if lengths:
        tensors["length"] = {"dim": [batch]}
        inputs["SEQ_LEN_KV"] = "length"
    node = {"tag": "SDPA", "attn_scale_value": head_size**-0.5, "causal_mask": causal}
    return _graph(tensors, [{**node, "inputs": inputs, "outputs": {"O": "o"}}])


def norm(tag: Literal["RMS_NORM", "LAYER_NORM"], rows: int, width: int, *, residual: bool = False) -> Document:
    tensors = {"x": {"dim": [rows, width]}, "scale": {"dim": [1, width]}, "eps": {"value": 1e-5}}
    inputs, nodes = {"X": "x", "SCALE": "scale", "EPSILON": "eps"}, []
    if tag == "LAYER_NORM":
        tensors["bias"] = {"dim": [1, width]}
        inputs["BIAS"] = "bias"
    if residual:
        tensors["residual"] = {"dim": [rows, width]}
        nodes.append(pointwise("ADD", "x", "residual", result="joined"))
        inputs["X"] = "joined"
    nodes.append({"tag": tag, "forward_phase": "INFERENCE", "inputs": inputs, "outputs": {"Y": "y"}})
    return _graph(tensors, nodes)


def softmax(rows: int, width: int) -> Document:
    def over_rows(mode: str, x: str, result: str) -> Document:
        return {"tag": "REDUCTION", "mode": mode, "axes": [-1], "inputs": {"X": x}, "outputs": {"Y": result}}

    nodes = [
        over_rows("MAX", "x", "largest"),
        pointwise("SUB", "x", "largest", result="shifted"),
        pointwise("EXP", "shifted", result="weights"),
        over_rows("ADD", "weights", "total"),
        pointwise("DIV", "weights", "total", result="y"),
    ]
    return {**_graph({"x": {"dim": [rows, width]}}, nodes), "intermediate_data_type": "FLOAT"}
