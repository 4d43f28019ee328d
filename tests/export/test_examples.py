"""The C++ programs in examples/cpp, built from an export alone, and the benchmark."""

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")

from cudnn_compile import Plan, spec
from tests import models
from tests.export.building import driver_path
from tests.export.programs import assert_run_example_matches, assert_server_matches, build_example, run_program
from tests.plans import build
from tests.weights import conv_norm_relu, save_shards

pytestmark = pytest.mark.usefixtures("compilers")


@pytest.fixture(scope="module")
def decoder(pools):
    whole = spec.load(models.LLAMA, models.SMALL_LLAMA | {"TIED": 0, "LAYERS": 1})
    return whole, build(whole, pools)


def test_the_server_answers_each_prompt_as_the_python_runtime_does(decoder, tmp_path):
    whole, content = decoder
    weights = {name: values.astype(np.float32) for name, values in models.random_weights(whole).items()}
    checkpoint, program = save_shards(tmp_path / "checkpoint", weights), build_example("generate", content, tmp_path)
    assert_server_matches(program, content, whole, checkpoint, [[3, 1, 4], [2, 7]], 3)
    done = run_program(program, checkpoint, given=b"40\n2 seven\n\n")
    assert done.returncode == 0 and done.stdout.count(b"error: a prompt is") == 3
    shard = next(checkpoint.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    done = run_program(program, checkpoint)
    assert done.returncode == 1 and b"it is truncated" in done.stderr


def test_the_benchmark_finds_the_same_bits(decoder, tmp_path):
    from benchmarks.export.__main__ import compare

    with Plan(decoder[1]) as plan:
        launches, *times, is_same, _ = compare(plan, tmp_path, [driver_path()], rounds=1, calls=1, warm_up_calls=2)
    assert int(launches) > 5 and is_same == "yes" and len(times) == 4 and all(each > 0 for each in times)


def test_any_export_runs_from_files(pools, tmp_path):
    assert_run_example_matches(build(whole := conv_norm_relu(channels=8, size=4), pools), whole, tmp_path)
