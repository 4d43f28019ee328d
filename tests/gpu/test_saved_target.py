"""`doctor --save-target` with the real driver and cuDNN."""

import os
import subprocess
import sys
from pathlib import Path

import cudnn_compile
from cudnn_compile.cuda import cudnn
from cudnn_compile.devices import load_target
from cudnn_compile.plan import plan_file
from tests.cache.samples import cli

ROOT = Path(__file__).parents[2]


def test_a_saved_target_builds_cudnn_plans_that_run_on_its_gpu(gpu, tmp_path):
    target = tmp_path / "gpu.json"
    cli("doctor", "--save-target", target)
    assert load_target(str(target)) == gpu.device
    own = cudnn.device_properties(0)
    assert (own["deviceName"], own["deviceVer"]) == (gpu.device.name, 10 * gpu.device.capability)

    command = ["compile", "graphs/wgrad_3x3.yaml", "--engine", "cudnn", "--target", target, "-o", tmp_path]
    no_gpu = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-m", "cudnn_compile", *command], cwd=ROOT, env=no_gpu, check=True)
    built = plan_file.read(tmp_path / "wgrad_3x3.plan")
    assert built.needs_cudnn and built.device == gpu.device.model
    with cudnn_compile.load(tmp_path / "wgrad_3x3.plan", cache=False) as plan:
        assert plan.content.verified and plan.content.needs_cudnn
