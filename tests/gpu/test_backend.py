"""The `torch.compile` backend on a GPU: some of the tests of tests/dynamo again, and those that need CUDA graphs."""

import copy

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from torch._dynamo.utils import counters  # noqa: E402

from cudnn_compile import UsageError  # noqa: E402
from cudnn_compile.dynamo import reports, stop_workers  # noqa: E402
from tests.dynamo import test_fallback, test_formulas, test_inference, test_ranges, test_training  # noqa: E402
from tests.dynamo.checking import assert_close, compiled  # noqa: E402
from tests.dynamo.test_inference import Decoder, conv_norm, mlp  # noqa: E402
from tests.dynamo.test_training import Block, leaf  # noqa: E402


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    """With one cache, all these tests share their workers too."""
    yield tmp_path_factory.mktemp("plans")
    stop_workers()


@pytest.fixture
def device(gpu, user_cache, shared_cache, monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs a PyTorch that was built for CUDA")
    monkeypatch.setenv("CUDNN_COMPILE_CACHE_DIR", str(shared_cache))
    torch.manual_seed(0)
    counters.clear()
    yield "cuda"
    torch.compiler.reset()


@pytest.mark.parametrize(
    "test",
    [
        test_inference.test_the_backend_has_a_name_and_sees_every_change_to_a_parameter,
        test_inference.test_a_cache_is_written_in_place,
        test_inference.test_a_mutated_input_may_be_misaligned_or_share_memory,
        test_inference.test_views_share_memory_as_in_eager_pytorch_and_cost_no_output,
        test_inference.test_constants_host_numbers_and_empty_tensors,
        test_inference.test_a_number_that_changes_needs_no_plan_for_each_value,
        test_inference.test_frozen_models_of_one_class_keep_their_own_weights,
        test_fallback.test_a_cache_is_written_in_place_beside_an_unknown_operator,
    ],
    ids=lambda test: test.__name__.removeprefix("test_"),
)
@torch.no_grad()
def test_without_gradients(test, device):
    test(device)


def test_a_small_gpt2_trains_as_in_eager_pytorch(device):
    test_training.test_a_small_gpt2_trains_as_in_eager_pytorch(device)


def test_a_small_resnet_trains_as_in_eager_pytorch(device, monkeypatch):
    test_training.test_a_small_resnet_trains_as_in_eager_pytorch(device, monkeypatch)


@pytest.mark.parametrize("name", ["causal", "filled"])
def test_spelled_out_attention_trains_as_one_node(name, device):
    test_formulas.test_attention_is_replaced(name, device)


def test_a_marked_axis_trains_with_one_plan_for_each_pass(device):
    test_ranges.test_a_marked_axis_has_its_bounds_in_both_passes(device)


@pytest.mark.parametrize("cuda_graphs", [False, True])
@torch.no_grad()
def test_one_plan_serves_each_length_in_16_bits(cuda_graphs, device):
    model = Block().to(device, torch.bfloat16)
    ours = compiled(model, dynamic=True, cuda_graphs=cuda_graphs)
    for length in (7, 100, 2, 7, 100, 7, 33):
        x = torch.randn(3, length, 16, device=device, dtype=torch.bfloat16)
        assert_close(ours(x), model(x), 6e-2)
    assert len(reports()) == 1 and reports()[0].plans[0].ranges


def test_autocast_in_training(device):
    test_training.test_autocast_in_training(device)


def test_both_passes_draw_the_same_dropout(device):
    test_training.test_both_passes_draw_the_same_dropout(False, device)


def captured(work):
    """A CUDA graph of `work`, after a warm-up on a side stream, and what `work` returned in the capture."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        results = work()
    return graph, results


@torch.no_grad()
def test_a_captured_step_writes_its_cache_at_each_position(device):
    model, x, position = Decoder().to(device), torch.randn(2, 1, 32, device=device), torch.tensor([0], device=device)
    ours = compiled(model)
    graph, result = captured(lambda: ours(x, position))
    theirs = copy.deepcopy(model)
    for _ in range(3):
        x.normal_(), position.add_(1)
        graph.replay()
        assert_close((result, model.state_dict()), (theirs(x, position), theirs.state_dict()))


def test_dropout_differs_between_replays_and_follows_the_seed(device):
    ours, x = compiled(lambda x: F.dropout(x, 0.5)), torch.ones(4096, device=device)
    graph, result = captured(lambda: ours(x))
    draws = []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        graph.replay()
        draws.append(result.clone())
    assert draws[0].equal(draws[2]) and not draws[0].equal(draws[1])


def test_nothing_is_compiled_during_a_capture(device):
    ours, x = compiled(torch.sin, dynamic=True, ranges=False), torch.ones(4, device=device)
    ours(x)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(UsageError, match="make this call once before"):
        ours((x * 2).repeat(2))


def test_both_passes_replay_from_one_cuda_graph(device):
    model, x = Block().to(device), leaf(2, 6, 16, device=device)
    ours = compiled(model)
    graph, gradients = captured(lambda: torch.autograd.grad(ours(x).square().sum(), [x, *model.parameters()]))
    for _ in range(2):
        x.detach().normal_()
        graph.replay()
        expected = torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()])
        torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=1e-3)


def assert_was_replayed():
    from torch._inductor.cudagraph_trees import ExecutionState, get_manager

    assert get_manager(0).path_state is ExecutionState.EXECUTION and not counters["inductor"]["cudagraph_skips"]


def test_reduce_overhead_in_training(device):
    model = Block().to(device)
    theirs, ours = copy.deepcopy(model), compiled(model, cuda_graphs=True)
    for _ in range(5):
        x = leaf(2, 6, 16, device=device)
        for owner, run in ((model, ours), (theirs, theirs)):
            owner.zero_grad()
            run(x).square().mean().backward()
            torch.optim.SGD(owner.parameters(), 0.1).step()
        assert_close(model.state_dict(), theirs.state_dict(), 1e-3)
    assert_was_replayed()


@torch.no_grad()
def test_reduce_overhead_with_frozen_weights_and_a_cache(device):
    frozen, model = conv_norm(device), Decoder().to(device)
    theirs = copy.deepcopy(model)
    ours, decode = compiled(frozen, freeze=True, cuda_graphs=True), compiled(model, cuda_graphs=True)
    for step in range(6):
        if step == 4:
            frozen.load_state_dict(conv_norm(device).state_dict())
        image = torch.randn(2, 8, 6, 6, device=device)
        assert_close(ours(image), frozen(image), 3e-3)
        inputs = torch.randn(2, 1, 32, device=device), torch.tensor([step], device=device)
        assert_close((decode(*inputs), model.keys), (theirs(*inputs), theirs.keys))
    assert_was_replayed()


@torch.no_grad()
def test_a_call_leaves_only_its_outputs_allocated_and_they_are_pytorchs(device):
    model, x = mlp(device), torch.randn(4, 16, device=device)
    ours = compiled(model)
    ours(x)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    result = ours(x)
    assert torch.cuda.memory_allocated() - before == 512 >= result.nbytes
    assert torch.cuda.max_memory_allocated() - before > reports()[0].plans[0].workspace_bytes > 0
