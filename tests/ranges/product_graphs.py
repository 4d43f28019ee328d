"""Products, convolutions and grouped products whose sizes vary."""

from tests.lowering.graphs import graph, matmul, norm, varying, wgrad


def rows(low, high, typical):
    (count,) = varying(T=(low, high, typical))
    return count


def normed_linear(batch, tokens, k, n):
    tensors = {"x": [batch, tokens, k], "scale": [1, 1, k], "eps": {"value": 1e-5}}
    return graph({**tensors, "b": {"dim": [k, n], "layout": "column_major"}}, norm("x", "a"), matmul(), io="HALF")


def filter_gradient(images, channels, filters, plane, groups=1):
    """Of a 3 by 3 convolution that keeps the image's size."""
    dims = {"x": [images, channels, *plane], "dy": [images, filters, *plane]}
    dims["y"] = [filters, channels // groups, 3, 3]
    tensors = {name: {"dim": dim, "layout": "channels_last"} for name, dim in dims.items()}
    return graph(tensors, wgrad(2, pre_padding=[1, 1], post_padding=[1, 1]), io="HALF")


def routing(tokens, top_k, experts):
    outputs = {"FirstTokenOffset": "offsets", "TokenIndex": "tokens", "TokenKs": "ks"}
    node = {"tag": "MOE_ROUTE", "experts": experts, "inputs": {"Experts": "choices"}, "outputs": outputs}
    return graph({"choices": {"dim": [tokens, top_k], "data_type": "INT32"}}, node, outputs=outputs.values())
