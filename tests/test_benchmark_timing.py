"""The timing method and the entrants, on CPU tensors and a simulated device clock."""

from contextlib import nullcontext
from functools import cache, partial
from itertools import pairwise
from types import SimpleNamespace

import pytest

import cudnn_compile
from benchmarks import compare, report
from benchmarks.documents import SUITE, write_graphs
from benchmarks.layers import builders
from benchmarks.workers import Job
from cudnn_compile import spec

torch = pytest.importorskip("torch")

from benchmarks import entrants, fp8, measure, pytorch, timing  # noqa: E402

SEPARATOR_US = 1.25
REPLAY_US = 7.0  # to start a CUDA graph


class Device:
    """Each kernel advances the clock by its cost, at once or whenever the graph that captured it is replayed."""

    def __init__(self):
        self.clock_us, self.kernels, self.capture = 0.0, [], None

    def launch(self, name, cost_us):
        if self.capture is None:
            self.clock_us += cost_us
            self.kernels.append(name)
        else:
            self.capture.append((name, cost_us))

    def event(self, enable_timing):
        event = SimpleNamespace(synchronize=lambda: None)
        event.record = lambda: setattr(event, "at_us", self.clock_us)
        event.elapsed_time = lambda end: (end.at_us - event.at_us) / 1e3
        return event

    def graph(self):
        captured = [("replay", REPLAY_US)]
        return SimpleNamespace(
            capture_begin=lambda: setattr(self, "capture", captured),
            capture_end=lambda: setattr(self, "capture", None),
            replay=lambda: [self.launch(*kernel) for kernel in captured],
        )


@pytest.fixture
def device(monkeypatch):
    device = Device()
    for module in (timing, entrants, measure):
        monkeypatch.setattr(module, "DEVICE", "cpu")
    monkeypatch.setattr(torch.cuda, "Event", device.event)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", device.graph)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: device.launch("delay", cycles / 2e3))
    for name in ("synchronize", "Stream", "set_stream", "get_device_name"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    add_one = timing._new_separator()
    monkeypatch.setattr(timing, "_new_separator", lambda: lambda: (add_one(), device.launch("separator", SEPARATOR_US)))
    return device


def times(device, costs, **options):
    timer = timing.Timer(spec.load(builders.softmax(2, 8)), **options)
    loops = {name: timer.loop([partial(device.launch, name, cost)] * 12) for name, cost in costs.items()}
    return timer.device_us(loops, seconds=0)


def test_a_separator_follows_every_call_and_its_cost_is_taken_off(device):
    assert times(device, {"ours": 2.0, "peer": 30.0}) == pytest.approx({"ours": 2.0, "peer": 30.0})
    timed = device.kernels[device.kernels.index("delay") :]
    assert {after for name, after in pairwise(timed) if name in ("ours", "peer")} == {"separator"}


def test_no_call_counts_as_less_than_the_separator(device):
    assert times(device, {"hidden": -0.5})["hidden"] == pytest.approx(SEPARATOR_US + REPLAY_US / 120)


def test_back_to_back_calls_have_no_separator(device):
    assert times(device, {"ours": 0.5}, back_to_back=True)["ours"] == pytest.approx(0.5 + REPLAY_US / 120)
    assert "separator" not in device.kernels


class FakePlan(nullcontext):
    """Computes its graph in PyTorch at a binding's first call, and refuses capture as a real plan would."""

    floor_us = 1.0

    def __init__(self, device, graph, cost_us, kind="generated"):
        super().__init__(self)
        self._device, self._graph, self._cost_us = device, graph, cost_us
        self.content = SimpleNamespace(graph=spec.to_document(graph), steps=[SimpleNamespace(kind=kind, engine="a b")])

    def bind(self, buffers):
        assert buffers.keys() == {tensor.name for tensor in self._graph.having("input", "scalar", "output")}

        @cache
        def compute():
            for name, values in pytorch.evaluate(self._graph, buffers, rounded=True).items():
                buffers[name].copy_(torch.from_numpy(values))

        def launch():
            assert self._device.capture is None or not self._graph.having("scalar")
            compute()
            self._device.launch("plan", self._cost_us)

        return launch


def use_plans(monkeypatch, plans):
    monkeypatch.setattr(cudnn_compile, "load", lambda path, cache=True: plans[path])


@pytest.mark.parametrize("example", ["sgd_step", "bias_relu"])
def test_compare_times_plans_with_and_without_host_scalars(device, monkeypatch, example):
    file = spec.GraphFile(SUITE / f"examples/{example}.yaml")
    graph = file.resolve(dict.fromkeys(file.params, 8))
    use_plans(monkeypatch, {"new": FakePlan(device, graph, 6.0), "old": FakePlan(device, graph, 4.0)})
    row = compare.time_pair("new", "old", 0, False)
    assert row == {"us": pytest.approx([6.0, 4.0]), "ratio": pytest.approx(1.5), "engines": ["a", "a"]}


def measured(document, names, folder, **options):
    (path,) = write_graphs([{"name": "small", **document}], folder)
    job = Job(path, names, {name: name for name in names}, folder, 60)
    return measure.measure(job, lambda name: None, lambda: None, **options)


@pytest.mark.parametrize(("kind", "alone_us"), [("cudnn", pytest.approx(9.0)), ("generated", None)])
def test_a_row_has_every_entrant(device, monkeypatch, tmp_path, kind, alone_us):
    document = builders.linear(2, 8, 8, bias=True, activation="GELU_FWD")
    graph = spec.load(document)
    use_plans(monkeypatch, {"ours": FakePlan(device, graph, 5.0), "cudnn_alone": FakePlan(device, graph, 9.0, kind)})
    monkeypatch.setattr(torch, "compile", lambda function, mode, dynamic: function)
    row = measured(document, ("ours", "cudnn_alone", "eager", "compiled"), tmp_path)
    assert list(report.problems(row)) == []
    assert (row["ours"]["us"], row["cudnn_alone"].get("us")) == (pytest.approx(5.0), alone_us)
    assert row["eager"]["us"] > 0 and row["compiled"]["us"] > 0


def test_eager_keeps_its_ordinary_calls_when_the_fused_ones_fail(device, tmp_path):
    row = measured(builders.convolution("FPROP", 1, 2, 4, 2, 3, bias_relu=True), ("eager",), tmp_path)
    assert row["eager"]["form"] == "ordinary" and row["eager"]["us"] > 0
    assert "timed without its fused calls" in row["eager"]["error"]


def test_the_fp8_entrants_compute_the_same_product(device, monkeypatch, tmp_path):
    document = fp8.scaled_product("small", 16, 32, 48)
    use_plans(monkeypatch, {"ours": FakePlan(device, spec.load(document), 5.0)})
    row = measured(document, tuple(fp8.ENTRANTS), tmp_path, entrants=fp8.ENTRANTS)
    assert list(report.problems(row, tuple(fp8.ENTRANTS))) == []
    assert all(0 < row[name]["relative_error"] < 4e-3 for name in fp8.ENTRANTS)
    assert "| - |" not in fp8.table_line(row)
    assert len({spec.load(each).name for each in fp8.documents()}) == 12
