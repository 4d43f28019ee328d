"""The examples in graphs/layers, at small sizes."""

import pytest

from cudnn_compile import spec
from tests import plans
from tests.lowering.graphs import SUITE
from tests.random_graphs import random_inputs
from tests.random_graphs.campaign import run_plan

HEADS = {"B": 2, "H": 32, "HEADS": 4, "KV_HEADS": 2, "D": 16}
SMALL = {
    "llama_prefill": {**HEADS, "T": 5, "F": 48},
    "llama_decode_qkv": HEADS,
    "llama_decode_attend": {**HEADS, "CACHE": 9, "F": 48},
    "llama_mlp_backward": {"T": 8, "H": 32, "F": 48},
    "mixture_of_experts": {"T": 8, "H": 32, "F": 16, "EXPERTS": 6, "CHOSEN": 2},
    "fp8_mlp": {"T": 8, "H": 32, "F": 48},
    "int4_mlp": {"T": 8, "H": 64, "F": 96, "GROUP": 32},
    "gpt2_block_step": {"B": 2, "T": 12, "HEADS": 2, "D": 16, "F": 48},
}


def layer(name):
    return spec.load(SUITE / "layers" / f"{name}.yaml", SMALL[name])


def test_a_whole_layer_compiles_and_is_right(pools):
    whole = layer("llama_prefill")
    content = plans.build(whole, pools)
    assert not any(step.engine.startswith("plain") for step in content.steps)
    assert run_plan(content, whole, random_inputs(whole, 0)) == {}


@pytest.mark.parametrize("name", SMALL)
def test_the_benchmarks_pytorch_form_is_right_and_traces_as_one_graph(name):
    torch = pytest.importorskip("torch")
    from benchmarks import pytorch

    whole = layer(name)
    inputs = random_inputs(whole, 0)
    given = {t.name: pytorch.to_torch(inputs[t.name], t.dtype) for t in whole.having("input")}
    torch.compiler.reset()  # Every graph is the same Python function, which PyTorch compiles only eight times.
    traced = torch.compile(pytorch.as_function(whole, "cpu"), backend="eager", fullgraph=True, dynamic=False)
    plans.assert_right(whole, inputs, {name: pytorch.to_numpy(values) for name, values in traced(given).items()})
