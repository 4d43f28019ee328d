"""The forward and backward graphs that AOTAutograd traces, against eager PyTorch."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

from torch.nn import functional as F  # noqa: E402

from tests.importing.tracing import assert_same_gradients, tags_in, traced  # noqa: E402


def batch_norms(x, i):
    mean, variance = x[0, :, 0, 0].detach().clone(), x[1, :, 0, 0].detach().abs() + 1
    fixed = F.batch_norm(x, mean.clone(), variance.clone(), x[0, :, 1, 1], x[0, :, 2, 2])
    return fixed, F.batch_norm(x, mean, variance, x[0, :, 1, 1], None, True, 0.3), mean, variance, F.instance_norm(x)


def rotated(x, i):
    angles = x[0, 0, :, :3].detach().float()
    turns = torch.polar(torch.ones_like(angles), angles) * 1.5
    return torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (3, 2))) * turns[None].conj()).flatten(3)


# x is [2, 4, 5, 6], and i is INT64 [2, 3] with values from 0 to 3. Each case has the nodes that it must keep whole.
CASES = {
    "convolutions": (
        lambda x, i: (
            F.conv2d(x, x[:, :2, :3, :3], x[:, 0, 0, 0], 2, 1, groups=2),
            F.conv1d(x[0], x[1, :, :, :2], dilation=2),
            F.conv_transpose2d(x[:, :2], x[:, :, :2, :3], stride=2, padding=(1, 0), output_padding=1),
        ),
        "CONV_FPROP CONV_DGRAD CONV_WGRAD",
    ),
    "bilinear": (lambda x, i: F.bilinear(x[0, 0, :, :5], x[1, 0], x[0], x[0, :, 0, 0]), "MATMUL"),
    "complex numbers": (lambda x, i: ((0.5j * x.float()).exp() / (x[0].float() + 2j)).sum(1).imag, "SIN"),
    "row norms": (
        lambda x, i: (
            F.layer_norm(x, (6,), x[0, 0, 0], x[0, 0, 1]),
            F.layer_norm(x, (5, 6)),
            F.layer_norm(x.detach(), (6,), None, x[0, 0, 1]),
            F.rms_norm(x, (6,), x[0, 0, 0]),
        ),
        "LAYER_NORM LAYER_NORM_BPROP",
    ),
    "group norms": (
        lambda x, i: (F.group_norm(x, 2, x[0, :, 0, 0], x[1, :, 0, 0]), F.group_norm(x, 4)),
        "GROUP_NORM GROUP_NORM_BPROP",
    ),
    "batch norms": (batch_norms, "BATCHNORM_INFERENCE BATCHNORM DBN"),
    "max pooling": (
        lambda x, i: (
            *F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            *F.max_pool2d(x[0], 2, 1, 1, dilation=2, return_indices=True),
            *F.adaptive_max_pool2d(x, (3, 4), return_indices=True),
        ),
        "RESAMPLE RESAMPLE_BWD",
    ),
    "average pooling": (
        lambda x, i: (
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 2, divisor_override=3),
            F.adaptive_avg_pool2d(x, (3, 4)),
            F.adaptive_avg_pool2d(x.contiguous(memory_format=torch.channels_last), 1),
        ),
        "RESAMPLE RESAMPLE_BWD",
    ),
    "resizing": (
        lambda x, i: (
            F.interpolate(x, scale_factor=1.5),
            F.interpolate(x, (7, 4), mode="bilinear", align_corners=True),
            F.interpolate(x.float(), (3, 9), mode="bicubic", antialias=True),
            F.pad(x, (2, -1, 0, 3), "replicate"),
        ),
        "",
    ),
    "activations": (
        lambda x, i: (x.relu(), F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.relu6(x * 4), F.leaky_relu(x)),
        "RELU_BWD GELU_BWD GELU_APPROX_TANH_BWD SWISH_BWD",
    ),
    "losses": (
        lambda x, i: (
            F.cross_entropy(x[0, 0, :3].float(), i[0], ignore_index=3),
            F.cross_entropy(x[:, :, 0, :3], i, x[0, :, 0, 0].detach().abs(), reduction="none"),
            F.cross_entropy(x[0, 0, :3], i[1], label_smoothing=0.2, reduction="sum"),
            F.nll_loss(x[0, 0, 0], i[0, 0]),
            x.softmax(1),
        ),
        "SOFTMAX",
    ),
    "lookups": (
        lambda x, i: (
            F.embedding(i, x[0, 0], padding_idx=1),
            F.embedding(i, x[0, 1], scale_grad_by_freq=True),
            x[:, i, 1:4],
            x.diagonal(1, 2, 3),
            x.sort(2).values,
        ),
        "GATHER SCATTER TOP_K",
    ),
    "scans": (lambda x, i: (x.cumsum(2), *x.cummax(-1), i.cumprod(1)), "SCAN"),
    "attention": (
        lambda x, i: F.scaled_dot_product_attention(
            *x.repeat(3, 1, 1, 2)[..., :8].contiguous().chunk(3), is_causal=True
        ),
        "SDPA SDPA_BWD",
    ),
    "triangular systems": (
        lambda x, i: torch.linalg.solve_triangular(x[..., :5].float() / 4, x.float(), upper=False, unitriangular=True),
        "MATMUL",
    ),
    "complex rotation": (rotated, ""),
}


def check_case(name, dtype, device):
    torch.manual_seed(0)
    x = torch.randperm(240).view(2, 4, 5, 6) / 64 - 1.875  # distinct, and exact in every type
    i = torch.tensor([[2, 3, 0], [1, 1, 2]], device=device)
    function, tags = CASES[name]
    assert tags_in(assert_same_gradients(function, x.to(device, dtype), i)) >= set(tags.split())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_match(name, dtype):
    check_case(name, dtype, "cpu")


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(1, 3), st.integers(1, 3), st.integers(0, 1), st.integers(1, 2), st.booleans())
def test_any_window_has_pytorchs_gradients(taps, stride, padding, dilation, ceil_mode):
    def function(x, w):
        around = min(padding, taps // 2)
        return (
            F.conv1d(x, w, None, stride, padding, dilation),
            F.conv_transpose1d(x, w, None, stride, padding, max(stride, dilation) - 1, 1, dilation),
            F.max_pool1d(x, taps, stride, around, dilation, ceil_mode),
            F.avg_pool1d(x, taps, stride, around, ceil_mode),
        )

    torch.manual_seed(0)
    assert_same_gradients(function, torch.randn(2, 3, 8), torch.randn(3, 3, taps))


def saved_bytes(function, *inputs):
    """Of each tensor that the forward pass saves, largest first."""
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
        traced(function)(*inputs)
    return sorted(sizes, reverse=True)


def test_cross_entropy_saves_only_its_logits_and_has_no_sum_in_its_gradient():
    def loss(x, w, targets):
        return F.cross_entropy((x @ w).float(), targets)

    x, w = (torch.randn(dim, dtype=torch.bfloat16, requires_grad=True) for dim in ((32, 2), (2, 101)))
    targets = torch.randint(101, (32,))
    largest, second, *_ = saved_bytes(loss, x, w, targets)
    assert (largest, second) == (32 * 101 * 2, w.nbytes)
    assert "REDUCTION" not in tags_in(assert_same_gradients(loss, x, w, targets)[1:])


@pytest.mark.parametrize("offset", [-1e9, 1e5])
def test_cross_entropy_is_precise_where_a_row_is_far_from_zero(offset):
    logits = torch.randn(3, 5) + torch.tensor([[0], [offset], [0]])
    assert_same_gradients(F.cross_entropy, logits, torch.tensor([0, 1, 4]))


def test_max_pooling_saves_one_byte_a_window():
    x = torch.randn(2, 3, 8, 8, requires_grad=True)
    assert saved_bytes(lambda x: F.max_pool2d(x * 2, 2), x) == [2 * 3 * 4 * 4]


def test_the_conversions_of_pooling_indices_also_run_eagerly():
    geometry = [7, 8], [3, 2], [2, 2], [1, 0]
    _, indices = F.max_pool2d(torch.randn(2, 3, 7, 8), *geometry[1:], return_indices=True)
    offsets = torch.ops.cudnn_compile.window_offsets(indices, *geometry)
    assert offsets.unique().tolist() == list(range(6))
    assert torch.equal(torch.ops.cudnn_compile.image_indices(offsets, *geometry), indices)


def test_dropout_follows_the_seed_and_its_gradient_has_its_mask():
    drop, x = traced(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25))), torch.ones(4000, requires_grad=True)
    torch.manual_seed(1)
    first, second = drop(x)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert float(first.detach().mean()) == pytest.approx(1, abs=0.04)
    assert not torch.equal(first, second)
    assert not torch.equal(drop(x)[0], first)
    torch.manual_seed(1)
    assert torch.equal(drop(x)[0], first)


# Each draw for an x of 0.2, with its mean and its variance.
DRAWS = {
    "rand": (torch.rand_like, 1 / 2, 1 / 12),
    "randn": (lambda x: torch.randn(x.shape), 0, 1),
    "normal": (lambda x: torch.normal(x, 0.5), 0.2, 0.25),
    "uniform": (lambda x: x.clone().uniform_(-1, 2), 0.5, 0.75),
    "exponential": (lambda x: x.clone().exponential_(2), 0.5, 0.25),
    "bernoulli": (torch.bernoulli, 0.2, 0.16),
    "randint": (lambda x: torch.randint(-1, 2, x.shape), 0, 2 / 3),
    "randperm": (lambda x: torch.randperm(len(x))[: len(x) // 2] / len(x), 1 / 2, 1 / 12),
    "multinomial": (lambda x: torch.multinomial(torch.stack([x, 3 * x], 1), 1), 0.75, 0.1875),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_has_its_distribution(name):
    torch.manual_seed(0)
    draw, mean, variance = DRAWS[name]
    drawn = traced(draw)(torch.full([20_000], 0.2)).double()
    assert float(drawn.mean()) == pytest.approx(mean, abs=4 * math.sqrt(variance / len(drawn)))
    assert float(drawn.var()) == pytest.approx(variance, rel=0.08)
