"""python -m benchmarks.stacks: how compiling scales with a graph's depth, with every cache off."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import click

import cudnn_compile
from benchmarks import tables
from benchmarks.cold import cold_environment
from benchmarks.documents import Document, pointwise
from benchmarks.layers.builders import gated_mlp_parts
from benchmarks.plans import compile_command


def mlp_stack(blocks: int, tokens: int = 256, hidden: int = 1024, inner: int = 2816) -> Document:
    """Llama MLP blocks in a row, each with weights of its own."""
    tensors: Document = {"x0": {"dim": [tokens, hidden]}, "eps": {"value": 1e-5}}
    nodes = []
    for block in range(blocks):
        x, scale, normed, down = f"x{block}", f"scale{block}", f"normed{block}", f"down{block}"
        weights, mlp = gated_mlp_parts(normed, down, hidden, inner, "SWISH_FWD")
        tensors |= {scale: {"dim": [1, hidden]}, **weights}
        operands = {"X": x, "SCALE": scale, "EPSILON": "eps"}
        norm = {"tag": "RMS_NORM", "forward_phase": "INFERENCE", "inputs": operands, "outputs": {"Y": normed}}
        nodes += [norm, *mlp, pointwise("ADD", down, x, result=f"x{block + 1}")]
    return {"io_data_type": "BFLOAT16", "tensors": tensors, "nodes": nodes, "outputs": [f"x{blocks}"]}


def _compile(path: Path, options: tuple[str, ...]) -> tuple[float, float]:
    """The command's seconds, and the peak megabytes of its largest process."""
    command, environment = compile_command([path], path.parent, options), cold_environment(path.parent)
    start = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(f"compiling {path.name} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("options", nargs=-1, type=click.UNPROCESSED)
def main(options: tuple[str, ...]) -> None:
    """Compiles stacks of 1, 32 and 320 MLP blocks. OPTIONS go to `cudnn-compile compile`."""
    click.echo(tables.heading(["Blocks", "Compile", "Largest process", "Workspace"]))
    with tempfile.TemporaryDirectory() as scratch:
        for blocks in (1, 32, 320):
            path = Path(scratch, f"stack{blocks}.json")
            path.write_text(json.dumps(mlp_stack(blocks)))
            seconds, megabytes = _compile(path, options)
            workspace = cudnn_compile.load(path.with_suffix(".plan"), cache=False).workspace_bytes
            click.echo(tables.line(str(blocks), f"{seconds:.1f} s", f"{megabytes:.0f} MB", f"{workspace / 1e6:.2f} MB"))


if __name__ == "__main__":
    main()
