"""python -m benchmarks.run: times plans beside their peers, and checks them against PyTorch in float64."""

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import click

from benchmarks import report
from benchmarks.documents import suite_files
from benchmarks.plans import compile_missing, plan_names
from benchmarks.workers import Job, Row, run_jobs, sharing_environment
from cudnn_compile import spec
from cudnn_compile.files import write_atomically

_CUDNN_FOLDER = "cudnn_alone"


def measure(job: Job, *callbacks: Callable[..., None]) -> Row:
    from benchmarks.measure import measure  # only the workers import PyTorch

    return measure(job, *callbacks)


def parse_peers(context: click.Context, parameter: click.Parameter, text: str) -> tuple[str, ...]:
    return tuple(click.Choice(report.PEERS).convert(name, parameter, context) for name in text.split(",") if name)


@click.command(context_settings={"show_default": True})
@click.argument("graphs", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--peers", default=",".join(report.PEERS), callback=parse_peers, help="The peers to time.")
@click.option("--cudnn-alone/--no-cudnn-alone", default=True, help="Also time a plan compiled with `--engine cudnn`.")
@click.option(
    "--plans",
    type=click.Path(file_okay=False, path_type=Path),
    help=f"Keep NAME.plan and {_CUDNN_FOLDER}/NAME.plan in this folder. Those that it holds are not compiled again.",
)
@click.option("--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Write every figure here.")
@click.option("--jobs", default=20, type=click.IntRange(1), help="Graphs prepared at once; each takes a few GB.")
@click.option("--timeout", default=300.0, help="Seconds that one entrant may take on one graph.")
def main(
    graphs: tuple[Path, ...],
    peers: tuple[str, ...],
    cudnn_alone: bool,
    plans: Path | None,
    json_path: Path | None,
    jobs: int,
    timeout: float,
) -> None:
    """Times GRAPHS (files or folders; by default the suite) on this machine's GPU.

    Each row goes to standard error as it is measured, and the tables to standard output at the end. Exits with status
    1 if one of our plans is missing, fails or is not right.
    """
    names = plan_names(spec.find_graphs(graphs) if graphs else suite_files())
    together = min(jobs, len(names))
    rows = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        folders = {"ours": plans or scratch}
        compile_missing(names, folders["ours"])  # tuning needs the whole machine, so no peer starts before it ends
        if cudnn_alone:
            folders["cudnn_alone"] = folders["ours"] / _CUDNN_FOLDER
            compile_missing(names, folders["cudnn_alone"], ["--engine", "cudnn"])

        work = []
        for path, name in names.items():
            files = {entrant: folder / f"{name}.plan" for entrant, folder in folders.items()}
            work.append(Job(path, (*files, *peers), files, scratch, timeout, sharing_environment(together)))
        for path, row in zip(names, run_jobs(measure, work, together), strict=True):
            rows.append({**row, "folder": str(path.parent)})
            click.echo(report.speed_line(row), err=True)
            if json_path:
                write_atomically(json_path, json.dumps({"graphs": rows}, indent=1).encode())
    click.echo(report.report(rows))
    all_right = all(report.figure(row, "ours", "faults") == {} for row in rows)
    sys.exit(0 if all_right else 1)


if __name__ == "__main__":
    main()
