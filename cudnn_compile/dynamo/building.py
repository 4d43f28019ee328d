"""A traced graph at fixed sizes, as a Python function that calls its plans and whatever is left to PyTorch."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from cudnn_compile.diagnostics import Error, UnsupportedError
from cudnn_compile.dynamo import compiling, cuts, gpu, reporting
from cudnn_compile.dynamo.calls import PlanCall
from cudnn_compile.dynamo.cuda_graphs import Replays
from cudnn_compile.dynamo.leaving import left_to_pytorch
from cudnn_compile.dynamo.partition import Piece, Step, is_update, partition
from cudnn_compile.dynamo.traced import Boxed, Layout, Traced, device_of, written_inputs
from cudnn_compile.dynamo.translating import NodesRefused, Translation, translate
from cudnn_compile.dynamo.whole_ops import needs_our_kernels
from cudnn_compile.importing.aten.sizes import Sizes
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.runtime.plan import Plan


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


def build(traced: Traced, graph: Graph, sizes: Sizes, replays: Replays | None) -> Boxed:
    """`graph` is the traced one, with numbers for its symbolic `sizes`."""
    started = time.perf_counter()
    device = device_of(graph)
    if device:
        gpu.check_is_not_capturing(device, "compile a graph")
    frozen = _frozen(traced, graph)
    refused: dict[Node, str] = {}
    while True:  # each round leaves more to PyTorch, and nearly every graph takes one or two
        left = left_to_pytorch(graph, refused, device, sizes)
        steps = partition(graph, left, cuts.choose(traced, graph, sizes), sizes)
        translations, newly_refused = _translate_all(steps, traced, sizes, frozen)
        if not newly_refused:
            lines = reporting.describe({node: reason for node, reason in left.items() if reason})
            _check_may_leave(traced, list(left), lines)
            contents, newly_refused = _compile_all(translations, traced, device)
        if not newly_refused:
            break
        assert not newly_refused.keys() <= refused.keys()
        refused |= newly_refused

    arguments = set(graph.find_nodes(op="placeholder")) - _static(traced, graph)
    calls = {
        piece: PlanCall(piece, translations[piece], contents[piece], sizes, device, arguments) for piece in contents
    }
    documents = tuple(translation.document for translation in translations.values())
    plans = tuple(map(Plan, contents.values()))
    reporting.record(reporting.Report(traced.name, documents, plans, lines, time.perf_counter() - started))
    module = _boxed(traced, _calling_graph(graph, steps, calls, sizes))
    run = replays.wrap(traced, graph, module, device) if replays else module.forward
    return _with_held_tensors(run, graph, list(calls.values()))


def _frozen(traced: Traced, graph: Graph) -> set[Node]:
    """With `freeze`, the parameters and buffers of an inference graph, but for those that it writes."""
    if not traced.options.freeze or traced.name != "inference":
        return set()
    return _static(traced, graph) - written_inputs(graph)


def _static(traced: Traced, graph: Graph) -> set[Node]:
    placeholders = graph.find_nodes(op="placeholder")
    return {placeholders[position] for position in traced.static}


def _translate_all(
    steps: Sequence[Step], traced: Traced, sizes: Sizes, frozen: set[Node]
) -> tuple[dict[Piece, Translation], dict[Node, str]]:
    translations, refused = {}, dict[Node, str]()
    for piece in steps:
        if isinstance(piece, Piece):
            try:
                if translation := translate(piece, traced, sizes, frozen):
                    translations[piece] = translation
            except NodesRefused as error:
                refused |= error.reasons
            except UnsupportedError as error:
                refused |= dict.fromkeys(piece.nodes, str(error))
    return translations, refused


def _compile_all(
    translations: Mapping[Piece, Translation], traced: Traced, device: torch.device
) -> tuple[dict[Piece, PlanFile], dict[Node, str]]:
    documents = [translation.document for translation in translations.values()]
    if must_be_deterministic():
        for document in documents:
            document["deterministic"] = True
    results = compiling.compile_all(documents, device, traced.options) if documents else []
    contents, refused = {}, dict[Node, str]()
    for piece, result in zip(translations, results, strict=True):
        if not isinstance(result, Error):
            contents[piece] = result
        elif traced.options.fallback:
            refused |= dict.fromkeys(piece.nodes, f"their plan did not compile: {result}")
        else:
            raise result
    return contents, refused


def _check_may_leave(traced: Traced, nodes: Sequence[Node], lines: tuple[str, ...]) -> None:
    if lines and not traced.options.fallback:
        raise reporting.refusal(traced.name, lines, "the option `fallback` is off")
    if any(map(needs_our_kernels, nodes)):
        raise reporting.refusal(traced.name, lines, "attention with dropout cannot be left to PyTorch")


def _calling_graph(graph: Graph, steps: Sequence[Step], calls: Mapping[Piece, PlanCall], sizes: Sizes) -> Graph:
    """It takes the graph's inputs, and then the tensors that each call holds."""
    outer = Graph()
    results = {node: outer.node_copy(node) for node in graph.find_nodes(op="placeholder")}
    held = {piece: [outer.placeholder("held") for _ in range(call.held.count)] for piece, call in calls.items()}
    for node in outer.nodes:
        node.target = node.name

    def result(node: Node) -> Node:
        if node not in results:  # a view or a constant, or an update that its piece has done
            results[node] = result(node.args[0]) if is_update(node) else outer.node_copy(node, result)
        return results[node]

    for step in steps:
        if isinstance(step, Node):
            results[step] = outer.node_copy(step, result)
            continue
        results |= {value: results[target] for value, target in step.written_to.items()}
        if step not in calls:  # none of its results has an element
            for node in step.outputs:
                layout, device = Layout.of(node, sizes), node.meta["val"].device
                placement = {"dtype": layout.dtype, "device": device}
                results[node] = outer.call_function(torch.empty_strided, (layout.dim, layout.stride), placement)
            continue
        operands = (*map(result, calls[step].inputs), *held[step])
        made = torch.fx.Proxy(outer.call_function(_as_function(calls[step]), operands))
        results |= {node: made[position].node for position, node in enumerate(step.outputs)}
    outer.node_copy(graph.output_node(), result)
    return outer


def _as_function(call: PlanCall) -> Callable[..., Any]:
    def run_plan(*tensors: torch.Tensor) -> list[torch.Tensor]:
        return call(tensors)

    return run_plan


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
