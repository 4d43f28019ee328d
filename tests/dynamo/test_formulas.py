"""A formula for GELU, a norm or attention becomes one node in each pass."""

import math

import pytest

torch = pytest.importorskip("torch")

from cudnn_compile.dynamo import reports  # noqa: E402
from tests.dynamo.checking import assert_same_gradients, compiled, tags_in  # noqa: E402

# Each formula, and the mode of its gradient.
FORMULAS = {
    "GPT-2": (
        lambda x: 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0)))),
        {"GELU_APPROX_TANH_BWD"},
    ),
    "factored": (lambda x: x * 0.5 * (1 + (0.79788456 * x * (1 + 0.044715 * x * x)).tanh()), {"GELU_APPROX_TANH_BWD"}),
    "erf": (lambda x: (x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))).sin() * 2, {"GELU_BWD"}),
    "another constant": (lambda x: 0.5 * x * (1 + torch.tanh(0.79788456 * (x + 0.0447 * x**3))), set()),
    "two tensors": (lambda x: x.flip(0) * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))), set()),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_only_gelu_is_replaced(name, device):
    formula, modes = FORMULAS[name]
    assert_same_gradients(formula, torch.randn(4, 50, device=device, requires_grad=True), tolerance=1e-5)
    found = {node.get("mode", "") for report in reports() for graph in report.graphs for node in graph["nodes"]}
    assert {mode for mode in found if mode.startswith("GELU") and mode.endswith("BWD")} == modes


def gradient_tags():
    return {tag for report in reports() for graph in report.graphs for tag in tags_in(graph) if "_B" in tag}


def llama_norm(x, scale, bias):
    wide = x.to(torch.float32)
    return scale * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) + bias


def bert_norm(x, scale, bias):
    mean = (x := 2 * x).mean(-1, keepdim=True)
    return scale * ((x - mean) / torch.sqrt((x - mean).pow(2).mean(-1, keepdim=True) + 1e-12)) + bias


def norm_of_a_changed_tensor(x, scale, bias):
    root = ((x := x * scale).square().mean(-1, keepdim=True).detach() + 0.1).sqrt()
    return x.add_(bias) / root


def norm_with_a_fixed_root(x, scale, bias):
    with torch.no_grad():
        root = (x.square().mean(-1, keepdim=True) + 0.1).sqrt()
    return x / root * scale + bias


def by_variance(correction, axis=-1):
    def norm(x, scale, bias):
        spread = x.var(axis, keepdim=True, correction=correction) + 0.01
        return (x - x.mean(axis, keepdim=True)) * spread**-0.5 * (1 + scale) + bias

    return norm


NORMS = {
    "Llama": (llama_norm, {"RMS_NORM_BPROP"}),
    "BERT": (bert_norm, {"LAYER_NORM_BPROP"}),
    "variance": (by_variance(0), {"LAYER_NORM_BPROP"}),
    "unbiased variance": (by_variance(1), set()),
    "two axes": (by_variance(0, (0, 2)), set()),
    "changed": (norm_of_a_changed_tensor, set()),
    "no_grad": (norm_with_a_fixed_root, set()),
}


@pytest.mark.parametrize("name", NORMS)
def test_only_a_norm_is_replaced(name, device):
    formula, tags = NORMS[name]
    leaves = [torch.randn(dim, device=device, requires_grad=True) for dim in ((2, 3, 16), 16, 16)]
    assert_same_gradients(formula, *leaves)
    assert gradient_tags() == tags


# What is done to the scores, where `hidden` hides all of one query's keys, and whether that is still one node.
MASKINGS = {
    "scaled": (lambda scores, hidden, bias: scores / 4 + bias, True),
    "causal": (lambda scores, hidden, bias: (0.5 * scores).masked_fill(hidden.triu(1), -math.inf) + bias, True),
    "filled": (lambda scores, hidden, bias: (scores + bias).masked_fill(hidden, -1e4), True),
    "added": (lambda scores, hidden, bias: scores + bias + hidden.triu(1) * torch.finfo().min, True),
    "filled early": (lambda scores, hidden, bias: scores.masked_fill(hidden, -1e4) + bias, False),
    "small filling": (lambda scores, hidden, bias: (scores + bias).masked_fill(hidden, -1.0), False),
    "scaled late": (lambda scores, hidden, bias: (scores + bias) * 0.3, False),
    "changed": (lambda scores, hidden, bias: (scores.mul_(0.5), scores + bias)[1], False),
}


@pytest.mark.parametrize("name", MASKINGS)
def test_attention_is_replaced(name, device):
    masking, is_whole = MASKINGS[name]

    def attend(q, k, v, bias, hidden):
        return (masking(q @ k.transpose(-1, -2), hidden, bias).softmax(-1) @ v).view(2, -1)

    leaves = [torch.randn(dim, device=device, requires_grad=True) for dim in (*[(2, 3, 5, 8)] * 3, (3, 5, 5))]
    hidden = torch.rand(5, 5, device=device) < 0.4
    hidden[1] = True
    assert_same_gradients(attend, *leaves, hidden, tolerance=1e-4 if is_whole else 1e-2)
    assert ("SDPA_BWD" in gradient_tags()) == is_whole


def test_attention_keeps_its_dropout_under_autocast(device):
    def attend(q, v):
        return torch.nn.functional.dropout(torch.softmax(q @ q.mT, dim=-1), 0.5) @ v

    q, v = torch.zeros(1, 2, 32, 8, device=device, requires_grad=True), torch.ones(1, 2, 32, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        result = compiled(attend)(q, v.requires_grad_())
    result.sum().backward()
    assert result.dtype is torch.bfloat16 and result.std() > 0.05 and abs(result.mean() - 1) < 0.1
    torch.testing.assert_close(v.grad.sum(), result.float().sum(), rtol=0.01, atol=0)  # both passes drop the same keys
    assert "SDPA_BWD" in gradient_tags()
