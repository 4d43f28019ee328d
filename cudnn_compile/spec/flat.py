"""A file's graph at one setting, with its blocks expanded and its nodes wired."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from cudnn_compile.codes import Code
from cudnn_compile.spec.blocks import Block
from cudnn_compile.spec.copies import count_copies
from cudnn_compile.spec.declarations import Declarations
from cudnn_compile.spec.expansion import expand
from cudnn_compile.spec.faults import Fault, Faults
from cudnn_compile.spec.wiring import Wiring, warn_of_unused, wire

# After one of these, a tensor or node that looks unused is more likely what the faulty name meant.
_WIRING_FAULTS = (Code.UNDEFINED_TENSOR, Code.MULTIPLE_WRITERS, Code.CYCLE, Code.UNKNOWN_TAG, Code.MISSING_KEY)


@dataclass
class FlatGraph:
    """`faults` are those of expanding and wiring."""

    graph: Declarations
    wiring: Wiring
    faults: Faults

    def unused(self, other_faults: Iterable[Fault]) -> list[Fault]:
        """Warnings of the tensors and nodes that are of no use. A block's must be of no use in every copy."""
        graph = self.graph
        if any(fault.code in _WIRING_FAULTS for fault in (*other_faults, *self.faults)):
            return []
        if any(entry.doubted & {"inputs", "outputs"} for entry in (graph.top, *graph.nodes)):
            return []
        if not graph.all_writers_known or graph.has_skipped_copies:
            return []
        warnings = Faults()
        warn_of_unused(graph, self.wiring, warnings)
        if not warnings:
            return []
        in_use = Counter(entry.where for entry in graph.entries()) - Counter(fault.where for fault in warnings)
        return [fault for fault in warnings if fault.where not in in_use]


def flatten(graph: Declarations, blocks: Mapping[str, Block], params: Mapping[str, int]) -> FlatGraph:
    faults = Faults()
    if graph.block_nodes:
        graph = expand(graph, count_copies(graph, blocks, params, faults), faults)
    return FlatGraph(graph, wire(graph, faults), faults)


def without_repeats(faults: Iterable[Fault]) -> list[Fault]:
    """Of the faults that copies of a block meet at one place in it, keeps the first."""
    seen = set()
    kept = []
    for fault in faults:
        if fault.where[:1] != ("blocks",) or (fault.code, fault.where) not in seen:
            seen.add((fault.code, fault.where))
            kept.append(fault)
    return kept
