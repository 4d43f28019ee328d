"""Masks, constants and repeated heads are neither saved nor passed between plans."""

import pytest

torch = pytest.importorskip("torch")

from torch.nn.functional import embedding  # noqa: E402
from torch.nn.functional import scaled_dot_product_attention as attend  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from cudnn_compile.dynamo import cuts, reports  # noqa: E402
from tests.dynamo.checking import assert_as_eager, assert_same_gradients, compiled, tags_in  # noqa: E402


def leaves(*dims, device):
    return [torch.randn(dim, device=device, requires_grad=True) for dim in dims]


def attention_gradients():
    """Each SDPA_BWD node, with the tensors of its graph."""
    graphs = [graph for report in reports() for graph in report.graphs]
    return [(node, graph["tensors"]) for graph in graphs for node in graph["nodes"] if node["tag"] == "SDPA_BWD"]


def masked_layers(x, is_token, run=lambda layer, *arguments: layer(*arguments)):
    positions = torch.arange(x.shape[2], device=x.device)
    mask = (positions[:, None] >= positions) & is_token[:, None, None, :]
    for _ in range(4):
        x = run(lambda x, mask: attend(x, x.sin(), x.cos(), mask), x, mask)
    return x


def checkpointed_layers(x, is_token):
    return masked_layers(x, is_token, lambda *arguments: checkpoint(*arguments, use_reentrant=False))


@pytest.mark.parametrize(
    ("model", "dynamic", "is_cut"),
    [(masked_layers, False, True), (masked_layers, True, True), (checkpointed_layers, False, False)],
)
def test_a_causal_mask_is_bounds_in_every_plan_of_the_backward_pass(model, dynamic, is_cut, device, monkeypatch):
    monkeypatch.setattr(cuts, "_LEAST_SAVED_BYTES", 1)
    is_token = torch.arange(24, device=device) < torch.tensor([[24], [17], [9]], device=device)
    assert_same_gradients(model, *leaves((3, 2, 24, 8), device=device), is_token, dynamic=dynamic)
    assert (len(reports()[-1].graphs) > 1) == is_cut
    assert [node.get("causal_mask") for node, _ in attention_gradients()] == [True] * 4


def test_a_constant_is_not_passed_around_an_operator_of_pytorchs(device):
    def model(x):
        ramp = torch.arange(64, device=x.device).view(8, 8) / 64
        return torch.linalg.inv(x + ramp) * ramp

    assert_as_eager(model, 4 * torch.eye(8, device=device), fallback=True)
    assert [len(graph["outputs"]) for graph in reports()[-1].graphs] == [1, 1]


def test_a_mask_is_not_made_again_from_an_input_that_has_been_written(device):
    def model(x, is_token):
        mask = is_token[None, None, None, :] & is_token[None, None, :, None]
        mask = mask | torch.eye(8, dtype=torch.bool, device=x.device)
        is_token.logical_not_()
        x = torch.linalg.inv(attend(x, x, x, mask) + 9 * torch.eye(8, device=x.device))
        return attend(x, x, 100 * x, mask)

    assert_as_eager(model, torch.randn(2, 2, 8, 8, device=device), torch.arange(8, device=device) < 5, fallback=True)


def as_in_transformers(x):
    batch, heads, tokens, size = x.shape
    return x[:, :, None, :, :].expand(batch, heads, 3, tokens, size).reshape(batch, heads * 3, tokens, size)


def tokens_first(x):
    copies = x.transpose(1, 2).unsqueeze(3).expand(-1, -1, -1, 3, -1)
    return copies.flatten(2, 3).transpose(1, 2).contiguous()


def whole_set_of_heads(x):
    return x[:, None].expand(-1, 3, -1, -1, -1).flatten(1, 2)


def changed_afterwards(x):
    copies = as_in_transformers(x)
    copies[:, 1] *= 2
    return copies


# Each way to make six heads of two, and how many heads the gradient's node should have in K.
REPEATS = {
    "transformers": (as_in_transformers, 2),
    "repeat_interleave": (lambda x: torch.repeat_interleave(x, 3, dim=1), 2),
    "tokens first": (tokens_first, 2),
    "another order": (whole_set_of_heads, 6),
    "changed afterwards": (changed_afterwards, 6),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", REPEATS)
def test_repeated_heads_become_grouped_query_attention(name, dynamic, device):
    repeat, heads = REPEATS[name]

    def model(q, k, v):
        return attend(q, repeat(k), repeat(v), is_causal=True)

    operands = leaves((5, 6, 7, 8), (5, 2, 7, 8), (5, 2, 7, 8), device=device)
    for operand in operands if dynamic else ():
        torch._dynamo.mark_dynamic(operand, 2, min=2, max=16)
    assert_same_gradients(model, *operands, ours=compiled(model))
    ((node, tensors),) = attention_gradients()
    assert tensors[node["inputs"]["K"]]["dim"][1] == heads


@pytest.mark.parametrize(("first", "step"), [(0, 1), (5, 1), (1, 2)], ids=["start", "end", "gaps"])
def test_the_gradient_of_a_position_embedding_is_padding(first, step, device):
    def model(x, table):
        return x * embedding(torch.arange(first, first + 4 * step, step, device=device)[None], table)

    assert_same_gradients(model, *leaves((3, 4, 8), (9, 8), device=device))
    assert ("SCATTER" in tags_in(reports()[-1].graphs[0])) == (step > 1)
