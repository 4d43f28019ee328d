"""Reads a file's `blocks`, and checks what holds at every setting: each block's ports, and the nodes that use it."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from cudnn_compile.codes import Code
from cudnn_compile.spec.declarations import (
    BlockNode,
    Declarations,
    Entry,
    NodeEntry,
    declare_body,
    named_entries,
    take_params,
)
from cudnn_compile.spec.faults import Faults, Where, describe, did_you_mean
from cudnn_compile.spec.models import BlockModel


@dataclass
class Block:
    """`inputs` and `outputs` give each port's index in its list. A block that is not `usable` is never expanded."""

    body: Declarations
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]
    defaults: Mapping[str, Entry]
    usable: bool

    @cached_property
    def parameters(self) -> Collection[str]:
        """The parameters that it declares, or that its own expressions use."""
        in_defaults = (name for entry in self.defaults.values() for name in entry.parameters())
        return dict.fromkeys([*self.defaults, *in_defaults, *self.body.parameters])

    @cached_property
    def size(self) -> int:
        """About how many keys and values one copy has, without the copies inside it."""
        size = len(self.inputs) + len(self.outputs)
        size += sum(len(node.inputs) + len(node.outputs) for node in self.body.nodes)
        for entry in (*self.defaults.values(), *self.body.entries()):
            size += 1 + len(entry.values) + sum(len(expression.postfix) for _, expression in entry.expressions())
        return size

    @cached_property
    def longest_name(self) -> int:
        return max(map(len, [*self.body.tensor_names, *(node.name for node in self.body.nodes)]))


def declare_blocks(graph: Declarations, faults: Faults) -> dict[str, Block]:
    """The blocks by name. A node that cannot use its block has `block` doubted."""
    listed = graph.top.values.pop("blocks", {})
    blocks = {
        name: _declare_block(name, entry, faults)
        for name, entry in named_entries(listed, ("blocks",), "block", BlockModel, faults).items()
    }
    all_parameters = {name for block in blocks.values() for name in block.parameters}
    for body in (graph, *(block.body for block in blocks.values())):
        for node in body.block_nodes:
            block = blocks.get(node.values.get("block", ""))
            if block and block.usable:
                _check_ports(node, block, faults)
                _check_carry(node, block, faults)
                _check_params(node, block, all_parameters, faults)
                continue
            if not block and "block" in node.values and "blocks" not in graph.top.doubted:
                _report_unknown_block(node, blocks, faults)
            node.doubted |= {"block"}
        _doubt_second_writers(body)
    if not faults:
        _warn_of_unused(graph, blocks, faults)
    return blocks


def _declare_block(name: str, top: Entry, faults: Faults) -> Block:
    body = declare_body(top, faults, f" of block `{name}`")
    inputs, outputs = _ports(top, "inputs", faults), _ports(top, "outputs", faults)
    written = {tensor for node in body.nodes for tensor in node.outputs.values()}
    for node in body.nodes:
        for port, tensor in node.outputs.items():
            if tensor in inputs:
                message = f"{node.subject}: `{tensor}` is an input of the block, so no node in it may write it"
                help = "give the result a name of its own; `carry` feeds it to the next copy"
                faults.add(Code.MULTIPLE_WRITERS, node.at(port), message, help)
                top.doubted |= {"inputs"}
    for output, index in outputs.items():
        if output not in written:
            if body.all_writers_known and "inputs" not in top.doubted:
                copy = "to pass an input on, copy it with a POINTWISE node of mode IDENTITY"
                hint = copy if output in inputs else did_you_mean(faults.nearest(output, written))
                message = f"{top.subject}: no node writes its output `{output}`"
                faults.add(Code.UNDEFINED_TENSOR, (*top.where, "outputs", index), message, hint)
            top.doubted |= {"outputs"}
    return Block(body, inputs, outputs, take_params(top), usable=not top.doubted)


def _ports(top: Entry, side: str, faults: Faults) -> dict[str, int]:
    ports: dict[str, int] = {}
    for index, name in enumerate(top.values.get(side, ())):
        if ports.setdefault(name, index) != index:
            faults.add(Code.DUPLICATE_NAME, (*top.where, side, index), f"{top.subject}: `{name}` is listed twice")
    return ports


def _report_unknown_block(node: BlockNode, blocks: Mapping[str, Block], faults: Faults) -> None:
    name = node.values["block"]
    help = did_you_mean(faults.nearest(name, blocks), f"add `{name}` under `blocks`")
    faults.add(Code.UNKNOWN_BLOCK, (*node.where, "block"), f"{node.subject}: `{name}` is not a block", help)


def _listed(names: Collection[str]) -> str:
    shown = list(itertools.islice(names, 12))
    return ", ".join(shown if len(shown) == len(names) else [*shown, "..."])


def _check_port(node: NodeEntry, port: str, side: str, block: Block, where: Where, faults: Faults) -> None:
    """Reports `port`, which the node names at `where`, unless the block has it on that side."""
    ports = block.inputs if side == "inputs" else block.outputs
    if port in ports:
        return
    key = str(where[len(node.where)])
    help = did_you_mean(faults.nearest(port, ports), f"its {side} are {_listed(ports)}" if ports else "it has none")
    message = f"{node.subject}: {describe(port)} is not one of the {side} of {block.body.top.subject}"
    is_carried_into = key == "carry" and side == "inputs"
    faults.add(Code.UNKNOWN_PORT, where, message, help, on_key=not is_carried_into)
    node.doubted |= {key}


def _check_ports(node: BlockNode, block: Block, faults: Faults) -> None:
    for side, connected in (("inputs", node.inputs), ("outputs", node.outputs)):
        for port in connected:
            _check_port(node, port, side, block, (*node.where, side, port), faults)
    if len(node.inputs) < len(block.inputs) and "inputs" not in node.doubted:
        missing = _listed([port for port in block.inputs if port not in node.inputs])
        faults.add(Code.MISSING_PORT, (*node.where, "inputs"), f"{node.subject}: its inputs lack {missing}")
        node.doubted |= {"inputs"}


def _check_carry(node: BlockNode, block: Block, faults: Faults) -> None:
    sources: dict[str, str] = {}
    for output, into in node.values.get("carry", {}).items():
        where = (*node.where, "carry", output)
        if output in block.inputs and into in block.outputs:
            message = f"{node.subject}: `carry` leads from an output to an input, but `{output}` is an input"
            faults.add(Code.UNKNOWN_PORT, where, message, f"write `{into}: {output}`", on_key=True)
            node.doubted |= {"carry"}
        elif sources.setdefault(into, output) != output:
            message = f"{node.subject}: `carry` already feeds `{into}` from `{sources[into]}`"
            faults.add(Code.CONFLICTING_KEYS, where, message)
            node.doubted |= {"carry"}
        else:
            _check_port(node, output, "outputs", block, where, faults)
            _check_port(node, into, "inputs", block, where, faults)
    if "repeat" not in node.values and "repeat" not in node.doubted:
        for key in ("carry", "first_index"):
            if key in node.values:
                message = f"{node.subject}: `{key}` has no effect without `repeat`"
                faults.add(Code.UNUSED_ATTRIBUTE, (*node.where, key), message, "add `repeat`, or remove it")


def _check_params(node: BlockNode, block: Block, all_parameters: Collection[str], faults: Faults) -> None:
    """A misspelled parameter would leave the block with the graph's value, and no other sign of the mistake."""
    if any(entry.doubted for entry in block.body.entries()):
        return  # the faulty key may be the one that uses it
    for name, entry in node.params.items():
        may_be_passed_on = bool(block.body.block_nodes) and name in all_parameters
        if name not in block.parameters and not may_be_passed_on:
            message = f"{node.subject}: {block.body.top.subject} has no use for the parameter `{name}`"
            help = did_you_mean(faults.nearest(name, block.parameters), "remove it")
            faults.add(Code.UNKNOWN_PARAMETER, (*entry.where, name), message, help, on_key=True)
            node.doubted |= {"params"}


def _doubt_second_writers(body: Declarations) -> None:
    """A node whose result has two writers stays unexpanded, so that `wiring` marks its line and not the block's."""
    if body.block_nodes:
        writers = Counter(tensor for node in body.nodes for tensor in node.outputs.values())
        for node in body.block_nodes:
            if any(writers[tensor] > 1 for tensor in node.outputs.values()):
                node.doubted |= {"outputs"}


def _warn_of_unused(graph: Declarations, blocks: Mapping[str, Block], faults: Faults) -> None:
    unused = dict(blocks)
    reached = [graph]
    while reached:
        for node in reached.pop().block_nodes:
            if block := unused.pop(node.values.get("block", ""), None):
                reached.append(block.body)
    for block in unused.values():
        top = block.body.top
        faults.add(Code.UNUSED_BLOCK, top.where, f"the graph does not use {top.subject}", "remove it", on_key=True)
