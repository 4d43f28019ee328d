"""A traced graph may have symbolic sizes, and a plan may not. So each set of sizes gets plans of its own."""

import operator
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from cudnn_compile.dynamo import building, gpu
from cudnn_compile.dynamo.cuda_graphs import Replays
from cudnn_compile.dynamo.traced import Boxed, Traced, bytes_of, device_of, owner_of
from cudnn_compile.dynamo.whole_ops import needs_our_kernels
from cudnn_compile.importing.aten.sizes import Sizes

_CROWDING_SHARE = 0.25  # of the GPU's free memory
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)


class ByShape:
    """A traced graph as a `Boxed` call, which compiles whenever it meets new sizes, or new settings of PyTorch's."""

    def __init__(self, traced: Traced, replays: Replays | None) -> None:
        self._boxed_call = True
        self._traced, self._replays = traced, replays
        self._readers = _symbol_readers(traced.module.graph)
        self._built: dict[Hashable, Boxed] = {}
        self._past_the_limit: Boxed | None = None
        self._lock = threading.Lock()
        self.backward: ByShape | None = None  # of a forward pass

    def __call__(self, arguments: list[Any]) -> Any:
        values = tuple([read(arguments) for read in self._readers.values()])
        key = values, _settings()
        return (self._built.get(key) or self._build(key, values))(arguments)

    def _build(self, key: Hashable, values: Sequence[Any]) -> Boxed:
        with self._lock:
            if key in self._built:
                return self._built[key]
            may_leave = not any(map(needs_our_kernels, self._traced.module.graph.nodes))
            if len(self._built) >= self._traced.options.max_shapes and may_leave:
                if self._past_the_limit is None:
                    reason = f"it has met more sets of sizes than max_shapes, which is {len(self._built)}"
                    self._past_the_limit = building.leave_whole(self._traced, reason, self._replays)
                return self._past_the_limit
            sizes = Sizes(dict(zip(self._readers, values, strict=True)))
            graph = _with_numbers(self._traced.module.graph, sizes)
            self._built[key] = building.build(self._traced, graph, sizes, self._replays)
            if self.backward and _crowds_the_gpu(graph, sizes):
                self.backward._build_ahead(sizes)
            return self._built[key]

    def _build_ahead(self, sizes: Sizes) -> None:
        if self._readers.keys() <= sizes.symbols.keys():
            values = tuple(sizes.symbols[symbol] for symbol in self._readers)
            self._build((values, _settings()), values)


def _crowds_the_gpu(forward: Graph, sizes: Sizes) -> bool:
    """Whether what it saves may leave too little memory to tune and verify the backward pass afterwards."""
    results = set(map(owner_of, forward.output_node().all_input_nodes))
    saved = sum(bytes_of(node, sizes) for node in results if node.op != "placeholder")
    device = device_of(forward)
    return device is not None and saved > _CROWDING_SHARE * gpu.free_bytes(device)


def _settings() -> Hashable:
    """Those that a plan follows. Dynamo guards only some of them, and none in a backward pass."""
    precision = torch._C._get_fp32_precision_getter
    return precision("cuda", "matmul"), precision("cuda", "conv"), building.must_be_deterministic()


def _symbol_readers(graph: Graph) -> dict[Any, Callable[[Sequence[Any]], Any]]:
    """For each symbol, a call that finds its value in the arguments. One that depends on data gets none."""
    readers: dict[Any, Callable[[Sequence[Any]], Any]] = {}

    def add(size: Any, read: Callable[[Sequence[Any]], Any]) -> None:
        if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and not free_unbacked_symbols(size):
            readers.setdefault(size.node.expr, read)

    examples = list(enumerate(node.meta.get("val") for node in graph.find_nodes(op="placeholder")))
    for position, example in examples:
        add(example, operator.itemgetter(position))
    for position, example in examples:
        if isinstance(example, torch.Tensor) and example.layout == torch.strided:
            for axis in range(example.ndim):
                add(example.shape[axis], _reader(position, "size", axis))
                add(example.stride(axis), _reader(position, "stride", axis))
    return readers


def _reader(position: int, method: str, axis: int) -> Callable[[Sequence[Any]], Any]:
    read = operator.methodcaller(method, axis)
    return lambda arguments: read(arguments[position])


def _with_numbers(graph: Graph, sizes: Sizes) -> Graph:
    """A copy of the graph, with numbers in place of the nodes that compute from its sizes alone."""
    copy = Graph()
    results: dict[Node, Any] = {}
    for node in graph.nodes:
        number = _number(node, results, sizes)
        if number is None or node.op == "placeholder":
            results[node] = copy.node_copy(node, results.__getitem__)
        if number is not None:
            results[node] = number
    return copy


def _number(node: Node, results: dict[Node, Any], sizes: Sizes) -> Any:
    example = node.meta.get("val")
    if isinstance(example, torch.SymInt) and example.node.expr.free_symbols <= sizes.symbols.keys():
        return sizes.one(example)
    if node.op != "call_function" or not isinstance(example, _NUMBERS):
        return None
    if any(isinstance(results[operand], Node) for operand in node.all_input_nodes):
        return example if isinstance(example, int) else None  # such as a size that was static after all
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), results.__getitem__)
    return node.target(*args, **kwargs)
