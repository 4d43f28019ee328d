"""The checks that need no dims: who writes and reads what, and in which order the nodes can run."""

import heapq
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from cudnn_compile.codes import Code
from cudnn_compile.spec.declarations import Declarations, NodeEntry
from cudnn_compile.spec.faults import Faults, did_you_mean


@dataclass
class Wiring:
    """`order` has the nodes in dependency order, the file's as far as possible; any on or after a cycle come last."""

    order: Sequence[NodeEntry]
    writers: Mapping[str, int]
    outputs: Mapping[str, int]  # the index of each in `outputs`
    dims_sources: Mapping[str, str]  # for an input that may go without dims, the tensor that it takes them from


def wire(graph: Declarations, faults: Faults) -> Wiring:
    writers = _writers(graph.nodes, faults)
    outputs = _outputs(graph, writers, faults)
    dims_sources = {
        node.inputs[port.name]: node.inputs[port.like]
        for node in graph.nodes
        for port in (node.op.input_ports if node.op else ())
        if port.name in node.inputs and port.like and port.like in node.inputs
    }
    wiring = Wiring(_order(graph.nodes, writers, faults), writers, outputs, dims_sources)
    if graph.all_writers_known and "tensors" not in graph.top.doubted:
        _check_defined(graph, wiring, faults)
    return wiring


def _writers(nodes: Sequence[NodeEntry], faults: Faults) -> dict[str, int]:
    writers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for port, name in node.outputs.items():
            if name in writers:
                message = f"{node.subject}: `{name}` is already written by {nodes[writers[name]].subject}"
                faults.add(Code.MULTIPLE_WRITERS, node.at(port), message, "give each result a name of its own")
                node.doubted |= {"outputs"}
            else:
                writers[name] = index
    return writers


def _outputs(graph: Declarations, writers: Mapping[str, int], faults: Faults) -> dict[str, int]:
    outputs: dict[str, int] = {}
    for index, name in enumerate(graph.top.values.get("outputs", ())):
        if outputs.setdefault(name, index) != index:
            faults.add(Code.DUPLICATE_NAME, ("outputs", index), f"the output `{name}` is listed twice")
        elif name not in writers and graph.all_writers_known:
            copy = "to return an input, copy it with a POINTWISE node of mode IDENTITY"
            help = _hint(graph, name, writers, faults) or (copy if name in graph.tensors else None)
            faults.add(Code.UNDEFINED_TENSOR, ("outputs", index), f"no node writes the output `{name}`", help)
    for name in graph.aliased_outputs:
        if name in writers:
            outputs.setdefault(name, len(outputs))
    return outputs


def _hint(graph: Declarations, name: str, known: Collection[str], faults: Faults) -> str | None:
    """The name that is spelled most like a copy's port is another copy's, which would be the wrong tensor."""
    if name in graph.connected:
        return f"that port is connected to `{graph.connected[name]}`: use that name"
    return did_you_mean(faults.nearest(name, known))


def _check_defined(graph: Declarations, wiring: Wiring, faults: Faults) -> None:
    defined = dict.fromkeys([*graph.tensors, *wiring.writers])
    excused = {*wiring.dims_sources, *wiring.outputs}
    for node in graph.nodes:
        for port, name in node.inputs.items():
            if name not in defined and name not in excused:
                excused.add(name)
                help = _hint(graph, name, defined, faults) or f"add `{name}: {{dim: [...]}}` under `tensors`"
                message = f"{node.subject}: `{name}` is not under `tensors`, and no node writes it"
                faults.add(Code.UNDEFINED_TENSOR, node.at(port), message, help)


def _order(nodes: Sequence[NodeEntry], writers: Mapping[str, int], faults: Faults) -> list[NodeEntry]:
    """A topological sort that keeps the file's order where it can. Nodes that a cycle blocks come last."""
    needs = [[writers[name] for name in node.inputs.values() if name in writers] for node in nodes]
    waiting = [len(needed) for needed in needs]
    followers: list[list[int]] = [[] for _ in nodes]
    for index, needed in enumerate(needs):
        for other in needed:
            followers[other].append(index)
    ready = [index for index, count in enumerate(waiting) if not count]
    order = []
    while ready:
        order.append(index := heapq.heappop(ready))
        for follower in followers[index]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    stuck = {index: next(other for other in needs[index] if waiting[other]) for index, n in enumerate(waiting) if n}
    _report_cycles(nodes, writers, stuck, faults)
    return [nodes[index] for index in (*order, *stuck)]


def _report_cycles(
    nodes: Sequence[NodeEntry], writers: Mapping[str, int], stuck: Mapping[int, int], faults: Faults
) -> None:
    """`stuck` leads from each node that cannot run to one that it waits for, so every walk ends in a cycle."""
    seen: set[int] = set()
    for index in stuck:
        walk = []
        while index not in seen:
            seen.add(index)
            walk.append(index)
            index = stuck[index]
        if index in walk:
            cycle = walk[walk.index(index) :]
            reads = [next((p, t) for p, t in nodes[i].inputs.items() if writers.get(t) == stuck[i]) for i in cycle]
            names = [f"`{name}`" for _, name in reads[:8]]
            if len(reads) > 8:
                names.append("...")
            message = f"{nodes[index].subject} is on a cycle: {' needs '.join([*names, names[0]])}"
            help = "give each result a name of its own; `alias` lets an output share an input's memory"
            faults.add(Code.CYCLE, nodes[index].at(reads[0][0]), message, help)


def warn_of_unused(graph: Declarations, wiring: Wiring, faults: Faults) -> None:
    needed = set(wiring.outputs)
    used = set(wiring.writers)
    for node in reversed(wiring.order):
        used.update(node.inputs.values())
        if needed.isdisjoint(node.outputs.values()):
            results = ", ".join(f"`{name}`" for name in node.outputs.values())
            help = "list its result under `outputs`, or remove the node"
            faults.add(Code.UNUSED_NODE, node.where, f"{node.subject}: no output depends on {results}", help)
        else:
            needed.update(node.inputs.values())
    for node, first_results in graph.uncarried:
        if needed.isdisjoint(first_results) and not needed.isdisjoint(node.outputs.values()):
            message = f"{node.subject}: no output depends on its first copy, since each copy reads the same inputs"
            help = "`carry: {OUTPUT: INPUT}` feeds each copy from the one before"
            faults.add(Code.UNUSED_NODE, node.at("repeat"), message, help)
    for name, entry in graph.tensors.items():
        if name not in used:
            faults.add(Code.UNUSED_TENSOR, entry.where, f"no node uses {entry.subject}", "remove it", on_key=True)
