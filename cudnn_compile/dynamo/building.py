"""An arranged graph, as a Python function that calls its plans and whatever is left to PyTorch."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from cudnn_compile.diagnostics import Error
from cudnn_compile.dynamo import compiling, reporting
from cudnn_compile.dynamo.arranging import Arranged, arrange, static_inputs
from cudnn_compile.dynamo.calling_graph import calling_graph
from cudnn_compile.dynamo.calls import PlanCall
from cudnn_compile.dynamo.cuda_graphs import Replays
from cudnn_compile.dynamo.partition import Piece
from cudnn_compile.dynamo.traced import Boxed, Traced, device_of
from cudnn_compile.dynamo.whole_ops import needs_our_kernels
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.runtime.plan import Plan

_log = logging.getLogger(__name__)


def must_be_deterministic() -> bool:
    return bool(torch.are_deterministic_algorithms_enabled() or torch._C._get_cudnn_deterministic())


def leave_whole(traced: Traced, reason: str, replays: Replays | None) -> Boxed:
    lines = (f"all of it: {reason}",)
    _check_may_leave(traced, traced.module.graph.nodes, lines)
    reporting.record(reporting.Report(traced.name, (), (), lines, 0.0))
    graph = Graph()
    graph.output(graph.graph_copy(traced.module.graph, {}))
    run = _boxed(traced, graph).forward
    return replays.skip(traced, run) if replays else run


def build_static(arranged: Arranged, replays: Replays | None, started: float) -> Boxed:
    """The nodes of a plan that does not compile are left to PyTorch. `started` is a time, for the report."""
    failed: dict[str, str] = {}
    while True:
        contents, errors = _compile_all(arranged)
        if not errors:
            return _assemble(arranged, contents, replays, started)
        for piece, error in errors.items():
            if not arranged.traced.options.fallback:
                raise error
            failed |= {node.name: f"their plan did not compile: {error}" for node in piece.nodes}
        arranged = arrange(arranged.traced, arranged.sizes, failed)


def build_ranged(arranged: Arranged, replays: Replays | None, started: float) -> Boxed | None:
    """None if a plan does not compile, since a static one still may."""
    contents, errors = _compile_all(arranged)
    for error in errors.values():
        _log.warning("cudnn_compile could not build a plan with ranges, and builds a static one: %s", error)
    return None if errors else _assemble(arranged, contents, replays, started)


def _left_lines(arranged: Arranged) -> tuple[str, ...]:
    return reporting.describe({node: reason for node, reason in arranged.left.items() if reason})


def _compile_all(arranged: Arranged) -> tuple[dict[Piece, PlanFile], dict[Piece, Error]]:
    _check_may_leave(arranged.traced, list(arranged.left), _left_lines(arranged))
    documents = [translation.document for translation in arranged.translations.values()]
    if must_be_deterministic():
        for document in documents:
            document["deterministic"] = True
    compiled = compiling.compile_all(documents, device_of(arranged.graph), arranged.traced.options) if documents else []
    results = dict(zip(arranged.translations, compiled, strict=True))
    errors = {piece: result for piece, result in results.items() if isinstance(result, Error)}
    return {piece: result for piece, result in results.items() if not isinstance(result, Error)}, errors


def _assemble(arranged: Arranged, contents: Mapping[Piece, PlanFile], replays: Replays | None, started: float) -> Boxed:
    traced, graph, translations = arranged.traced, arranged.graph, arranged.translations
    device, arguments = device_of(graph), set(graph.find_nodes(op="placeholder")) - static_inputs(traced, graph)
    calls = {
        piece: PlanCall(piece, translations[piece], content, arranged.sizes, device, arguments)
        for piece, content in contents.items()
    }
    documents = tuple(translation.document for translation in translations.values())
    plans, seconds = tuple(map(Plan, contents.values())), time.perf_counter() - started
    reporting.record(reporting.Report(traced.name, documents, plans, _left_lines(arranged), seconds))
    module = _boxed(traced, calling_graph(arranged, calls))
    run = replays.wrap(traced, graph, module, device) if replays else module.forward
    return _with_held_tensors(run, graph, list(calls.values()))


def _check_may_leave(traced: Traced, nodes: Sequence[Node], lines: tuple[str, ...]) -> None:
    if lines and not traced.options.fallback:
        raise reporting.refusal(traced.name, lines, "the option `fallback` is off")
    if any(map(needs_our_kernels, nodes)):
        raise reporting.refusal(traced.name, lines, "attention with dropout cannot be left to PyTorch")


def _boxed(traced: Traced, graph: Graph) -> GraphModule:
    graph.set_codegen(torch.fx.graph._BoxedCodeGen())
    return GraphModule(traced.module, graph)


def _with_held_tensors(run: Boxed, graph: Graph, calls: Sequence[PlanCall]) -> Boxed:
    """Weights are prepared outside `run`, which a CUDA graph may stand for."""
    positions = {node: position for position, node in enumerate(graph.find_nodes(op="placeholder"))}
    holders = [(call.held, [positions[node] for node in call.held.sources]) for call in calls if call.held.count]

    def call(arguments: list[Any]) -> Any:
        for held, sources in holders:
            arguments += held.tensors([arguments[position] for position in sources])
        return run(arguments)

    return call if holders else run
