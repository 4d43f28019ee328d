"""A graph file that has been read once, and can be resolved at any setting of its parameters."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cudnn_compile.codes import Code
from cudnn_compile.diagnostics import Diagnostic, GraphError, UsageError
from cudnn_compile.ir import Graph
from cudnn_compile.sizes import parameters_of
from cudnn_compile.sizes.bands import show_setting
from cudnn_compile.sizes.counterexamples import counterexamples
from cudnn_compile.sizes.samples import corners, distinct, odd_setting
from cudnn_compile.sizes.size import TooManyTermsError, noting_comparisons
from cudnn_compile.spec import frontend, frontend_forms, limits, reader
from cudnn_compile.spec.blocks import declare_blocks
from cudnn_compile.spec.copies import count_copies
from cudnn_compile.spec.declarations import declare
from cudnn_compile.spec.evaluation import report_unknown_parameter
from cudnn_compile.spec.faults import Fault, Faults, Refusal, Where, describe, did_you_mean, nearest
from cudnn_compile.spec.flat import FlatGraph, flatten, without_repeats
from cudnn_compile.spec.inference import Resolver
from cudnn_compile.spec.models import GraphModel
from cudnn_compile.spec.ranges import (
    Bounds,
    as_fault_of_ranges,
    too_many_terms,
    unreadable_parameters,
    usable_ranges,
    whole_band,
)
from cudnn_compile.spec.requirements import check_requirements
from cudnn_compile.spec.source import SourceText
from cudnn_compile.spec.values import read_fixed_integer, read_graph_name

GraphSource = str | os.PathLike[str] | Mapping[str, Any]
Params = Mapping[str, int]


class GraphFile:
    """Raises UsageError if the file cannot be read, and GraphError if it holds no document to check.

    Other faults show in `check` and `resolve`. `params` holds the defaults, and `ranges` the bounds of those that vary
    at run time. `node_places` says, for `diagnostic`, where each node of the graphs resolved so far is written.
    """

    def __init__(self, source: GraphSource) -> None:
        self._found: list[Diagnostic] = []
        if isinstance(source, Mapping):
            self._source, stem = SourceText("<dict>", data=source), "graph"
        elif isinstance(source, str | os.PathLike):
            (self._source, self._found), stem = reader.read(Path(source)), Path(source).stem
        else:
            raise UsageError(f"a graph is a path or a dict, not {type(source).__name__}{_advice_on_models(source)}")
        self.path, self.text = self._source.path, self._source.text  # a dict has no text
        faults = Faults()
        self._graph = declare(self._document(faults), faults)
        self._blocks = declare_blocks(self._graph, faults)
        top = self._graph.top.values
        self.name: str = top.get("name") or self._default_name(stem, faults)
        self.params: Params = top.get("params", {})
        self._used_params = self._check_expressions(faults)
        self.sweep: Mapping[str, list[int]] = self._usable_sweep(faults)
        if self._refuses_sweep({}, faults):
            self.sweep = {}
        elif not faults:
            for name in sorted(self.sweep.keys() - self._used_params):
                faults.add(Code.UNUSED_PARAMETER, ("sweep", name), f"`sweep` varies `{name}`, which no expression uses")
        self._bounds = self._used_ranges(faults)
        self.ranges: Bounds = {name: (low, high) for name, (low, high) in self._bounds.items() if low < high}
        self._faults = faults
        self._found += map(self._source.place, faults)
        self.node_places: dict[str, Where] = {}
        self._last_flat: FlatGraph | None = None

    def points(self, params: Params | None = None) -> Iterator[dict[str, int]]:
        """Every combination of the sweep, with all the parameters; one if there is no sweep. `params` pins some."""
        base = self._setting(params)
        free = {name: values for name, values in self.sweep.items() if name not in (params or {})}
        return (base | dict(zip(free, values, strict=True)) for values in itertools.product(*free.values()))

    def resolve(self, params: Params | None = None, *, fixed: bool = False) -> Graph:
        """The typed graph, or a GraphError with every error. If `fixed`, it has these sizes alone, despite `ranges`."""
        setting = self._setting(params)
        graph, faults = (self._resolve if fixed else self._resolve_whole)(self._flat(setting), setting)
        if errors := [each for each in (*self._found, *map(self._source.place, faults)) if each.severity == "error"]:
            raise GraphError(_in_order(errors))
        return graph

    def check(self, params: Params | None = None) -> list[Diagnostic]:
        """Every error and warning, at the defaults, over the ranges and at each point of the sweep. Each comes once."""
        base = self._setting(params)
        flat = self._flat(base)
        faults = Faults()
        faults += without_repeats(flat.unused(self._faults))
        faults += self._resolve_whole(flat, base)[1]
        seen = {(fault.code, fault.where) for fault in faults}
        # `params` may raise a `repeat`, and so the size of every point.
        points = () if params and self._refuses_sweep(params, faults) else self.points(params)
        for point in points:
            if point != base:
                at_point = self._resolve_whole(self._flat(point), point)[1]
                faults += _new_at({name: point[name] for name in self.sweep}, at_point, seen)
        return _in_order([*self._found, *map(self._source.place, faults)])

    def diagnostic(self, code: Code, where: Where, message: str, help: str | None = None) -> Diagnostic:
        """A further fault of this file, such as `("name",)` being another graph's too."""
        return self._source.place(Fault(code, where, message, help, on_key=False))

    def _flat(self, params: Params) -> FlatGraph:
        """A graph without blocks is wired alike at every setting, so that is done once."""
        flat = self._last_flat
        if flat is None or self._graph.block_nodes:
            flat = flatten(self._graph, self._blocks, params)
            self.node_places.update((node.name, node.where) for node in flat.graph.nodes)
            self._last_flat = flat
        return flat

    def _resolve(self, flat: FlatGraph, params: Params) -> tuple[Graph, list[Fault]]:
        faults = Faults()
        check_requirements(self._graph.top.values.get("requires", ()), params, faults)
        graph = Resolver(flat.graph, flat.wiring, params, faults).resolve(self.name)
        return graph, without_repeats([*flat.faults, *faults])

    def _resolve_whole(self, flat: FlatGraph, params: Params) -> tuple[Graph, list[Fault]]:
        """With `ranges`, the graph must be valid at their corners, and with expressions for its sizes."""
        graph, faults = self._resolve(flat, params)
        if not self.ranges or _errors([*self._faults, *faults]):
            return graph, faults
        try:
            graph, varying_faults = self._resolve_varying(params)
        except TooManyTermsError:
            varying_faults = too_many_terms()
        return graph, [*faults, *varying_faults]

    def _resolve_varying(self, params: Params) -> tuple[Graph, Iterable[Fault]]:
        varying_faults = Faults()
        band = whole_band(self.ranges, self._graph.top.values.get("requires", ()), params, varying_faults)
        varying = {**params, **parameters_of(band)}
        flat = self._flat(varying)
        with noting_comparisons() as comparisons:
            graph = Resolver(flat.graph, flat.wiring, varying, varying_faults).resolve(self.name)
        errors = _errors(without_repeats([*flat.faults, *varying_faults]))
        if refusals := [each for each in errors if each.code is Code.CANNOT_VARY]:
            return graph, refusals
        # A setting at which the graph is simply invalid explains more than expressions that differ.
        samples = distinct([band.typical, *corners(band), odd_setting(band)])
        found = (
            self._errors_at(samples[1:], params)
            or self._errors_at(counterexamples(comparisons, band, samples), params)
            or list(map(as_fault_of_ranges, errors))
        )
        return replace(graph, params=dict(params)), found or unreadable_parameters(graph, band)

    def _errors_at(self, settings: Iterable[Params], params: Params) -> list[Fault]:
        errors: list[Fault] = []
        seen: set[tuple[Code, Where]] = set()
        for setting in settings:
            point = {**params, **setting}
            errors += _new_at(setting, _errors(self._resolve(self._flat(point), point)[1]), seen)
        return errors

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
            low, high = self._bounds.get(name, (setting[name],) * 2)
            if not low <= setting[name] <= high:
                raise UsageError(f"{self.path}: {name} is {setting[name]}, but its range is {low} to {high}")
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
        for name, (where, subject) in self._graph.parameters.items():
            self._check_parameter(name, where, subject, faults)
        for index, requirement in enumerate(self._graph.top.values.get("requires", ())):
            for name in requirement.names:
                self._check_parameter(name, ("requires", index), "`requires`", faults)
        # A block's are checked as it is copied, since a node may give it more.
        return set(self._graph.parameters).union(*(block.parameters for block in self._blocks.values()))

    def _check_parameter(self, name: str, where: Where, subject: str, faults: Faults) -> None:
        if name not in self.params and "params" not in self._graph.top.doubted:
            report_unknown_parameter(name, where, subject, self.params, faults)

    def _usable_sweep(self, faults: Faults) -> dict[str, list[int]]:
        sweep = {}
        for name, values in self._graph.top.values.get("sweep", {}).items():
            self._check_parameter(name, ("sweep", name), "`sweep`", faults)
            if not values:
                faults.add(Code.INVALID_VALUE, ("sweep", name), f"`sweep` has no values for `{name}`")
            elif name in self.params:
                sweep[name] = list(dict.fromkeys(values))
        return sweep

    def _used_ranges(self, faults: Faults) -> Bounds:
        declared = self._graph.top.values.get("ranges", {})
        for name in declared:
            self._check_parameter(name, ("ranges", name), "`ranges`", faults)
        usable = usable_ranges(declared, self.params, self.sweep, faults)
        for name in sorted(usable.keys() - self._used_params) if not _errors(faults) else ():
            faults.add(Code.UNUSED_PARAMETER, ("ranges", name), f"`ranges` varies `{name}`, which no expression uses")
        return {name: bounds for name, bounds in usable.items() if name in self._used_params}

    def _refuses_sweep(self, params: Params, faults: Faults) -> bool:
        """Reports a sweep that is past a limit, where `params` pins some parameters."""
        points = 1
        for name, values in self.sweep.items():
            if name not in params:
                points = min(points * len(values), limits.SWEEP_POINTS + 1)
        if points == 1:
            return False
        if points <= limits.SWEEP_POINTS:
            totals = itertools.accumulate(self._sizes(params, points))
            if all(total <= limits.SWEEP_NODES for total in totals):
                return False
        limit = f"{limits.SWEEP_POINTS:,} points, or {limits.SWEEP_NODES:,} nodes or tensors over all points"
        faults.add(Code.LIMIT, ("sweep",), f"the sweep is over the limit of {limit}")
        return True

    def _sizes(self, params: Params, points: int) -> Iterator[int]:
        """What each point of the sweep counts for against its limit."""
        written = max(len(self._graph.nodes), len(self._graph.tensors), len(self.params))
        if not self._graph.block_nodes:
            return itertools.repeat(written, points)
        counted = (count_copies(self._graph, self._blocks, point, Faults()) for point in self.points(params))
        return (max(written, each.nodes, each.tensors) for each in counted)


def _errors(faults: Iterable[Fault]) -> list[Fault]:
    return [fault for fault in faults if fault.code.severity == "error"]


def _new_at(setting: Params, faults: Iterable[Fault], seen: set[tuple[Code, Where]]) -> list[Fault]:
    """The faults that have not been `seen`, which gains them, each with the setting that it was met at."""
    new = [fault for fault in faults if (fault.code, fault.where) not in seen]
    seen.update((fault.code, fault.where) for fault in new)
    return [fault._replace(message=f"{fault.message} (at {show_setting(setting)})") for fault in new]


def _advice_on_models(source: object) -> str:
    libraries = {kind.__module__.partition(".")[0] for kind in type(source).__mro__}
    if "torch" in libraries:
        return (
            '. Use torch.compile(model, backend="cudnn_compile"), or save the model with torch.export.save and give '
            "that file to cudnn_compile.import_model or `cudnn-compile import`"
        )
    if type(source).__name__ == "ModelProto":
        return ". Save the model, and give that file to cudnn_compile.import_model or `cudnn-compile import`"
    return ". Its graph is `.document`" if type(source).__name__ == "Imported" else ""


def _in_order(diagnostics: list[Diagnostic]) -> list[Diagnostic]:
    return sorted(diagnostics, key=lambda each: (each.line, each.column))
