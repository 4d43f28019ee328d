"""`cudnn-compile import`."""

import zlib
from collections.abc import Mapping
from pathlib import Path

import click
import numpy as np
import safetensors
import safetensors.numpy

from cudnn_compile import spec
from cudnn_compile.cli.graph_text import as_yaml
from cudnn_compile.cli.options import set_option, single_option
from cudnn_compile.diagnostics import UsageError
from cudnn_compile.files import check_output, first_bytes, replacing, write_atomically
from cudnn_compile.importing.models import import_file
from cudnn_compile.reference.conversion import Array

_HEADING = b"# Written by `cudnn-compile import`, which replaces this file unless it has been edited. Checksum: "
_METADATA = {"written_by": "cudnn-compile import"}


def _first_line(body: bytes) -> bytes:
    return _HEADING + f"{zlib.crc32(body):08x}\n".encode()


def _is_imported_graph(path: Path) -> bool:
    """Git may have changed its line endings."""
    if first_bytes(path, len(_HEADING)) != _HEADING:
        return False
    first, end, body = path.read_bytes().replace(b"\r\n", b"\n").partition(b"\n")
    return first + end == _first_line(body)


def _is_imported_weights(path: Path) -> bool:
    """A checkpoint that the user keeps beside the model often has the same name."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return bool(file.metadata() == _METADATA)
    except safetensors.SafetensorError:
        return False


def _save_weights(weights: Mapping[str, Array], file: Path, destination: Path) -> None:
    """Straight from where they lie, which for ONNX is the model's own file."""
    try:
        safetensors.numpy.save_file(
            {name: np.ascontiguousarray(each) for name, each in weights.items()}, file, _METADATA
        )
    except safetensors.SafetensorError as error:
        raise UsageError(f"cannot write {destination}: {error}") from None


def _parse_ranges(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> dict[str, tuple[int, int]]:
    ranges: dict[str, tuple[int, int]] = {}
    for text in given:
        name, _, ends = map(str.strip, text.partition("="))
        try:
            least, most = map(int, ends.split(":"))
        except ValueError:
            raise click.BadParameter(f"{text!r} is not NAME=LEAST:MOST, such as T=1:512") from None
        if ranges.setdefault(name, (least, most)) != (least, most):
            raise click.BadParameter(f"{name} is given two ranges")
    return ranges


@click.command()
@click.argument("model", type=click.Path(dir_okay=False, path_type=Path))
@single_option(
    "-o", "--output", metavar="DIR", required=True, type=click.Path(path_type=Path), help="The folder to write to."
)
@set_option
@click.option(
    "--range",
    "ranges",
    metavar="K=LEAST:MOST",
    multiple=True,
    callback=_parse_ranges,
    help="Let a named dimension vary at run time, between these bounds. May be repeated.",
)
def command(model: Path, output: Path, params: dict[str, int], ranges: dict[str, tuple[int, int]]) -> None:
    """Translate NAME.onnx or NAME.pt2 to DIR/NAME.yaml and DIR/NAME.safetensors.

    Named dimensions become `params`, and --set gives their defaults. Those with bounds go under `ranges`.
    Needs no GPU. Loading a .pt2 file can run any code.
    """
    graph, weights = output / f"{model.stem}.yaml", output / f"{model.stem}.safetensors"
    check_output(graph, "a graph as `import` wrote it", _is_imported_graph, [model])
    check_output(weights, "a file of weights that `import` wrote", _is_imported_weights, [model])
    if weights.exists() and not weights.is_file():
        raise UsageError(f"cannot write {weights}: it is not a regular file")
    imported = import_file(model, params, ranges)
    text = as_yaml(imported.document, one_line_nodes=True).encode()
    with replacing(weights) as file:  # if either file cannot be written, both stay as they were
        _save_weights(imported.weights, file, weights)
        write_atomically(graph, _first_line(text) + text)
    nodes = len(spec.load(imported.document).nodes)
    click.echo(f"Wrote {graph} (nodes: {nodes}) and {weights} (tensors: {len(imported.weights)})")
    for title, sizes in {
        "Params": imported.document.get("params"),
        "Ranges": {name: f"{low}:{high}" for name, (low, high) in imported.document.get("ranges", {}).items()},
        "Fixed, since the graph changes with them": imported.fixed,
    }.items():
        if sizes:
            click.echo(f"{title}: {', '.join(f'{name}={size}' for name, size in sizes.items())}")
    for name, reason in imported.not_ranged.items():
        click.echo(f"Each value of {name} needs a plan of its own: {reason}")
