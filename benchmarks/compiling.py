"""python -m benchmarks.compiling: the wall-clock time that we and a peer take to compile the same graphs.

Both start in new processes with empty caches, have the whole machine, and stop once every graph is tuned and has run.
"""

import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import click

from benchmarks import report, tables
from benchmarks.cold import cold_environment
from benchmarks.documents import suite_files
from benchmarks.plans import compile_command
from benchmarks.run import parse_peers
from benchmarks.workers import Job, Row, Starting, process_context, run_jobs, sharing_environment
from cudnn_compile import spec

_PEER_NAMES = {"compiled": "`torch.compile`", "frontend": "cudnn-frontend", "eager": "Eager PyTorch"}
_TIMEOUT_S = 300


def prepare(job: Job, starting: Starting, wait_for_quiet: Callable[[], None]) -> Row:
    from benchmarks.measure import prepare_only  # only the workers import PyTorch

    return prepare_only(job, starting)


def peer_seconds(peer: str, graphs: Sequence[Path], scratch: Path) -> tuple[float, list[Path]]:
    """The time for all of `graphs` at once, in a process each, and those that the peer could compile."""
    environment = cold_environment(scratch) | sharing_environment(len(graphs))  # one cache, as our one command has
    jobs = [Job(path, (peer,), {}, scratch, _TIMEOUT_S, environment) for path in graphs]
    start = time.monotonic()
    finished = {}
    for path, row in zip(graphs, run_jobs(prepare, jobs, len(jobs)), strict=True):
        if problem := next(report.problems(row), None):
            click.echo(f"Left out on both sides: {problem}", err=True)
        else:
            finished[path] = row["finished"]
    return max(finished.values(), default=start) - start, list(finished)


def our_seconds(graphs: Sequence[Path], scratch: Path) -> float:
    """The time for all of `graphs` in one command."""
    command, environment = compile_command(graphs, scratch / "plans"), cold_environment(scratch)
    start = time.monotonic()
    if subprocess.run(command, env=environment, stdout=subprocess.DEVNULL).returncode:
        raise click.ClickException("a graph did not compile, so the times cannot be compared")
    return time.monotonic() - start


def _row(peer: str, manner: str, batches: Sequence[Sequence[Path]], scratch: Path) -> str:
    """Both sides' times, summed over batches of graphs that are compiled one after another."""
    theirs, ours, count = 0.0, 0.0, 0
    for batch in batches:
        seconds, compiled = peer_seconds(peer, batch, scratch)
        click.echo(f"{peer}: {seconds:.1f} s for {', '.join(path.stem for path in compiled)}", err=True)
        if compiled:
            theirs += seconds
            ours += our_seconds(compiled, scratch)
            count += len(compiled)
    times = (theirs, ours, theirs / ours) if count else (None, None, None)
    return tables.line(_PEER_NAMES[peer], f"{count}, {manner}", *times)


def _import_pytorch() -> None:
    """Starts the process that the workers are forked from. Its import of PyTorch is not charged to the peers."""
    process = process_context().Process()
    process.start()
    process.join()


@click.command(context_settings={"show_default": True})
@click.argument("graphs", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--peers", default="compiled,frontend", callback=parse_peers, help="The peers to compare with.")
@click.option("--one-by-one", is_flag=True, help="Also compile the graphs one after another, which takes minutes.")
def main(graphs: tuple[Path, ...], peers: tuple[str, ...], one_by_one: bool) -> None:
    """Compiles GRAPHS (files or folders; by default the suite) on this machine's GPU."""
    paths = spec.find_graphs(graphs) if graphs else suite_files()
    _import_pytorch()
    click.echo(tables.heading(["Peer", "Graphs", "Peer, s", "Ours, s", "Peer / ours"], words=["Graphs"]))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for peer in peers:
            click.echo(_row(peer, "all at once", [paths], Path(scratch)))
            if one_by_one:
                click.echo(_row(peer, "one by one", [[path] for path in paths], Path(scratch)))


if __name__ == "__main__":
    main()
