"""Quantized operands: a product reads the 8-bit values themselves, so that no dequantized copy is ever stored.

A scale for a tensor, a row or a column moves behind the product. A scale for each block along K becomes an input of it.
INT4 counts as 8 bits here. Its blocks may have offsets too. With few rows those are an input as well, and with more
they become a second, far smaller product.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from math import prod

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Node, Shape, Tensor, packed_strides
from cudnn_compile.ops.experts import GroupedMatmul
from cudnn_compile.ops.matmul import K_AXIS, BlockScaledMatmul, Matmul, OffsetMatmul, ScaleBlocks
from cudnn_compile.ops.pointwise import Pointwise
from cudnn_compile.ops.reduction import Reduction
from cudnn_compile.ops.views import Reshape, Transpose
from cudnn_compile.passes.composing import Composition
from cudnn_compile.passes.editing import Editor
from cudnn_compile.sizes import most

_LEAST_BLOCK = 32  # terms: a main loop applies scales between its steps
_MOST_STREAMED_ROWS = 32  # as the `stream` kernels take

# An axis of a dequantized tensor as its factors, outermost first. Each is a size, and the axis of the scale that runs
# along it, or None where the scale is broadcast.
Factors = list[tuple[int, int | None]]


@dataclass(frozen=True)
class _Quantized:
    """An operand that is `views` of the 8-bit `values`, times `scale` if there is one.

    An `offset` has the dims of the scale. It is added last or, if it `is_zero_point`, subtracted before the scaling.
    """

    values: str
    views: list[Node]
    scale: str | None = None
    blocks: ScaleBlocks = ()
    offset: str | None = None
    is_zero_point: bool = False


def _is_8bit(tensor: Tensor) -> bool:
    return tensor.dtype.size == 1 and tensor.dtype is not DType.BOOLEAN and tensor.role not in ("constant", "scalar")


def _reshaped(axes: list[Factors], dim: Shape) -> list[Factors] | None:
    """None if a new axis would split one along which the scale runs."""
    waiting: Factors = []
    for size, scale_axis in (factor for factors in axes for factor in factors):
        if waiting and scale_axis is None and waiting[-1][1] is None:
            size *= waiting.pop()[0]
        waiting.append((size, scale_axis))
    result = []
    for wanted in dim:
        factors: Factors = []
        while (missing := wanted // prod(size for size, _ in factors)) > 1:
            size, scale_axis = waiting.pop(0)
            if missing % size and (scale_axis is not None or size % missing):
                return None
            if missing % size:
                waiting.insert(0, (size // missing, None))
            factors.append((min(size, missing), scale_axis))
        result.append(factors)
    return result


def _scale_blocks(dim: Shape, scale: Tensor, views: list[Node]) -> ScaleBlocks | None:
    """How a scale that broadcasts to `dim` covers the result of `views`, if it is in even blocks along each axis."""
    axes: list[Factors] = []
    for axis, size in enumerate(dim, len(scale.dim) - len(dim)):
        axes.append([(size, axis if axis >= 0 and scale.dim[axis] > 1 else None)] if size > 1 else [])
    for view in views:
        if isinstance(view.op, Transpose):
            axes = [axes[axis] for axis in view.op.permutation]
        elif isinstance(view.op, Reshape):
            reshaped = _reshaped(axes, view.op.dim)
            if reshaped is None:
                return None
            axes = reshaped
    if any(scale_axis is not None for factors in axes for _, scale_axis in factors[1:]):
        return None
    return tuple(
        (prod(size for size, scale_axis in factors if scale_axis is None), factors[0][1] if factors else None)
        for factors in axes
    )


class _Folder(Editor):
    def __init__(self, graph: Graph, always_rounded: Container[str]) -> None:
        super().__init__(graph)
        self.always_rounded = always_rounded

    def _before_widening(self, name: str) -> str:
        """The 8-bit tensor of which this one is an exact cast, or else itself."""
        maker, dtype = self.graph.producers.get(name), self.tensors[name].dtype
        is_cast = maker is not None and maker.op == Pointwise("IDENTITY") and dtype.is_float and dtype.size > 1
        return maker.inputs["IN_0"] if maker and is_cast and _is_8bit(self.tensors[maker.inputs["IN_0"]]) else name

    def _quantized(self, node: Node, port: str) -> _Quantized | None:
        name, views = node.inputs[port], list[Node]()
        while (maker := self.graph.producers.get(name)) and isinstance(maker.op, Reshape | Transpose):
            if self.tensors[maker.inputs["X"]].dtype is not self.tensors[name].dtype:
                break
            views.insert(0, maker)
            name = maker.inputs["X"]
        if (values := self._before_widening(name)) != name:
            return _Quantized(values, views)
        result = self.tensors[name]
        if not (result.dtype.is_float and result.dtype.size in (2, 4)) or name in self.always_rounded:
            return None
        for found in self._scalings(name):
            assert found.scale
            blocks = _scale_blocks(result.dim, self.tensors[found.scale], views)
            if not blocks or self.tensors[found.values].dim != result.dim:
                continue
            terms, counted_by = blocks[K_AXIS[port]]
            takes_offset = port == "B" and all(size == 1 for size, _ in (*blocks[:-2], blocks[-1]))
            if (counted_by is None or terms % _LEAST_BLOCK == 0) and (takes_offset or not found.offset):
                return replace(found, views=views, blocks=blocks)
        return None

    def _operands_of(self, name: str, mode: str) -> list[tuple[str, str]]:
        """The operands of the node that makes this tensor, if it has that mode: in each order that means the same."""
        maker = self.graph.producers.get(name)
        if not (maker and maker.op == Pointwise(mode)):
            return []
        left, right = maker.inputs["IN_0"], maker.inputs["IN_1"]
        return [(left, right)] if mode == "SUB" else [(left, right), (right, left)]

    def _scalings(self, name: str) -> Iterator[_Quantized]:
        """The ways to see a tensor as values * scale, values * scale + offset or (values - offset) * scale."""
        for first, scale in self._operands_of(name, "MUL"):
            if not self.tensors[scale].dtype.is_float or self.tensors[scale].dtype is DType.DOUBLE:
                continue
            if _is_8bit(self.tensors[values := self._before_widening(first)]):
                yield _Quantized(values, [], scale)
            for values, zero in self._operands_of(first, "SUB"):
                found = _Quantized(self._before_widening(values), [], scale, offset=zero, is_zero_point=True)
                if self._has_usable_offset(found, first):
                    yield found
        for first, offset in self._operands_of(name, "ADD"):
            for scaled in self._scalings(first) if self._operands_of(first, "MUL") else ():
                if not scaled.offset and self._has_usable_offset(found := replace(scaled, offset=offset), first):
                    yield found

    def _has_usable_offset(self, found: _Quantized, halfway: str) -> bool:
        """`halfway` lies between the scale and the offset. It is never computed, so its type must not matter."""
        assert found.scale and found.offset
        values, scale, offset, between = (self.tensors[n] for n in (found.values, found.scale, found.offset, halfway))
        is_private = between.role == "virtual" and len(self.graph.consumers[halfway]) == 1
        is_exact = between.dtype.is_float or (found.is_zero_point and not offset.dtype.is_float)
        may_be_skipped = is_private and is_exact and between.dtype.size > 1 and halfway not in self.always_rounded
        in_memory = {scale.role, offset.role}.isdisjoint(("constant", "scalar"))
        return values.dtype is DType.INT4 and offset.dim == scale.dim and in_memory and may_be_skipped

    def operands(self, node: Node) -> dict[str, _Quantized]:
        """The product's quantized operands, by port, if tensor cores could then take it."""
        if type(node.op) not in (Matmul, GroupedMatmul) or node.compute is not DType.FLOAT:
            return {}
        found = {port: operand for port in K_AXIS if (operand := self._quantized(node, port))}
        if "A" in found and "B" in found and found["B"].offset:  # the offsets multiply sums of A as it is given
            del found["A"]
        others = (self.tensors[node.inputs[port]].dtype for port in K_AXIS if port not in found)
        return found if all(dtype.size <= 2 and dtype is not DType.BOOLEAN for dtype in others) else {}

    def _by_operand_axes(self, node: Node, name: str, blocks: ScaleBlocks) -> str:
        """A tensor with one element for each block, viewed so that its axes are the operand's."""
        given = self.tensors[name].dim
        running = [axis for _, axis in blocks if axis is not None]
        order = (*(axis for axis in range(len(given)) if axis not in running), *running)
        dim = tuple(1 if axis is None else given[axis] for _, axis in blocks)
        name = name if running == sorted(running) else self.view(node, Transpose(order), name)
        return name if self.tensors[name].dim == dim else self.view(node, Reshape(dim), name)

    def _behind_product(self, node: Node, operand: _Quantized) -> str | None:
        """The scale as a tensor that broadcasts to the result, if it runs along whole axes other than K."""
        assert operand.scale
        scale = self.tensors[operand.scale]
        if scale.size == 1 and len(scale.dim) <= len(self.tensors[node.outputs["C"]].dim):
            return scale.name
        is_in_blocks = any(size > 1 and axis is not None for size, axis in operand.blocks)
        if is_in_blocks or isinstance(node.op, GroupedMatmul):  # a result's row tells neither its token nor its expert
            return None
        return self._by_operand_axes(node, scale.name, operand.blocks)

    def _offset_product(self, node: Node, b: _Quantized) -> str:
        """What B's offsets add to the product, or its zero points take: A's sums over the blocks, times those."""
        assert b.scale and b.offset
        nodes, offsets = Composition(self, node), b.offset
        if b.is_zero_point:
            offsets = nodes.apply("MUL", b.scale, offsets)
        *rows, k = self.tensors[node.inputs["A"]].dim
        terms = b.blocks[K_AXIS["B"]][0]
        blocks, sums_dim = nodes.reshaped(node.inputs["A"], (*rows, k // terms, terms)), (*rows, k // terms, 1)
        sums = self.tensor_like(blocks, dim=sums_dim, stride=packed_strides(sums_dim), dtype=DType.FLOAT)
        self.add(Node(node.name, Reduction("ADD"), {"X": blocks}, {"Y": sums}))
        operands = {"A": nodes.reshaped(sums, sums_dim[:-1]), "B": self._by_operand_axes(node, offsets, b.blocks)}
        result = nodes.like(node.outputs["C"], DType.FLOAT)
        self.keep(node, operands, {"C": result})
        return result

    def _streams_offsets(self, node: Node, b: _Quantized, values: str) -> bool:
        """Whether `stream`, the one fast kernel that applies offsets itself, takes the product. B is `values`."""
        a, viewed, stored = (self.tensors[name] for name in (node.inputs["A"], values, b.values))
        columns = viewed.dim[-1]
        has_few_rows = most(prod(self.tensors[node.outputs["C"]].dim[:-1])) <= _MOST_STREAMED_ROWS <= columns
        is_dense = a.stride[-1] == viewed.stride[-2] == 1 and stored.span == stored.size and stored.alignment >= 16
        is_in_blocks = b.blocks[K_AXIS["B"]][1] is not None and prod(viewed.dim[:-2]) == 1
        return type(node.op) is Matmul and a.dtype.is_16bit and has_few_rows and is_dense and is_in_blocks

    def fold(self, node: Node, operands: dict[str, _Quantized]) -> None:
        inputs, blocks, epilogue = dict(node.inputs), {}, []
        for port, operand in operands.items():
            inputs[port] = operand.values
            for view in operand.views:
                assert isinstance(view.op, Reshape | Transpose)
                inputs[port] = self.view(view, view.op, inputs[port])
            if operand.scale and (factor := self._behind_product(node, operand)):
                epilogue.append(("MUL", factor))
            elif operand.scale:
                inputs[f"{port}_scale"], blocks[port] = operand.scale, operand.blocks
            if operand.offset and self._streams_offsets(node, operand, inputs[port]):
                inputs["B_offset"] = operand.offset
            elif operand.offset:
                epilogue.append(("SUB" if operand.is_zero_point else "ADD", self._offset_product(node, operand)))
        op = node.op
        if "B_offset" in inputs:
            op = OffsetMatmul(b_blocks=blocks["B"], has_zero_points=operands["B"].is_zero_point)
        elif blocks:
            scaled = op if isinstance(op, GroupedMatmul) else BlockScaledMatmul()
            op = replace(scaled, a_blocks=blocks.get("A", ()), b_blocks=blocks.get("B", ()))
        result = node.outputs["C"]
        names = [*(self.tensor_like(result, dtype=DType.FLOAT) for _ in epilogue), result]
        self.add(replace(node, op=op, inputs=inputs, outputs={"C": names[0]}))
        for (mode, other), before, after in zip(epilogue, names, names[1:], strict=False):
            self.pointwise(node, mode, after, before, other)


def fold_scales(graph: Graph, always_rounded: Container[str]) -> Graph:
    """It leaves the dequantizing nodes behind, dead. `always_rounded` has the tensors that no reader may get wider."""
    folder = _Folder(graph, always_rounded)
    quantized = {id(node): operands for node in graph.contractions if (operands := folder.operands(node))}
    if not quantized:
        return graph

    def every_reader_folds(name: str) -> bool:
        """A tensor has one value, so no other reader may get the rounded result of the scaling."""
        return graph.tensors[name].role == "virtual" and all(
            every_reader_folds(reader.outputs["Y"])
            if isinstance(reader.op, Reshape | Transpose)
            else id(reader) in quantized and all(port in quantized[id(reader)] for port in _ports(reader, name))
            for reader in graph.consumers[name]
        )

    def scaled_tensors(node: Node) -> list[str]:
        scaled = ((port, operand) for port, operand in quantized[id(node)].items() if operand.scale)
        return [operand.views[0].inputs["X"] if operand.views else node.inputs[port] for port, operand in scaled]

    while stuck := [
        node
        for node in graph.contractions
        if id(node) in quantized and not all(map(every_reader_folds, scaled_tensors(node)))
    ]:
        for node in stuck:
            del quantized[id(node)]
    for node in graph.nodes:
        if id(node) in quantized:
            folder.fold(node, quantized[id(node)])
        else:
            folder.keep(node)
    return folder.result()


def _ports(node: Node, name: str) -> list[str]:
    return [port for port, connected in node.inputs.items() if connected == name]
