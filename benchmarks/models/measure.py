"""One workload's measurements, taken in a process of its own."""

import copy
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from benchmarks import timing
from benchmarks.models.accuracy import Results, errors, judge, results_in_float, step_of
from benchmarks.models.others import OTHERS
from benchmarks.models.workloads import WORKLOADS
from benchmarks.turns import Turns
from benchmarks.workers import Job, Row, Starting, describe
from cudnn_compile import dynamo

_TIMING_S = 1.0
_PEER_FREEZES = ("resnet", "mobilenet", "convnext", "vit", "bert", *OTHERS)


def _compiled(entrant: str, name: str, module: nn.Module, trains: bool) -> Callable[..., torch.Tensor]:
    if entrant == "eager":
        return module
    if entrant == "ours":
        options = {"freeze": not trains, "fallback": False}
        return torch.compile(module, backend=dynamo.backend, fullgraph=True, options=options)
    options = {"freezing": not trains and name.startswith(_PEER_FREEZES)}
    if entrant == "max_autotune":
        options |= torch._inductor.list_mode_options("max-autotune-no-cudagraphs")
    return torch.compile(module, fullgraph=True, options=options)


def _peak_bytes(step: Callable[[], Results]) -> int:
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated()


def _plan_figures(job: Job) -> dict[str, Any]:
    """Also saves our plans, if the job has a folder for them."""
    plans = [plan for report in dynamo.reports() for plan in report.plans]
    if folder := job.plans.get("ours"):
        for number, plan in enumerate(plans):
            plan.save(folder / f"{job.path.name}.{number}.plan")
    steps = Counter(step.kind for plan in plans for step in plan.content.steps if not step.once)
    return {"floor_us": sum(plan.floor_us for plan in plans), "backends": dict(steps)}


class _Workload:
    def __init__(self, job: Job) -> None:
        self.job, self.name = job, job.path.name
        self.trains = self.name.endswith(("_train", "_backward"))
        self.turn = Turns(job.scratch / "gpu.lock", longest_s=job.timeout_s)
        timing.set_up_process()
        with torch.device(timing.DEVICE):
            self.module, self.inputs = (WORKLOADS | OTHERS)[self.name]()
        self.module.train(self.trains)
        with self.turn():
            self.exact = results_in_float(self.module, self.inputs, self.trains)
            torch.cuda.empty_cache()

    def prepare(self, entrant: str) -> tuple[timing.Loop, dict[str, float], dict[str, Any]]:
        """What there is to time, the error in each result, and the figures taken on the way."""
        others_bytes = torch.cuda.memory_allocated()
        module = copy.deepcopy(self.module)  # a step writes its caches and running statistics
        step = step_of(module, _compiled(entrant, self.name, module, self.trains), self.inputs, self.trains)
        # Ours tunes at its first call, and eager's choice of convolutions holds for Inductor too.
        with self.turn() if entrant in ("eager", "ours") else nullcontext():
            start = time.perf_counter()
            found = errors(step(), self.exact)
            figures: dict[str, Any] = {"first_call_s": time.perf_counter() - start}
            dynamo.stop_workers()
        with self.turn():
            figures["peak_bytes"] = _peak_bytes(step) - others_bytes
            torch.cuda.empty_cache()
            loop = timing.CapturedLoop([step], 1, None)
        return loop, found, figures | (_plan_figures(self.job) if entrant == "ours" else {})


def measure(job: Job, starting: Starting, wait_for_quiet: Callable[[], None]) -> Row:
    """`job.path` is a workload's name, and eager PyTorch is its first entrant."""
    from torch._inductor.runtime.benchmarking import benchmarker

    workload = _Workload(job)
    benchmarker.benchmark_gpu = workload.turn()(benchmarker.benchmark_gpu)  # Inductor times its kernels in turns
    loops, found, figures = {}, {}, {}
    for entrant in job.entrants:
        starting(entrant)
        try:
            loops[entrant], found[entrant], figures[entrant] = workload.prepare(entrant)
            figures[entrant] |= {"accuracy": judge(found[entrant], found["eager"], workload.exact)}
        except Exception as error:
            figures[entrant] = {"error": describe(error)}
            torch.rand(1, device=timing.DEVICE)  # raises if the fault has left CUDA or PyTorch unusable for the others
    starting(None)
    wait_for_quiet()

    medians = timing.median_us(list(loops.values()), _TIMING_S)
    for entrant, loop in loops.items():
        figures[entrant]["us"] = medians[loop]
    return {"name": workload.name, "device": torch.cuda.get_device_name(), "torch": torch.__version__, **figures}
