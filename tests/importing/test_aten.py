"""The ATen translator's operators, signatures and refusals, against eager PyTorch."""

import re
from dataclasses import dataclass
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

from torch.nn import functional as F  # noqa: E402

from cudnn_compile.diagnostics import UnsupportedError, UsageError  # noqa: E402
from cudnn_compile.importing import aten  # noqa: E402
from cudnn_compile.importing.parameters import with_params  # noqa: E402
from cudnn_compile.pipeline.building import CompileInput  # noqa: E402
from docs import generate  # noqa: E402
from tests.importing.exporting import assert_matches, check_model, export  # noqa: E402
from tests.importing.running import run  # noqa: E402


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


# x is FLOAT [2, 4, 5, 6], and i is INT64 [2, 3] with values from -4 to 3.
CASES = {
    "promotion": lambda x, i: (i / 2, i * 0.5, i + True, (i > 0) + (i < -1), i.int() * i[0, 0], i > 0.5, i.sin()),
    "casts": lambda x, i: ((x * 3).long(), (i * 100).to(torch.uint8), i.bool(), x.half(), x.half() == 0.1),
    "division": lambda x, i: (i // 3, i % -3, i.fmod(3), i.div(3, rounding_mode="trunc"), x // 0.3, x % 0.7, 2 / x),
    "arithmetic": lambda x, i: (x.add(x, alpha=2), 1 - x, x**3, 2**x, i**2, ~i, i & (i > 0), x.sign(), x.round()),
    "overflow": lambda x, i: (i * 2**62, (i + 9) ** 40, i.int() * 2**30 - 1, -(i * 32).char(), (i * 32).char().abs()),
    "integer products": lambda x, i: ((i * 2**20 + 1).prod(), (i * 2**30 + 1).prod(1), (i * 2**30 + 1).cumprod(1)),
    "fake quantization": lambda x, i: (
        torch.fake_quantize_per_tensor_affine(x, 0.1, 2, -8, 7),
        torch.fake_quantize_per_channel_affine(x, x[0, 0, 0, :4].abs(), torch.arange(4).int(), 1, 0, 7),
    ),
    "bits": lambda x, i: (i & 6, i | i[0], i ^ -3, i << 62, i.int() << 30, i >> 1, ~i.byte(), (i * 2**33 + 5).int()),
    "signs": lambda x, i: (
        x.copysign(i[0, 0]),
        (x * 0).signbit(),
        x.fmax(x.log()),
        x.hypot(x + 1),
        x.round(decimals=1),
    ),
    "tails": lambda x, i: ((x * 1e20).asinh(), (x * 1e-6).asinh() * 1e6, (x.abs() + 1).acosh(), (x + 5).erfc().log()),
    "searching": lambda x, i: (
        torch.searchsorted(x.sort().values, x.flip(0), right=True),
        torch.bucketize(i, torch.arange(-3, 3), out_int32=True),
        *x.median(2),
        *(x.log() / (x > 1)).sort(dim=1, stable=True),
        i[1].repeat_interleave(torch.arange(3), output_size=3),
    ),
    "filling": lambda x, i: (
        x.masked_scatter(x[..., :1] > 0, -x),
        x.masked_scatter(x > 0, -x),
        x[0, 0].scatter_reduce(1, i.abs(), x[1, 1], "mean", include_self=False),
        F.embedding_bag(i.abs().flatten(), x[0, 0], torch.arange(0, 6, 4), padding_idx=1),
    ),
    "functions": lambda x, i: (x.asin(), x.acos(), x.atan(), x.atanh(), x.sinh(), x.cosh(), x.log2(), x.expm1()),
    "activations": lambda x, i: (F.selu(x), F.celu(x, 2), F.softplus(x, 2, 1), F.leaky_relu(x), F.hardswish(x)),
    "clamps": lambda x, i: (x.clamp(min=0.1), i.clamp(-1.5, 2), x.clamp(1, -1), x.masked_fill(x > 0, -torch.inf)),
    "creation": lambda x, i: (torch.arange(0.5, 2, 0.3), torch.full_like(i, 2.7), torch.eye(3), x.tril(-1)),
    "views": lambda x, i: (x[:, -3:, ::2, -1], x.flip(1), x.roll(-2, 3), i.repeat(2, 1, 2), x.diagonal(-1, 3, 1)),
    "windows": lambda x, i: (x.unfold(2, 2, 2), x.as_strided((3, 4), (2, 3), 1), x.as_strided((3, 4), (1, 3))),
    "padding": lambda x, i: (F.pad(x, (1, -2, 0, 1), value=3), F.pad(x, (2, 1, 0, 1), "reflect")),
    "indexing": lambda x, i: (x[:, i], x[:, i, i], x[:, i, :, i[0]], x.gather(3, i.abs()[None, None])),
    "assignment": lambda x, i: (
        assigned(x, x > 0, 2.0),
        assigned(x, (slice(None), slice(1, 4, 2)), 1.0),
        assigned(x, (slice(None), -1), x[:, 0]),
        assigned(x, (slice(None), i[0, :1], slice(None), i[1]), x[0, 0, :, 0]),
        assigned(x, (slice(None), slice(None), i[0, :1], i[1]), x[0, 0, 0, :3]),
    ),
    "scatter": lambda x, i: (x[0, 0].scatter_add(1, i.abs(), x[1, 1]), x[0, 0].scatter(0, i.abs(), 2.0)),
    "order": lambda x, i: (
        *x.topk(2, 1, largest=False),
        *i.sort(stable=True),
        x.argmax(),
        *x.min(-1),
        x.histc(4, -1, 1),
    ),
    "reductions": lambda x, i: (x.sum(), (i > 0).sum(1), i.prod(0), (i > 0).any(0), i.all(), x.std(1), x.norm(3, 1)),
    "rows": lambda x, i: (x.cumsum(2), (i > 0).cumsum(1), x.log_softmax(1), x.logsumexp(-1)),
    "products": lambda x, i: (
        x @ x[0, 0, 0],
        torch.einsum("abcd,abed->ace", x, x),
        F.linear(x, x[0, 0], x[0, 0, :, 0]),
    ),
    "convolutions": lambda x, i: (
        F.conv2d(x, x[:, :2, :3, :3], None, 2, 1, groups=2),
        F.conv_transpose2d(x[:, :2], x, stride=2, output_padding=1),
    ),
    "pooling": lambda x, i: (
        F.max_pool2d(x, 2, ceil_mode=True),
        F.avg_pool2d(x[0], 3, 2, 1),
        F.adaptive_avg_pool2d(x, (2, 4)),
    ),
    "resizing": lambda x, i: (F.interpolate(x, scale_factor=1.5), F.interpolate(x, (7, 4), mode="bilinear")),
    "norms": lambda x, i: (F.layer_norm(x, (5, 6)), F.rms_norm(x, (6,)), F.group_norm(x, 2), F.instance_norm(x)),
    "a bias without a scale": lambda x, i: (
        F.group_norm(x, 2, None, x[0, :, 0, 0]),
        F.group_norm(x[..., :4], 2, None, x[0, :, 0, 0]),
    ),
    "a number as a tensor": lambda x, i: (i.half() / 64 * torch.tensor(2.0**17), i.half() / (i[0, 2] + 2**17) > 0),
    "scattered extremes": lambda x, i: (
        x[0, 0].scatter_reduce(1, i % 2, x[1, 1], "amax"),
        x[0, 0].scatter_reduce(1, i % 2, x[1, 1].log(), "amin", include_self=False),
        i.scatter_reduce(0, i % 2, -i, "amin", include_self=False),
        F.embedding_bag(i.abs().flatten(), x[0, 0], torch.tensor([0, 4, 4]), mode="max", padding_idx=1),
    ),
    "running log-sum-exp": lambda x, i: ((x * 300).logcumsumexp(2), x.relu().log().logcumsumexp(-1)),
    "bilinear": lambda x, i: F.bilinear(x[0], x[1, ..., :3], x[0, ..., None].expand(4, 5, 6, 3)[0], x[0, 0, :, 0]),
    "grids": lambda x, i: (
        *(
            F.grid_sample(x, x[..., :2] * 2, mode, padding, corners)
            for mode, corners in (("bilinear", False), ("nearest", True), ("bicubic", False), ("bicubic", True))
            for padding in ("zeros", "border", "reflection")
        ),
        F.grid_sample(x[None], x[None, ..., :3], align_corners=False),
        F.grid_sample(x[:, :, :1], x[..., :2], padding_mode="reflection", align_corners=True),
    ),
    "operators on constants": lambda x, i: (
        x * torch.kaiser_window(6) + torch.arange(1.0, 7).lgamma(),
        x[..., :2] @ torch.linalg.pinv(torch.tensor([[1.0, 2], [3, 5]])),
        torch.tensor([5, 1, 5]).bincount() + x,
    ),
    "Fourier transforms": lambda x, i: (
        torch.fft.fftn(x, dim=(1, 2)).real,
        torch.view_as_real(torch.fft.ifft(torch.fft.rfft(x, 9, norm="ortho"), dim=1)),
        torch.fft.irfft2(torch.fft.rfft2(x) * torch.fft.rfft2(x[0]).conj(), (5, 7)),
        torch.fft.irfft(torch.complex(x, x.flip(0)), dim=1, norm="forward"),
    ),
    "spectrograms": lambda x, i: (
        torch.stft(x.flatten(1), 16, 4, window=torch.hamming_window(16), return_complex=True).abs(),
        torch.istft(torch.polar(x[0].exp(), x[1]), 8, 2, window=torch.hann_window(8)),
    ),
    "complex arithmetic": lambda x, i: (
        torch.view_as_real((1j * x + 2).exp() / torch.complex(x, x + 1) - x),
        (torch.complex(x, -x.exp()) @ (x.mT * (1 + 2j))).log().angle(),
        torch.view_as_real(assigned(x.to(torch.cfloat), (..., slice(2)), 1 / (x[..., :2] + 1j))),
        torch.cat([F.pad(x * 1j, (1, 0)), torch.full((2, 4, 5, 1), 1 - 2j)], -1).imag,
    ),
    "attention": lambda x, i: (
        F.scaled_dot_product_attention(x, x[:, :2, :3], x[:, :2, :3], is_causal=True, enable_gqa=True),
        F.scaled_dot_product_attention(x, x, x, x[0, 0, :, :5] > 0, scale=0.3),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_operators_match(name):
    torch.manual_seed(0)
    inputs = torch.randn(2, 4, 5, 6), torch.tensor([[-4, 3, 0], [1, -1, 2]])
    assert_matches(aten.translate(export(CASES[name], *inputs), {}), inputs, CASES[name](*inputs))


POSITIONS = st.integers(-3, 2)
BOUNDS = st.none() | st.integers(-5, 5)
KEYS = POSITIONS | st.builds(slice, BOUNDS, BOUNDS, st.integers(1, 3)) | st.tuples(POSITIONS, POSITIONS).map(list)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.tuples(KEYS, KEYS, KEYS))
def test_any_index_reads_and_writes_what_pytorch_does(key):
    def function(x):
        return torch.cat([x[key].flatten(), assigned(x, key, -x[key]).flatten()])

    x = torch.arange(60.0).reshape(3, 4, 5)
    assert_matches(aten.translate(export(function, x), {}), [x], function(x))


def test_mutated_buffers_and_inputs_are_outputs_with_an_alias():
    class Accumulator(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.total = torch.nn.Buffer(torch.ones(3))

        def forward(self, x):
            self.total.add_(x)
            x.mul_(2)
            return {"product": self.total * x}

    imported = aten.translate(torch.export.export(Accumulator(), (torch.ones(3),)), {})
    tensors = imported.document["tensors"]
    assert list(imported.outputs) == ["product", "total.updated", "x.updated"]
    assert (tensors["total.updated"]["alias"], tensors["x.updated"]["alias"]) == ("total", "x")
    assert not tensors["total"].get("weight")


def test_a_complex_table_of_rotations_is_a_weight_of_pairs():
    class Rotary(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.turns = torch.nn.Buffer(torch.randn(9, 3, dtype=torch.complex64))

        def forward(self, x):
            return torch.view_as_real(torch.view_as_complex(x) * self.turns[:4].view(1, 4, 3).conj())

    imported = check_model(Rotary(), {"x": torch.randn(2, 4, 3, 2)})
    assert imported.weights["turns"].shape == (9, 3, 2)


def test_a_program_that_pytorch_cannot_decompose_is_refused():
    class Overlapping(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.whole = torch.nn.Buffer(torch.ones(4))
            self.part = torch.nn.Buffer(self.whole[:2])

        def forward(self, x):
            self.whole.add_(1)
            return x * self.part

    with pytest.raises(UnsupportedError, match="cannot make the program functional"):
        aten.translate(torch.export.export(Overlapping(), (torch.ones(2),)), {})


def test_a_saved_program_translates_at_other_sizes(tmp_path):
    def function(x):
        return x.reshape(x.shape[0] * 2, 2)[1:] / x.shape[0]

    rows = torch.export.Dim("rows", min=3, max=9)
    torch.export.save(export(function, torch.ones(4, 4), dynamic_shapes=(({0: rows},),)), tmp_path / "model.pt2")
    program, x = aten.load(tmp_path / "model.pt2"), torch.arange(28.0).reshape(7, 4)
    assert aten.named_sizes(program) == {"x_0_0": 4}
    assert_matches(aten.translate(program, {"x_0_0": 7}), [x], function(x))
    with pytest.raises(UsageError, match="from 3 to 9"):
        aten.translate(program, {"x_0_0": 10})


def test_assigning_to_a_slice_keeps_sizes_open():
    def function(x):
        return assigned(assigned(x, (slice(None), slice(1, None)), x[:, :-1]), (slice(None), -1), 1.0)

    sizes = dict.fromkeys((0, 1), torch.export.Dim.AUTO)
    program = export(function, torch.ones(2, 5), dynamic_shapes=((sizes,),))
    imported = with_params(partial(aten.translate, program), aten.named_sizes(program))
    assert not imported.fixed
    for rows, columns in ((1, 3), (3, 9)):
        x = torch.randn(rows, columns)
        (result,) = run(imported, {"x_0": x.numpy()}, {"x_0_0": rows, "x_0_1": columns})
        assert result.tolist() == function(x).tolist()


def test_sizes_that_take_another_branch_are_refused():
    shapes = (({0: torch.export.Dim.AUTO},),)
    program = export(lambda x: x + 1 if x.shape[0] % 2 else x - 1, torch.ones(5), dynamic_shapes=shapes)
    with pytest.raises(UsageError, match="not exported for these sizes"):
        aten.translate(program, {"x_0_0": 6})


def test_a_damaged_file_is_a_usage_error(tmp_path):
    (tmp_path / "model.pt2").write_text("not a program")
    with pytest.raises(UsageError, match="cannot read"):
        aten.load(tmp_path / "model.pt2")


def test_one_error_lists_every_unsupported_operator():
    program = export(lambda x: (x.lgamma().digamma(), x.nonzero() + 1), torch.ones(3))
    with pytest.raises(UnsupportedError) as caught:
        aten.translate(program, {})
    assert all(f"aten.{name}" in str(caught.value) for name in ("lgamma", "digamma", "nonzero"))


def test_tf32_is_allowed_only_in_the_products_whose_setting_allows_it(request):
    def allowed(**options):
        program = export(lambda x: F.conv2d(x @ x, x), torch.ones(2, 2, 2, 2))
        graph = CompileInput(aten.translate(program, {}).document, **options).resolve()
        return [graph.allows_tf32(node) for node in graph.contractions]

    assert allowed() == [False, True]
    assert allowed(allow_tf32=False) == [False, False]
    request.addfinalizer(partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()))
    torch.set_float32_matmul_precision("high")
    assert allowed() == [True, True]
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert allowed() == [False, False]


def test_a_long_search_takes_several_steps():
    sequence, wanted = torch.arange(0, 2000, 3), torch.randint(-5, 2005, (3000,))
    inputs = sequence.float().index_fill(0, torch.tensor([666]), torch.nan), wanted.float()
    for side in ("left", "right"):
        imported = aten.translate(export(partial(torch.searchsorted, side=side), *inputs), {})
        found = torch.searchsorted(sequence[:-1], wanted, side=side)
        assert [node["tag"] for node in imported.document["nodes"]].count("REDUCTION") == 2
        assert_matches(imported, inputs, found)


def test_the_docs_list_every_converter():
    listed = re.findall(r"`([\w.]+)`", generate.aten_operators().split("## Converters")[1].split("##")[0])
    assert {name if "." in name else f"aten.{name}" for name in listed} == {
        name for name in aten.operators() if not name.startswith("cudnn_compile.")
    }


def test_a_file_loads_without_the_class_that_its_model_returns(tmp_path):
    @dataclass
    class Result:
        logits: torch.Tensor

    torch.export.register_dataclass(Result, serialized_type_name="absent.Result")
    torch.export.save(export(lambda x: Result(x + 1), torch.ones(3)), tmp_path / "model.pt2")
    del torch.utils._pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE["absent.Result"]
    assert list(aten.translate(aten.load(tmp_path / "model.pt2"), {}).outputs) == ["logits"]


def test_assertions_on_values_go_unchecked():
    def function(x):
        torch._check(x.argmax().item() <= 7)
        torch._check_tensor_all(x.lgamma() > -1)
        return x + 1

    x = torch.rand(5)
    assert_matches(aten.translate(export(function, x), {}), [x], x + 1)


def test_an_assertion_on_constants_is_checked():
    def function(x):
        torch._check(torch.tensor([2, 3]).prod().item() == x.shape[0])
        return x + 1

    with pytest.raises(UnsupportedError, match="does not hold at these sizes"):
        aten.translate(export(function, torch.ones(5)), {})


def test_sizes_may_come_from_the_values_of_constants():
    def function(x):
        counts, mask = torch.tensor([2, 1, 0, 3]), torch.arange(4) != 1
        longest = counts.max().item()
        picked = x[:, mask].exp(), x.masked_select(mask), x[:, torch.where(mask)[0]], (x[:, :longest] * 2).flatten()
        return *picked, x.repeat(longest, 1), x.repeat_interleave(counts, 1)

    x = torch.randn(2, 4)
    assert_matches(aten.translate(export(function, x), {}), [x], function(x))


def test_no_size_comes_from_the_values_of_a_weight():
    class Cropping(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.length = torch.nn.Buffer(torch.tensor(2))

        def forward(self, x):
            return x[: self.length.item()]

    with pytest.raises(UnsupportedError, match="turns a tensor's value into a Python number"):
        aten.translate(torch.export.export(Cropping(), (torch.ones(3),)), {})


def test_a_long_fourier_transform_is_refused():
    with pytest.raises(UnsupportedError, match="over the limit of 4,096 points"):
        aten.translate(export(lambda x: torch.fft.rfft(x).abs(), torch.ones(5000)), {})
