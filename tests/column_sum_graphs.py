"""Products and convolutions whose results are summed down their columns, as training does."""

from tests.lowering.graphs import graph, matmul, pointwise, reduction

_LAST = {"layout": "channels_last"}


def _window(taps):
    return {"pre_padding": [taps // 2] * 2, "post_padding": [taps // 2] * 2, "stride": [1, 1], "dilation": [1, 1]}


def conv_norm(batch, channels, filters, size, taps=1, io="BFLOAT16"):
    """A convolution, a batch norm with its running statistics, a residual and a ReLU."""
    vector = [1, filters, 1, 1]
    tensors = {
        "x": {"dim": [batch, channels, size, size], **_LAST},
        "w": {"dim": [filters, channels, taps, taps], **_LAST},
        "residual": {"dim": [batch, filters, size, size], **_LAST},
        **dict.fromkeys(["scale", "bias", "old_mean", "old_var"], vector),
        "eps": {"value": 1e-5},
        "momentum": {"value": 0.1},
    }
    inputs = {"X": "c", "SCALE": "scale", "BIAS": "bias", "EPSILON": "eps", "MOMENTUM": "momentum"}
    inputs |= {"PREV_RUNNING_MEAN": "old_mean", "PREV_RUNNING_VAR": "old_var"}
    statistics = {
        "MEAN": "mean",
        "INV_VARIANCE": "inverse",
        "NEXT_RUNNING_MEAN": "new_mean",
        "NEXT_RUNNING_VAR": "new_var",
    }
    return graph(
        tensors,
        {"tag": "CONV_FPROP", "inputs": {"X": "x", "W": "w"}, "outputs": {"Y": "c"}, **_window(taps)},
        {"tag": "BATCHNORM", "inputs": inputs, "outputs": {"Y": "normed", **statistics}},
        pointwise("ADD", ["normed", "residual"], "sum"),
        pointwise("RELU_FWD", ["sum"]),
        outputs=["c", "y", *statistics.values()],
        io=io,
    )


def norm_gradient(batch, channels, filters, size, taps=1):
    """A data gradient, and those of the ReLU and the batch norm before the convolution."""
    image, vector = {"dim": [batch, channels, size, size], **_LAST}, [1, channels, 1, 1]
    tensors = {
        "dy": {"dim": [batch, filters, size, size], **_LAST},
        "w": {"dim": [filters, channels, taps, taps], **_LAST},
        **dict.fromkeys(["x", "activated", "back"], image),
        **dict.fromkeys(["scale", "mean", "inverse"], vector),
    }
    inputs = {"DY": "masked", "X": "x", "SCALE": "scale", "MEAN": "mean", "INV_VARIANCE": "inverse"}
    return graph(
        tensors,
        {"tag": "CONV_DGRAD", "inputs": {"DY": "dy", "W": "w"}, "outputs": {"DX": "back"}, **_window(taps)},
        pointwise("RELU_BWD", ["back", "activated"], "masked"),
        {"tag": "DBN", "inputs": inputs, "outputs": {"DX": "dx", "DSCALE": "dscale", "DBIAS": "dbias"}},
        outputs=["dx", "dscale", "dbias"],
        io="BFLOAT16",
    )


def bias_gradient(rows, terms, columns):
    return graph(
        {"dy": [rows, terms], "w": [terms, columns], "x": [rows, columns]},
        matmul("dy", "w", "back"),
        pointwise("GELU_BWD", ["back", "x"], "dx"),
        reduction("ADD", [0], "dx", "dbias"),
        outputs=["dx", "dbias"],
        io="BFLOAT16",
    )
