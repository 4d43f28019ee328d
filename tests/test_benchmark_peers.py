"""The peers compute the suite's graphs, and the check against PyTorch can fail. Nothing here needs a GPU."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

from benchmarks.layers import LAYERS, builders
from benchmarks.other_sizes import documents
from cudnn_compile import devices, reference, spec
from cudnn_compile.ops.rng import Rng
from tests.lowering.graphs import SUITE, layer_norm

torch = pytest.importorskip("torch")

from benchmarks import check, pytorch  # noqa: E402
from benchmarks.buffers import random_buffers  # noqa: E402
from benchmarks.pytorch_folding import folded  # noqa: E402
from benchmarks.pytorch_fused import with_fused_calls  # noqa: E402
from benchmarks.pytorch_idioms import with_idioms  # noqa: E402

# Whole layers, which have `params`, are in test_layers.py.
WORKLOADS = {each["name"].removesuffix("_other"): each for each in documents() if "params" not in each}
OTHER_OPS = {
    "resnet_bottleneck": lambda: spec.load(
        SUITE / "layers/resnet_bottleneck.yaml", {"N": 2, "H": 4, "WIDE": 16, "NARROW": 8}
    ),
    "conv_step": lambda: spec.load(SUITE / "layers/conv_step.yaml", {"N": 2, "C": 8, "K": 16, "H": 6, "STRIDE": 2}),
    "layer_norm": lambda: layer_norm(8, 32),
    "layer_norm_backward": lambda: layer_norm(8, 32, backward=True),
}


def small(name):
    """A workload with every large size made small."""
    document = spec.to_document(spec.load(WORKLOADS[name]))
    for entry in document["tensors"].values():
        entry["dim"] = [size // 14 if size in (224, 112) else min(size, 24) for size in entry["dim"]]
        if entry.pop("stride")[-1] > 1 and len(entry["dim"]) > 2:
            entry["layout"] = "channels_last" if len(entry["dim"]) == 4 else "column_major"
    return spec.load(document)


def draws(graph):
    return any(isinstance(node.op, Rng) for node in graph.nodes)


def inputs_of(graph):
    torch.manual_seed(0)
    buffers = random_buffers(graph, "cpu")
    return {tensor.name: buffers[tensor.name] for tensor in graph.having("input")}


@pytest.mark.parametrize("name", [*WORKLOADS, *OTHER_OPS])
def test_the_pytorch_peer_computes_the_graph_and_compiles_whole(name):
    graph = OTHER_OPS[name]() if name in OTHER_OPS else small(name)
    inputs, function = inputs_of(graph), pytorch.as_function(graph, "cpu")
    torch.compiler.reset()
    exact = reference.evaluate(graph, {key: pytorch.to_numpy(value) for key, value in inputs.items()})
    for results in (function(inputs), torch.compile(function, backend="eager", fullgraph=True)(inputs)):
        for tensor in graph.having("output"):
            result, truth = pytorch.to_numpy(results[tensor.name]), exact[tensor.name]
            assert (result.shape, str(results[tensor.name].dtype)) == (tensor.dim, f"torch.{tensor.dtype.array_name}")
            if draws(graph):  # PyTorch's masks are its own
                assert np.linalg.norm(result) == pytest.approx(np.linalg.norm(truth), rel=0.1)
            else:
                assert np.linalg.norm(result - truth) < 0.02 * np.linalg.norm(truth)


def test_the_pytorch_peer_uses_linear_with_bias_and_dropout():
    tags = [type(node.op).__name__ for node in with_idioms(small("matmul_dropout_norm")).nodes]
    assert tags == ["Matmul", "_Dropout", "Pointwise", "RmsNorm"]


def assert_computes(graph, function, inputs, given):
    """`function` of `given` is the graph's result for `inputs`."""
    exact = reference.evaluate(graph, {key: pytorch.to_numpy(value) for key, value in inputs.items()})
    for name, result in function(given).items():
        assert result.shape == exact[name].shape
        assert np.linalg.norm(pytorch.to_numpy(result) - exact[name]) < 0.02 * np.linalg.norm(exact[name])


def test_batch_norms_are_folded_into_copies_of_the_filters():
    graph = OTHER_OPS["resnet_bottleneck"]()
    inputs = inputs_of(graph)
    lighter, fold = folded(graph)
    given = fold(inputs)
    assert "MUL" not in [getattr(node.op, "mode", None) for node in lighter.nodes]
    assert given["w2"].stride() == inputs["w2"].stride()
    function = torch.compile(pytorch.as_function(lighter, "cpu"), backend="eager", fullgraph=True)
    assert_computes(graph, function, inputs, given)


def test_decode_attention_gets_no_mask(monkeypatch):
    sizes = {"CACHE": 9, "H": 32, "F": 48, "HEADS": 4, "KV_HEADS": 2, "D": 8}
    graph = spec.load(SUITE / "layers/llama_decode_attend.yaml", sizes)
    attention, masks = torch.nn.functional.scaled_dot_product_attention, []

    def recorded(q, k, v, mask, **options):
        masks.append((mask, options["is_causal"]))
        return attention(q, k, v, mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", recorded)
    inputs = inputs_of(graph)
    lighter, fold = folded(graph)
    assert_computes(graph, pytorch.as_function(lighter, "cpu"), inputs, fold(inputs))
    assert masks == [(None, False)]


@pytest.fixture
def cudnn_calls(monkeypatch):
    """PyTorch's fused convolutions on the CPU. The real ones check the arguments, and then miss their kernel."""
    plain, with_residual = torch.cudnn_convolution_relu, torch.cudnn_convolution_add_relu

    def relu(x, w, bias, *settings):
        with pytest.raises(NotImplementedError):
            plain(x, w, bias, *settings)
        return torch.conv2d(x, w, bias, *settings).relu()

    def add_relu(x, w, residual, alpha, bias, *settings):
        with pytest.raises(NotImplementedError):
            with_residual(x, w, residual, alpha, bias, *settings)
        return (torch.conv2d(x, w, bias, *settings) + alpha * residual).relu()

    monkeypatch.setattr(torch, "cudnn_convolution_relu", relu)
    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", add_relu)


def resized(name, dims):
    document = yaml.safe_load((SUITE.parent / "benchmarks/awkward" / f"{name}.yaml").read_text())
    for tensor, dim in dims.items():
        document["tensors"][tensor]["dim"] = dim
    return spec.load(document)


@pytest.mark.parametrize(
    ("make", "tags"),
    [
        (OTHER_OPS["resnet_bottleneck"], ["CONV_RELU"] * 3),
        (lambda: small("matmul_bias_gelu"), ["LINEAR_ACTIVATION"]),
        (lambda: spec.load(builders.linear(3, 8, 5, bias=True, activation="RELU_FWD")), ["LINEAR_ACTIVATION"]),
        (lambda: resized("conv_patches", {"x": [2, 3, 32, 48], "w": [5, 3, 16, 16]}), ["PATCH_EMBEDDING"]),
        (lambda: resized("conv_patches", {"x": [2, 3, 33, 48], "w": [5, 3, 16, 16]}), ["CONV_FPROP"]),
        (lambda: spec.load(builders.patch_embedding(2, [4, 6, 3], [2, 3, 3], 5)), ["PATCH_EMBEDDING"]),
        (lambda: spec.load(builders.patch_embedding(2, [2, 3, 3], [2, 3, 3], 5)), ["PATCH_EMBEDDING"]),
        (lambda: resized("norm_channels", {"x": [2, 6, 3, 4], "scale": [1, 6, 1, 1]}), ["NORM_OF_ROWS"]),
        (lambda: small("rmsnorm_decode"), ["RMS_NORM"]),
    ],
)
def test_fused_calls_compute_the_graph(cudnn_calls, make, tags):
    graph = make()
    inputs = inputs_of(graph)
    lighter, fold = folded(graph)
    fused = with_fused_calls(lighter)
    assert [node.op.tag for node in fused.nodes] == tags
    assert_computes(graph, pytorch.as_function(fused, "cpu"), inputs, fold(inputs))


def plan_of(graph, meddle=lambda results: None):
    """A stand-in for a plan, which runs the reference."""

    def launch(buffers):
        results = reference.evaluate(graph, {n: pytorch.to_numpy(t) for n, t in buffers.items()}, rounded=True)
        meddle(results)
        for name, values in results.items():
            buffers[name].copy_(torch.from_numpy(values))

    return SimpleNamespace(bind=lambda buffers: lambda: launch(buffers), floor_us=1.0)


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_check_passes_right_results_and_no_others(name):
    graph = small(name)
    torch.manual_seed(0)
    assert check.check_plan(plan_of(graph), graph, "cpu") == {}
    assert "NaN" in str(check.check_plan(plan_of(graph, dict.popitem), graph, "cpu"))


def test_the_check_sees_another_mask():
    graph = small("bias_dropout_add")
    nodes = [replace(n, op=Rng("BERNOULLI", 0.89)) if isinstance(n.op, Rng) else n for n in graph.nodes]
    torch.manual_seed(0)
    assert "y" in check.check_plan(plan_of(replace(graph, nodes=tuple(nodes))), graph, "cpu")


@pytest.mark.parametrize("name", [name for name in WORKLOADS if "llama" not in name and not draws(small(name))])
def test_the_frontend_peer_builds_its_graph(name):
    cudnn = pytest.importorskip("cudnn")
    from benchmarks.frontend import Frontend

    graph = spec.load(WORKLOADS[name])
    device = cudnn.create_device_properties(json.dumps(devices.load_target("h100").properties))
    frontend = Frontend(graph, device_property=device)
    pack = frontend.variant_pack({t.name: torch.empty(t.dim, device="meta") for t in graph.having("input", "output")})
    assert set(pack) == {tensor.uid for tensor in frontend.builder.tensors.values() if not tensor.is_virtual}


def test_an_fp8_layer_is_one_scaled_product_for_the_peer():
    graph = spec.load(builders.fp8_linear(3, 16, 32))
    assert [node.op.tag for node in with_idioms(graph).nodes] == ["SCALED_MM"]


@pytest.mark.parametrize("name", LAYERS)
def test_eager_pytorch_gives_each_single_layer_its_shape(name):
    graph, _ = folded(spec.load(LAYERS[name]))
    given = {
        t.name: torch.empty_strided(t.dim, t.stride, dtype=pytorch.torch_type(t.dtype), device="meta")
        for t in graph.having("input")
    }
    results = pytorch.as_function(graph, "meta")(given)
    assert {name: tuple(each.shape) for name, each in results.items()} == {
        t.name: t.dim for t in graph.having("output")
    }
