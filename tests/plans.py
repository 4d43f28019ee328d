"""Graphs and checks that the tests of compiled plans share."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

from cudnn_compile import Plan, reference
from cudnn_compile.backends import generated
from cudnn_compile.passes.assembly import executable
from cudnn_compile.passes.partition import partition
from cudnn_compile.passes.simplify import simplify
from cudnn_compile.pipeline import building
from cudnn_compile.pipeline.running import run_on_host_arrays
from cudnn_compile.plan.steps import CudnnLaunch, Step
from cudnn_compile.reference.accuracy import wrong_outputs
from cudnn_compile.tune.settings import Settings
from cudnn_compile.workers.threads import in_parallel
from tests.lowering.graphs import graph, matmul, norm, pointwise

EPS = {"eps": {"value": 1e-5}}


def bias_relu(rows=8, columns=32, io="HALF", **options):
    """One step."""
    nodes = pointwise("ADD", ["x", "bias"], "t"), pointwise("RELU_FWD", "t")
    return graph({"x": [rows, columns], "bias": [columns]}, *nodes, io=io, **options)


def mlp(blocks=1, rows=8, width=16, **options):
    """Three steps a block, with tensors in the workspace between them."""
    tensors, nodes = {"x0": [rows, width], "scale": [1, width], **EPS}, []
    for i in range(blocks):
        tensors |= {f"up{i}": [width, 2 * width], f"down{i}": [2 * width, width]}
        nodes += [
            norm(f"x{i}", f"h{i}"),
            matmul(f"h{i}", f"up{i}", f"u{i}"),
            pointwise("RELU_FWD", [f"u{i}"], f"r{i}"),
            matmul(f"r{i}", f"down{i}", f"d{i}"),
            pointwise("ADD", [f"d{i}", f"x{i}"], "y" if i == blocks - 1 else f"x{i + 1}"),
        ]
    return graph(tensors, *nodes, io="HALF", **options)


def build(region, pools, effort="heuristic", engines=(), exclude=()):
    return building.build(region, pools, Settings.of(effort, engines, exclude))


def with_cudnn_step(plan):
    """The plan with a further step that ties it to its cuDNN. It can be checked and described, but not run."""
    step = Step("cudnn", "cudnn:0", (), (CudnnLaunch((), (), (), (), None, b"{}"),))
    return replace(plan, steps=(*plan.steps, step))


def on_machine(region, inputs, pools, **settings):
    """The results of the graph's plan, in their storage types."""
    with Plan(build(region, pools, **settings)) as plan:
        return run_on_host_arrays(plan, inputs)


def fast_kernels(whole, device):
    """The graph as the one region that it is, and its fast generated candidates as source."""
    (region,) = partition(simplify(whole))
    return region, generated.fast(region, device)


def assert_candidates_right(whole, pools, expected):
    """The verifier accepts every fast kernel of a one-region graph, and the engine of one holds `expected`."""
    region, sources = fast_kernels(whole, pools.device)
    assert any(expected in schedule.engine for schedule in sources), [schedule.engine for schedule in sources]
    verdicts = pools.judge(region, list(map(executable, in_parallel(pools.compile, sources))), timed=False)
    assert {schedule.engine: v.fault for schedule, v in zip(sources, verdicts, strict=True) if v.fault} == {}


def assert_right(region, inputs, results):
    exact, rounded = (reference.evaluate(region, inputs, rounded=flag) for flag in (False, True))
    assert wrong_outputs(region, results, exact, rounded) == {}


_PAIRS = {
    "memory": ("cuMemAlloc", "cuMemFree"),
    "modules": ("cuModuleLoadData", "cuModuleUnload"),
    "streams": ("cuStreamCreate", "cuStreamDestroy"),
    "graphs": ("cuGraphInstantiate", "cuGraphExecDestroy"),
    "descriptors": ("cudnnBackendCreateDescriptor", "cudnnBackendDestroyDescriptor"),
}


@contextmanager
def ledger():
    """Counts, by kind, what this process takes from the driver and cuDNN and has not given back."""
    from cudnn_compile.cuda import cudnn_backend, driver

    held = Counter()

    def counting(real, kind, step):
        def call(*arguments):
            held[kind] += step
            return real(*arguments)

        return call

    with ExitStack() as patches:
        for kind, names in _PAIRS.items():
            library = cudnn_backend.library() if kind == "descriptors" else driver.cu
            for name, step in zip(names, (1, -1), strict=True):
                patches.enter_context(mock.patch.object(library, name, counting(getattr(library, name), kind, step)))
        yield held
