"""Imported graphs as plans on a GPU."""

import math

import pytest

from tests.importing.test_command import run_tutorial
from tests.importing.test_recognizing import check_a_decoders_attention_as_a_plan
from tests.test_docs import folder  # noqa: F401 (a fixture)


def test_a_sample_of_onnxs_node_tests_passes(gpu, pools):
    from tests.importing.test_onnx_plans import assert_sample_passes  # it skips without `onnx`

    assert_sample_passes(40, 0, pools)


@pytest.mark.parametrize("hidden", [-math.inf, -65504.0])
def test_recognized_attention_is_right(gpu, pools, hidden):
    check_a_decoders_attention_as_a_plan(pools, hidden, length=160, size=64)


@pytest.mark.usefixtures("torch", "folder")
def test_the_tutorials_model_runs():
    run_tutorial(on_gpu=True)
