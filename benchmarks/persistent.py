"""Times each configuration of the persistent kernel against separate launches. Run `python -m benchmarks.persistent`.

Each graph is tuned twice: as by default, and with the kernel pinned, so that it takes large steps too. The times are
those of that tuning: whole plans, replayed from CUDA graphs. The decoders' lengths are random and short there, so give
the graph files that `torch.compile` writes with `save_to` to see attention over a full cache.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import tables
from benchmarks.documents import SUITE
from cudnn_compile import spec
from cudnn_compile.ir import Graph
from cudnn_compile.pipeline import building
from cudnn_compile.plan.steps import KernelLaunch, Trial
from cudnn_compile.tune.settings import Settings
from cudnn_compile.workers.pools import WorkerPools

_LLAMA_1B = {"VOCAB": 128256, "H": 2048, "F": 8192, "LAYERS": 16, "HEADS": 32, "KV_HEADS": 8}
MODELS = {
    "smollm_decode_b1": ("llama", {"CACHE": 1024}),
    "smollm_decode_b8": ("llama", {"CACHE": 1024, "B": 8}),
    "llama_1b_decode_b1": ("llama", {"CACHE": 1024, **_LLAMA_1B}),
    "resnet50_b1": ("resnet50", {"N": 1}),
}
_TITLES = ["Graph", "Pinned", "Launched as", "us", "Floor", "Outcome"]


def rows(name: str, graph: Graph, pools: WorkerPools, *, pinned: bool) -> Iterator[str]:
    start = time.perf_counter()
    plan = building.build(graph, pools, Settings.of("default", ["persistent"] * pinned, []))
    launches = sum(not (isinstance(each, KernelLaunch) and each.is_copy) for each in plan.executable.calls.launches)
    kept = f"kept: {launches} launches, compiled in {time.perf_counter() - start:.0f} s"
    if outcome := plan.persistent:
        trials = [Trial(outcome.engine, outcome.time_us, kept), *outcome.trials]
    else:
        trials = [Trial("separate launches", lost=f"{kept}; no run promised enough")]
    for trial in trials:
        yield tables.line(name, "yes" if pinned else "no", trial.engine, trial.time_us, plan.floor_us, trial.lost)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("graphs", nargs="*", default=list(MODELS), help=f"graph files, or any of {', '.join(MODELS)}")
    options = parser.parse_args()
    print(tables.heading(_TITLES, words=("Pinned", "Launched as", "Outcome")))
    with building.open_pools() as pools:
        for name in options.graphs:
            file, params = MODELS.get(name, (None, {}))
            graph = spec.load(SUITE / f"models/{file}.yaml" if file else Path(name), params)
            for pinned in (False, True):
                print(*rows(Path(name).stem, graph, pools, pinned=pinned), sep="\n", flush=True)


if __name__ == "__main__":
    main()
