"""`cudnn-compile infer`."""

import json
from pathlib import Path

import click

from cudnn_compile import spec
from cudnn_compile.cli.drawing.diagrams import DIAGRAMS
from cudnn_compile.cli.drawing.picture import picture
from cudnn_compile.cli.graph_text import as_yaml
from cudnn_compile.cli.options import format_option, set_option


@click.command()
@click.argument("graph", type=click.Path(dir_okay=False, path_type=Path))
@format_option("yaml", "json", *DIAGRAMS)
@set_option
@click.option("--fixed", is_flag=True, help="Leave out `ranges`, and give the sizes at `params` as numbers.")
def command(graph: Path, output_format: str, params: dict[str, int], fixed: bool) -> None:
    """Print a graph with every tensor's dims, strides and type.

    As YAML or JSON, the result is itself a graph file. GRAPH may be a JSON file that cudnn-frontend wrote.
    """
    resolved = spec.GraphFile(graph).resolve(params, fixed=fixed)
    if output_format in DIAGRAMS:
        text = DIAGRAMS[output_format](picture(resolved))
    elif output_format == "yaml":
        text = as_yaml(spec.to_document(resolved))
    else:
        text = json.dumps(spec.to_document(resolved), indent=2, ensure_ascii=False) + "\n"
    click.echo(text.encode(), nl=False)  # a graph file is UTF-8, whatever the terminal's encoding
