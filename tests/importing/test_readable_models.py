"""Architectures with open sizes, through both formats: their layers are blocks, and they are right at other sizes."""

from collections import Counter

import numpy as np
import pytest

pytest.importorskip("transformers")
pytest.importorskip("onnx")

import torch

from cudnn_compile import import_model, spec
from tests.importing.architectures import ARCHITECTURES, build
from tests.importing.running import run

# What each of the layers has, when the model spells out its attention.
LAYERS = {
    "BertModel": {"SDPA": 1, "LAYER_NORM": 2},
    "Gemma2Model": {"SDPA": 1, "RMS_NORM": 4, "ROPE": 2},
    "LlamaForCausalLM": {"SDPA": 1, "RMS_NORM": 2, "ROPE": 2},
}


class Encoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask)[0]


def save_program(model, inputs, path):
    axes = {0: torch.export.Dim("batch", max=8), 1: torch.export.Dim("length", max=64)}
    torch.export.save(torch.export.export(model, inputs, dynamic_shapes=(axes, axes)), path)


def save_onnx(model, inputs, path):
    axes = {name: {0: "ids_0", 1: "ids_1"} for name in ("ids", "mask")}
    torch.onnx.export(model, inputs, path, input_names=list(axes), dynamic_axes=axes, dynamo=False, opset_version=14)


@pytest.mark.filterwarnings("ignore")  # the exporters'
@pytest.mark.parametrize(("suffix", "save"), [("pt2", save_program), ("onnx", save_onnx)])
@pytest.mark.parametrize("name", LAYERS)
def test_a_model_is_readable_and_right_at_other_sizes(tmp_path, name, suffix, save):
    inputs, settings = ARCHITECTURES[name]
    model, example = build(name, inputs, settings | {"num_hidden_layers": 2, "attn_implementation": "eager"})
    model = Encoder(model).eval()
    save(model, tuple(example.values()), tmp_path / f"m.{suffix}")
    imported = import_model(tmp_path / f"m.{suffix}")
    (block,) = imported.document["blocks"].values()
    tags = Counter(node["tag"] for node in block["nodes"])
    assert {tag: tags[tag] for tag in LAYERS[name]} == LAYERS[name]
    assert not {"SOFTMAX", "REDUCTION"} & {node.op.tag for node in spec.load(imported.document).nodes}
    for batch, length in ((1, 2), (3, 11)):
        ids, mask = torch.randint(3, 50, (batch, length)), (torch.rand(batch, length) > 0.3).long()
        (found,) = run(imported, {"ids": ids.numpy(), "mask": mask.numpy()}, {"ids_0": batch, "ids_1": length})
        np.testing.assert_allclose(found, model(ids, mask).detach().numpy(), atol=1e-4)
