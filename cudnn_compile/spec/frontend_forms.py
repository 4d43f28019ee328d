"""Recognizes cudnn-frontend's JSON, and brings every release's into one outline: `context`, `tensors` and `nodes`.

Releases before 1.6 write no `json_version`. Those before 1.5 also write no `context` and no `tensors`: a node's ports
are a list of pairs, each with its whole tensor.
"""

from collections.abc import Mapping
from typing import Any

from cudnn_compile.codes import Code
from cudnn_compile.spec.faults import Faults, Where, describe

SIDES = ("inputs", "outputs")

_HOW_TO_LOWER = (
    "call `graph.validate()`, and then save `repr(graph)`; "
    "if that has no `json_version` either, call `graph.key()` first"
)


def is_dump(document: Mapping[Any, Any]) -> bool:
    """Whether cudnn-frontend wrote this document. A graph file has `outputs`, and the frontend writes none."""
    if "json_version" in document:
        return True
    return "outputs" not in document and ("context" in document or _has_inline_tensors(document))


def outline(document: Mapping[Any, Any], moved: dict[Where, Where], faults: Faults) -> Mapping[Any, Any] | None:
    """The document with its tensors under `tensors`. None, after a fault, if it cannot be read.

    It records in `moved` where each inline tensor came from.
    """
    if describe(version := document.get("json_version", "1.0")) not in ("`1.0`", "`2.0`"):
        message = f"`json_version` is {describe(version)}; versions 1.0 and 2.0 are supported"
        faults.add(Code.UNSUPPORTED_FEATURE, ("json_version",), message)
        return None
    for key, kinds in (("context", Mapping), ("tensors", (Mapping, list)), ("nodes", list)):
        if not isinstance(document.get(key, {}), kinds):
            message = f"`{key}` is {describe(document.get(key))}, which is not what cudnn-frontend writes"
            faults.add(Code.INVALID_VALUE, (key,), message)
            return None
    if "json_version" not in document and any("type" in node and "tag" not in node for node in _nodes(document)):
        message = "this is the summary that cudnn-frontend prints before it lowers a graph, not the graph's JSON"
        faults.add(Code.UNSUPPORTED_FEATURE, (), message, _HOW_TO_LOWER)
        return None
    return _with_listed_tensors(document, moved, faults) if _has_inline_tensors(document) else document


def _nodes(document: Mapping[Any, Any]) -> list[Mapping[Any, Any]]:
    listed = document.get("nodes")
    return [node for node in listed if isinstance(node, Mapping)] if isinstance(listed, list) else []


def _is_inline(ports: object) -> bool:
    return isinstance(ports, list) and all(
        isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str) and isinstance(pair[1], Mapping | None)
        for pair in ports
    )


def _has_inline_tensors(document: Mapping[Any, Any]) -> bool:
    return "tensors" not in document and any(_is_inline(node.get("outputs")) for node in _nodes(document))


def _with_listed_tensors(
    document: Mapping[Any, Any], moved: dict[Where, Where], faults: Faults
) -> Mapping[Any, Any] | None:
    """Tensors are keyed by uid or, until the frontend has given them one, by name."""
    tensors: dict[str, Mapping[Any, Any]] = {}
    nodes = [dict(node) if isinstance(node, Mapping) else node for node in document["nodes"]]
    for index, node in enumerate(nodes):
        for side in (side for side in SIDES if isinstance(node, dict) and _is_inline(node.get(side))):
            pairs, node[side] = node[side], {}
            for position, (port, tensor) in enumerate(pairs):
                if tensor is None:
                    continue
                uid, place = tensor.get("uid"), ("nodes", index, side, position)
                node[side][port] = key = f"uid {describe(uid)}" if uid else str(tensor.get("name"))
                moved["nodes", index, side, port] = place
                moved.setdefault(("tensors", key), (*place, 1))
                if tensors.setdefault(key, tensor) != tensor:
                    message = (
                        f"two different tensors have the name {describe(tensor.get('name'))} and no uid of their own"
                    )
                    faults.add(Code.DUPLICATE_NAME, place, message, "call `validate()` before saving the graph")
                    return None
    return {**document, "tensors": tensors, "nodes": nodes}
