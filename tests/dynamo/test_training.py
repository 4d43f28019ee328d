"""Training through `torch.compile`."""

import copy
from itertools import pairwise

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402
from torch.multiprocessing.reductions import StorageWeakRef  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from cudnn_compile.dynamo import cuts, gpu, reports  # noqa: E402
from cudnn_compile.dynamo.calls import PlanCall  # noqa: E402
from tests.dynamo.checking import assert_close, assert_same_gradients, compiled, tags_in  # noqa: E402

STEPS = 50


def losses(model, run, batches, optimizer):
    found = []
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = run(*batches[step % len(batches)])
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return found


def assert_trains_as_eager(model, loss, batches, optimizer, **options):
    theirs = copy.deepcopy(model)
    ours = compiled(loss, **options)
    expected = losses(theirs, lambda *batch: loss(theirs, *batch), batches, optimizer(theirs.parameters()))
    actual = losses(model, lambda *batch: ours(model, *batch), batches, optimizer(model.parameters()))
    assert actual == pytest.approx(expected, rel=0.02, abs=0.01) and actual[-1] < 0.7 * actual[0]
    assert [(report.name, report.left_to_pytorch) for report in reports()] == [("forward", ()), ("backward", ())]
    return theirs


def test_a_small_gpt2_trains_as_in_eager_pytorch(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 67, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
    no_dropout = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
    config = transformers.GPT2Config(**sizes, **no_dropout, use_cache=False, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).to(device)

    def loss(model, ids, targets):
        return F.cross_entropy(model(input_ids=ids).logits.flatten(0, 1), targets.flatten())

    batches = [(ids, ids.roll(-1, 1)) for ids in torch.randint(67, (2, 4, 16), device=device)]
    assert_trains_as_eager(model, loss, batches, lambda parameters: torch.optim.AdamW(parameters, 3e-3))
    assert [
        tags_in(report.graphs[0]).count(tag) for report, tag in zip(reports(), ("SDPA", "SDPA_BWD"), strict=True)
    ] == [2, 2]


def test_a_small_resnet_trains_as_in_eager_pytorch(device, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic", "num_labels": 5}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes)).to(device)
    batches = [(torch.randn(8, 3, 24, 24, device=device), torch.randint(5, (8,), device=device)) for _ in range(2)]
    theirs = assert_trains_as_eager(
        model,
        lambda model, images, labels: F.cross_entropy(model(images).logits, labels),
        batches,
        lambda parameters: torch.optim.SGD(parameters, 0.02, momentum=0.5),
    )
    torch.testing.assert_close(dict(model.named_buffers()), dict(theirs.named_buffers()), rtol=0.05, atol=0.02)


def test_an_optimizers_step_leaves_nothing_to_pytorch(device):
    ours, theirs = (nn.Parameter(torch.ones(8, device=device)) for _ in range(2))
    optimizers = [torch.optim.Adam([each], torch.tensor(0.1, device=device), foreach=False) for each in (ours, theirs)]
    steps = torch.compile(optimizers[0].step, backend="cudnn_compile", options={"fallback": False}), optimizers[1].step
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn_like(ours)
        for step in steps:
            step()
    assert_close(ours, theirs)
    assert reports()


def test_running_statistics_are_updated_in_place_and_not_saved(device):
    model = nn.BatchNorm2d(4).to(device)
    theirs, x = copy.deepcopy(model), torch.randn(3, 4, 5, 5, device=device, requires_grad=True)
    compiled(model)(x).square().sum().backward()
    theirs(x).square().sum().backward()
    assert_close((model.state_dict(), model.weight.grad), (theirs.state_dict(), theirs.weight.grad))
    forward = reports()[0].graphs[0]
    assert sum("alias" in forward["tensors"][name] for name in forward["outputs"]) == 3
    assert len(forward["outputs"]) == 6  # with the result, the mean and the inverse deviation


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.qkv, self.out, self.dropout = nn.RMSNorm(16), nn.Linear(16, 64), nn.Linear(32, 16), dropout

    def forward(self, x, bias=None):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (8, 8)).transpose(1, 2).split([4, 2, 2], 1)
        attended = F.scaled_dot_product_attention(q, k, v, bias, self.dropout, bias is None, enable_gqa=True)
        return x + F.dropout(self.out(attended.transpose(1, 2).flatten(2)), self.dropout)


def leaf(*dim, device):
    return torch.randn(dim, device=device, requires_grad=True)


def test_a_bias_of_attention_gets_its_gradient(device):
    assert_same_gradients(Block().to(device), leaf(2, 6, 16, device=device), leaf(4, 6, 6, device=device))


def test_saved_views_are_no_outputs_of_their_own(device):
    assert_same_gradients(Block().to(device), leaf(2, 6, 16, device=device))
    forward = reports()[0].graphs[0]
    sizes = sorted(torch.Size(forward["tensors"][name]["dim"]).numel() for name in forward["outputs"])
    assert sizes == [12, 48, 192, 192, 384, 768]  # two statistics, the norm, the result, attention, and Q, K and V


def test_shapes_may_change_in_training(device):
    model = Block().to(device)
    ours = compiled(model)
    for tokens in (4, 6, 7, 6):
        assert_same_gradients(model, leaf(2, tokens, 16, device=device), ours=ours)
    assert [report.name for report in reports()] == ["forward", "backward"] * 3


def test_autocast_in_training(device):
    model, x = Block().to(device), leaf(2, 8, 16, device=device)
    with torch.autocast(device, torch.bfloat16):
        results = compiled(model)(x), model(x)
    ours, theirs = (torch.autograd.grad(y.square().mean(), [x, *model.parameters()]) for y in results)
    torch.testing.assert_close(ours, theirs, rtol=0.03, atol=0.01)


@pytest.mark.parametrize("recomputes", [False, True])
def test_both_passes_draw_the_same_dropout(recomputes, device):
    model, x = Block(0.3).to(device), leaf(2, 6, 16, device=device)
    function = (lambda x: checkpoint(model, x, use_reentrant=False)) if recomputes else model
    ours, direction = compiled(function), torch.randn_like(x)

    def loss(x):
        torch.manual_seed(5)
        return ours(x).double().square().sum()

    (gradient,) = torch.autograd.grad(loss(x), x)
    difference = (loss(x + 0.01 * direction) - loss(x - 0.01 * direction)) / 0.02
    assert (gradient * direction).sum().item() == pytest.approx(difference.item(), rel=0.01)
    assert not ours(x).equal(ours(x))


RANDOM = {
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    "randn_like": lambda x: x * torch.randn_like(x),
    "exponential": lambda x: x * torch.empty_like(x).exponential_(),
}


@pytest.mark.parametrize("name", RANDOM)
def test_equal_random_operators_draw_different_numbers(name, device):
    assert compiled(lambda x: RANDOM[name](x) - RANDOM[name](x))(leaf(1, 2, 8, 8, device=device)).any()


def test_gradients_may_arrive_in_any_layout_and_more_than_once(device):
    model, x = Block().to(device), leaf(2, 6, 16, device=device)
    ours = compiled(model)
    ours(x).sum().backward()
    actual, expected = ours(x), model(x)
    for weights in (
        torch.ones((), device=device).expand(2, 6, 16),
        torch.randn(16, 6, 2, device=device).permute(2, 1, 0),
    ):
        gradients = (torch.autograd.grad(y, x, weights, retain_graph=True) for y in (actual, expected))
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_a_large_backward_pass_frees_what_was_saved_as_it_goes(device, monkeypatch):
    monkeypatch.setattr(cuts, "_LEAST_SAVED_BYTES", 1)
    model, x = nn.Sequential(*(Block() for _ in range(4))).to(device), leaf(2, 64, 16, device=device)
    ours = compiled(model)
    assert_same_gradients(model, x, ours=ours)
    saved, alive, launch = [], [], PlanCall.__call__

    def count_and_launch(*arguments):
        alive.append(sum(not storage.expired() for storage in saved))
        return launch(*arguments)

    def watch(tensor):
        saved.append(StorageWeakRef(tensor.untyped_storage()))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(watch, lambda tensor: tensor):
        loss = ours(x).sum()
    monkeypatch.setattr(PlanCall, "__call__", count_and_launch)
    loss.backward()
    assert len(alive) == 4 and all(earlier > later for earlier, later in pairwise(alive))


def test_reduce_overhead_tells_pytorchs_trees_what_stays_in_place_and_what_is_written(device, monkeypatch):
    recorded = []

    def cudagraphify(model, inputs, static, **named):
        recorded.append(([inputs[position] for position in static], [inputs[i] for i in named["mutated_input_idxs"]]))
        return model

    monkeypatch.setattr("torch._inductor.cudagraph_trees.cudagraphify_impl", cudagraphify)
    model, x = nn.BatchNorm1d(4).to(device), leaf(8, 4, device=device)
    ours = torch.compile(model, backend="cudnn_compile", mode="reduce-overhead")
    assert_same_gradients(model, x, ours=ours)
    (static, written), (saved, _) = (({t.data_ptr() for t in tensors} for tensors in each) for each in recorded)
    assert static == {tensor.data_ptr() for tensor in model.state_dict().values()}
    assert written == {tensor.data_ptr() for tensor in model.buffers()} and x.data_ptr() in saved


@pytest.mark.parametrize(("free_bytes", "built"), [(2**30, ["forward"]), (1000, ["forward", "backward"])])
def test_the_backward_pass_is_compiled_first_if_it_would_lack_memory_later(free_bytes, built, device, monkeypatch):
    monkeypatch.setattr(gpu, "free_bytes", lambda device: free_bytes)
    loss = compiled(nn.Linear(16, 16).to(device), dynamic=True)(leaf(32, 16, device=device)).sum()
    assert [report.name for report in reports()] == built
    loss.backward()
    assert [report.name for report in reports()] == ["forward", "backward"]


def test_freezing_leaves_training_alone(device):
    assert_same_gradients(Block().to(device), leaf(2, 6, 16, device=device), freeze=True)
    assert not any(tensor.get("weight") for report in reports() for tensor in report.graphs[0]["tensors"].values())
