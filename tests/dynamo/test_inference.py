"""Inference through `torch.compile`: layouts, mutations, shapes, and the options."""

import copy

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from hypothesis import HealthCheck, given, settings  # noqa: E402
from hypothesis import strategies as st  # noqa: E402
from torch import nn  # noqa: E402

from cudnn_compile import UnsupportedError, UsageError  # noqa: E402
from cudnn_compile.dynamo import reports  # noqa: E402
from tests.dynamo.checking import assert_as_eager, assert_close, compiled, only_graph, tags_in  # noqa: E402


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def mlp(device):
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 8)).to(device)


def conv_norm(device):
    model = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()).to(device).eval()
    model[1].running_var.uniform_(0.5, 2)
    return model


class Decoder(nn.Module):
    """One step of attention over a cache."""

    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.RMSNorm(32), nn.Linear(32, 128)
        self.register_buffer("keys", torch.randn(2, 2, 24, 16))
        self.register_buffer("values", torch.randn(2, 2, 24, 16))

    def forward(self, x, position):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (8, 16)).transpose(1, 2).split([4, 2, 2], 1)
        self.keys[:, :, position], self.values[:, :, position] = k, v
        return F.scaled_dot_product_attention(q, self.keys, self.values, enable_gqa=True).transpose(1, 2).flatten(2)


def test_the_backend_has_a_name_and_sees_every_change_to_a_parameter(device):
    model, x = mlp(device), torch.randn(4, 16, device=device)
    ours = torch.compile(model, backend="cudnn_compile", options={"effort": "heuristic"})
    changes = (
        lambda: None,
        lambda: model[0].weight.mul_(2),
        lambda: model[0].bias.data.add_(1),
        lambda: setattr(model[3].weight, "data", torch.randn_like(model[3].weight)),
        lambda: setattr(model[3], "bias", nn.Parameter(torch.randn_like(model[3].bias))),
        lambda: model.load_state_dict(mlp(device).state_dict()),
    )
    for change in changes:
        for _ in range(10):  # by then, the launches are a CUDA graph
            ours(x)
        change()
        assert_close(ours(x), model(x))
    assert {"0.weight", "3.bias"} <= only_graph()["tensors"].keys()
    model[3].weight.data = model[3].weight.T.contiguous().T
    assert_close(ours(x), model(x))


def test_a_cache_is_written_in_place(device):
    model = Decoder().to(device)
    theirs, ours = copy.deepcopy(model), compiled(model)
    for step in range(3):
        inputs = torch.randn(2, 1, 32, device=device), torch.tensor([step], device=device)
        version = model.keys._version
        assert_close((ours(*inputs), model.state_dict()), (theirs(*inputs), theirs.state_dict()))
        assert model.keys._version > version
    graph = only_graph()
    scatters = [node for node in graph["nodes"] if node["tag"] == "SCATTER"]
    assert [graph["tensors"][node["outputs"]["Y"]]["alias"] for node in scatters] == [
        n["inputs"]["X"] for n in scatters
    ]
    assert len(scatters) == 2 and len(graph["outputs"]) == 3 and {"SDPA", "RMS_NORM"} <= set(tags_in(graph))


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


MUTATIONS = {
    "returned": lambda a, b: a.add_(b),
    "view returned": lambda a, b: a.mul_(2)[1:],
    "new value returned": lambda a, b: (lambda y: (a.copy_(y), y)[1])(a + b),
    "old value returned": lambda a, b: (a * 1, a.add_(1))[0],
    "overwritten": lambda a, b: (a.copy_(b * 2), None)[1],
    "copied": lambda a, b: (a.copy_(b), None)[1],
    "slice": lambda a, b: a[1:3, ::2].zero_().sum() + b,
    "transposed": lambda a, b: a.T.sub_(b).sum(),
    "swapped": swap,
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_inputs_change_as_in_eager_pytorch(name, device):
    a, b = torch.randn(2, 4, 4, device=device).unbind()
    a, b = a.clone(), b.clone()
    result = assert_as_eager(MUTATIONS[name], a, b)
    if result is not None:
        assert (result.untyped_storage() is a.untyped_storage()) == (name in ("returned", "view returned"))


def test_a_mutated_input_may_be_misaligned_or_share_memory(device):
    def update(a, b):
        return a.add_(1) * b

    ours = compiled(update)
    for operands in (lambda m: (m[1:9], m[16:24]), lambda m: (m[:8], m[4:12]), lambda m: (m[:8],) * 2):
        torch.compiler.reset()
        memory = torch.randn(24, device=device)
        theirs = memory.clone()
        assert_close((ours(*operands(memory)), memory), (update(*operands(theirs)), theirs))
    torch.compiler.reset()
    ours(memory[:8], memory[8:16])
    with pytest.raises(UsageError, match="overlaps another"):
        ours(memory[:8], memory[4:12])


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(order=st.permutations([0, 1, 2]), offset=st.integers(0, 4), step=st.integers(0, 2))
def test_inputs_may_have_any_strides_and_outputs_have_pytorchs(order, offset, step, device):
    torch.compiler.reset()
    x = torch.randn(200, device=device).as_strided((3, 4, 5), (48, 12, step), offset).permute(order)
    function = lambda x: (x.sin(), x.sum(1), x[1:].exp().transpose(0, 2))  # noqa: E731
    assert_close(compiled(function)(x), function(x))


def test_views_share_memory_as_in_eager_pytorch_and_cost_no_output(device):
    def function(x):
        y = x.exp()
        return y[1:], y.T, x[:, 1], (x + 1).expand(2, 4, 6), x.sum(), x[:0] * 2, 3

    x = torch.randn(4, 6, device=device)
    rows, transposed, column, *_ = assert_as_eager(function, x)
    assert rows.untyped_storage() is transposed.untyped_storage() and column.untyped_storage() is x.untyped_storage()
    assert len(only_graph()["outputs"]) == 3


def test_constants_host_numbers_and_empty_tensors(device):
    def function(x, number, nothing):
        return torch.cat([x * torch.tensor([1.0, 2.0, 3.0], device=x.device), nothing]) * number + torch.tensor(2.0)

    assert_as_eager(function, torch.randn(2, 3, device=device), torch.tensor(0.5), torch.zeros(0, 3, device=device))


@pytest.mark.parametrize("dynamic", [None, True])
def test_without_ranges_each_shape_gets_plans_of_its_own(dynamic, device):
    model = mlp(device)
    function = lambda x: (model(x).flatten()[1:] / x.shape[0] ** 0.5, x.shape[0] + 1)  # noqa: E731
    ours = compiled(function, dynamic, ranges=False)
    for rows in (4, 6, 9, 6, 9):
        assert_as_eager(function, torch.randn(rows, 16, device=device), ours=ours)
    assert [len(report.plans) for report in reports()] == [1, 1, 1]


def test_a_number_that_changes_needs_no_plan_for_each_value(device):
    function = lambda x, factor: x * factor + 1  # noqa: E731
    ours = compiled(function)
    for factor in (0.5, 1.5, 2.5, 3.5):
        assert_as_eager(function, torch.randn(8, device=device), factor, ours=ours)
    assert len(reports()) == 2


def test_shapes_past_the_limit_run_in_pytorch(device, caplog):
    ours = compiled(torch.sin, dynamic=True, max_shapes=2, ranges=False, fallback=True)
    for size in range(3, 8):
        assert_as_eager(torch.sin, torch.randn(size, device=device), ours=ours)
    assert [len(report.plans) for report in reports()] == [1, 1, 0] and caplog.text.count("max_shapes") == 1
    ours = compiled(torch.cos, dynamic=True, max_shapes=1, ranges=False)
    ours(torch.randn(3, device=device))
    with pytest.raises(UnsupportedError, match="max_shapes"):
        ours(torch.randn(4, device=device))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_autocast_chooses_the_types(mode, device):
    model = Decoder().to(device)
    theirs, inputs = copy.deepcopy(model), (torch.randn(2, 1, 32, device=device), torch.tensor([3], device=device))
    for each in (model, theirs):
        each.keys, each.values = each.keys.bfloat16(), each.values.bfloat16()
    with mode(), torch.autocast(device, torch.bfloat16):
        assert_close(compiled(model)(*inputs), theirs(*inputs), 3e-2)
    assert only_graph()["io_data_type"] == "BFLOAT16" and "SDPA" in tags_in(only_graph())


ATTENTION = {
    "causal": ([2, 4, 6, 8], [2, 4, 6, 8], None, {"is_causal": True}),
    "grouped": ([2, 4, 6, 8], [2, 2, 5, 8], None, {"enable_gqa": True, "scale": 0.3}),
    "masked": ([2, 4, 6, 8], [2, 4, 5, 8], [6, 5], {}),
    "no batch": ([4, 6, 8], [4, 5, 8], [1, 6, 5], {}),
    "no heads": ([6, 8], [5, 8], None, {}),
    "two batch axes": ([2, 3, 2, 6, 8], [2, 3, 2, 5, 8], [3, 1, 6, 5], {}),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_is_one_node_and_keeps_pytorchs_layout(name, device):
    queries, keys, mask, named = ATTENTION[name]
    inputs = [None if dim is None else torch.randn(dim, device=device) for dim in (queries, keys, keys, mask)]
    assert_as_eager(lambda *inputs: F.scaled_dot_product_attention(*inputs, **named), *inputs)
    assert tags_in(only_graph()).count("SDPA") == 1


@pytest.mark.parametrize(
    ("trains", "settings", "masks"),
    [
        (True, {}, ()),
        (False, {}, ("src_key_padding_mask",)),
        (False, {"norm_first": True, "activation": "gelu"}, ("src_mask", "src_key_padding_mask")),
    ],
)
def test_attention_is_found_inside_pytorchs_own_layers(trains, settings, masks, device):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True, **settings).to(device).train(trains)
    hidden = torch.ones(5, 5, dtype=torch.bool, device=device).triu(1)
    given = {name: hidden if name == "src_mask" else hidden[2:4] for name in masks}
    x = torch.randn(2, 5, 16, device=device)
    assert_close(compiled(layer)(x, **given), layer(x, **given))
    assert "SDPA" in tags_in(only_graph())


def test_dropout_follows_the_seed(device):
    ours, x = compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25))), torch.ones(4096, device=device)
    torch.manual_seed(1)
    (first, second), (third, _) = ours(x), ours(x)
    torch.manual_seed(1)
    assert_close(ours(x), (first, second), 0)
    assert not first.equal(second) and not first.equal(third)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3]) and 0.22 < (first == 0).float().mean() < 0.28


def test_freezing_makes_weights_of_what_the_graph_does_not_write(device):
    model = Decoder().to(device)
    compiled(model, freeze=True)(torch.randn(2, 1, 32, device=device), torch.tensor([0], device=device))
    weights = {name for name, tensor in only_graph()["tensors"].items() if tensor.get("weight")}
    assert weights == {"norm.weight", "qkv.weight", "qkv.bias"}


def test_frozen_models_of_one_class_keep_their_own_weights(device):
    first, second, x = conv_norm(device), conv_norm(device), torch.randn(2, 8, 6, 6, device=device)
    pairs = [(model, compiled(model, freeze=True)) for model in (first, second)]
    for _ in range(2):
        for model, ours in pairs:
            assert_close(ours(x), model(x), 3e-3)
        first.load_state_dict(conv_norm(device).state_dict())
    assert len(reports()) == 1


def test_tf32_and_determinism_follow_pytorchs_settings(device, monkeypatch):
    ours, x = compiled(conv_norm(device)), torch.randn(2, 8, 6, 6, device=device)
    ours(x)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    ours(x)
    graphs = [report.graphs[0] for report in reports()]
    assert [(graph.get("allow_tf32"), graph.get("deterministic")) for graph in graphs] == [(True, None), (None, True)]


def test_convolutions_keep_tf32_beside_a_product_that_may_not_have_it(device):
    model = nn.Sequential(conv_norm(device), nn.Flatten(), nn.Linear(288, 4))
    assert_as_eager(model.to(device), torch.randn(2, 8, 6, 6, device=device), tolerance=3e-3)
    allowed = {node["tag"] for node in only_graph()["nodes"] if node.get("allow_tf32")}
    assert allowed == {"CONV_FPROP"} and not only_graph().get("allow_tf32")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"frieze": True}}, "no option `frieze`; it takes freeze"),
        ({"options": {"freeze": "no"}}, "`freeze` is 'no', but must be True or False"),
        ({"options": {"effort": "some"}}, "effort is 'some'"),
        ({"options": {"max_shapes": 0}}, "a positive integer"),
        ({"mode": "quick"}, "mode is 'quick'"),
    ],
)
def test_a_wrong_option_is_named(arguments, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        torch.compile(torch.sin, backend="cudnn_compile", **arguments)(torch.ones(2))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_cast_to_fp8_overflows_where_pytorchs_does(dtype, device):
    x = torch.tensor([0, 1.3, 448, 464, 464.1, 57344, 61439, 61440, torch.inf, torch.nan], device=device)
    x = torch.cat([x, -x])
    ours, theirs = compiled(lambda x: x.to(dtype))(x).float(), x.to(dtype).float()
    torch.testing.assert_close(ours, theirs.masked_fill(theirs.isinf(), torch.nan), rtol=0, atol=0, equal_nan=True)
