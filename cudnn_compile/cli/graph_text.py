"""A graph document as YAML."""

from collections.abc import Mapping
from typing import Any

import yaml

_LINE = 100  # characters


class _OneLine(dict[str, Any]):
    """A mapping that YAML shows in braces."""


class _Lines(list[str]):
    """A list that YAML shows with an item a line."""


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(
    _OneLine, lambda dumper, data: dumper.represent_mapping("tag:yaml.org,2002:map", data, flow_style=True)
)
_Dumper.add_representer(
    _Lines, lambda dumper, data: dumper.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=False)
)


def _tidied(body: Mapping[str, Any], one_line_nodes: bool) -> dict[str, Any]:
    """A graph or a block."""
    tidy = dict(body)
    if "tensors" in body:
        tidy["tensors"] = {name: _OneLine(entry) for name, entry in body["tensors"].items()}
    if "blocks" in body:
        tidy["blocks"] = {name: _tidied(block, one_line_nodes) for name, block in body["blocks"].items()}
    if len(", ".join(body.get("requires", ()))) > _LINE:
        tidy["requires"] = _Lines(body["requires"])
    if one_line_nodes:
        tidy["nodes"] = [_OneLine(node) for node in body["nodes"]]
    return tidy


def as_yaml(document: Mapping[str, Any], one_line_nodes: bool = False) -> str:
    """One line a tensor, as people write them."""
    tidy = _tidied(document, one_line_nodes)
    return yaml.dump(tidy, Dumper=_Dumper, default_flow_style=None, sort_keys=False, allow_unicode=True, width=2**30)
