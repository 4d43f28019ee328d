"""Products with sums along their rows."""

from tests.lowering.graphs import graph, matmul, pointwise, softmax


def head(*nodes, rows=70, columns=1024, batch=(), outputs=("y",), layout="column_major", **tensors):
    """A biased product, `logits`, and what follows it."""
    operands = {"a": [*batch, rows, 16], "b": {"dim": [16, columns], "layout": layout}, "bias": [columns]}
    product = matmul(result="product"), pointwise("ADD", ["product", "bias"], "logits")
    return graph({**operands, **tensors}, *product, *nodes, io="BFLOAT16", outputs=outputs)


def loss(**shape):
    """As training has it: the logits and two numbers a row are kept for the gradient."""
    nodes = pointwise("IDENTITY", ["logits"], "wide"), *softmax(-1, "wide")[:-1], pointwise("LOG", ["total"])
    wide = {name: {"data_type": "FLOAT"} for name in ("wide", "top", "below", "powers", "total", "y")}
    return head(*nodes, outputs=("logits", "top", "y"), **wide, **shape)
