"""`cudnn-compile export`."""

import shlex
from pathlib import Path

import click

from cudnn_compile.cli import plans
from cudnn_compile.cli.options import format_option, single_option
from cudnn_compile.diagnostics import PlanError, UsageError
from cudnn_compile.export import frontend
from cudnn_compile.export.c import sources
from cudnn_compile.files import write_atomically
from cudnn_compile.plan import plan_file
from cudnn_compile.plan.plan_file import PlanFile


def _write_blob(plan: Path, output: Path) -> tuple[PlanFile, list[str]]:
    frontend.check_destination(output, plan)
    content, quoted = plan_file.read(plan), shlex.quote(str(plan))
    content.refuse_if_obsolete()
    if reason := frontend.obstacle(content):
        remedy = f"run on the GPU: cudnn-compile compile {quoted} --whole-graph -o DIR"
        if content.ranges:
            remedy = "take one size with `cudnn-compile infer GRAPH --fixed`, and compile that with --whole-graph"
        raise PlanError(
            f"{plan} cannot be exported for cudnn-frontend: {reason}; --format c takes any plan. For one that the "
            f"frontend runs, if cuDNN has an engine for the whole graph, {remedy}"
        )
    blob, tensors = frontend.to_frontend(content)
    write_atomically(output, blob)
    return content, [
        f"Wrote {output} for {content.device} with cuDNN {content.cudnn_version}",
        f"  workspace: {content.workspace.size} bytes",
        *(f"  uid {uid}: {plans.tensor_line(tensor)}" for uid, tensor in sorted(tensors.items())),
    ]


def _write_source(plan: Path, folder: Path, name: str | None) -> tuple[PlanFile, list[str]]:
    prefix = sources.prefix_for(name, plan)
    sources.check_destination(folder, prefix, [plan])
    content = plan_file.read(plan)
    tables = sources.write(content, folder, prefix)
    if unfinished := sum(not step.finished for step in content.steps):
        click.echo(
            f"warning: {unfinished} of the plan's steps were meant for cuDNN, and have a generated kernel that may be "
            "slower; compile the plan on its GPU to choose",
            err=True,
        )
    header, source, code = sources.paths_in(folder, prefix)
    slots, ranges = tables.slots, content.ranges.ranges if content.ranges else ()
    return content, [
        f"Wrote {header}, {source.name} and {code.name}: {plans.state(content)}",
        f"  inputs and outputs: {len(slots.given)}, weights: {len(slots.weights)}, host scalars: {len(tables.scalars)}",
        *(f"  range: {each.name} = {each.low} to {each.high}" for each in ranges),
        f"  workspace: {slots.workspace_bytes} bytes",
        f"  link with: {' '.join(sources.libraries(content))}",
    ]


@click.command()
@click.argument("plan", type=click.Path(dir_okay=False, path_type=Path))
@format_option("frontend", "c")
@single_option(
    "-o",
    "--output",
    metavar="PATH",
    required=True,
    type=click.Path(path_type=Path),
    help="The blob to write, or the folder for the C files.",
)
@single_option("--name", metavar="NAME", help="Start C files and identifiers with NAME_plan. By default, PLAN's name.")
def command(plan: Path, output_format: str, output: Path, name: str | None) -> None:
    """Write a plan for a program that has no Python. Needs no GPU.

    `--format c` writes any plan as a header and C source. `--format frontend` writes a one-step cuDNN plan, as
    `compile --whole-graph` makes, as a blob for cudnn-frontend's Graph::deserialize, and prints its tensors' uids.
    """
    if name is not None and output_format != "c":
        raise UsageError("--name is for --format c")
    content, lines = _write_source(plan, output, name) if output_format == "c" else _write_blob(plan, output)
    if not content.verified:
        remedy = f"cudnn-compile verify {shlex.quote(str(plan))}"
        click.echo(f"warning: no GPU has checked this plan's results; run: {remedy}", err=True)
    click.echo("\n".join(lines))
