"""python -m benchmarks.layers FOLDER: writes the single layers as graph files."""

from pathlib import Path

import click

from benchmarks.documents import write_graphs
from benchmarks.layers import documents


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    """Writes single layers of real models to FOLDER, for `cudnn-compile compile` and `benchmarks.compare`."""
    write_graphs(documents(), folder)


main()
