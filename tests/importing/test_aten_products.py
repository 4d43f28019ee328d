"""Quantized and grouped products, and each of PyTorch's attention kernels.

Most have no CPU kernel, so they are traced on fake tensors and compared with a plain formula. tests/gpu compares the
same formulas with the kernels.
"""

from functools import partial

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional as F  # noqa: E402

from tests.importing.tracing import assert_near, assert_same_gradients, run_untraceable, tags_in, traced  # noqa: E402

aten = torch.ops.aten
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def packed_for_cuda(values, inner_tiles):
    """What `_convert_weight_to_int4pack` makes of [N, K] values from 0 to 15."""
    rows, columns = values.shape
    words = torch.zeros(rows // 8, columns // (16 * inner_tiles), 32, inner_tiles // 2, dtype=torch.int64)
    lane, word = torch.arange(32)[:, None], torch.arange(inner_tiles // 2)
    row = 8 * torch.arange(len(words))[:, None, None, None] + lane // 4
    first = 16 * inner_tiles * torch.arange(words.shape[1])[:, None, None] + 32 * word + lane % 4 * 2
    for nibble, column in enumerate((0, 8, 16, 24, 1, 9, 17, 25)):
        words |= values[row, first + column] << 4 * nibble
    return words.to(torch.int32)


def int4_case(inner_tiles, group):
    values, factors = torch.randint(16, (16, 1024)), torch.randn(1024 // group, 16, 2).to(BF16)
    scales, offsets = factors.float().repeat_interleave(group, 0).unbind(2)
    x = torch.randn(3, 1024).to(BF16)
    inputs = x, packed_for_cuda(values, inner_tiles), factors
    expected = x.float() @ ((values.T - 8) * scales + offsets)
    return lambda x, words, factors: torch._weight_int4pack_mm(x, words, group, factors), inputs, expected


def fp8_case(a_blocks, b_blocks, has_bias=False):
    """Scales for blocks lie in memory as cuBLAS needs them."""
    a, b = torch.randn(256, 512).to(FP8), torch.randn(384, 512).to(FP8).T
    a_scale = (torch.rand(a_blocks[::-1]) + 0.5).T if a_blocks[1] > 1 else torch.rand(a_blocks) + 0.5
    b_scale = (torch.rand(b_blocks[::-1]) + 0.5).T if b_blocks[0] > 1 else torch.rand(b_blocks) + 0.5
    bias = (torch.randn(384) * 20 * has_bias).to(BF16)

    def dequantized(x, scale):
        return x.float() * torch.kron(
            scale.contiguous(), torch.ones(len(x) // len(scale), x.shape[1] // scale.shape[1])
        )

    def product(a, b, a_scale, b_scale, bias):
        return torch._scaled_mm(a, b, a_scale, b_scale, bias if has_bias else None, out_dtype=BF16)

    return product, (a, b, a_scale, b_scale, bias), dequantized(a, a_scale) @ dequantized(b, b_scale) + bias


def attention_case(kernel):
    """The result and three gradients, with a causal mask, and fewer queries than keys."""

    def flash(q, k, v, do):
        o, stats, *lengths, seed, offset, _ = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)
        return o, *aten._scaled_dot_product_flash_attention_backward(
            do, q, k, v, o, stats, *lengths, 0.0, True, seed, offset
        )

    def efficient(q, k, v, do):
        o, stats, *state = aten._scaled_dot_product_efficient_attention(q, k, v, None, True, 0.0, True)
        wanted = [True, True, True, False]
        return o, *aten._scaled_dot_product_efficient_attention_backward(
            do, q, k, v, None, o, stats, *state, 0.0, wanted, True
        )[:3]

    def cudnn(q, k, v, do):
        o, stats, *lengths, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, True)
        return o, *aten._scaled_dot_product_cudnn_attention_backward(
            do, q, k, v, o, stats, seed, offset, None, *lengths, 0.0, True
        )

    *qkv, do = (torch.randn(2, 2, rows, 64).to(BF16) for rows in (40, 64, 64, 40))
    leaves = [x.float().requires_grad_() for x in qkv]
    o = F.scaled_dot_product_attention(*leaves, torch.ones(40, 64, dtype=torch.bool).tril(24 * (kernel == "flash")))
    function = {"flash": flash, "efficient": efficient, "cudnn": cudnn}[kernel]
    return function, (*qkv, do), (o, *torch.autograd.grad(o, leaves, do.float()))


# Each gives a function, its inputs and what it must return.
CASES = {
    "INT4 in 8 tiles": lambda: int4_case(8, 128),
    "INT4 in 2 tiles": lambda: int4_case(2, 32),
    "FP8 by tensor": lambda: fp8_case((1, 1), (1, 1), has_bias=True),
    "FP8 by row": lambda: fp8_case((256, 1), (1, 384)),
    "FP8 by block": lambda: fp8_case((256, 4), (4, 3)),
    "flash attention": lambda: attention_case("flash"),
    "efficient attention": lambda: attention_case("efficient"),
    "cuDNN attention": lambda: attention_case("cudnn"),
}


@pytest.mark.parametrize("name", CASES)
def test_an_operator_of_the_gpu_matches_its_formula(name):
    torch.manual_seed(0)
    function, inputs, expected = CASES[name]()
    assert_near(run_untraceable(function, *inputs), expected, 0.01)


def mixture(x, router, experts, counts=False):
    """Two of eight experts for each token."""
    scores, picks = (x @ router).float().topk(2)
    sorted_picks, order = picks.flatten().sort(stable=True)
    ends = torch.searchsorted(sorted_picks, torch.arange(8, device=x.device), right=True, out_int32=True)
    tokens = x[order // 2]
    if counts:  # as transformers does
        ends = torch.histc(sorted_picks.float(), 8, 0, 7).cumsum(0, dtype=torch.int32)
        tokens = tokens.masked_fill(sorted_picks[:, None] >= 8, 0)
    rows = torch._grouped_mm(torch._grouped_mm(tokens, experts.mT, ends).tanh(), experts, ends)
    if counts:
        back = torch.empty_like(order).index_put((order,), torch.arange(len(order), device=x.device))
        weighted = (rows + experts[:, 0][sorted_picks]) * scores.softmax(1).flatten()[order, None]
        return weighted[back].unflatten(0, (-1, 2)).sum(1).to(x.dtype)
    return (rows[order.argsort()].unflatten(0, (-1, 2)) * scores.softmax(1)[..., None].to(x.dtype)).sum(1)


def mixture_inputs(device):
    """No two experts tie, whatever the rounding."""
    torch.manual_seed(0)
    x = torch.rand(24, 16).argsort(1) / 8 - 1
    return [each.to(device, BF16) for each in (x, torch.eye(16, 8), torch.randn(8, 32, 16) / 4)]


def modes_of_products(document):
    return [node.get("mode") for node in document["nodes"] if node["tag"] == "MOE_GROUPED_MATMUL"]


@pytest.mark.parametrize("counts", [False, True])
def test_in_inference_the_last_product_puts_its_rows_back_in_order(counts):
    function, inputs, documents = partial(mixture, counts=counts), mixture_inputs("cpu"), []
    assert_near(traced(function, documents)(*inputs), function(*inputs), 0.01)
    assert modes_of_products(*documents) == ["GATHER", "SCATTER"]
    assert "SCATTER" not in tags_in(documents)


@pytest.mark.parametrize("counts", [False, True])
def test_a_mixture_of_experts_is_routed_by_one_node(counts):
    forward, backward = assert_same_gradients(partial(mixture, counts=counts), *mixture_inputs("cpu"))
    assert tags_in([forward]) & {"MOE_ROUTE", "SCAN"} == {"MOE_ROUTE"}
    assert modes_of_products(forward) == ["GATHER", None]
    assert tags_in([backward]) >= {"MOE_GROUPED_MATMUL", "MOE_GROUPED_MATMUL_BWD"}
