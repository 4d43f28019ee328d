"""python -m benchmarks.other_sizes FOLDER: writes the second suite as graph files."""

from pathlib import Path

import click

from benchmarks.documents import write_graphs
from benchmarks.other_sizes import documents


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    """Writes the suite's workloads at other sizes to FOLDER, for `cudnn-compile compile` and `benchmarks.run`."""
    write_graphs(documents(), folder)


main()
