"""Checkpoints, and graphs with weights, for the tests that need them."""

import json

import numpy as np
import safetensors.numpy

from cudnn_compile import Plan, reference, spec
from cudnn_compile.dtypes import DType
from cudnn_compile.pipeline.running import run_on_host_arrays
from cudnn_compile.plan import plan_file
from cudnn_compile.reference.packing import packed
from tests.lowering.graphs import graph, matmul, pointwise
from tests.plans import assert_right


def weight(*dim, **keys):
    return {"dim": list(dim), "weight": True, **keys}


def marked(whole, is_weight):
    """The graph with `weight: true` on the chosen inputs, if a call does not write them."""
    document, written = spec.to_document(whole), {tensor.alias for tensor in whole.having("output")}
    for tensor in whole.having("input"):
        if tensor.name not in written and is_weight(tensor.name):
            document["tensors"][tensor.name]["weight"] = True
    return spec.load(document)


def save(path, arrays):
    safetensors.numpy.save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, path)
    return path


def save_shards(folder, arrays, count=2):
    """As transformers writes them."""
    folder.mkdir(exist_ok=True)
    shard_of = {name: f"model-{i % count + 1:05}-of-{count:05}.safetensors" for i, name in enumerate(arrays)}
    for shard in set(shard_of.values()):
        save(folder / shard, {name: array for name, array in arrays.items() if shard_of[name] == shard})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    return folder


def _as_passed(tensor, values):
    stored = reference.to_storage(values, tensor.dtype)
    return packed(tensor, stored) if tensor.dtype is DType.INT4 else stored


def weights_among(whole, inputs):
    return {tensor.name: _as_passed(tensor, inputs[tensor.name]) for tensor in whole.having("input") if tensor.weight}


def _layout(tensor):
    return tensor.dim, tensor.stride, tensor.dtype


def execute(plan, inputs):
    """The results of a plan or a model on host arrays. An output with its alias's layout is written in place."""
    from cudnn_compile.cuda import driver
    from cudnn_compile.pipeline.running import at_sizes_of
    from tests.emulator.arrays import DeviceArray

    content = at_sizes_of(plan.content, inputs)
    given, declared = {}, {tensor.name: tensor for tensor in content.tensors}
    tensors = plan.tensors_at(**{name: content.params[name] for name in plan.ranges})
    for name, tensor in tensors.items():
        if tensor.role == "scalar":
            given[name] = np.asarray(inputs[name], np.float64 if tensor.dtype.is_float else None).item()
        elif tensor.alias and _layout(tensors[tensor.alias]) == _layout(tensor):
            given[name] = given[tensor.alias]
        else:
            values = _as_passed(declared[name], inputs[name]) if tensor.role == "input" else 0
            given[name] = DeviceArray.like(driver.context(0), tensor, values)
    plan.execute(given)
    return {name: given[name].numpy().copy() for name, tensor in plan.tensors.items() if tensor.role == "output"}


def assert_right_both_ways(content, whole, inputs, folder):
    """The plan is right when it is given its weights at each call, and as a model."""
    with Plan(plan_file.decode(plan_file.encode(content), whole.name)) as plan:
        results = run_on_host_arrays(plan, inputs)
        with plan.with_weights(save(folder / "weights.safetensors", weights_among(whole, inputs))) as model:
            held = execute(model, inputs)
    assert_right(whole, inputs, results)
    assert_right(whole, inputs, held)


def low_rank_layers(layers=1, rows=40, width=16, **options):
    """Each layer multiplies by `w + a b`, which depends on weights alone, and adds a bias, which is read as it is."""
    tensors, nodes = {"x0": [rows, width]}, []
    for i in range(layers):
        tensors |= {f"w{i}": weight(width, width), f"a{i}": weight(width, 8), f"b{i}": weight(8, width)}
        tensors[f"bias{i}"] = weight(width)
        nodes += [
            matmul(f"a{i}", f"b{i}", f"change{i}"),
            pointwise("ADD", [f"w{i}", f"change{i}"], f"merged{i}"),
            matmul(f"x{i}", f"merged{i}", f"product{i}"),
            pointwise("ADD", [f"product{i}", f"bias{i}"], f"sum{i}"),
            pointwise("TANH_FWD", [f"sum{i}"], "y" if i == layers - 1 else f"x{i + 1}"),
        ]
    return graph(tensors, *nodes, io="HALF", **options)


def conv_norm_relu(io="HALF", channels=64, size=8, taps=3, batch=1):
    """A filter as checkpoints hold it, on an image that has its channels last."""
    tensors = {
        "x": {"dim": [batch, channels, size, size], "layout": "channels_last"},
        "w": weight(channels, channels, taps, taps),
        **{name: weight(channels, data_type="FLOAT") for name in ("scale", "bias", "mean", "inverse")},
    }
    geometry = {"pre_padding": [taps // 2] * 2, "post_padding": [taps // 2] * 2, "stride": [1, 1], "dilation": [1, 1]}
    ports = {"X": "t", "SCALE": "scale", "BIAS": "bias", "MEAN": "mean", "INV_VARIANCE": "inverse"}
    return graph(
        tensors,
        {"tag": "CONV_FPROP", "inputs": {"X": "x", "W": "w"}, "outputs": {"Y": "t"}, **geometry},
        {"tag": "BATCHNORM_INFERENCE", "inputs": ports, "outputs": {"Y": "normed"}},
        pointwise("RELU_FWD", ["normed"]),
        io=io,
    )
