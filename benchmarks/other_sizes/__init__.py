"""A second suite, which shows whether speed carries over to sizes that nothing was tuned for."""

from collections.abc import Iterator
from pathlib import Path

import yaml

from benchmarks.documents import SUITE, Document
from cudnn_compile.ir import packed_strides


def documents() -> Iterator[Document]:
    """The suite's graphs with `sizes.yaml` applied, each named NAME_other."""
    for name, changes in yaml.safe_load(Path(__file__).with_name("sizes.yaml").read_bytes()).items():
        document = yaml.safe_load((SUITE / f"{changes.get('from', name)}.yaml").read_bytes())
        # An RNG node declares its result's dims itself.
        draws = {node["outputs"]["Y"]: node for node in document["nodes"] if node["tag"] == "RNG"}
        declarations = {**document["tensors"], **draws}
        for tensor, dim in changes.get("dims", {}).items():
            _resize(declarations[tensor], dim)
        for node in document["nodes"]:
            if node["tag"] == "CONV_WGRAD":
                node.update(changes.get("convolution", {}))
        document.get("params", {}).update(changes.get("params", {}))
        yield {**document, "name": f"{name}_other"}


def _resize(entry: Document, dim: list[int]) -> None:
    entry["dim"] = list(dim)
    if old := entry.get("stride"):
        entry["stride"] = list(packed_strides(dim, sorted(range(len(dim)), key=lambda axis: -old[axis])))
