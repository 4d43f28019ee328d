"""Graph files as dicts: their nodes, and writing them to a folder."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

Document = dict[str, Any]

SUITE = Path(__file__).parents[1] / "graphs"


def suite_files() -> list[Path]:
    """The graphs at the top of `graphs/`, without its subfolders."""
    return sorted(SUITE.glob("*.yaml"))


def pointwise(mode: str, *operands: str, result: str) -> Document:
    inputs = {f"IN_{index}": name for index, name in enumerate(operands)}
    return {"tag": "POINTWISE", "mode": mode, "inputs": inputs, "outputs": {"OUT_0": result}}


def matmul(a: str, b: str, *, result: str) -> Document:
    return {"tag": "MATMUL", "inputs": {"A": a, "B": b}, "outputs": {"C": result}}


def linear_weight(inputs: int, outputs: int) -> Document:
    """The B operand of a product, in the memory order of an nn.Linear's weight."""
    return {"dim": [inputs, outputs], "layout": "column_major"}


def write_graphs(documents: Iterable[Document], folder: Path) -> list[Path]:
    """Writes each as NAME.yaml."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for document in documents:
        path = folder / f"{document['name']}.yaml"
        path.write_text(yaml.safe_dump(document, sort_keys=False, default_flow_style=None))
        paths.append(path)
    return paths
