"""A formula for GELU becomes one node in each pass."""

import math

import pytest

torch = pytest.importorskip("torch")

from cudnn_compile.dynamo import reports  # noqa: E402
from tests.dynamo.checking import assert_same_gradients  # noqa: E402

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
