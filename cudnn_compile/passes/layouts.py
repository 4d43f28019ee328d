"""Channels last for the virtual images between convolutions, whatever layout they inherited.

Tensor cores need it, so each convolution would otherwise copy its image there and back. Images that meet in other
nodes form a group, and take one layout, since such a node is slow on two.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from math import prod

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Node, Shape, Tensor
from cudnn_compile.ir.disjoint_sets import DisjointSets
from cudnn_compile.ops.convolution import Convolution
from cudnn_compile.ops.indexing import AlongAxis
from cudnn_compile.ops.shapes import channels_last, packed_like
from cudnn_compile.ops.views import Concatenate, Slice, View


def _is_image(tensor: Tensor) -> bool:
    """Whether it has channels and pixels, so that their order matters."""
    return len(tensor.dim) > 2 and tensor.dim[1] > 1 and prod(tensor.dim[2:]) > 1


def _keeps_axes(node: Node) -> bool:
    is_in_place = node.op.pattern in ("elementwise", "rows") and not isinstance(node.op, AlongAxis)
    return is_in_place or isinstance(node.op, Slice | Concatenate)


def _images_on_tensor_cores(node: Node, graph: Graph) -> list[Tensor]:
    if not isinstance(node.op, Convolution):
        return []
    x, _, y = node.op.tensors(node, graph)
    dtypes = [graph.tensors[name].dtype for name in node.inputs.values()]
    fits = all(dtype.size <= 2 or (dtype is DType.FLOAT and graph.allows_tf32(node)) for dtype in dtypes)
    return [x, y] if fits else []


class _Chooser:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.tensors, self.groups = graph, dict(graph.tensors), DisjointSets()
        self.free: set[str] = set()  # the images that a node may write in any layout
        self.summed: set[str] = set()
        for node in graph.nodes:
            if _keeps_axes(node):
                images = [name for name in self._of_largest_rank(node) if _is_image(graph.tensors[name])]
                self.groups.join(images)
                self.summed.update(images if node.op.pattern == "rows" else ())
            results = [graph.tensors[name] for name in node.outputs.values()]
            written = results if _keeps_axes(node) else _images_on_tensor_cores(node, graph)
            self.free.update(t.name for t in results if t in written and t.role == "virtual" and _is_image(t))
        self.members: dict[str, list[str]] = defaultdict(list)
        for name in (name for name, tensor in graph.tensors.items() if _is_image(tensor)):
            self.members[self.groups.root(name)].append(name)
        convolved = (image.name for node in graph.contractions for image in _images_on_tensor_cores(node, graph))
        self.copies = Counter(self.groups.root(name) for name in convolved if name in self.free)
        self.choices: dict[str, bool] = {}

    def _of_largest_rank(self, node: Node) -> list[str]:
        ranks = {name: len(self.tensors[name].dim) for name in (*node.inputs.values(), *node.outputs.values())}
        largest = max(ranks.values())
        return [name for name, rank in ranks.items() if rank == largest]

    def _takes_channels_last(self, name: str) -> bool:
        """Whether the group would save more copies than its given layouts would cost. Sums read those twice."""
        group = self.groups.root(name)
        if group not in self.choices:
            members = self.members[group]
            others = [each for each in members if each not in self.free and self.tensors[each].axis_order[-1] != 1]
            cost = len(others) * (1 if self.summed.isdisjoint(members) else 2)
            self.choices[group] = self.copies[group] > cost
        return self.choices[group]

    def _inherited(self, node: Node, result: Tensor) -> Shape:
        """The strides that inference would give a result, now that an operand has other ones."""
        changed = [
            self.tensors[name] for name in node.inputs.values() if self.tensors[name] != self.graph.tensors[name]
        ]
        if changed and isinstance(node.op, View):
            return node.op.packed_result(changed[0])
        model = next((tensor for tensor in changed if tensor.dim == result.dim and _keeps_axes(node)), None)
        return packed_like(model) if model else result.stride

    def result(self) -> Graph:
        for node in self.graph.nodes:
            for result in (self.tensors[name] for name in node.outputs.values()):
                if result.name in self.free and self._takes_channels_last(result.name):
                    is_so = result.axis_order[-1] == 1
                    stride = result.stride if is_so else channels_last(result.dim)
                else:
                    stride = self._inherited(node, result) if result.role == "virtual" else result.stride
                self.tensors[result.name] = replace(result, stride=stride)
        return replace(self.graph, tensors=self.tensors)


def choose_layouts(graph: Graph) -> Graph:
    has_convolutions = any(isinstance(node.op, Convolution) for node in graph.contractions)
    return _Chooser(graph).result() if has_convolutions else graph
