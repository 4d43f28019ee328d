"""The JSON Schema of a graph file, made from the models and the op declarations."""

import dataclasses
import math
from typing import Any

from pydantic import TypeAdapter

from cudnn_compile import ops
from cudnn_compile.ops.base import Op, Port
from cudnn_compile.ops.modes import MODES
from cudnn_compile.spec import limits
from cudnn_compile.spec.models import BlockModel, BlockNodeModel, GraphModel, Model, TensorModel, attributes, node_model
from cudnn_compile.spec.values import Name, any_case

Schema = dict[str, Any]


def graph_schema() -> Schema:
    """In draft 7, which every editor knows. It holds the keys and the kinds of value; `validate` checks the rest."""
    graph = _object(GraphModel)
    keys = graph["properties"]
    keys["$schema"] = {"type": "string", "description": "Where editors find this schema."}
    keys["blocks"] |= {"type": "object", "additionalProperties": _reference("block")}
    block = _object(BlockModel)
    for body in (keys, block["properties"]):
        body["tensors"] |= {"type": "object", "additionalProperties": _reference("tensor")}
        body["nodes"] |= {"type": "array", "minItems": 1, "maxItems": limits.NODES, "items": _reference("node")}
    op_node = {
        "type": "object",
        "required": ["tag"],
        "properties": {
            "tag": {"description": "The node type."} | _described({t: op.__doc__ for t, op in ops.by_tag().items()})
        },
        "allOf": [
            {"if": {"required": ["tag"], "properties": {"tag": {"pattern": any_case([tag])}}}, "then": _reference(tag)}
            for tag in ops.by_tag()
        ],
    }
    tensor = _object(TensorModel) | {"type": ["object", "null"]}
    block_node = _object(BlockNodeModel)
    for side in ("inputs", "outputs"):
        block_node["properties"][side] |= {"type": "object", "additionalProperties": TypeAdapter(Name).json_schema()}
    node = {
        "type": "object",
        "properties": {"block": block_node["properties"]["block"]},
        "if": {"required": ["block"]},
        "then": _reference("block_node"),
        "else": _reference("op_node"),
    }
    definitions = {"tensor": tensor, "block": block, "node": node, "block_node": block_node, "op_node": op_node}
    definitions |= {tag: _node(op) for tag, op in ops.by_tag().items()}
    heading = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "cudnn-compile graph"}
    return heading | graph | {"definitions": definitions}


def _reference(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _object(model: type[Model]) -> Schema:
    """A model's schema without `null`, which editors would offer for every key."""
    schema = model.model_json_schema()
    properties = {}
    for key, each in schema["properties"].items():
        kinds = [kind for kind in each.get("anyOf", ()) if kind != {"type": "null"}]
        properties[key] = {"description": each["description"]} | ({"anyOf": kinds} if len(kinds) > 1 else dict(*kinds))
    closed = {"additionalProperties": False, "required": list(model.required), "properties": properties}
    return {"description": schema["description"], "type": "object"} | closed


def _described(meanings: dict[str, str | None]) -> Schema:
    """One of these words in any letter case. Editors show `enumDescriptions` beside each completion."""
    listed = {"enum": list(meanings), "enumDescriptions": list(meanings.values())}
    return {"anyOf": [listed, {"type": "string", "pattern": any_case(meanings)}]}


def _node(op: type[Op]) -> Schema:
    schema = _object(node_model(op.tag))
    keys = schema["properties"]
    for side, ports in (("inputs", op.input_ports), ("outputs", op.output_ports)):
        keys[side] |= _ports(ports)
        if any(not port.optional for port in ports):
            schema["required"].append(side)
    for name, attribute in attributes(op.tag).items():
        default = attribute.default
        if default not in (None, (), dataclasses.MISSING, math.inf):
            keys[name]["default"] = default
        if attribute.kind == tuple(MODES):
            keys[name] |= _described({mode: row.meaning for mode, row in MODES.items()})
    return schema


def _port_description(port: Port) -> str:
    return f"Optional. {port.description}" if port.optional else port.description


def _ports(ports: tuple[Port, ...]) -> Schema:
    name = TypeAdapter(Name).json_schema()
    if any(port.repeats for port in ports):
        numbered = {"patternProperties": {"^[0-9]+$": name}, "additionalProperties": False}
        return {"type": ["array", "object"], "items": name, **numbered}
    return {
        "type": "object",
        "properties": {port.name: {"description": _port_description(port)} for port in ports},
        "patternProperties": {any_case(port.name for port in ports): name},
        "additionalProperties": False,
    }
