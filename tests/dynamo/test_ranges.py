"""Sizes that keep changing get plans with `ranges`."""

import copy

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from cudnn_compile import UnsupportedError  # noqa: E402
from cudnn_compile.dynamo import compiling, gpu, reports  # noqa: E402
from tests.dynamo.checking import assert_as_eager, assert_close, assert_same_gradients, compiled, tags_in  # noqa: E402
from tests.dynamo.foreign_op import foreign  # noqa: E402
from tests.dynamo.test_training import Block, leaf  # noqa: E402


def ranges_built():
    return [list(report.graphs[0].get("ranges", {}).values()) for report in reports()]


def serve(function, lengths, device, **options):
    ours = compiled(function, **options)
    for length in lengths:
        assert_as_eager(function, torch.randn(length, 8, device=device), ours=ours)


def test_a_few_shapes_stay_static_and_then_the_range_grows(device):
    serve(lambda x: x.softmax(0) / len(x), (4, 6, 4, 6, 7, 9, 2, 256, 300, 5000, 5), device)
    assert ranges_built() == [[], [], [], [[2, 256]], [[2, 8192]]]


def test_a_marked_axis_has_its_bounds_in_both_passes(device):
    model = Block().to(device)
    ours = compiled(model)
    for length in (6, 3, 40):
        x = leaf(2, length, 16, device=device)
        torch._dynamo.mark_dynamic(x, 1, min=3, max=40)
        assert_same_gradients(model, x, ours=ours)
    assert ranges_built() == [[[3, 40]]] * 2 and "SDPA_BWD" in tags_in(reports()[1].graphs[0])


def test_sizes_that_change_alike_are_one_parameter_until_they_part(device):
    def step(caches, mask):
        return sum(F.pad(cache, (0, 1)).softmax(0).sum() for cache in caches) * mask.sum()

    ours = compiled(step)
    for length, extra in (*((length, 1) for length in range(3, 9)), (9, 5), (4, 20)):
        caches = [leaf(length, device=device) for _ in range(8)]
        mask = leaf(length + extra, device=device)
        assert_same_gradients(
            lambda mask, *caches: step(caches, mask), mask, *caches, ours=lambda mask, *caches: ours(caches, mask)
        )
    assert list(map(len, ranges_built()[::2])) == [0, 0, 0, 1, 2] and len(reports()) == 10


def test_a_guess_fits_the_memory(device, monkeypatch):
    monkeypatch.setattr(gpu, "free_bytes", lambda device: 2**15)
    serve(torch.sin, (5, 64), device, dynamic=True)
    assert ranges_built() == [[[2, 64]]]


def test_a_row_varies_only_once_it_has_changed(device):
    ours = compiled(torch.sin, dynamic=True)
    for dim in ((3, 8), (5, 8), (5, 9), (4, 7)):
        assert_as_eager(torch.sin, torch.randn(dim, device=device), ours=ours)
    assert list(map(len, ranges_built())) == [1, 2]


@torch.no_grad()
def test_what_cannot_vary_gets_static_plans_until_it_recurs(device):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Upsample(size=12, mode="bilinear")).to(device)
    ours = compiled(model, dynamic=True, allow_tf32=False)
    for batch, side in ((2, 6), (4, 6), (4, 7), (5, 8), (6, 8), (7, 8)):
        assert_as_eager(model, torch.randn(batch, 3, side, side, device=device), ours=ours, tolerance=1e-2)
    assert list(map(len, ranges_built())) == [1, 0, 0, 1]


def test_a_graph_that_changes_with_the_size_stays_static(device):
    serve(lambda x: x.sort(0).values, (3, 5, 7, 9, 11), device, dynamic=True)
    assert ranges_built() == [[]] * 5


def test_a_plan_with_ranges_that_fails_gives_way_to_a_static_one(device, monkeypatch, caplog):
    def compile_all(documents, *more, working=compiling.compile_all):
        return [UnsupportedError("too large")] if "ranges" in documents[0] else working(documents, *more)

    monkeypatch.setattr(compiling, "compile_all", compile_all)
    serve(torch.sin, (3, 5), device, dynamic=True)
    assert ranges_built() == [[], []] and "too large" in caplog.text


def test_sizes_reach_what_stays_in_pytorch(device):
    def function(x):
        halves = foreign(x.exp().view(2 * len(x), 4)[1:])
        return halves.sum(0) * len(x), x.new_empty(len(x), 0), x[len(x) - 2 :], len(x) + 1

    serve(function, (3, 5, 12), device, dynamic=True, fallback=True)
    assert len(reports()) == 1


FUNCTIONS = {
    "loss": lambda x, ids: F.cross_entropy(x[:, :-1].flatten(0, 1), ids[:, 1:].flatten()) + x.square().mean(),
    "attention": lambda x, ids: F.scaled_dot_product_attention(x, x, x, ids[:, None] < 7),
    "indexing": lambda x, ids: x.index_put((torch.arange(len(x), device=x.device), ids.argmax(1)), x.roll(1, 1)[:, 0]),
    "dropout": lambda x, ids: x + 0 * F.dropout(x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_both_passes_serve_any_batch_and_length(name, device):
    ours = compiled(FUNCTIONS[name], dynamic=True)
    for dim in ((3, 7), (5, 4), (2, 13)):
        ids = torch.randint(8, dim, device=device)
        assert_same_gradients(FUNCTIONS[name], leaf(*dim, 8, device=device), ids, ours=ours)
    assert list(map(len, ranges_built())) == [2, 2]


@torch.no_grad()
def test_frozen_weights_and_a_modules_floats_are_constants_until_they_change(device):
    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.eps, self.mix = 0.1, nn.Linear(8, 8)

        def forward(self, x):
            x = self.mix(x)
            return x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()

    model = Norm().to(device)
    ours = compiled(model, dynamic=True, freeze=True)
    for length, model.eps in ((3, 0.1), (9, 0.1), (9, 0.5), (4, 0.9)):
        x = torch.randn(length, 8, device=device)
        assert_close(ours(x), copy.deepcopy(model)(x))
    first, _ = (report.graphs[0] for report in reports())
    assert "RMS_NORM" in tags_in(first) and first["ranges"] and first["tensors"]["mix.weight"]["weight"]
