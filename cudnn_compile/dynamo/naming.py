"""The model's own names for what Dynamo traced, so that a plan's steps say which module they run."""

import re
from typing import Any

from torch.fx import Node

from cudnn_compile.importing.builder import Imported
from cudnn_compile.importing.names import Names

# In a source such as L['self']._modules['head']._parameters['weight'], these parts say nothing to the user.
_ROOT = re.compile(r"^[LG](\['(self|fn)'\])?")
_CONTAINERS = ("_modules", "_parameters", "_buffers")


def users_name(source: str) -> str:
    """What the user's code calls one of Dynamo's sources, such as `layers.0.weight`."""
    words = re.findall(r"\w+", _ROOT.sub("", source), re.ASCII)
    return ".".join(word for word in words if word not in _CONTAINERS)


def module_stack(node: Node) -> dict[str, tuple[str, Any]]:
    """The modules that a node was traced in, as torch.export lists them. A gradient has those of its forward node."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    return {key: (users_name(source), kind) for key, (source, kind) in stack.items()}


def named_nodes(imported: Imported) -> list[dict[str, Any]]:
    """The document's nodes, each under the model's name for its first result."""
    nodes, fresh = imported.document["nodes"], Names().fresh
    results = (next(iter(node["outputs"].values())) for node in nodes)
    return [{"name": fresh(imported.places.get(name, name)), **node} for node, name in zip(nodes, results, strict=True)]
