"""A graph's nodes are named after the model's modules."""

import pytest

torch = pytest.importorskip("torch")

from cudnn_compile.dynamo import backend, reports  # noqa: E402


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.Layers = torch.nn.ModuleList(torch.nn.Linear(8, 8, bias=False) for _ in range(2))

    def forward(self, x):
        return self.Layers[1](self.Layers[0](x).relu()).sum()


def test_the_products_of_both_passes_name_their_layers(device):
    torch.compile(Model(), backend=backend, fullgraph=True)(torch.randn(4, 8)).backward()
    forward, backward = (
        sorted(node["name"].rpartition(".")[0] for node in report.graphs[0]["nodes"] if node["tag"] == "MATMUL")
        for report in reports()
    )
    assert forward == ["Layers.0", "Layers.1"] and backward == ["Layers.0", "Layers.1", "Layers.1"]
