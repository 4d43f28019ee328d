"""The generated kernels of SDPA, SDPA_FP8_FWD and SDPA_BWD, with every feature."""

import pytest

from tests import plans
from tests.attention_graphs import (
    BOTH_LENGTHS,
    BOTH_OFFSETS,
    BOTTOM_RIGHT,
    PAGES,
    STREAM,
    TOP_LEFT,
    attention,
    edge_inputs,
    fp8_attention,
    gradient,
)
from tests.random_graphs.campaign import run_plan

SMALL = {"batch": 4, "heads": (2, 1), "size": 16}
DROPS = {"dropout_probability": 0.25}
SCORES = {"softcap": 2.0, "alibi_mask": True}
MASK = ("Dropout_mask", "Dropout_scale")
SINKS = ("SINK_TOKEN", "DSINK_TOKEN")
KERNELS = {
    "plain": lambda: attention(9, 70, *BOTH_LENGTHS, "Bias", "Stats", io="FLOAT", **SMALL | {"size": 19}, **TOP_LEFT),
    "plain, wide heads": lambda: attention(3, 5, "Attn_scale", batch=1, size=130, io="DOUBLE", **BOTTOM_RIGHT),
    "decode": lambda: attention(1, 300, "SEQ_LEN_KV", "Stats", **SMALL),
    "decode, several queries": lambda: attention(
        9, 140, *BOTH_LENGTHS, io="HALF", **SMALL | {"size": 24}, **BOTTOM_RIGHT
    ),
    "flash": lambda: attention(40, 150, *BOTH_LENGTHS, "Bias", "Stats", **SMALL, **BOTTOM_RIGHT),
    "flash, FLOAT": lambda: attention(40, 150, *BOTH_LENGTHS, "Bias", "Stats", io="FLOAT", **SMALL | {"size": 24}),
    "decode, FLOAT": lambda: attention(1, 200, "SEQ_LEN_KV", io="FLOAT", **SMALL),
    "plain, packed": lambda: attention(
        20, 70, *BOTH_OFFSETS, *STREAM, "SINK_TOKEN", "Max", "Sum_exp", io="FLOAT", **SMALL | SCORES | DROPS | TOP_LEFT
    ),
    "plain, FP8 in pages": lambda: fp8_attention(
        3, 70, "SEQ_LEN_KV", *PAGES, *MASK, "Amax_S", "Amax_O", page=5, left_bound=30, **SMALL | BOTTOM_RIGHT
    ),
    "decode, packed queries and pages": lambda: attention(
        4, 300, "CU_SEQ_LEN_Q", "SEQ_LEN_KV", *PAGES, "SINK_TOKEN", "Stats", left_bound=150, **SMALL | BOTTOM_RIGHT
    ),
    "decode, FP8": lambda: fp8_attention(1, 200, "SEQ_LEN_KV", "Amax_O", io="FP8_E5M2", **SMALL | {"size": 48}),
    "flash, packed": lambda: attention(
        60, 75, *BOTH_OFFSETS, *STREAM, "Stats", left_bound=21, **SMALL | SCORES | DROPS | BOTTOM_RIGHT
    ),
    "flash, FP8": lambda: fp8_attention(
        40, 70, *MASK, "Amax_S", "Amax_O", tensors={"O": {"data_type": "HALF"}}, **SMALL | {"batch": 1}
    ),
    "plain, gradient": lambda: gradient(
        20,
        70,
        *BOTH_OFFSETS,
        *STREAM,
        *SINKS,
        "Bias",
        "dBias",
        io="FLOAT",
        **SMALL | {"size": 19} | SCORES | DROPS | TOP_LEFT,
    ),
    "plain, gradient of wide heads and a bias for each key": lambda: gradient(
        66, 5, "Bias", "dBias", *MASK, batch=1, size=130, io="DOUBLE", tensors={"Bias": [5], "V": [1, 4, 5, 130]}
    ),
    "flash, gradient": lambda: gradient(
        70, 90, *BOTH_LENGTHS, *MASK, "Bias", "dBias", io="HALF", **SMALL | {"size": 24} | BOTTOM_RIGHT
    ),
    "flash, gradient of packed sequences": lambda: gradient(
        70, 75, *BOTH_OFFSETS, *STREAM, *SINKS, left_bound=21, **SMALL | SCORES | DROPS | TOP_LEFT
    ),
    "flash, gradient of wide heads": lambda: gradient(9, 20, batch=1, heads=(2, 1), size=136),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_is_right_and_ignores_the_rows_out_of_use(name, pools):
    whole, family = KERNELS[name](), name.split(",")[0]
    content = plans.build(whole, pools, engines=[family])
    (step,) = content.steps
    assert step.engine.startswith(family), step.trials
    assert run_plan(content, whole, edge_inputs(whole)) == {}
