"""Measures plan caches. Run `python -m benchmarks.cache`, which needs no GPU, or add `--gpu`.

Without a GPU, a cache is filled with one real plan's kernels under each point's own graph and key: reading an entry
costs the same as if each had been compiled. Builds are timed as in benchmarks.validate, by their least CPU time.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import yaml

import cudnn_compile
from benchmarks.cold import cold_environment
from benchmarks.validate import run
from cudnn_compile import spec
from cudnn_compile.cache.key import Machine, Request
from cudnn_compile.cache.store import PLANS, RECORDS, SETTLED_SECONDS, Store
from cudnn_compile.tune.settings import Settings

MLP = Path(__file__).parents[1] / "graphs/examples/llama_mlp.yaml"
SMALL = MLP.with_stem("bias_relu")
SAMPLE = (8, 512)  # the token counts that torch.compile is timed on
MODELS = MLP.parents[1] / "models"
_TIMED_CALLS = """
import gc, time, timeit
start = time.process_time()
import cudnn_compile
call = lambda: cudnn_compile.{call}
call()
print(time.process_time() - start, min(timeit.repeat(call, "gc.enable()", time.process_time, 9, 1, globals())))
"""


def filled(folder: Path, source: Path, count: int) -> Path:
    """A graph file whose first parameter sweeps `count` even values, and in `folder` a finished plan for each."""
    document = yaml.safe_load(source.read_text())
    document["sweep"] = {next(iter(document["params"])): list(range(2, 2 * count + 1, 2))}
    path = folder.with_suffix(".yaml")
    path.write_text(yaml.safe_dump(document, sort_keys=False, default_flow_style=None))
    plan = cudnn_compile.compile(source, target="h100", cache=False).content
    file, store = spec.GraphFile(path), Store(folder)
    for graph in map(file.resolve, file.points()):
        own = replace(plan, graph=spec.to_document(graph), params=graph.params, tuned=True, verified=True)
        store.add(Request(graph, Settings(), Machine(plan.device, plan.cudnn_version)), own)
    return path


def time_second_builds(root: Path, rounds: int) -> None:
    print("| 1,000 points of | `validate`, s | Second `cache build`, s | Ratio |\n|---|--:|--:|--:|")
    for source in (MLP, SMALL):
        folder = root / source.stem
        path = str(filled(folder, source, 1000))
        commands = (["validate", path], ["cache", "build", path, "--cache-dir", str(folder), "--target", "h100"])
        samples = [[run(["-m", "cudnn_compile", *command])[0] for command in commands] for _ in range(rounds)]
        validate, build = map(min, zip(*samples, strict=True))
        print(f"| `{source.stem}` | {validate:.2f} | {build:.2f} | {build / validate:.2f} |")


def lookup_ms(cache: cudnn_compile.PlanCache, **options: object) -> float:
    start = time.process_time()
    with suppress(cudnn_compile.CacheMissError):
        cache.get(MLP, target="h100", **options)
    return 1e3 * (time.process_time() - start)


def time_lookups(root: Path) -> None:
    """Median CPU times. The caches take turns, so that other load falls on both alike."""
    caches = {count: cudnn_compile.PlanCache(root / str(count)) for count in (100, 10_000)}
    for count, cache in caches.items():
        filled(cache.folder, MLP, count)
    time.sleep(SETTLED_SECONDS)
    samples = {count: [] for count in caches}
    for tokens in range(2, 200, 2):
        for count, cache in caches.items():
            asked = ({"T": tokens}, {"T": tokens + 1, "round_up": "T"}, {"T": tokens + 1})
            samples[count].append([lookup_ms(cache, **options) for options in asked])
    print("\n| Entries | Hit, ms | Rounded up, ms | Miss, ms |\n|--:|--:|--:|--:|")
    for count, rows in samples.items():
        print(
            f"| {count:,} | " + " | ".join(f"{statistics.median(each):.1f}" for each in zip(*rows, strict=True)) + " |"
        )


def time_models(root: Path, rounds: int) -> None:
    """The least CPU times, in a new process with its imports, and of later calls in that process."""
    print("\n| Model | Call | New process, ms | Later, ms |\n|---|---|--:|--:|")
    ranged = root / "llama_with_ranges.yaml"
    ranged.write_text("ranges: {T: [1, 2048]}\n" + (MODELS / "llama.yaml").read_text())
    # Without a GPU, a step that waits for cuDNN would make the plan a miss.
    models = dict.fromkeys(sorted(MODELS.glob("*.yaml")), ()) | {ranged: ("cudnn",)}
    for model, excluded in models.items():
        options = {"target": "h100", "exclude_engines": excluded}
        folder, bare = root / model.stem, root / f"{model.stem}-bare"
        cudnn_compile.compile(model, cache=folder, **options)
        shutil.copytree(folder, bare, ignore=shutil.ignore_patterns(RECORDS))
        (plan,) = Store(folder).paths(PLANS)
        calls = {
            "`load`": f"load({str(plan)!r})",
            "`get`": f"PlanCache({str(folder)!r}).get({str(model)!r}, **{options})",
            "`get` with no record": f"PlanCache({str(bare)!r}).get({str(model)!r}, **{options})",
        }
        for name, call in calls.items():
            command = [sys.executable, "-c", _TIMED_CALLS.format(call=call)]
            samples = [map(float, subprocess.check_output(command).split()) for _ in range(rounds)]
            first, later = map(min, zip(*samples, strict=True))
            print(f"| `{model.stem}` | {name} | {1e3 * first:.0f} | {1e3 * later:.1f} |")


def serve(graph: Path, folder: Path, device: str = "cuda") -> dict[str, object]:
    """Fetches and checks each plan, in a process in which NVRTC is refused and no worker can be started."""
    from benchmarks.check import check_plan
    from cudnn_compile.cuda import nvrtc

    def refuse(*_: object) -> None:
        raise AssertionError("something was compiled")

    nvrtc._library = refuse
    sys.modules["cudnn_compile.workers.pool"] = None  # importing it, as the tuner does, now fails
    file, cache = spec.GraphFile(graph), cudnn_compile.PlanCache(folder)
    times, faults, kinds = [], {}, []
    for point in file.points():
        try:
            start = time.perf_counter()
            with cache.get(graph, **point) as plan:
                plan.on_gpu(0)
                times.append(1e3 * (time.perf_counter() - start))
                kinds += [step.kind for step in plan.content.steps]
                if wrong := check_plan(plan, file.resolve(point), device):
                    faults[str(point)] = wrong
        except Exception as error:
            faults[str(point)] = repr(error)
    return {
        "faults": faults,
        "fetch_and_load_ms": [round(each, 1) for each in times],
        "steps": Counter(kinds),
        "tuner_modules": [name for name, module in sys.modules.items() if module and ".tune." in name],
    }


def torch_compile_seconds(graph: Path, device: str = "cuda") -> list[float]:
    """In the mode that the speed figures use. Only the first shape pays for the compiler's start."""
    import torch

    from benchmarks import pytorch
    from benchmarks.buffers import random_buffers

    times = []
    for tokens in SAMPLE:
        resolved = spec.load(graph, {"T": tokens})
        buffers = random_buffers(resolved, device)
        inputs = {tensor.name: buffers[tensor.name] for tensor in resolved.having("input")}
        start = time.perf_counter()
        compiled = torch.compile(
            pytorch.as_function(resolved, device), mode="max-autotune-no-cudagraphs", dynamic=False
        )
        compiled(inputs)["y"].cpu()
        times.append(time.perf_counter() - start)
    return times


def in_a_new_process(root: Path, name: str, *arguments: object) -> object:
    """Calls a function of this module with every compiler's cache empty. Its result is the last line of output."""
    call = f"from benchmarks.cache import *; print(json.dumps({name}(*map(Path, sys.argv[1:]))))"
    done = subprocess.run(
        [sys.executable, "-c", call, *map(str, arguments)], env=cold_environment(root), capture_output=True, text=True
    )
    if done.returncode:
        print(f"{name} failed:\n{done.stderr[-3000:]}")
        return None
    return json.loads(done.stdout.splitlines()[-1])


def time_on_gpu(root: Path, graph: Path) -> bool:
    """Returns whether every part worked."""
    folder = root / "plans"
    count = len(list(spec.GraphFile(graph).points()))
    start = time.perf_counter()
    command = [sys.executable, "-m", "cudnn_compile", "cache", "build", graph, "--cache-dir", folder]
    status = subprocess.run(command, env=cold_environment(root)).returncode
    ours = time.perf_counter() - start
    print(f"cache build: {ours:.1f} s for {count} shapes, exit status {status}", flush=True)
    served = in_a_new_process(root, "serve", graph, folder)
    print(f"A new process, without NVRTC or the tuner: {json.dumps(served)}", flush=True)
    if times := in_a_new_process(root, "torch_compile_seconds", graph):
        theirs = times[0] + (count - 1) * times[1]
        print(
            f"torch.compile: {times[0]:.1f} s for T={SAMPLE[0]}, then {times[1]:.1f} s for T={SAMPLE[1]}; "
            f"at that rate {theirs:.0f} s for {count} shapes, {theirs / ours:.1f} times as long"
        )
    return bool(not status and served and not served["faults"] and times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="build, serve and check the Llama MLP's sweep")
    parser.add_argument("--graph", type=Path, default=MLP, help="with --gpu: another sweep over T, with an output y")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.gpu:
            sys.exit(not time_on_gpu(Path(name), options.graph))
        time_second_builds(Path(name), options.rounds)
        time_lookups(Path(name))
        time_models(Path(name), options.rounds)


if __name__ == "__main__":
    main()
