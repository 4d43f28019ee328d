"""From Dynamo's graph, through AOTAutograd, to graphs of ATen operators: one for inference, or two for training."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule

from cudnn_compile.dynamo import cuda_graphs, formulas, fused_layers, reporting, whole_ops, whole_resizing
from cudnn_compile.dynamo.floats import Floats
from cudnn_compile.dynamo.forecast import Cause
from cudnn_compile.dynamo.naming import users_name
from cudnn_compile.dynamo.options import Options
from cudnn_compile.dynamo.saving import split_passes
from cudnn_compile.dynamo.shapes import ByShape
from cudnn_compile.dynamo.traced import Traced
from cudnn_compile.importing.aten.complex_numbers import rewrite_complex
from cudnn_compile.importing.aten.converters import decompositions


class _Backend:
    """`torch.compile` calls it with each graph that Dynamo traces, and calls `reset` from `torch.compiler.reset`."""

    __name__ = "cudnn_compile"

    def __init__(self) -> None:
        self._floats = Floats()

    def __call__(
        self,
        module: GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        torch._dynamo.eval_frame.cached_backends[id(self)] = self  # those that a reset calls, and then forgets
        cause = _cause_of_symbols(example_inputs)
        passes = _Passes(Options.of(mode, options), _source_names(module), cause)
        if cause == "all":
            self._floats.fix_unchanged(module.graph)
        formulas.replace(module.graph)
        whole_ops.keep_layouts(module.graph)
        module.recompile()
        trace = aot_autograd(
            inference_compiler=passes.inference,
            fw_compiler=passes.forward,
            bw_compiler=passes.backward,
            partition_fn=split_passes,
            decompositions=decompositions() | fused_layers.DECOMPOSITIONS,
            keep_inference_input_mutations=True,
        )
        with (
            whole_ops.in_place_of_pytorchs(),
            whole_resizing.in_place_of_pytorchs(),
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        ):
            compiled = trace(module, example_inputs)
        self._floats.release()
        return compiled

    def reset(self) -> None:
        self._floats = Floats()
        reporting.forget()
        cuda_graphs.reset()


backend = _Backend()


def _metadata() -> Any:
    context = torch._guards.TracingContext.try_get()
    return context and context.fw_metadata


def _cause_of_symbols(inputs: Sequence[Any]) -> Cause:
    if not torch._dynamo.config.assume_static_by_default:
        return "all"
    return "marked" if any(getattr(each, "_dynamo_dynamic_indices", None) for each in inputs) else "changed"


def _source_names(module: GraphModule) -> list[str | None]:
    """What the user's code calls each input, such as `layers.0.weight`."""
    names = []
    for node in module.graph.find_nodes(op="placeholder"):
        source = getattr(getattr(node, "_dynamo_source", None), "name", None)
        name = users_name(source) if isinstance(source, str) else ""
        names.append(name or None)
    return names


class _Passes:
    """AOTAutograd's three compilers. They only take note of a graph: its plans are compiled when it is called."""

    def __init__(self, options: Options, source_names: Sequence[str | None], cause: Cause) -> None:
        self._options, self._source_names, self._cause = options, source_names, cause
        self._names: dict[str, str] = {}
        self._forward: ByShape | None = None
        self._replays = cuda_graphs.Replays() if options.cuda_graphs else None

    def inference(self, module: GraphModule, _: Any) -> Callable[..., Any]:
        rewrite_complex(module)
        return self._first("inference", module)

    def forward(self, module: GraphModule, _: Any) -> Callable[..., Any]:
        if metadata := _metadata():
            metadata.bw_donated_idxs = []  # no plan overwrites a saved tensor, so `retain_graph` may come at any time
        self._forward = self._first("forward", module)
        return self._forward

    def _first(self, name: str, module: GraphModule) -> ByShape:
        placeholders = module.graph.find_nodes(op="placeholder")
        if len(placeholders) == len(self._source_names):  # else AOTAutograd has added, merged or unwrapped some
            pairs = zip(placeholders, self._source_names, strict=True)
            self._names = {node.name: source for node, source in pairs if source}
        static = metadata.static_input_indices if (metadata := _metadata()) else ()
        return ByShape(Traced(name, module, self._names, frozenset(static), self._options), self._replays, self._cause)

    def backward(self, module: GraphModule, _: Any) -> Callable[..., Any]:
        placeholders = module.graph.find_nodes(op="placeholder")
        saved = frozenset(position for position, node in enumerate(placeholders) if "tangents" not in node.name)
        traced = Traced("backward", module, self._names, saved, self._options)
        return ByShape(traced, self._replays, self._cause, self._forward)
