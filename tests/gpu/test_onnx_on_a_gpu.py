"""A seeded sample of ONNX's node tests, as plans on a GPU."""

import pytest

pytest.importorskip("onnx")

from tests.importing.test_onnx_plans import assert_sample_passes


def test_a_sample_of_node_tests_passes_as_plans(gpu, pools):
    assert_sample_passes(40, 0, pools)
