"""python -m benchmarks.models: times whole models through our backend, beside eager PyTorch and Inductor."""

import json
import sys
import tempfile
from pathlib import Path

import click

from benchmarks.models import table
from benchmarks.models.measure import measure
from benchmarks.models.others import OTHERS
from benchmarks.models.workloads import WORKLOADS
from benchmarks.workers import Job, run_jobs, sharing_environment
from cudnn_compile.files import write_atomically


@click.command(context_settings={"show_default": True})
@click.argument("workloads", nargs=-1, type=click.Choice([*WORKLOADS, *OTHERS]))
@click.option("--others", is_flag=True, help="Time the models that nothing was tuned to, after any that are named.")
@click.option(
    "--inductor",
    "modes",
    multiple=True,
    type=click.Choice(table.COMPILED),
    default=table.COMPILED,
    help="Its modes to time.",
)
@click.option("--no-inductor", is_flag=True, help="Time only eager PyTorch and ours.")
@click.option(
    "--cache",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep every entrant's compiled work here. By default each starts cold.",
)
@click.option(
    "--plans", type=click.Path(file_okay=False, exists=True, path_type=Path), help="Save our plans in this folder."
)
@click.option("--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Write every figure here.")
@click.option(
    "--jobs",
    default=1,
    type=click.IntRange(1),
    help="Workloads prepared at once. Past 1, they slow each other's first calls.",
)
@click.option("--timeout", default=900.0, help="Seconds that one entrant may take on one workload.")
def main(
    workloads: tuple[str, ...],
    others: bool,
    modes: tuple[str, ...],
    no_inductor: bool,
    cache: Path | None,
    plans: Path | None,
    json_path: Path | None,
    jobs: int,
    timeout: float,
) -> None:
    """Times WORKLOADS (by default, the suite) on this machine's GPU. Exits with status 1 unless ours are right."""
    names = dict.fromkeys([*workloads, *(OTHERS if others else ())]) or WORKLOADS
    entrants, rows = ("eager", *(() if no_inductor else modes), "ours"), []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        scratch, work = Path(folder), []
        for name in names:
            caches = (cache or scratch / name).resolve()
            environment = sharing_environment(jobs) | {
                "CUDNN_COMPILE_CACHE_DIR": str(caches / "ours"),
                "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
            }
            work.append(Job(Path(name), entrants, {"ours": plans} if plans else {}, scratch, timeout, environment))
        for row in run_jobs(measure, work, jobs):
            rows.append(row)
            click.echo(table.line(row), err=True)
            if json_path:
                write_atomically(json_path, json.dumps({"workloads": rows}, indent=1).encode())
    click.echo(table.table(rows))
    sys.exit(0 if all(map(table.is_right, rows)) else 1)


if __name__ == "__main__":
    main()
