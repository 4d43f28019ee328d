"""python -m benchmarks.export: times plans through their C export and through the Python runtime.

Both run on the same tensors and weights. Python's calls skip its checks of arrays, so this is the least that it takes.
"""

import statistics
import tempfile
import time
from ctypes import byref, c_void_p
from functools import partial
from math import prod, sqrt
from pathlib import Path

import click
import numpy as np
import safetensors.numpy

import cudnn_compile
from benchmarks.export import CArray, Created, Export, driver_library
from benchmarks.tables import heading, line
from cudnn_compile.cuda import driver
from cudnn_compile.pipeline.running import download, uploaded
from cudnn_compile.reference import to_storage

_MODELS = Path(__file__).parents[2] / "graphs/models"
WORKLOADS = {
    "decode": (_MODELS / "llama.yaml", {"T": 1}),
    "prefill": (_MODELS / "llama.yaml", {"T": 512}),
    "resnet50_b1": (_MODELS / "resnet50.yaml", {"N": 1}),
    "resnet50_b32": (_MODELS / "resnet50.yaml", {"N": 32}),
}
_COLUMNS = ("Workload", "Launches", "C, µs", "Python, µs", "C's host, µs", "Python's host, µs", "Same bits", "Build, s")
_WARM_UP_CALLS = 8  # by then both runtimes have made their CUDA graphs
_QUEUED_CALLS = 3  # few enough that the host never waits for room in the launch queue


def _random_values(tensor, params, rng):
    """Values that keep each layer's results near 1. The decoder's cache is half full."""
    if not tensor.dtype.is_float:
        counts = {"start": params.get("CACHE", 0) // 2, "count": params.get("T", 1)}
        return to_storage(np.full(tensor.dim, counts.get(tensor.name, 1)), tensor.dtype)
    if len(tensor.dim) == 1:
        return to_storage(rng.uniform(0.2, 0.6, tensor.dim), tensor.dtype)
    spread = 1 / sqrt(prod(tensor.dim[1:])) if tensor.weight else 1
    return to_storage(spread * rng.standard_normal(tensor.dim, np.float32), tensor.dtype)


def _median_times(runs, stream, rounds, calls):
    """For each, the microseconds of a call among many in a row, and those of the host. They take turns."""
    total, host = [[] for _ in runs], [[] for _ in runs]
    for _ in range(rounds):
        for run, own_total, own_host in zip(runs, total, host, strict=True):
            own_total.append(stream.time(partial(run, calls)) / calls)
            start = time.perf_counter()
            run(_QUEUED_CALLS)
            own_host.append(1e6 * (time.perf_counter() - start) / _QUEUED_CALLS)
            stream.time(lambda: None)  # waits for them
    return [*map(statistics.median, total), *map(statistics.median, host)]


def compare(plan, folder, libraries, rounds=15, calls=20, warm_up_calls=_WARM_UP_CALLS):
    """The cells of a row of the table, for a plan with no host scalars. One with ranges runs at its `params`."""
    fixed, rng = plan.content.at(), np.random.default_rng(0)
    values = {t.name: _random_values(t, fixed.params, rng) for t in fixed.tensors if t.role == "input"}
    weights = {tensor.name: values[tensor.name] for tensor in fixed.tensors if tensor.weight}
    safetensors.numpy.save_file(weights, folder / "weights.safetensors")
    start = time.perf_counter()
    export = Export(plan.content, folder, libraries, ["-O2", Path(__file__).with_name("timing.c")])
    build_s = time.perf_counter() - start

    model = plan.with_weights(folder / "weights.safetensors")
    with model, Created(export) as created, uploaded(model, values, 0) as views:
        created.set_weights([CArray.on_host(name, array) for name, array in weights.items()])
        resident, context = model.on_gpu(0), driver.context(0)
        stream, workspace = driver.Stream(context), driver.Memory(context, model.workspace_bytes)
        outputs = [tensor for tensor in fixed.tensors if tensor.role == "output"]
        given = {name: views[model.tensors[name].alias or name].address for name in views}
        arguments = export.arguments(given, fixed.params, workspace.address)
        addresses, sizes = [given[name] for name in resident.names], resident.sizes_of(fixed.params)

        def in_c(count):
            export.check(export.function("repeat")(created.handle, byref(arguments), c_void_p(stream.handle), count))

        def in_python(count):
            for _ in range(count):
                resident.run(addresses, workspace.address, stream.handle, {}, sizes)

        def results(run):
            for tensor in (tensor for tensor in outputs if not tensor.alias):
                driver.set_bytes(given[tensor.name], 0xFF, tensor.nbytes, stream.handle)
            stream.time(partial(run, warm_up_calls))
            return [download(given[tensor.name], tensor).tobytes() for tensor in outputs]

        context.synchronize()
        is_same = results(in_c) == results(in_python)
        times = _median_times([in_c, in_python], stream, rounds, calls)
    launches = len(fixed.executable.calls.launches)
    return [str(launches), *times, "yes" if is_same else "no", build_s]


@click.command()
@click.argument("workloads", nargs=-1, type=click.Choice(list(WORKLOADS)))
def main(workloads):
    print(heading(_COLUMNS))
    for name in workloads or WORKLOADS:
        path, params = WORKLOADS[name]
        with cudnn_compile.compile(path, params=params) as plan, tempfile.TemporaryDirectory() as folder:
            print(line(name, *compare(plan, Path(folder), [driver_library()])), flush=True)


if __name__ == "__main__":
    main()
