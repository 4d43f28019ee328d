"""A plan with ranges on PyTorch's tensors, whose repeated calls skip most checks. The emulator takes the CPU's."""

import pytest

torch = pytest.importorskip("torch")

from cudnn_compile import Plan, UsageError, spec  # noqa: E402
from tests import emulator  # noqa: E402
from tests.plans import build  # noqa: E402
from tests.ranges.graphs import node, ranged, scaled_softmax  # noqa: E402
from tests.torch_tensors import take_cpu_tensors_for_a_gpus  # noqa: E402


@pytest.fixture
def draw(machine, monkeypatch):
    if emulator.is_plugged_in():
        take_cpu_tensors_for_a_gpus(monkeypatch)
    device = "cpu" if emulator.is_plugged_in() else "cuda"
    return lambda *dim: torch.randn(dim, generator=torch.Generator().manual_seed(dim[0])).half().to(device)


def expected(x, w):
    return (x.float() * w.float().exp()).softmax(0).half()


def test_no_call_takes_the_shortcut_of_another_size(pools, draw):
    with Plan(build(spec.load(scaled_softmax()), pools)) as plan:
        for length in (5, 5, 6, 5, 1, 1, *range(2, 41, 3), 5, 40, 40):
            x, w = draw(length, 8), draw(8)
            torch.testing.assert_close(plan(x=x, w=w)["y"], expected(x, w), atol=2e-3, rtol=2e-2)
        with pytest.raises(UsageError, match="T is 41, but its range is 1 to 40"):
            plan(x=draw(41, 8), w=w)


def test_the_filled_part_of_a_cache_is_passed_as_a_slice(pools, draw):
    tensors = {"cache": {"dim": [2, "L", 8], "stride": [24 * 8, 8, 1]}}
    graph = spec.load(ranged({"L": (2, 9, 20)}, tensors, node("REDUCTION", "cache", mode="MAX", axes=[1])))
    cache = draw(2, 24, 8)
    with Plan(build(graph, pools)) as plan:
        for length in range(2, 21):
            assert torch.equal(plan(cache=cache[:, :length])["y"], cache[:, :length].amax(1, keepdim=True))


def test_a_cuda_graph_keeps_the_sizes_that_it_captured(gpu, pools, draw):
    with Plan(build(spec.load(scaled_softmax()), pools)) as plan:
        x, w = draw(9, 8), draw(8)
        plan(x=x, w=w)
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            y = plan(x=x, w=w)["y"]
        plan(x=draw(13, 8), w=w)
        captured.replay()
        torch.testing.assert_close(y, expected(x, w), atol=2e-3, rtol=2e-2)
        del captured
