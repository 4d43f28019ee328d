"""Running a contraction whose sizes vary on an engine for fixed ones: those of its band's largest setting.

Its tensors are copied into the start of larger ones in the workspace, and its results out of such ones. That is exact
for a plain product or a convolution with pointwise work after it, since each varying axis is then one of two kinds:

- No result mixes its rows: a product's batch, M and N, or the batch of a convolution or of its data gradient. The
  padding may hold anything.
- It is summed over: a product's K, or the batch of a weight gradient. Both operands are padded with zeros.

Attention is not padded like this, since its engines take lengths: see `passes.ops.attention_layouts`.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from math import prod, sqrt

from cudnn_compile.devices import Device
from cudnn_compile.ir import Graph, Node, Shape, Tensor, packed_strides
from cudnn_compile.ir.regions import extract
from cudnn_compile.ops.convolution import Convolution, ConvWgrad
from cudnn_compile.ops.indexing import Pad
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.ops.pointwise import Pointwise
from cudnn_compile.ops.shapes import packed_like, trimmed
from cudnn_compile.passes.cost import expected_us
from cudnn_compile.passes.editing import Editor
from cudnn_compile.sizes import band_of, most, varies
from cudnn_compile.sizes.samples import edges

# Two axes that vary, as a batch and a length do, need not reach their largest together. The padded tensor has both.
_MOST_GROWTH, _SMALL_BYTES = 8, 2**20


def largest(dim: Shape) -> Shape:
    return tuple(map(most, dim))


def is_affordable(tensor: Tensor, padded_dim: Shape) -> bool:
    """Whether a padded copy is not much larger than the tensor itself may be."""
    return prod(padded_dim) <= max(_MOST_GROWTH * most(tensor.size), _SMALL_BYTES // tensor.dtype.size)


def add_zeros(editor: Editor, served: Node, name: str, dim: Shape, stride: Shape) -> str:
    """Adds a copy of a tensor with these larger dims, and zeros after its own elements."""
    amounts = tuple(padded - own for padded, own in zip(dim, editor.tensors[name].dim, strict=True))
    padded = editor.tensor_like(name, dim=dim, stride=stride)
    editor.add(Node(served.name, Pad((0,) * len(dim), amounts), {"X": name}, {"Y": padded}))
    return padded


def handicap(region: Graph, device: Device) -> float:
    """What a padded engine's estimate is multiplied by, to compare it with kernels whose time follows the sizes.

    Those are estimated at the typical sizes. If these lie high in the band, padding must still win in its middle.
    """
    assert region.band
    times_us = [expected_us(region.at(setting), device, 1) for setting in edges(region.band)]
    return max(1.0, expected_us(region, device, 1) / sqrt(min(times_us) * max(times_us)))


def _needing_zeros(node: Node, region: Graph) -> Collection[str] | None:
    """The operands whose padding is summed over. None if no padding is exact."""
    others = [each for each in region.nodes if each is not node]
    has_varying_numbers = band_of((region.having("constant"), [each.op for each in region.nodes]))
    if has_varying_numbers or not all(isinstance(each.op, Pointwise) for each in others):
        return None
    operands = set(node.inputs.values())
    if not region.producers.keys().isdisjoint(operands):
        return None
    if type(node.op) is Matmul:  # the blocks of any scales would depend on the dims
        return operands if varies(region.tensors[node.inputs["A"]].dim[-1]) else ()
    if isinstance(node.op, Convolution):
        x, w, y = node.op.tensors(node, region)
        if not varies(*x.dim[1:], *w.dim, *y.dim[1:]):
            return operands if isinstance(node.op, ConvWgrad) else ()
    return None


def _has_one_axis_of_rows(node: Node, region: Graph) -> bool:
    """Whether a product's batch axes can join M in every tensor. Then no padding lies between sequences."""
    if not isinstance(node.op, Matmul) or any(getattr(each.op, "mode", "") == "GEN_INDEX" for each in region.nodes):
        return False
    b, rows = region.tensors[node.inputs["B"]], trimmed(region.tensors[node.outputs["C"]].dim[:-1])
    is_shared = len(trimmed(b.dim)) <= 2 and not varies(*b.dim) and len(region.consumers[b.name]) == 1
    others = (tensor for tensor in region.tensors.values() if tensor is not b)
    are_alike = all(trimmed(each.dim[:-1]) in (rows, ()) and not varies(each.dim[-1]) for each in others)
    return is_shared and are_alike and len(rows) > 1


@dataclass(frozen=True)
class Padding:
    """`graph` has the copies too. `parts` are each copy, and the region of fixed sizes among them.

    `copies` are those, as a destination and a source, that move no element if both start at one address.
    """

    graph: Graph
    parts: list[Graph]
    copies: tuple[tuple[str, str], ...]


class _Padder(Editor):
    def __init__(self, region: Graph, node: Node, needing_zeros: Collection[str]) -> None:
        super().__init__(region)
        self.served, self.needing_zeros = node, needing_zeros
        self.joins_rows = _has_one_axis_of_rows(node, region)
        self.windows: dict[str, tuple[str, int]] = {}
        self.copies: list[tuple[str, str]] = []

    def fixed(self, tensor: Tensor) -> Tensor:
        if self.joins_rows and varies(*tensor.dim):
            dim = (*(1,) * (len(tensor.dim) - 2), most(prod(tensor.dim[:-1])), tensor.dim[-1])
            return replace(tensor, dim=dim, stride=packed_strides(dim))
        return replace(tensor, dim=largest(tensor.dim), stride=packed_like(tensor, largest(tensor.dim)))

    def _with_window(self, tensor: Tensor) -> tuple[str, str, bool]:
        """Adds the padded tensor, and a window on the elements in use. Tells whether that lies as `tensor` does."""
        fixed = self.fixed(tensor)
        padded = self.tensor_like(tensor.name, dim=fixed.dim, stride=fixed.stride)
        is_joined = self.joins_rows and varies(*tensor.dim)
        window = self.tensor_like(tensor.name, stride=packed_strides(tensor.dim) if is_joined else fixed.stride)
        self.windows[window] = padded, 0
        return padded, window, self.tensors[window].strides_over(tensor.dim) == tensor.strides_over(tensor.dim)

    def copy_in(self, tensor: Tensor) -> str:
        if tensor.name in self.needing_zeros:
            fixed = self.fixed(tensor)
            return add_zeros(self, self.served, tensor.name, fixed.dim, fixed.stride)
        padded, window, lies_alike = self._with_window(tensor)
        self.pointwise(self.served, "IDENTITY", window, tensor.name)
        self.copies += [(window, tensor.name)] * lies_alike
        return padded

    def copy_out(self, tensor: Tensor) -> str:
        padded, window, lies_alike = self._with_window(tensor)
        self.pointwise(self.graph.producers[tensor.name], "IDENTITY", tensor.name, window)
        self.copies += [(tensor.name, window)] * lies_alike
        return padded


def padding_of(region: Graph) -> Padding | None:
    """None if the region's sizes are fixed, or padding them would not be exact, or would take too much memory."""
    node = region.contraction
    if not region.band or node is None or (needing_zeros := _needing_zeros(node, region)) is None:
        return None
    padder = _Padder(region, node, needing_zeros)
    varying = [tensor for tensor in region.tensors.values() if varies(*tensor.dim, *tensor.stride)]
    if not all(is_affordable(tensor, padder.fixed(tensor).dim) for tensor in varying):
        return None
    names = {tensor.name: padder.copy_in(tensor) for tensor in varying if tensor.role == "input"}
    first = len(padder.nodes)
    names |= {tensor.name: padder.copy_out(tensor) for tensor in varying if tensor.role == "output"}
    padder.tensors |= {tensor.name: padder.fixed(tensor) for tensor in varying if tensor.role == "virtual"}

    def on_padded(each: Node) -> Node:
        inputs, outputs = ({port: names.get(n, n) for port, n in side.items()} for side in (each.inputs, each.outputs))
        return replace(each, inputs=inputs, outputs=outputs)

    before, after = ([[copy] for copy in copies] for copies in (padder.nodes[:first], padder.nodes[first:]))
    stages = [*before, list(map(on_padded, region.nodes)), *after]
    nodes = tuple(each for stage in stages for each in stage)
    graph = replace(region, tensors=padder.tensors, nodes=nodes, windows=padder.windows)
    stored = {*names, *names.values(), *padder.windows, *(tensor.name for tensor in region.having("output"))}
    return Padding(graph, [extract(graph, stage, stored) for stage in stages], tuple(padder.copies))
