"""Whole models with ranges, tuned among real engines."""

import pytest
import yaml

from cudnn_compile import Plan, spec
from tests import models
from tests.plans import assert_right, build
from tests.random_graphs.ranges import settings_to_try
from tests.weights import execute, save_shards

pytestmark = pytest.mark.usefixtures("gpu")

DECODER = {"CACHE": 320, "VOCAB": 1000, "H": 256, "F": 512, "LAYERS": 2, "HEADS": 4, "KV_HEADS": 2, "D": 64}


def decoder_inputs(fixed):
    batch, tokens = fixed.params["B"], fixed.params["T"]
    return models.llama_inputs(fixed, start=[7] * batch, count=[tokens] * batch)


@pytest.mark.parametrize(
    ("path", "params", "ranges", "effort", "inputs_of"),
    [
        (models.LLAMA, DECODER, {"B": [1, 2], "T": [1, 300]}, "default", decoder_inputs),
        (models.RESNET, models.SMALL_RESNET | {"WIDTH": 16}, {"N": [1, 12]}, "heuristic", models.resnet_inputs),
    ],
    ids=["decoder", "resnet"],
)
def test_a_model_is_right_over_its_ranges(path, params, ranges, effort, inputs_of, pools, tmp_path):
    document = yaml.safe_load(path.read_text())
    file = spec.GraphFile({**document, "params": document["params"] | params, "ranges": ranges})
    graph = file.resolve()
    content = build(graph, pools, effort)
    models.assert_kept_its_winners(content)
    weights = models.random_weights(graph)
    with Plan(content).with_weights(save_shards(tmp_path, weights)) as model:
        for setting in settings_to_try(graph.band, seed=0):
            fixed = file.resolve(setting, fixed=True)
            inputs = inputs_of(fixed)
            assert_right(fixed, weights | inputs, execute(model, inputs))
