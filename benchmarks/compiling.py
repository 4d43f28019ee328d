"""python -m benchmarks.compiling: times `cudnn-compile compile` as whole commands, with every cache off."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from benchmarks.run import SUITE
from cudnn_compile.plan import plan_file

# The suite's graphs that cudnn-frontend cannot run.
_BEYOND_FRONTEND = {"bias_dropout_add", "llama_mlp_decode", "llama_mlp_prefill", "matmul_dropout_norm", "rng_mask"}


def mlp_stack(blocks: int, tokens: int = 256, hidden: int = 1024, inner: int = 2816) -> dict:
    """Llama MLP blocks in a row, each with weights of its own."""
    tensors, nodes = {"x0": {"dim": [1, tokens, hidden]}, "eps": {"value": 1e-5}}, []
    for i in range(blocks):
        tensors[f"scale{i}"] = {"dim": [1, 1, hidden]}
        for name, dim in (("gate", [hidden, inner]), ("up", [hidden, inner]), ("down", [inner, hidden])):
            tensors[f"w_{name}{i}"] = {"dim": [1, *dim], "layout": "column_major"}
        norm = {"X": f"x{i}", "SCALE": f"scale{i}", "EPSILON": "eps"}
        nodes.append({"tag": "RMS_NORM", "forward_phase": "INFERENCE", "inputs": norm, "outputs": {"Y": f"h{i}"}})
        for a, name in (("h", "gate"), ("h", "up"), ("hidden", "down")):
            nodes.append(
                {"tag": "MATMUL", "inputs": {"A": f"{a}{i}", "B": f"w_{name}{i}"}, "outputs": {"C": f"{name}{i}"}}
            )
        for mode, operands, result in (
            ("SWISH_FWD", ["gate"], f"act{i}"),
            ("MUL", ["act", "up"], f"hidden{i}"),
            ("ADD", ["down", "x"], f"x{i + 1}"),
        ):
            inputs = {f"IN_{port}": f"{name}{i}" for port, name in enumerate(operands)}
            nodes.append({"tag": "POINTWISE", "mode": mode, "inputs": inputs, "outputs": {"OUT_0": result}})
    return {"io_data_type": "BFLOAT16", "tensors": tensors, "nodes": nodes, "outputs": [f"x{blocks}"]}


def cold_compile(paths: list[Path], plans: Path, options: tuple[str, ...]) -> tuple[float, float]:
    """The command's seconds, and the peak megabytes of its largest process."""
    command = [sys.executable, "-m", "cudnn_compile", "compile", *paths, "-o", plans, "--no-cache", *options]
    start = time.perf_counter()
    with subprocess.Popen(command, env={**os.environ, "CUDA_CACHE_DISABLE": "1"}, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(f"compiling {paths[0]} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--plans", type=click.Path(path_type=Path), help="Keep the suite's plans here.")
@click.argument("options", nargs=-1, type=click.UNPROCESSED)
def main(plans: Path | None, options: tuple[str, ...]) -> None:
    """Times the suite in one command and in one each, and stacks of MLP blocks. OPTIONS go to `compile`."""
    suite = sorted(SUITE.glob("*.yaml"))
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        click.echo(f"The suite in one command: {cold_compile(suite, plans or scratch, options)[0]:.1f} s")
        each = {
            path.stem: cold_compile([path], scratch, options)[0] for path in suite if path.stem not in _BEYOND_FRONTEND
        }
        click.echo(f"The frontend's {len(each)} in one command each: {sum(each.values()):.1f} s")
        click.echo("  " + ", ".join(f"{name} {seconds:.1f}" for name, seconds in each.items()))
        for blocks in (1, 32, 320):
            path = scratch / f"stack{blocks}.json"
            path.write_text(json.dumps(mlp_stack(blocks)))
            seconds, megabytes = cold_compile([path], scratch, options)
            plan = plan_file.read(path.with_suffix(".plan"))
            tuned = sum(step.engine != "plain" for step in plan.steps)
            click.echo(
                f"{blocks} MLP blocks: {seconds:.1f} s, {megabytes:.0f} MB, workspace {plan.workspace.size} bytes, "
                f"{tuned} of {len(plan.steps)} steps on tuned kernels"
            )


if __name__ == "__main__":
    main()
