"""Interpolation stays whole under the backend."""

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional as F  # noqa: E402

from cudnn_compile.dynamo import reports  # noqa: E402
from tests.dynamo.checking import assert_as_eager, assert_same_gradients, only_graph, tags_in  # noqa: E402


def resized(x):
    results = [
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, (9, 4), mode="bilinear"),
        F.interpolate(x, scale_factor=1.5, mode="bicubic"),
        F.interpolate(x[0], 11, mode="linear", align_corners=True),
        F.interpolate(x[None], (3, 3, 8), mode="nearest-exact"),
    ]
    return torch.cat([each.flatten() for each in results])


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_match_with_no_scatter(dynamic, device):
    assert_same_gradients(resized, torch.randn(2, 3, 5, 7, device=device, requires_grad=True), dynamic=dynamic)
    assert "SCATTER" not in [tag for report in reports() for graph in report.graphs for tag in tags_in(graph)]


def test_bilinear_interpolation_is_one_node(device):
    x = torch.randn(2, 16, 5, 7, device=device).contiguous(memory_format=torch.channels_last)
    assert_as_eager(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), x)
    assert tags_in(only_graph()) == ["RESAMPLE"]


def test_the_operators_also_run_eagerly():
    x, dy = torch.randn(2, 3, 5, 7, requires_grad=True), torch.randn(2, 3, 9, 4)
    results = (
        torch.ops.cudnn_compile.resize(x, "upsample_bilinear2d", [9, 4], False, None),
        F.interpolate(x, (9, 4), mode="bilinear"),
    )
    torch.testing.assert_close(*((y, torch.autograd.grad(y, x, dy)) for y in results))
