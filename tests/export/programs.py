"""Building the programs in examples/cpp, and comparing their results with the Python runtime's."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import safetensors.numpy

from benchmarks.export import compile_with
from cudnn_compile import Plan, reference, sizes
from cudnn_compile.cuda import cudnn
from cudnn_compile.export.c import sources
from tests import emulator, models
from tests.emulator import c_library
from tests.export.building import Memory, assert_same_bits, driver_path
from tests.random_graphs import random_inputs
from tests.weights import save

_ROOT = Path(__file__).parents[2]


def greedy_tokens(model, whole, prompt, count):
    """What examples/cpp/generate.cpp should answer, from the same calls to the decoder in Python."""
    longest, caches, tokens = sizes.most(whole.tensors["ids"].dim[1]), models.empty_caches(whole), []
    waiting, start = [prompt[first : first + longest] for first in range(0, len(prompt), longest)], 0
    while len(tokens) < count:
        chunk = waiting.pop(0)
        ids = chunk if "T" in model.ranges else chunk + [0] * (longest - len(chunk))
        memory = Memory(model, caches | {"ids": np.array([ids]), "start": [start], "count": [len(chunk)]}, True)
        model.execute(memory.views)
        caches, start = models.caches_after(whole, results := memory.results()), start + len(chunk)
        if not waiting:
            tokens.append(results["next_ids"].item())
            waiting.append(tokens[-1:])
    return tokens


def build_example(name, content, folder, flags=("-O0",)):
    """The command that runs a program of examples/cpp on this plan. On the emulator, Python calls its `main`."""
    sources.write(content, folder, "model_plan")
    program, as_library = folder / name, ["-shared", "-fPIC"] * emulator.is_plugged_in()
    libraries = [driver_path(), *([cudnn.library_path()] if content.needs_cudnn else [])]
    files = [_ROOT / f"examples/cpp/{name}.cpp", folder / "model_plan.c"]
    compile_with("g++", ["-std=c++17", *flags, *as_library, f"-I{folder}", *files, "-o", program], libraries)
    return [sys.executable, "-m", c_library.__name__, program] if as_library else [program]


def run_program(command, *arguments, given=b""):
    return subprocess.run([*command, *arguments], input=given, capture_output=True, cwd=_ROOT, timeout=300)


def assert_server_matches(program, content, whole, checkpoint, prompts, count):
    lines = "".join(" ".join(map(str, prompt)) + "\n" for prompt in prompts)
    done = run_program(program, checkpoint, str(count), given=lines.encode())
    assert done.returncode == 0, done.stderr
    with Plan(content).with_weights(checkpoint) as model:
        expected = [greedy_tokens(model, whole, prompt, count) for prompt in prompts]
    assert [list(map(int, line.split())) for line in done.stdout.splitlines()] == expected


def assert_run_example_matches(content, whole, folder, values=None):
    """Its weights are FLOAT in their file, as those of published checkpoints often are."""
    values, weights, inputs = values or random_inputs(whole, 0), {}, {}
    for tensor in whole.having("input"):
        stored = reference.to_storage(values[tensor.name], tensor.dtype)
        (weights if tensor.weight else inputs)[tensor.name] = stored.astype(np.float32) if tensor.weight else stored
    files = save(folder / "weights.safetensors", weights), save(folder / "inputs.safetensors", inputs)
    done = run_program(build_example("run", content, folder), *files)
    assert done.returncode == 0, done.stderr
    with Plan(content).with_weights(files[0]) as model:
        model.execute((memory := Memory(model, inputs)).views)
        assert_same_bits(safetensors.numpy.load(done.stdout), memory.results())
