"""Short ways to write the graphs that the tests of lowering use."""

from pathlib import Path

from cudnn_compile import sizes, spec
from cudnn_compile.ops.modes import FLOAT_MODES, MODES

SUITE = Path(__file__).parents[2] / "graphs"
# The modes that every supported cuDNN is given.
LOWERED_MODES = sorted(
    FLOAT_MODES.keys() - {"FLOOR_MOD", "SIN", "COS", "TAN", "TANH_BWD", "SIGMOID_BWD", "SOFTPLUS_FWD", "SWISH_BWD"}
)


def graph(tensors, *nodes, outputs=("y",), io="FLOAT", **options):
    """A tensor may be given as just its dims. Any size may be one from `varying`."""
    tensors = {name: entry if isinstance(entry, dict) else {"dim": list(entry)} for name, entry in tensors.items()}
    document = {"io_data_type": io, "tensors": tensors, "nodes": list(nodes), "outputs": list(outputs), **options}
    if band := sizes.band_of(document):
        ranges = {each.name: [each.low, each.high] for each in band.ranges}
        document = {**sizes.with_each_size(document, repr), "params": band.typical, "ranges": ranges}
    return spec.load(document)


def varying(**ranges):
    """The sizes of parameters that are each given as their low, high and typical values."""
    band = sizes.Band(tuple(sizes.Range(name, *values) for name, values in ranges.items()))
    return tuple(sizes.parameters_of(band).values())


def pointwise(mode, operands, result="y", **attributes):
    inputs = {f"IN_{i}": name for i, name in enumerate(operands)}
    return {"tag": "POINTWISE", "mode": mode, "inputs": inputs, "outputs": {"OUT_0": result}, **attributes}


def matmul(a="a", b="b", result="y", **ports):
    return {"tag": "MATMUL", "inputs": {"A": a, "B": b, **ports}, "outputs": {"C": result}}


def norm(x="x", result="y", **outputs):
    inputs = {"X": x, "SCALE": "scale", "EPSILON": "eps"}
    phase = "TRAINING" if outputs else "INFERENCE"
    return {"tag": "RMS_NORM", "forward_phase": phase, "inputs": inputs, "outputs": {"Y": result, **outputs}}


def wgrad(rank, x="x", **attributes):
    defaults = {"pre_padding": [0] * rank, "post_padding": [0] * rank, "stride": [1] * rank, "dilation": [1] * rank}
    return {"tag": "CONV_WGRAD", "inputs": {"X": x, "DY": "dy"}, "outputs": {"DW": "y"}, **defaults, **attributes}


def one_mode(mode, dim=(2, 16, 32), **attributes):
    """A node of this mode, from FLOAT operands a, b and c to a result in the widest type that cuDNN is given."""
    operands = "abc"[: MODES[mode].arity]
    if mode == "GEN_INDEX":
        attributes.setdefault("axis", 1)
    tensors = {**dict.fromkeys(operands, dim), "y": {"data_type": "HALF" if mode == "EXP" else "FLOAT"}}
    return graph(tensors, pointwise(mode, operands, **attributes))


def reduction(mode, axes, x="x", result="y"):
    return {"tag": "REDUCTION", "mode": mode, "axes": list(axes), "inputs": {"X": x}, "outputs": {"Y": result}}


def softmax(axis, x="x"):
    return (
        reduction("MAX", [axis], x, "top"),
        pointwise("SUB", [x, "top"], "below"),
        pointwise("EXP", ["below"], "powers"),
        reduction("ADD", [axis], "powers", "total"),
        pointwise("DIV", ["powers", "total"]),
    )


def layer_norm(rows, columns, *, backward=False, io="HALF"):
    tensors = {"x": [rows, columns], "scale": [1, columns]}
    statistics = {"MEAN": "mean", "INV_VARIANCE": "inverse"}
    if backward:
        tensors |= {"dy": [rows, columns], "mean": [rows, 1], "inverse": [rows, 1]}
        node = {"tag": "LAYER_NORM_BPROP", "inputs": {"X": "x", "DY": "dy", "SCALE": "scale", **statistics}}
        outputs = {"DX": "dx", "DSCALE": "dscale", "DBIAS": "dbias"}
    else:
        tensors |= {"bias": [1, columns], "eps": {"value": 1e-5}}
        inputs = {"X": "x", "SCALE": "scale", "BIAS": "bias", "EPSILON": "eps"}
        node = {"tag": "LAYER_NORM", "forward_phase": "TRAINING", "inputs": inputs}
        outputs = {"Y": "y", **statistics}
    return graph(tensors, {**node, "outputs": outputs}, outputs=outputs.values(), io=io)


def filtering(way, x, w, *, padding=(0, 0), stride=1, dilation=1, flipped=False, **rest):
    """CONV_FPROP or CONV_DGRAD. `then` spells what follows: a `b`ias, a residual `z`, a `r`eLU."""
    layout, then, rank = rest.pop("layout", "channels_last"), rest.pop("then", ""), len(x) - 2
    reaches = (dilation * (taps - 1) + 1 for taps in w[2:])
    y = [x[0], w[0], *((size + sum(padding) - reach) // stride + 1 for size, reach in zip(x[2:], reaches, strict=True))]
    (taken, image), (made, result) = [("X", x), ("Y", y)] if way == "FPROP" else [("DY", y), ("DX", x)]
    names = [*(f"t{i}" for i in range(len(then))), "y"]
    each = {"pre_padding": padding[0], "post_padding": padding[1], "stride": stride, "dilation": dilation}
    node = {"tag": f"CONV_{way}", "inputs": {taken: "image", "W": "w"}, "outputs": {made: names[0]}}
    node |= {key: [value] * rank for key, value in each.items()} | ({"math_mode": "CONVOLUTION"} if flipped else {})
    extras = {"b": [1, result[1], *[1] * rank], "z": result}
    dims = {"image": image, "w": w, names[0]: result, **{key: dim for key, dim in extras.items() if key in then}}
    after = [
        pointwise("RELU_FWD", [name], to) if key == "r" else pointwise("ADD", [name, key], to)
        for key, name, to in zip(then, names, names[1:], strict=False)
    ]
    tensors = {name: {"dim": dim, "layout": layout} for name, dim in dims.items()}
    return graph(tensors, node, *after, **{"io": "HALF", **rest})
