"""What the backend leaves to PyTorch."""

import copy

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from hypothesis import HealthCheck, given, settings  # noqa: E402
from hypothesis import strategies as st  # noqa: E402

from cudnn_compile import UnsupportedError  # noqa: E402
from cudnn_compile.dynamo import compiling, reports  # noqa: E402
from tests.dynamo.checking import assert_as_eager, assert_close, assert_same_gradients, compiled  # noqa: E402
from tests.dynamo.foreign_op import foreign  # noqa: E402
from tests.dynamo.test_training import Block, leaf  # noqa: E402


def around_foreign(x):
    y = x.exp()
    return foreign(y.T) * y[0] + 1


def test_an_unknown_operator_runs_in_pytorch_between_two_plans(device, caplog):
    assert_as_eager(around_foreign, torch.randn(4, 4, device=device), fallback=True)
    (report,) = reports()
    (line,) = report.left_to_pytorch
    assert len(report.plans) == 2 and line in caplog.text
    assert line.startswith("cudnn_compile_tests.foreign.default: it has no translation") and "around_foreign" in line


def test_without_fallback_every_such_operator_is_named(device):
    with pytest.raises(UnsupportedError, match=r"(?s)`fallback` is off.*foreign.*complex64"):
        compiled(lambda x: torch.fft.fft(foreign(x)).abs())(torch.randn(8, device=device))


def test_training_goes_through_an_imaginary_number(device):
    def function(x):
        return torch.fft.irfft(x.cos() + 1j * x.sin()) + (2j * x).exp().real.sum()

    assert_same_gradients(function, leaf(4, 5, device=device), fallback=True)


def test_what_only_a_sort_translates_stays_in_pytorch(device):
    x, index = torch.randn(6, device=device), torch.tensor([0, 1, 1, 0, 3, 1], device=device)
    assert_as_eager(lambda x, index: x.exp().scatter_reduce(0, index, x, "amax"), x, index, fallback=True)
    (line,) = reports()[0].left_to_pytorch
    assert "scatter_reduce" in line and "far more work" in line


def test_training_goes_through_an_unknown_operator(device):
    assert_same_gradients(around_foreign, leaf(4, 4, device=device), fallback=True)


def test_a_graph_that_is_not_on_a_gpu_is_all_pytorchs():
    assert_same_gradients(Block(), leaf(2, 6, 16, device="cpu"), leaf(4, 6, 6, device="cpu"), fallback=True)
    assert_same_gradients(Block(), leaf(2, 6, 16, device="cpu"), fallback=True)
    for report in reports():
        assert not report.plans and "no tensor on a GPU" in report.left_to_pytorch[0]


def test_attention_with_dropout_trains_off_a_gpu():
    model, x = Block(0.3), leaf(2, 6, 16, device="cpu")
    compiled(model, fallback=True)(x).sum().backward()
    assert x.grad.isfinite().all()


def test_sizes_that_depend_on_data_stay_in_pytorch(device):
    def function(x):
        return (x.exp()[x > 0].square().sum() + x).tanh(), x * int(x.argmax())

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        ours = compiled(function, fallback=True)
        for _ in range(3):
            assert_as_eager(function, torch.randn(16, device=device), ours=ours)
    (report,) = reports()
    assert report.plans and "depends on a tensor's values" in "".join(report.left_to_pytorch)


def test_control_flow_stays_in_pytorch(device):
    function = lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1  # noqa: E731
    ours = compiled(function, fallback=True)
    for sign in (1, -1):
        assert_as_eager(function, sign * torch.rand(4, device=device), ours=ours)


def test_a_plan_that_does_not_compile_runs_in_pytorch(device, monkeypatch):
    monkeypatch.setattr(
        compiling, "compile_all", lambda documents, *_: [UnsupportedError("no engine")] * len(documents)
    )
    assert_same_gradients(Block().to(device), leaf(2, 6, 16, device=device), fallback=True)
    assert all("did not compile: no engine" in report.left_to_pytorch[0] for report in reports())
    with pytest.raises(UnsupportedError, match="no engine"):
        compiled(torch.sin)(torch.ones(2, device=device))
    with pytest.raises(UnsupportedError, match=r"(?s)attention with dropout.*no engine"):
        compiled(Block(0.5).to(device), fallback=True)(leaf(2, 6, 16, device=device))


def test_a_cache_is_written_in_place_beside_an_unknown_operator(device):
    def step(cache, row, position):
        cache[position] = row * 2
        return F.softmax(cache @ foreign(row)[0], 0)

    cache, row = torch.randn(32, 4, device=device), torch.randn(1, 4, device=device)
    assert_as_eager(step, cache, row, torch.tensor([3], device=device), fallback=True)
    first, _ = reports()[0].graphs
    assert [first["tensors"][name].get("alias") for name in first["outputs"]] == ["cache"]


STATEMENTS = {
    "add": lambda a, b: a + b,
    "transpose": lambda a, b: a.T,
    "row": lambda a, b: a[1].expand(4, 4),
    "split": lambda a, b: torch.cat(a.chunk(2)[::-1]),
    "foreign": lambda a, b: foreign(a),
    "product": lambda a, b: a @ b / 4,
    "max": lambda a, b: a.max(1, keepdim=True).values * b,
}


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    program=st.lists(
        st.tuples(st.sampled_from([*STATEMENTS, "write"]), st.integers(0, 9), st.integers(0, 9)), min_size=3, max_size=9
    ),
    returned=st.lists(st.integers(0, 9), max_size=3),
)
def test_any_mix_of_views_writes_and_unknown_operators(program, returned, device):
    def function(*inputs):
        values = list(inputs)
        for name, first, second in program:
            a, b = values[-1 - first % len(values)], values[-1 - second % len(values)]
            if name == "write":
                inputs[second % 2][first % 4] = a[0] * 0.5
            else:
                values.append(STATEMENTS[name](a, b))
        return [values[-1 - position % len(values)] for position in returned]

    torch.compiler.reset()
    inputs = [torch.randn(4, 4, device=device) for _ in range(2)]
    theirs = copy.deepcopy(inputs)
    results = compiled(function, fallback=True)(*inputs), function(*theirs)
    torch.testing.assert_close(*results)
    assert_close(inputs, theirs)
