"""Plans from before 0.3.0, when the rules in docs/numbers.md were looser. Those that may break the rules do not run.

This reads the graph as the plain data that a plan holds, so that loading one imports none of the compiler.
"""

import re
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cudnn_compile.dtypes import DType

_FIRST_STRICT_RELEASE = (0, 3, 0)
_VIEWS = ("RESHAPE", "TRANSPOSE", "SLICE", "CONCATENATE")
_GROWING = ("ADD", "SUB", "MUL", "ADD_SQUARE", "POW", "MUL_NO_ZEROS", "NORM1")
_KEEPS_INTEGERS = (*_GROWING, "DIV", "MOD", "FLOOR_MOD", "MAX", "MIN", "BINARY_SELECT")

Entry = Mapping[str, Any]


def release_numbers(release: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", release)[:3]))


def changed_result(release: str, graph: Entry, steps: Sequence[tuple[str, Sequence[str]]]) -> str | None:
    """Why a plan that `release` made may give another result than one made now. `steps` has their kinds and nodes."""
    if release_numbers(release) >= _FIRST_STRICT_RELEASE or not graph:
        return None
    reason = next(_OldGraph(graph, steps).changes(), None)
    return reason and f"it was made by release {release}, whose results may differ from this one's: {reason}"


def changed_types(release: str, graph: Entry) -> str | None:
    """Why even the graph inside such a plan may differ from its source, which left a type to the defaults."""
    if release_numbers(release) >= _FIRST_STRICT_RELEASE:
        return None
    return next(_OldGraph(graph, ()).changed_defaults(), None)


class _OldGraph:
    def __init__(self, graph: Entry, steps: Sequence[tuple[str, Sequence[str]]]) -> None:
        self.nodes, self.tensors, self.outputs = graph["nodes"], graph["tensors"], set(graph["outputs"])
        self.types = {name: DType[tensor["data_type"]] for name, tensor in self.tensors.items()}
        self.producers = {name: node for node in self.nodes for name in node["outputs"].values()}
        self.readers: dict[str, list[Entry]] = defaultdict(list)
        for node in self.nodes:
            for name in node["inputs"].values():
                self.readers[name].append(node)
        self.steps: dict[str, set[int]] = defaultdict(set)  # by node
        for number, (_, names) in enumerate(steps):
            for name in names:
                self.steps[name].add(number)
        self.on_cudnn = {name for kind, names in steps if kind == "cudnn" for name in names}

    def changes(self) -> Iterator[str]:
        yield from self.changed_defaults()
        for node in self.nodes:
            if node["tag"] == "SDPA" and "Bias" in node["inputs"] and node["name"] in self.on_cudnn:
                yield f"cuDNN's engine for `{node['name']}` was not checked on rows that a finite mask hides whole"
            if node["compute_data_type"] == "INT64" and self._may_wrap(node):
                yield f"`{node['name']}` wraps around past 64 bits, where it now saturates"
            for name in node["outputs"].values():
                if self._is_read_unrounded(name):
                    yield f"`{name}` reaches some readers without its type's rounding"
                elif self.types[name].is_float and any(map(self._is_discontinuous, self.readers[name])):
                    yield f"what `{name}` decides depends on where the graph was cut"

    def changed_defaults(self) -> Iterator[str]:
        for name, tensor in self.tensors.items():
            is_number = "value" in tensor or tensor.get("is_pass_by_value")
            if is_number and self.types[name] is DType.FLOAT and self._is_now_another_type(name):
                yield f"`{name}` is FLOAT, where it would now take the type of the tensors beside it"
            node = self.producers.get(name)
            is_virtual_int32 = node and name not in self.outputs and self.types[name] is DType.INT32
            if node and is_virtual_int32 and node["compute_data_type"] == "INT64" and self._may_leave_int32(node):
                yield f"`{name}` saturates as INT32, where it would now be exact"

    def _is_now_another_type(self, name: str) -> bool:
        value = self.tensors[name].get("value")
        number = None if value is None else float(value)
        is_float = number is not None and struct.unpack("f", struct.pack("f", number))[0] == number
        for node in self.readers[name]:
            operands = [other for port, other in node["inputs"].items() if other != name and port != "IN_2"]
            if node["compute_data_type"] == "DOUBLE" and not is_float:
                return True
            beside_integers = operands and not any(self.types[other].is_float for other in operands)
            if number is not None and number.is_integer() and beside_integers:
                mode = node.get("mode", "")
                if mode in _KEEPS_INTEGERS or (mode.startswith("CMP_") and abs(number) >= 2**24):
                    return True
        return False

    def _may_leave_int32(self, node: Entry) -> bool:
        if node["tag"] in ("POINTWISE", "REDUCTION"):
            return node["mode"] in _GROWING and any(self.types[name].size > 1 for name in node["inputs"].values())
        return node["tag"] not in _VIEWS and any(self.types[name].size > 1 for name in node["inputs"].values())

    def _may_wrap(self, node: Entry) -> bool:
        if node.get("mode") in ("POW", "MUL_NO_ZEROS") or (node["tag"], node.get("mode")) == ("REDUCTION", "MUL"):
            return True
        is_wide = any(self.types[name] is DType.INT64 for name in node["inputs"].values())
        return is_wide and node["tag"] == "POINTWISE" and node["mode"] in _GROWING

    def _is_discontinuous(self, node: Entry) -> bool:
        to_integer = any(not self.types[name].is_float for name in node["outputs"].values())
        mode = node.get("mode", "")
        return mode != "GEN_INDEX" and (to_integer or mode.startswith(("CMP_", "FLOOR", "CEIL", "MOD")))

    def _is_read_unrounded(self, name: str) -> bool:
        """Whether a 16-bit result is read in the step that computes it, though a cast or a store rounds it."""
        node = self.producers[name]
        if not self.types[name].is_16bit or node["tag"] == "RNG":
            return False
        own = self.steps[node["name"]]
        if node["tag"] in _VIEWS:  # one that converts had its conversion in the step of a reader
            converts = any(self.types[other] is not self.types[name] for other in node["inputs"].values())
            return converts and any(own & self.steps[reader["name"]] for reader in self.readers[name])
        readers = self._computing_readers(name)
        beside = [reader for reader in readers if own & self.steps[reader["name"]]]
        is_rounded = name in self.outputs or node.get("mode") == "IDENTITY" or len(beside) < len(readers)
        return bool(beside) and is_rounded

    def _computing_readers(self, name: str) -> list[Entry]:
        """The nodes that read a tensor or a view of it. A view that is an output counts as one."""
        found, waiting, seen = [], [name], {name}
        while waiting:
            for reader in self.readers[waiting.pop()]:
                result = reader["outputs"]["Y"] if reader["tag"] in _VIEWS else None
                if result is None or result in self.outputs:
                    found.append(reader)
                if result is not None and result not in seen:
                    seen.add(result)
                    waiting.append(result)
        return found
