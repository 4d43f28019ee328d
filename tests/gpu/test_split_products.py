"""A FLOAT product on tensor cores keeps FLOAT's precision over all of its range, which random data does not show."""

import numpy as np
import pytest

from cudnn_compile.pipeline.running import run_on_host_arrays
from cudnn_compile.runtime.plan import Plan
from tests.lowering.graphs import graph, matmul
from tests.plans import assert_right, build

SIZE = 512
PRODUCT = graph({"a": [SIZE, SIZE], "b": [SIZE, SIZE]}, matmul())


@pytest.fixture
def multiply(gpu, pools):
    if gpu.device.capability != 90:
        pytest.skip("needs a Hopper GPU")
    content = build(PRODUCT, pools, engines=["split"])
    assert content.steps[0].engine.startswith("split")
    with Plan(content) as plan:
        yield lambda a, b: run_on_host_arrays(plan, {"a": a, "b": b})["y"]


def normal(seed):
    return np.random.default_rng(seed).standard_normal((SIZE, SIZE), np.float32)


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("scale", [1, 2.0**-120, 2.0**120])
def test_it_is_right_at_any_scale(multiply, scale, positive):
    a, b = (np.abs(each) if positive else each for each in (normal(0), normal(1)))
    a, b = a * np.float32(scale), b / np.float32(scale)
    assert_right(PRODUCT, {"a": a, "b": b}, {"y": multiply(a, b)})


def test_the_identity_changes_no_bit_above_the_subnormals_last_two(multiply):
    a = np.random.default_rng(2).integers(2**32, size=(SIZE, SIZE), dtype=np.uint32).view(np.float32)
    limits = np.finfo(np.float32)
    a[~np.isfinite(a)] = 1
    a[0, :4] = limits.max, -limits.max, limits.tiny, limits.smallest_subnormal
    identity = np.eye(SIZE, dtype=np.float32)
    for result in (multiply(a, identity), multiply(identity, a)):
        np.testing.assert_allclose(result, a, rtol=0, atol=2.0**-148)


def test_infinities_keep_their_signs(multiply):
    a, b = normal(3), normal(4)
    a[1, 2], a[3, 4], a[5, 6], b[7, 8] = np.inf, -np.inf, np.nan, np.inf
    b[2, :3] = 0, 1, -1e-44
    with np.errstate(invalid="ignore"):
        expected = a.astype(np.float64) @ b
    np.testing.assert_allclose(multiply(a, b), expected, atol=1e-4)
