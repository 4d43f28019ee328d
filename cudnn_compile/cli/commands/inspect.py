"""`cudnn-compile inspect`."""

import json
from pathlib import Path

import click

from cudnn_compile.cli import plans
from cudnn_compile.cli.drawing.diagrams import DIAGRAMS
from cudnn_compile.cli.drawing.page import page
from cudnn_compile.cli.drawing.picture import folded, picture
from cudnn_compile.cli.options import format_option
from cudnn_compile.cli.sizes import at_sizes, check_sizes, sizes_option
from cudnn_compile.diagnostics import UsageError
from cudnn_compile.plan import plan_file


def _drawing(plan: plan_file.PlanFile, output_format: str, fold: bool) -> str:
    from cudnn_compile import spec  # slow to import, and only a drawing needs the graph

    graph = spec.load(plan.graph)
    drawn = picture(graph if plan.ranges else graph.at(plan.params), plan.at().steps)
    drawn = folded(drawn) if fold else drawn
    return page(plan, drawn, fold=fold) if output_format == "html" else DIAGRAMS[output_format](drawn)


def _profile(plan: plan_file.PlanFile, output_format: str) -> str:
    from cudnn_compile.cli.profiles import Profile  # it too reads the graph

    plan = plan.at()
    if plans.total_us(plan) is None:
        raise UsageError("--profile needs a tuned plan's times; `cudnn-compile bench` times any plan on a GPU")
    profile = Profile(plan)
    if output_format == "json":
        return json.dumps(profile.to_json(), indent=2)
    band = f", for {plans.band_text(plan.band)}" if plan.band else ""
    return "\n".join([f"{plan.name}: {plans.summary(plan)}{band}", *profile.lines()])


@click.command()
@click.argument("plan", type=click.Path(dir_okay=False, path_type=Path))
@format_option("text", "json", "html", *DIAGRAMS)
@click.option("--all", "everything", is_flag=True, help="List every candidate that lost.")
@click.option("--no-fold", is_flag=True, help="Show every copy of a repeated block.")
@click.option("--profile", is_flag=True, help="Show where the time went in tuning, by kind of step and by block.")
@sizes_option
def command(
    plan: Path, sizes: dict[str, int], output_format: str, everything: bool, no_fold: bool, profile: bool
) -> None:
    """Describe a plan: its tensors, its steps, their times and what they beat. Needs no GPU.

    html is one self-contained page, with the graph drawn and coloured by step; mermaid and dot are the drawing alone.
    Of a plan with ranges, drawings and --profile show the band that it is tuned most for, or the one that --set picks.
    """
    if everything and output_format in DIAGRAMS:
        raise UsageError(f"--all lists candidates, which --format {output_format} does not show")
    if profile and (everything or no_fold or output_format not in ("text", "json")):
        raise UsageError("--profile is text or JSON, and takes neither --all nor --no-fold")
    content = plan_file.read(plan)
    check_sizes([content], sizes)
    content = at_sizes(content, sizes)
    if profile:
        click.echo(_profile(content, output_format))
    elif output_format == "text":
        click.echo(plans.to_text(content, everything=everything, fold=not no_fold))
    elif output_format == "json":
        click.echo(json.dumps(plans.to_json(content), indent=2))
    else:
        drawing = _drawing(content, output_format, fold=not no_fold)
        click.echo(drawing.encode(), nl=False)  # UTF-8, whatever the terminal's encoding
