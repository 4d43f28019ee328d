"""Real plans on PyTorch's CPU tensors, through the emulator: the backend, and the calls that skip most checks."""

import copy
import gc
import subprocess
import sys
import weakref

import pytest

torch = pytest.importorskip("torch")


from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402

import cudnn_compile  # noqa: E402
from cudnn_compile import UsageError  # noqa: E402
from cudnn_compile.dynamo import compiling, forecast, reports, stop_workers  # noqa: E402
from cudnn_compile.runtime import checks  # noqa: E402
from cudnn_compile.torch import custom_op, differentiable  # noqa: E402
from tests import emulator  # noqa: E402
from tests.dynamo import stand_ins  # noqa: E402
from tests.dynamo.checking import (  # noqa: E402
    assert_as_eager,
    assert_close,
    assert_decodes_in_the_persistent_kernel,
    assert_same_gradients,
    compiled,
)
from tests.dynamo.foreign_op import foreign  # noqa: E402
from tests.dynamo.test_inference import Decoder, conv_norm  # noqa: E402
from tests.torch_graphs import NORM, NORM_BACKWARD, SGD, WIDTH, plain_norm, with_varying_rows  # noqa: E402
from tests.torch_tensors import UNREADABLE, take_cpu_tensors_for_a_gpus  # noqa: E402


@pytest.fixture(scope="module", autouse=True)
def _emulated(machine, libraries):
    if not emulator.is_plugged_in():
        pytest.skip("runs on the emulator, and there is a real GPU")
    with pytest.MonkeyPatch.context() as patch:
        stand_ins.take_cpu_for_gpu(patch)
        take_cpu_tensors_for_a_gpus(patch)
        yield
    stop_workers()


@torch.no_grad()
def test_a_decoder_writes_its_cache():
    model = Decoder()
    theirs, ours = copy.deepcopy(model), compiled(model)
    for step in range(10):
        inputs = torch.randn(2, 1, 32), torch.tensor([step])
        assert_close((ours(*inputs), model.state_dict()), (theirs(*inputs), theirs.state_dict()))


def test_a_decoder_runs_in_the_persistent_kernel():
    assert_decodes_in_the_persistent_kernel(Decoder(), "cpu")


@torch.no_grad()
def test_frozen_weights_are_prepared_for_each_model_and_again_when_they_change():
    first, second, x = conv_norm("cpu"), conv_norm("cpu"), torch.randn(2, 8, 6, 6)
    for _ in range(2):
        for model in (first, second):
            assert_close(compiled(model, freeze=True, allow_tf32=False)(x), model(x))
        first.load_state_dict(conv_norm("cpu").state_dict())
    (report,) = reports()
    assert any(step.once for step in report.plans[0].content.steps)
    weight = weakref.ref(first[1].running_var)
    del first
    gc.collect()
    assert weight() is None


def test_frozen_weights_follow_a_fused_optimizer():
    model, x = conv_norm("cpu"), torch.randn(2, 8, 6, 6)
    ours = compiled(model, freeze=True, allow_tf32=False)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1, fused=True)
    for _ in range(2):
        with torch.no_grad():
            assert_close(ours(x), model(x))
        model(x).sum().backward()
        optimizer.step()


def test_a_loss_is_right_for_a_row_that_is_all_masked():
    """The reference, which computes in float64, would not lose the row's sum beside its maximum."""
    logits, targets, loss = torch.full((2, 5), -1e9), torch.tensor([0, 3]), torch.nn.CrossEntropyLoss()
    assert_close(compiled(loss)(logits, targets), loss(logits, targets))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_logarithm_of_a_power_is_an_integer(dtype):
    def floors(x):
        return x.log2().floor(), x.log2().ceil(), x.log10().floor()

    x = torch.tensor([*(2.0**n for n in range(-40, 41)), *(10**n for n in range(11)), 0, torch.inf], dtype=dtype)
    assert_close(compiled(floors)(x), floors(x))


def test_both_passes_share_workers_and_go_through_the_cache(tmp_path, monkeypatch):
    opened, pools_for = [], compiling.Compiler._open
    monkeypatch.setattr(compiling.Compiler, "_open", lambda self: opened.append(pools_for(self)) or opened[-1])
    function, x = lambda x: x.sin() * torch.tensor([1.0, 2.0]), torch.randn(4, 2, requires_grad=True)
    for _ in range(2):
        torch.compiler.reset()
        assert_same_gradients(function, x, save_to=tmp_path)
    assert len(opened) == 2 and opened[0] is opened[1]
    assert stop_workers() and not stop_workers()
    assert [cudnn_compile.load(path).name for path in sorted(tmp_path.glob("*.plan"))] == ["backward", "forward"]
    assert len(list(tmp_path.glob("*.json"))) == 2


def test_plans_compile_side_by_side_and_one_may_fail():
    function, x = lambda x: foreign(x.sin()) @ x @ x, torch.randn(8, 8)
    assert_close(compiled(function, fallback=True, max_workspace=0)(x), function(x))
    (report,) = reports()
    assert len(report.plans) == 1 and "max_workspace" in report.left_to_pytorch[1]


@torch.no_grad()
def test_one_plan_serves_each_length_and_position(monkeypatch):
    monkeypatch.setattr(forecast, "_HEADROOM", 2)  # for fewer bands
    monkeypatch.setattr(forecast, "_LEAST_GUESS", 16)

    def function(cache, x, position):
        cache[position : position + len(x)] = x
        return cache[: position + len(x)].sum(0) + x.exp()

    ours, cache = compiled(function, dynamic=True), torch.zeros(40, 8)
    for position, length in ((3, 2), (5, 5), (10, 7), (16, 13)):
        assert_as_eager(function, cache, torch.randn(length, 8), position, ours=ours)
    assert len(reports()) == 2 and len(reports()[1].plans[0].ranges) >= 2


def test_an_op_takes_plans_with_ranges():
    op = differentiable(
        *(cudnn_compile.compile(with_varying_rows(each), effort="heuristic") for each in (NORM, NORM_BACKWARD))
    )
    counter = CompileCounterWithBackend("aot_eager")
    traced = torch.compile(lambda x, scale: op(x=x, scale=scale)["y"], backend=counter, fullgraph=True, dynamic=True)
    for rows, ours in ((1, lambda x, scale: op(x=x, scale=scale)["y"]), (3, traced), (12, traced), (3, traced)):
        leaves = torch.randn(rows, WIDTH, requires_grad=True), torch.randn(1, WIDTH, requires_grad=True)
        assert_same_gradients(lambda x, scale: plain_norm(x, scale)["y"], *leaves, ours=ours)
    assert counter.frame_count == 1
    with pytest.raises(UsageError, match="T is 17, but its range is 1 to 16"):
        op(x=torch.ones(17, WIDTH), scale=torch.ones(1, WIDTH))


def test_a_script_needs_no_main_guard(tmp_path):
    script = tmp_path / "plain.py"
    script.write_text(
        "import pytest, torch\n"
        "from tests.dynamo import stand_ins\n"
        "stand_ins.take_cpu_for_gpu(pytest.MonkeyPatch())\n"
        "print(torch.compile(torch.neg, backend='cudnn_compile', options={'fallback': False})(torch.ones(1)).item())\n"
    )
    assert subprocess.check_output([sys.executable, script], text=True) == "-1.0\n"


@pytest.fixture(scope="module")
def sgd():
    return cudnn_compile.compile(SGD, effort="heuristic")


def test_a_repeated_call_is_not_checked_again_and_still_tells_autograd(sgd, monkeypatch):
    w, g, op = torch.zeros(WIDTH), torch.ones(WIDTH), custom_op(sgd, in_place=True)

    def call_each_way(lr):
        version, fresh = w._version, sgd({"w.old": w}, g=g, lr=lr)["w:new"]
        assert fresh.equal(w - lr) and w._version == version
        sgd.execute({"w.old": w, "g": g, "lr": lr, "w:new": w.data})
        assert w.equal(fresh) and w._version == version + 1
        assert op({"w.old": w}, g=g, lr=lr)["w:new"].equal(fresh - lr) and w._version > version + 1

    call_each_way(0)
    call_each_way(1)
    monkeypatch.setattr(checks, "check_array", None)
    for lr in range(2, 8):
        call_each_way(lr)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", UNREADABLE)
def test_a_repeated_call_refuses_what_the_first_would(kind, negation):
    make, message = UNREADABLE[kind]
    assert negation(x=torch.ones(8, 8))["y"].sum() == -64
    with pytest.raises(UsageError, match=message):
        negation(x=make(torch.ones(8, 8)))


@pytest.fixture(scope="module")
def negation():
    node = {"tag": "POINTWISE", "mode": "NEG", "inputs": {"IN_0": "x"}, "outputs": {"OUT_0": "y"}}
    document = {"io_data_type": "FLOAT", "tensors": {"x": {"dim": [8, 8]}}, "nodes": [node], "outputs": ["y"]}
    return cudnn_compile.compile(document, effort="heuristic")
