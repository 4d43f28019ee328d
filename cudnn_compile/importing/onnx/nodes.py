"""What a node is called in messages and in the graph, and how one inside a function is fitted to its call."""

import re

import onnx

from cudnn_compile.importing.onnx import schemas


def operator_of(node: onnx.NodeProto) -> str:
    return ".".join(filter(None, (schemas.domain_of(node.domain), node.op_type)))


def name_of(node: onnx.NodeProto) -> str:
    return str(node.name or next(filter(None, node.output), ""))


def place_of(node: onnx.NodeProto) -> str:
    return f"node {node.name}" if node.name else f"the node that writes {name_of(node)}"


def module_and_operator(node: onnx.NodeProto) -> str | None:
    """Such as `encoder.layer.0.output.dense.MatMul`, where the exporter has kept the module."""
    name = name_of(node)
    scopes = next((entry.value for entry in node.metadata_props if entry.key == "pkg.torch.onnx.name_scopes"), "")
    if len(modules := re.findall(r"'([^']*)'", scopes)) > 1:  # a list of each module's path, and then the operator
        name = f"{modules[-2]}/{node.op_type}"
    name = re.sub(r"(?<![^/])([^/]+)/(?=\1\.\d)", "", name)  # the older exporter writes `/layer1/layer1.0/conv1`
    return re.sub(r"[^\w.]+", ".", name).strip(".") if "/" in name else None


def bound(node: onnx.NodeProto, caller: schemas.Attributes) -> onnx.NodeProto:
    """The node with the calling node's attributes in place of references to them."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    bound = onnx.NodeProto()
    bound.CopyFrom(node)
    del bound.attribute[:]
    for attribute in node.attribute:
        source = caller.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if source is not None:
            bound.attribute.append(source)
            bound.attribute[-1].name = attribute.name
    return bound


def without(node: onnx.NodeProto, omitted: set[str]) -> onnx.NodeProto:
    """A function's node, less the inputs that the call omits."""
    if omitted.isdisjoint(node.input):
        return node
    changed = onnx.NodeProto()
    changed.CopyFrom(node)
    changed.input[:] = ["" if name in omitted else name for name in node.input]
    return changed
