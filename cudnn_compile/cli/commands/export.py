"""`cudnn-compile export`."""

import shlex
from pathlib import Path

import click

from cudnn_compile.cli import plans
from cudnn_compile.cli.options import format_option, single_option
from cudnn_compile.diagnostics import PlanError
from cudnn_compile.export import frontend
from cudnn_compile.files import write_atomically
from cudnn_compile.plan import plan_file

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("plan", type=_FILE)
@format_option("frontend")
@single_option("-o", "--output", metavar="FILE", required=True, type=_FILE, help="The blob to write.")
def command(plan: Path, output_format: str, output: Path) -> None:
    """Write a one-step cuDNN plan as a blob for cudnn-frontend's Graph::deserialize, and print its tensors' uids.

    `compile --whole-graph` makes such plans. Needs no GPU.
    """
    frontend.check_destination(output, plan)
    content, quoted = plan_file.read(plan), shlex.quote(str(plan))
    if reason := frontend.obstacle(content):
        raise PlanError(
            f"{plan} cannot be exported: {reason}; for a plan that can be, if cuDNN has an engine for the whole graph, "
            f"run on the GPU: cudnn-compile compile {quoted} --whole-graph -o DIR"
        )
    blob, tensors = frontend.to_frontend(content)
    write_atomically(output, blob)
    if not content.verified:
        click.echo(f"warning: no GPU has checked this plan's results; run: cudnn-compile verify {quoted}", err=True)
    lines = [
        f"Wrote {output} for {content.device} with cuDNN {content.cudnn_version}",
        f"  workspace: {content.workspace.size} bytes",
        *(f"  uid {uid}: {plans.tensor_line(tensor)}" for uid, tensor in sorted(tensors.items())),
    ]
    click.echo("\n".join(lines))
