"""Tensors that 32-bit indices cannot reach, checked against PyTorch a slice at a time."""

import pytest

from cudnn_compile import Plan
from tests.lowering.graphs import graph, matmul, norm, pointwise
from tests.plans import EPS, build

pytestmark = pytest.mark.usefixtures("gpu")

ROWS, COLUMNS = 2**19 + 3, 4096


@pytest.fixture
def run(gpu, pools, torch):
    """Runs a graph, and compares each slice of rows of y with `expected` of the same rows of x."""
    if gpu.device.memory < 64 * 2**30:
        pytest.skip("needs a GPU with 64 GiB")

    def run(region, expected, tolerance, **tensors):
        content = build(region, pools)
        assert not any(step.engine.startswith("plain") for step in content.steps), content.steps
        with Plan(content) as plan:
            y = plan(**tensors)["y"]
        for got, x in zip(y.split(2**14), tensors["x"].split(2**14), strict=True):
            torch.testing.assert_close(got.float(), expected(x.float()), rtol=tolerance, atol=tolerance)

    yield run
    torch.cuda.empty_cache()


def test_pointwise_past_2_to_the_31_elements(run, torch):
    x, bias = (torch.randint(-50, 50, dim, dtype=torch.int8, device="cuda") for dim in ((ROWS, COLUMNS), (COLUMNS,)))
    region = graph({"x": x.shape, "bias": bias.shape}, pointwise("ADD", ["x", "bias"]), io="INT8")
    run(region, lambda rows: rows + bias, 0, x=x, bias=bias)


def test_a_norm_past_2_to_the_31_elements(run, torch):
    x, scale = (torch.randn(dim, dtype=torch.half, device="cuda") for dim in ((ROWS, COLUMNS), (1, COLUMNS)))
    region = graph({"x": x.shape, "scale": scale.shape, **EPS}, norm(), io="HALF")
    run(region, lambda rows: scale * rows * (rows.square().mean(1, True) + 1e-5).rsqrt(), 2e-3, x=x, scale=scale)


def test_a_product_past_2_to_the_31_bytes(run, torch):
    x, w = (torch.randn(dim, dtype=torch.half, device="cuda") for dim in ((ROWS // 2 + 130, 64), (64, COLUMNS)))
    region = graph({"x": x.shape, "w": w.shape}, matmul("x", "w"), io="HALF")
    run(region, lambda rows: rows @ w.float(), 2e-3, x=x, w=w)
