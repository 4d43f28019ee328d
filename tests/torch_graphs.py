"""Graphs and a model for the tests of the PyTorch ops, on the CPU and on a GPU."""

import torch

from cudnn_compile.torch import differentiable

ROWS, WIDTH, EPSILON = 16, 64, 1e-5
_NORMED = {"x": {"dim": [ROWS, WIDTH]}, "scale": {"dim": [1, WIDTH]}}
_PORTS = {"X": "x", "SCALE": "scale"}


def graph(name, tensors, nodes, outputs):
    return {"name": name, "io_data_type": "FLOAT", "tensors": tensors, "nodes": nodes, "outputs": outputs}


def pointwise(mode, output, *inputs):
    ports = {f"IN_{i}": name for i, name in enumerate(inputs)}
    return {"tag": "POINTWISE", "mode": mode, "inputs": ports, "outputs": {"OUT_0": output}}


NORM = graph(
    "norm",
    {**_NORMED, "eps": {"value": EPSILON}},
    [
        {
            "tag": "RMS_NORM",
            "forward_phase": "TRAINING",
            "inputs": {**_PORTS, "EPSILON": "eps"},
            "outputs": {"Y": "y", "INV_VARIANCE": "inv"},
        }
    ],
    ["y", "inv"],
)
NORM_BACKWARD = graph(
    "norm_backward",
    {**_NORMED, "dy": {"dim": [ROWS, WIDTH]}, "inv": {"dim": [ROWS, 1]}},
    [
        {
            "tag": "RMS_NORM_BPROP",
            "inputs": {**_PORTS, "DY": "dy", "INV_VARIANCE": "inv"},
            "outputs": {"DX": "dx", "DSCALE": "dscale"},
        }
    ],
    ["dx", "dscale"],
)
SGD = graph(
    "sgd step-1",
    {"w.old": {"dim": [WIDTH]}, "g": {"dim": [WIDTH]}, "lr": {"is_pass_by_value": True}, "w:new": {"alias": "w.old"}},
    [pointwise("MUL", "step", "g", "lr"), pointwise("SUB", "w:new", "w.old", "step")],
    ["w:new"],
)


def with_varying_rows(document):
    tensors = {
        name: {**entry, "dim": ["T", *entry["dim"][1:]]} if entry.get("dim", [0])[0] == ROWS else entry
        for name, entry in document["tensors"].items()
    }
    return {**document, "params": {"T": ROWS}, "ranges": {"T": [1, ROWS]}, "tensors": tensors}


def plain_norm(x, scale):
    return {"y": torch.nn.functional.rms_norm(x, [WIDTH], scale[0], EPSILON)}


class Model(torch.nn.Module):
    def __init__(self, norm):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = torch.nn.Linear(8, WIDTH), torch.nn.Linear(WIDTH, 4)
        self.scale = torch.nn.Parameter(torch.rand(1, WIDTH) + 0.5)
        self.norm = norm

    def forward(self, x):
        return self.last(self.norm(x=self.first(x), scale=self.scale)["y"])


def assert_trains_as_the_plain_model(forward, backward, device, wrap=lambda model: model):
    models = Model(differentiable(forward, backward)).to(device), Model(plain_norm).to(device)
    calls = wrap(models[0]), models[1]
    optimizer = torch.optim.SGD([p for model in models for p in model.parameters()], lr=0.05)
    x, target = torch.randn(ROWS, 8, device=device), torch.randn(ROWS, 4, device=device)
    losses = []
    for _ in range(5):
        optimizer.zero_grad()
        for call in calls:
            loss = torch.nn.functional.mse_loss(call(x), target)
            loss.backward()
            losses.append(loss.item())
        ours, plain = ({name: p.grad for name, p in model.named_parameters()} for model in models)
        torch.testing.assert_close(ours, plain, rtol=1e-3, atol=1e-5)
        optimizer.step()
    assert losses[-2] < losses[0]


LOSSES = {
    "expanded": lambda y: y.sum(),
    "broadcast": lambda y: y.sum(0).square().sum(),
    "transposed": lambda y: y.t().contiguous().cos().sum(),
    "misaligned": lambda y: torch.cat([y.new_ones(1), y.flatten()]).cos().sum(),
}


def assert_takes_awkward_gradients(forward, backward, device):
    torch.manual_seed(0)
    x = torch.randn(WIDTH, ROWS, device=device).t().requires_grad_()
    scale = torch.randn(1, WIDTH, device=device, requires_grad=True)
    ours, plain = (
        {name: torch.autograd.grad(loss(norm(x=x, scale=scale)["y"]), (x, scale)) for name, loss in LOSSES.items()}
        for norm in (differentiable(forward, backward), plain_norm)
    )
    torch.testing.assert_close(ours, plain, rtol=1e-3, atol=1e-3)
