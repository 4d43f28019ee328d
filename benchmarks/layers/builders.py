"""A graph for each kind of layer, in BFLOAT16. Unless it says otherwise, images are square and channels last."""

from typing import Literal

from benchmarks.documents import Document, linear_weight, matmul, pointwise


def _graph(tensors: Document, nodes: list[Document]) -> Document:
    """Its output is the last node's."""
    outputs = list(nodes[-1]["outputs"].values())
    return {"io_data_type": "BFLOAT16", "tensors": tensors, "nodes": nodes, "outputs": outputs}


def in_float(layer: Document) -> Document:
    return {**layer, "io_data_type": "FLOAT"}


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


def linear_weight_gradient(rows: int, inputs: int, outputs: int) -> Document:
    """The sizes are those of the forward product, whose rows this one sums over."""
    tensors = {"dy": {"dim": [outputs, rows], "layout": "column_major"}, "x": {"dim": [rows, inputs]}}
    return _graph(tensors, [matmul("dy", "x", result="dw")])


def fp8_linear(rows: int, inputs: int, outputs: int) -> Document:
    """Both operands are FP8, with a scale for each row and for each output."""
    tensors = {
        "x": {"dim": [rows, inputs], "data_type": "FP8_E4M3"},
        "x_scale": {"dim": [rows, 1], "data_type": "FLOAT"},
        "w": {**linear_weight(inputs, outputs), "data_type": "FP8_E4M3"},
        "w_scale": {"dim": [1, outputs], "data_type": "FLOAT"},
    }
    nodes = [
        {
            "tag": "BLOCK_SCALE_DEQUANTIZE",
            "block_size": block_size,
            "inputs": {"X": name, "scale": f"{name}_scale"},
            "outputs": {"Y": f"{name}_scaled"},
        }
        for name, block_size in (("x", [1, inputs]), ("w", [inputs, 1]))
    ]
    return _graph(tensors, [*nodes, matmul("x_scaled", "w_scaled", result="product")])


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


def patch_embedding(batch: int, extent: list[int], patch: list[int], width: int) -> Document:
    """A convolution whose windows tile RGB images or clips, which are channels first, as they are loaded."""
    tensors = {"x": {"dim": [batch, 3, *extent]}, "w": {"dim": [width, 3, *patch]}}
    node = {"tag": "CONV_FPROP", "padding": [0] * len(patch), "stride": patch}
    return _graph(tensors, [{**node, "inputs": {"X": "x", "W": "w"}, "outputs": {"Y": "y"}}])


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
    if causal and lengths:
        node["diagonal_alignment"] = "TOP_LEFT"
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


def group_norm_silu(batch: int, channels: int, size: int) -> Document:
    per_channel = {name: {"dim": [channels]} for name in ("scale", "bias")}
    tensors = {"x": _image(batch, channels, size), **per_channel, "eps": {"value": 1e-5}}
    ports = {"inputs": {"X": "x", "SCALE": "scale", "BIAS": "bias", "EPSILON": "eps"}, "outputs": {"Y": "normed"}}
    nodes = [{"tag": "GROUP_NORM", "groups": 32, "forward_phase": "INFERENCE", **ports}]
    _append(nodes, "SWISH_FWD", result="y")
    return _graph(tensors, nodes)


def softmax(rows: int, width: int) -> Document:
    return _graph({"x": {"dim": [rows, width]}}, [{"tag": "SOFTMAX", "inputs": {"X": "x"}, "outputs": {"Y": "y"}}])
