"""Small graphs of the nodes for quantized tensors."""

from tests.expert_graphs import dequantize
from tests.lowering.graphs import graph, matmul, pointwise
from tests.tensor_core_graphs import FP8, reshape


def int4_linear(m, n, k, group=128, io="BFLOAT16"):
    tensors = {
        "a": [m, k],
        "b_values": {"dim": [k, n], "data_type": "INT4", "layout": "column_major"},
        "b_scale": {"dim": [k // group, n], "layout": "column_major"},
    }
    return graph(tensors, dequantize("b", group, 1), matmul(), io=io)


def fp8_in_blocks(m, n, k):
    """As in DeepSeek-V3."""
    tensors = {
        "a_values": {"dim": [m, k], "data_type": FP8},
        "a_scale": {"dim": [m, k // 128], "data_type": "FLOAT"},
        "b_values": {"dim": [k, n], "data_type": FP8, "layout": "column_major"},
        "b_scale": {"dim": [k // 128, n // 128], "data_type": "FLOAT", "layout": "column_major"},
    }
    return graph(tensors, dequantize("a", 1, 128), dequantize("b", 128, 128), matmul(), io="BFLOAT16")


def with_offsets(first, second):
    """INT4 weights as a checkpoint has them, to which a scale and an offset for each group are applied in turn."""
    tensors = {"a": [5, 128], "w": {"dim": [24, 2, 64], "data_type": "INT4"}, "MUL": [24, 2, 1]}
    tensors[first if second == "MUL" else second] = [24, 2, 1]
    nodes = [
        pointwise(first, ["w", first], "halfway"),
        pointwise(second, ["halfway", second], "blocks"),
        reshape("blocks", "rows", 24, 128),
        {"tag": "TRANSPOSE", "permutation": [1, 0], "inputs": {"X": "rows"}, "outputs": {"Y": "b"}},
    ]
    return graph(tensors, *nodes, matmul(), io="BFLOAT16")


def linears_with_offsets(rows, columns, k, group, *, zero_type=None, sides=1, io="BFLOAT16"):
    """Products of one A, multiplied. With a `zero_type` the weights have zero points, and otherwise offsets."""
    tensors, nodes, each_group = {"a": [*rows, k]}, [], [columns, k // group, 1]
    results = ["y"] if sides == 1 else [f"c{side}" for side in range(sides)]
    for name in results:
        w, scale, offset, halfway, blocks, flat, b = (f"{name}_{part}" for part in "wsohgfb")
        tensors[w] = {"dim": [columns, k // group, group], "data_type": "INT4"}
        tensors |= {scale: each_group, offset: {"dim": each_group, "data_type": zero_type or io}}
        steps = [("SUB", offset), ("MUL", scale)] if zero_type else [("MUL", scale), ("ADD", offset)]
        nodes += [
            pointwise(steps[0][0], [w, steps[0][1]], halfway),
            pointwise(steps[1][0], [halfway, steps[1][1]], blocks),
            reshape(blocks, flat, columns, k),
            {"tag": "TRANSPOSE", "permutation": [1, 0], "inputs": {"X": flat}, "outputs": {"Y": b}},
            matmul("a", b, name),
        ]
    return graph(tensors, *nodes, *([pointwise("MUL", results)] if sides > 1 else []), io=io)


def matmul_fp8(m, n, k, descale_a=(1,), **options):
    tensors = {"A": [m, k], "B": {"dim": [k, n], "layout": "column_major"}, "y": {"data_type": "BFLOAT16"}}
    tensors |= {"Descale_A": descale_a, "Descale_B": [1], "Scale_C": [1]}
    inputs = {port: port for port in tensors if port != "y"}
    node = {"tag": "MATMUL_FP8", "inputs": inputs, "outputs": {"C": "y", "Amax_C": "amax"}}
    return graph(tensors, node, outputs=["y", "amax"], io=FP8, **options)


def quantize(dim, block_size, axis=-1, values=FP8, scale="FLOAT"):
    attributes = {"tag": "BLOCK_SCALE_QUANTIZE", "block_size": block_size, "axis": axis}
    node = {**attributes, "inputs": {"X": "x"}, "outputs": {"Y": "y", "scale": "scale"}}
    return graph({"x": dim, "y": {"data_type": values}, "scale": {"data_type": scale}}, node, outputs=["y", "scale"])
