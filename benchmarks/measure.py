"""One graph's measurements, taken in a process of its own."""

import time
from collections.abc import Callable

import torch

from benchmarks import timing
from benchmarks.entrants import ENTRANTS, Entrants, Setting, load_ms
from benchmarks.timing import DEVICE, Loop
from benchmarks.workers import Job, Row, Starting, describe

_TIMING_S = 0.5


def _prepare(job: Job, setting: Setting, starting: Starting, entrants: Entrants) -> tuple[dict[str, Loop], Row]:
    """The loop of each entrant that has one, and everyone's figures so far."""
    loops, figures = {}, {}
    for name, prepare in entrants.items():
        if name not in job.entrants:
            continue
        starting(name)
        try:
            loop, figures[name] = prepare(setting)
            if loop:
                loops[name] = loop
        except Exception as error:
            figures[name] = {"error": describe(error)}
            with setting.turn():
                torch.rand(1, device=DEVICE)  # raises if the fault has left CUDA or PyTorch unusable for the others
    starting(None)
    return loops, figures


def measure(job: Job, starting: Starting, wait_for_quiet: Callable[[], None], entrants: Entrants = ENTRANTS) -> Row:
    """Prepares each entrant, which other processes may be doing too, then times them on a quiet machine."""
    setting = Setting.of(job)
    loops, figures = _prepare(job, setting, starting, entrants)
    wait_for_quiet()

    for name, microseconds in setting.timer.device_us(loops, _TIMING_S).items():
        figures[name]["us"] = microseconds
    for name in loops.keys() & {"ours", "frontend"}:
        figures[name]["host_us"] = timing.host_us(loops[name].calls[0])
    if "ours" in loops:
        figures["ours"]["load_ms"] = load_ms(setting)
    return {
        "name": setting.graph.name,
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version(),
        "separator": {"us": setting.timer.separator_us},
        **figures,
    }


def prepare_only(job: Job, starting: Starting) -> Row:
    """Compiles and tunes each entrant. `finished` is the time of `time.monotonic`, which all processes share."""
    _, figures = _prepare(job, Setting.of(job), starting, ENTRANTS)
    return {**figures, "finished": time.monotonic()}
