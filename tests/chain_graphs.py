"""The blocks of a MobileNet, and their parts."""

from tests.lowering.graphs import graph, pointwise


def inverted_residual(x, hidden, made, *, taps=3, stride=1, dilation=1, residual=False, io="BFLOAT16", **settings):
    """1x1 to `hidden` channels, depthwise, and 1x1 to `made`. Either 1x1 convolution is left out if its size is 0.

    Each has a scale and a shift after it, and all but the last 1x1 a ReLU6.
    """
    tensors, nodes, channels = {"x": {"dim": x, "layout": "channels_last"}}, [], hidden or x[1]
    padding = settings.pop("padding", [dilation * (taps // 2)] * 2)
    sliding = {"pre_padding": padding[0], "post_padding": padding[1], "stride": stride, "dilation": dilation}
    links = [([hidden, x[1], 1, 1], {}), ([channels, 1, taps, taps], sliding), ([made, channels, 1, 1], {})]
    last = "x"
    for i, (w, geometry) in enumerate(links):
        if not w[0]:
            continue
        by_channel = {"dim": [1, w[0], 1, 1], "data_type": "FLOAT"}
        tensors |= {f"w{i}": {"dim": w, "layout": "channels_last"}, f"scale{i}": by_channel, f"shift{i}": by_channel}
        wiring = {"inputs": {"X": last, "W": f"w{i}"}, "outputs": {"Y": f"sum{i}"}}
        nodes.append({"tag": "CONV_FPROP", **wiring, **{key: [value] * 2 for key, value in geometry.items()}})
        nodes.append(pointwise("MUL", [f"sum{i}", f"scale{i}"], f"scaled{i}"))
        nodes.append(pointwise("ADD", [f"scaled{i}", f"shift{i}"], last := f"shifted{i}"))
        if i < 2:
            nodes.append(pointwise("RELU_FWD", [last], last := f"active{i}", relu_upper_clip=6.0))
    if residual:
        nodes.append(pointwise("ADD", [last, "x"], last := "y"))
    return graph(tensors, *nodes, outputs=[last, *settings.pop("outputs", ())], io=io, **settings)
