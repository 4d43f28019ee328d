"""A graph file that has been read once, and can be resolved at any setting of its parameters."""

import itertools
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from cudnn_compile.codes import Code
from cudnn_compile.diagnostics import Diagnostic, GraphError, UsageError
from cudnn_compile.ir import Graph
from cudnn_compile.spec import frontend, frontend_forms, limits, reader
from cudnn_compile.spec.declarations import declare
from cudnn_compile.spec.faults import Fault, Faults, Refusal, Where, describe, did_you_mean, nearest
from cudnn_compile.spec.inference import Resolver
from cudnn_compile.spec.models import GraphModel
from cudnn_compile.spec.source import SourceText
from cudnn_compile.spec.values import read_fixed_integer, read_graph_name
from cudnn_compile.spec.wiring import warn_of_unused, wire

GraphSource = str | os.PathLike[str] | Mapping[str, Any]
Params = Mapping[str, int]


class GraphFile:
    """Raises UsageError if the file cannot be read, and GraphError if it holds no document to check.

    Other faults show in `check` and `resolve`. `params` holds the defaults.
    """

    def __init__(self, source: GraphSource) -> None:
        self._found: list[Diagnostic] = []
        if isinstance(source, Mapping):
            self._source, stem = SourceText("<dict>", data=source), "graph"
        elif isinstance(source, str | os.PathLike):
            (self._source, self._found), stem = reader.read(Path(source)), Path(source).stem
        else:
            raise UsageError(f"a graph is a path or a dict, not {type(source).__name__}")
        self.path = self._source.path
        faults = Faults()
        self._graph = declare(self._document(faults), faults)
        top = self._graph.top.values
        self.name: str = top.get("name") or self._default_name(stem, faults)
        self.params: Params = top.get("params", {})
        self._used_params = self._check_expressions(faults)
        self.sweep: Mapping[str, list[int]] = self._usable_sweep(faults)
        self._wiring = wire(self._graph, faults)
        self._found += map(self._source.place, faults)
        self._unused = Faults()
        if not any(fault.code in _WIRING_FAULTS for fault in faults) and self._is_wholly_wired():
            warn_of_unused(self._graph, self._wiring, self._unused)

    def points(self, params: Params | None = None) -> Iterator[dict[str, int]]:
        """Every combination of the sweep, with all the parameters; one if there is no sweep. `params` pins some."""
        base = self._setting(params)
        free = {name: values for name, values in self.sweep.items() if name not in (params or {})}
        return (base | dict(zip(free, values, strict=True)) for values in itertools.product(*free.values()))

    def resolve(self, params: Params | None = None) -> Graph:
        """The typed graph, or a GraphError with every error."""
        graph, faults = self._resolve(self._setting(params))
        if errors := [each for each in (*self._found, *map(self._source.place, faults)) if each.severity == "error"]:
            raise GraphError(_in_order(errors))
        return graph

    def check(self, params: Params | None = None) -> list[Diagnostic]:
        """Every error and warning, at the defaults and at each point of the sweep. A fault is reported once."""
        base = self._setting(params)
        faults = [*self._unused, *self._resolve(base)[1]]
        seen = {(fault.code, fault.where) for fault in faults}
        for point in self.points(params):
            if point != base:
                new = [fault for fault in self._resolve(point)[1] if (fault.code, fault.where) not in seen]
                seen.update((fault.code, fault.where) for fault in new)
                setting = ", ".join(f"{name}={point[name]}" for name in self.sweep)
                faults += (fault._replace(message=f"{fault.message} (at {setting})") for fault in new)
        return _in_order([*self._found, *map(self._source.place, faults)])

    def diagnostic(self, code: Code, where: Where, message: str, help: str | None = None) -> Diagnostic:
        """A further fault of this file, such as `("name",)` being another graph's too."""
        return self._source.place(Fault(code, where, message, help, on_key=False))

    @cached_property
    def node_places(self) -> Mapping[str, Where]:
        """Where each node is, by name, for `diagnostic`."""
        return {node.name: node.where for node in self._graph.nodes}

    def _resolve(self, params: Params) -> tuple[Graph, Faults]:
        faults = Faults()
        return Resolver(self._graph, self._wiring, params, faults).resolve(self.name), faults

    def _setting(self, params: Params | None) -> dict[str, int]:
        setting = dict(self.params)
        for name, value in (params or {}).items():
            if name not in setting and "params" not in self._graph.top.doubted:
                others = f"it has {', '.join(setting)}" if setting else "it has no `params`"
                raise UsageError(
                    f"{self.path} has no parameter `{name}`; {did_you_mean(nearest(str(name), setting), others)}"
                )
            try:
                setting[name] = read_fixed_integer(value)
            except Refusal as refusal:
                raise UsageError(f"parameter `{name}`: {refusal.message}") from None
            is_fixed = not self._used_params and not self._found and name not in self.sweep
            if is_fixed and setting[name] != self.params[name]:
                raise UsageError(f"{self.path} has fixed sizes: no expression in it uses `{name}`")
        return setting

    def _document(self, faults: Faults) -> Mapping[Any, Any]:
        document = self._source.data
        if isinstance(document, Mapping) and frontend_forms.is_dump(document):
            document = frontend.translate(document, self._source.moved, faults)
        elif not isinstance(document, Mapping) or GraphModel.model_fields.keys().isdisjoint(document):
            found = "none of a graph's keys" if isinstance(document, Mapping) else describe(document)
            faults.add(Code.NOT_A_GRAPH, (), f"expected a graph, found {found}", "a graph has `nodes` and `outputs`")
            document = None
        if not isinstance(document, Mapping):
            raise GraphError(map(self._source.place, faults))
        return document

    def _default_name(self, stem: str, faults: Faults) -> str:
        try:
            read_graph_name(stem)
        except Refusal as refusal:
            if "name" not in self._graph.top.doubted:
                faults.add(refusal.code, (), f"the file's stem: {refusal.message}", "give the graph a `name`")
        return stem

    def _check_expressions(self, faults: Faults) -> set[str]:
        """Reports each unknown parameter at its first use, and returns the names that are used."""
        used: set[str] = set()
        for entry in (*self._graph.tensors.values(), *self._graph.nodes):
            for where, expression in entry.expressions():
                for name in expression.names:
                    if name not in used:
                        self._check_parameter(name, where, entry.subject, faults)
                        used.add(name)
        return used

    def _check_parameter(self, name: str, where: Where, subject: str, faults: Faults) -> None:
        if name not in self.params and "params" not in self._graph.top.doubted:
            help = did_you_mean(faults.nearest(name, self.params), f"add `{name}` and its default under `params`")
            faults.add(Code.UNKNOWN_PARAMETER, where, f"{subject}: {describe(name)} is not a parameter", help)

    def _usable_sweep(self, faults: Faults) -> dict[str, list[int]]:
        sweep = {}
        for name, values in self._graph.top.values.get("sweep", {}).items():
            self._check_parameter(name, ("sweep", name), "`sweep`", faults)
            if not values:
                faults.add(Code.INVALID_VALUE, ("sweep", name), f"`sweep` has no values for `{name}`")
            elif name in self.params:
                sweep[name] = list(dict.fromkeys(values))
        points = 1
        for values in sweep.values():
            points = min(points * len(values), limits.SWEEP_POINTS + 1)
        size = max(len(self._graph.nodes), len(self._graph.tensors), len(self.params))
        if points > limits.SWEEP_POINTS or (points > 1 and points * size > limits.SWEEP_NODES):
            limit = f"{limits.SWEEP_POINTS:,} points, or {limits.SWEEP_NODES:,} nodes or tensors over all points"
            faults.add(Code.LIMIT, ("sweep",), f"the sweep is over the limit of {limit}")
            return {}
        if not faults:
            for name in sorted(sweep.keys() - self._used_params):
                faults.add(Code.UNUSED_PARAMETER, ("sweep", name), f"`sweep` varies `{name}`, which no expression uses")
        return sweep

    def _is_wholly_wired(self) -> bool:
        entries = (self._graph.top, *self._graph.nodes)
        return self._graph.all_writers_known and not any(entry.doubted & {"inputs", "outputs"} for entry in entries)


# After one of these, a tensor or node that looks unused is more likely what the faulty name meant.
_WIRING_FAULTS = (Code.UNDEFINED_TENSOR, Code.MULTIPLE_WRITERS, Code.CYCLE, Code.UNKNOWN_TAG, Code.MISSING_KEY)


def _in_order(diagnostics: list[Diagnostic]) -> list[Diagnostic]:
    return sorted(diagnostics, key=lambda each: (each.line, each.column))
