"""Plans as PyTorch ops on a GPU: training, torch.compile and CUDA graphs."""

from functools import cache, partial

import pytest

torch = pytest.importorskip("torch")

from torch._dynamo.utils import counters  # noqa: E402
from torch._inductor import config as inductor  # noqa: E402

from cudnn_compile import Plan, UsageError, spec  # noqa: E402
from cudnn_compile.pipeline import building  # noqa: E402
from cudnn_compile.torch import custom_op, differentiable  # noqa: E402
from cudnn_compile.tune.settings import Settings  # noqa: E402
from tests import torch_graphs as graphs  # noqa: E402
from tests.torch_graphs import NORM, NORM_BACKWARD, ROWS, SGD, WIDTH  # noqa: E402

DOCUMENTS = {"norm": NORM, "norm_backward": NORM_BACKWARD, "sgd": SGD}


@pytest.fixture(scope="module")
def plan(gpu):
    """Compiles a graph when a test first asks for it."""
    if not torch.cuda.is_available():
        pytest.skip("needs a PyTorch that was built for CUDA")
    with building.open_pools() as pools:

        @cache
        def plan(name, *engines):
            return Plan(building.build(spec.load(DOCUMENTS[name]), pools, Settings("heuristic", engines)))

        yield plan


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    counters.clear()
    with inductor.patch(compile_threads=1):  # a pool of workers takes longer to start than these take
        yield


@pytest.mark.parametrize("engine", ["generated", "cudnn"])
def test_a_model_trains_with_the_plain_models_gradients(plan, engine):
    pair = plan("norm", engine), plan("norm_backward", engine)
    graphs.assert_trains_as_the_plain_model(*pair, "cuda")
    graphs.assert_takes_awkward_gradients(*pair, "cuda")


def test_it_trains_compiled_whole_and_in_cuda_graphs(plan):
    wrap = partial(torch.compile, fullgraph=True, mode="reduce-overhead")
    graphs.assert_trains_as_the_plain_model(plan("norm"), plan("norm_backward"), "cuda", wrap)
    assert not counters["inductor"]["cudagraph_skips"]


def test_forward_and_backward_replay_from_one_cuda_graph(plan):
    op = differentiable(plan("norm"), plan("norm_backward"))
    x, scale = (torch.randn(rows, WIDTH, device="cuda", requires_grad=True) for rows in (ROWS, 1))

    def gradients(norm):
        return torch.autograd.grad(norm(x=x, scale=scale)["y"].sum(), (x, scale))

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        gradients(op)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        ours = gradients(op)
    for _ in range(2):
        x.detach().normal_()
        graph.replay()
        torch.testing.assert_close(ours, gradients(graphs.plain_norm), rtol=1e-3, atol=1e-3)


def test_a_host_scalar_is_never_frozen(plan):
    op = custom_op(plan("sgd"), in_place=True)
    w, g = torch.zeros(WIDTH, device="cuda"), torch.ones(WIDTH, device="cuda")
    step = torch.compile(lambda w, lr: op({"w.old": w, "g": g * 2, "lr": lr}), fullgraph=True, mode="reduce-overhead")
    for lr in (1.0, 2.0, 4.0, 8.0):
        step(w, torch.tensor(lr))
    op({"w.old": w, "g": g, "lr": 0.5})
    assert w.tolist() == [-30.5] * WIDTH
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(UsageError, match="freeze the host scalar `lr`"):
        op({"w.old": w, "g": g * 2, "lr": 0.5})
