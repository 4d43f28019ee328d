"""The benchmark's other models, made small, are right through the backend and leave nothing to PyTorch."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from benchmarks.models.accuracy import errors, judge, results_in_float, step_of  # noqa: E402
from benchmarks.models.others import OTHERS  # noqa: E402
from cudnn_compile.dynamo import backend  # noqa: E402

LAYERS = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
SMALL = {  # the arguments that replace a workload's own
    "qwen3_06b_prefill": (
        ("Qwen3ForCausalLM", 2, 6),
        {**LAYERS, "num_key_value_heads": 1, "head_dim": 16, "vocab_size": 200},
    ),
    "t5_base_encoder_b8": (("T5EncoderModel", 2, 12), {"num_layers": 2, "d_model": 32, "num_heads": 2, "d_ff": 48}),
    "whisper_small_encoder_b4": (
        (1,),
        {"encoder_layers": 1, "d_model": 16, "encoder_attention_heads": 1, "encoder_ffn_dim": 32},
    ),
    "clip_base_b16": ((8,), {"text_config": LAYERS, "vision_config": LAYERS}),
    "swin_tiny_b32": (("SwinForImageClassification", 1), {"embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2]}),
    "efficientnet_b0_b32": ((2,), {"width_coefficient": 0.1, "depth_coefficient": 0.3, "hidden_dim": 128}),
    "unet_b4": ((2, 8, (32, 64)), {}),
}


@pytest.mark.parametrize("name", OTHERS)
def test_a_small_form_of_the_model_is_right(device, name):
    arguments, config = SMALL[name]
    module, inputs = OTHERS[name].func(*arguments, **OTHERS[name].keywords | config)
    module.eval()
    exact = results_in_float(module, inputs, trains=False)
    assert exact["output"].std() > 1e-3
    compiled = torch.compile(module, backend=backend, fullgraph=True, options={"fallback": False})
    ours, eager = (errors(step_of(module, each, inputs, trains=False)(), exact) for each in (compiled, module))
    assert judge(ours, eager, exact)["right"]
