"""An epilogue that reads products through views, rewritten as one that reads sibling products and has no views.

A slice of a product's columns is the product with those columns of B. So where a rotary embedding combines the two
halves of each head, those halves become the two sides of one branch, and one thread gets both sums. The views move
onto B, the other operands and the outputs, which all become windows on the region's own tensors.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import NamedTuple

from cudnn_compile.ir import Graph, Node, Shape, packed_strides
from cudnn_compile.ir.regions import ancestors, extract
from cudnn_compile.ops.indexing import Overwrite
from cudnn_compile.ops.matmul_part import MatmulPart
from cudnn_compile.ops.views import Concatenate, View
from cudnn_compile.passes.editing import Editor
from cudnn_compile.passes.placement import window_alignment
from cudnn_compile.passes.selections import Selection
from cudnn_compile.passes.siblings import MOST_PRODUCTS, MOST_SIDES, branches_of, have_one_layout
from cudnn_compile.sizes import is_always_less, varies


class _Piece(NamedTuple):
    """Elements of a tensor; or, if an Overwrite writes it, of those that the node picks."""

    name: str
    selection: Selection


class _UnfusableError(Exception):
    pass


class _SeamError(Exception):
    """The domain meets two parts of a concatenation: the second from the position `at` on, along `axis`."""

    def __init__(self, axis: int, at: int) -> None:
        self.axis, self.at = axis, at


def _within_a_part(joining: Node, selection: Selection, region: Graph) -> _Piece:
    assert isinstance(joining.op, Concatenate)
    axis = joining.op.axis
    for name in joining.inputs.values():
        size = region.tensors[name].dim[axis]
        if is_always_less(selection.end[axis], size):
            return _Piece(name, selection)
        if varies(size, selection.origin[axis]):
            break
        if selection.origin[axis] < size:
            moving = [(number, step[axis]) for number, step in enumerate(selection.steps) if step[axis]]
            if len(moving) > 1:
                break
            ((number, step),) = moving
            raise _SeamError(number, len(range(selection.origin[axis], size, step)))
        selection = selection.shifted(axis, -size)
    raise _UnfusableError


def _operands(piece: _Piece, region: Graph) -> dict[str, _Piece]:
    """By port, what the piece is made of in the epilogue."""
    node, selection = region.producers.get(piece.name), piece.selection
    if node is None or node.op.pattern == "contraction":
        return {}
    if isinstance(node.op, Concatenate):
        return {"X": _within_a_part(node, selection, region)}
    if isinstance(node.op, View):
        source = selection.of_source(node.op, region.tensors[node.inputs["X"]].dim)
        if source is None:
            raise _UnfusableError
        return {"X": _Piece(node.inputs["X"], source)}
    read = {"UPDATES": node.inputs["UPDATES"]} if isinstance(node.op, Overwrite) else node.inputs
    return {port: _Piece(name, selection.of_operand(region.tensors[name].dim)) for port, name in read.items()}


def _sums_of(piece: _Piece, region: Graph) -> set[_Piece]:
    """The pieces of products that the piece needs."""
    seen, waiting = {piece}, [piece]
    while waiting:
        operands = set(_operands(waiting.pop(), region).values()) - seen
        seen |= operands
        waiting += operands
    results = {node.outputs["C"] for node in region.contractions}
    return {each for each in seen if each.name in results}


def _whole(name: str, region: Graph) -> _Piece:
    node, dim = region.producers[name], region.tensors[name].dim
    if isinstance(node.op, Overwrite):
        dim = node.op.picked_dim(dim, region.dims_at(node)["INDEX"])
    return _Piece(name, Selection.whole(dim))


class _Branch(NamedTuple):
    outputs: list[_Piece]
    sums: set[_Piece]


def _branches(outputs: list[str], region: Graph) -> list[_Branch]:
    """The outputs, cut at the seams of concatenations, and grouped by the sums that they share."""
    branches: list[_Branch] = []
    waiting = [_whole(name, region) for name in reversed(outputs)]
    while waiting:
        piece = waiting.pop()
        try:
            sums = _sums_of(piece, region)
        except _SeamError as seam:
            ranges = (seam.at, piece.selection.domain[seam.axis]), (0, seam.at)
            waiting += (_Piece(piece.name, piece.selection.part(seam.axis, *each)) for each in ranges)
            continue
        meeting = [branch for branch in branches if branch.sums & sums]
        branches = [branch for branch in branches if branch not in meeting]
        pieces = [*(output for branch in meeting for output in branch.outputs), piece]
        branches.append(_Branch(pieces, sums.union(*(branch.sums for branch in meeting))))
        if not sums or len(branches) > MOST_PRODUCTS:
            raise _UnfusableError
    return branches


def _axes(piece: _Piece, region: Graph) -> tuple[Shape, Shape]:
    """The domain's axes that number a product's rows, and those that number its columns, each outermost first."""
    *row_dim, _ = region.tensors[piece.name].dim
    domain = piece.selection.domain
    row_steps, _ = piece.selection.locate((*packed_strides(row_dim), 0))
    column_steps, _ = piece.selection.locate((*(0 for _ in row_dim), 1))
    rows, columns = (
        tuple(sorted((axis for axis in range(-len(domain), 0) if steps[axis]), key=steps.__getitem__, reverse=True))
        for steps in (row_steps, column_steps)
    )
    row_sizes = [domain[axis] for axis in rows]
    has_every_row = prod(row_sizes) == prod(row_dim) and packed_strides(row_sizes) == tuple(row_steps[a] for a in rows)
    is_matrix = sorted((*rows, *columns)) == [axis for axis in range(-len(domain), 0) if domain[axis] > 1]
    if not (columns and has_every_row and is_matrix):
        raise _UnfusableError
    return rows, columns


def _with_sides(branch: _Branch, sides: int, region: Graph) -> Iterator[_Piece]:
    """The branch's outputs, with its columns shared out among as many sides as the other branches have."""
    shares, left_over = divmod(sides, len(branch.sums))
    first = min(branch.sums, key=repr)
    domain = first.selection.domain
    axis = next((axis for axis in _axes(first, region)[1] if domain[axis] % shares == 0), None)
    if left_over or axis is None:
        raise _UnfusableError
    size = domain[axis] // shares
    for start in (share * size for share in range(shares)):
        yield from (_Piece(name, selection.part(axis, start, start + size)) for name, selection in branch.outputs)


class _Writer(Editor):
    def __init__(self, region: Graph) -> None:
        super().__init__(region)
        self.windows: dict[str, tuple[str, int]] = {}
        self.made: dict[_Piece, str] = {}
        self.branch = 0

    def _window(self, name: str, dim: Shape, stride: Shape, offset: int) -> str:
        base = self.tensors[name]
        offset = base.dtype.bytes_of(offset)
        place = {"dim": dim, "stride": stride, "alignment": window_alignment(base, offset)}
        window = self.tensor_like(name, role=base.role, weight=base.weight, **place)
        self.windows[window] = name, offset
        return window

    def _operand(self, name: str, selection: Selection) -> str:
        tensor = self.tensors[name]
        if tensor.size == 1:
            return name
        stride, offset = selection.locate(tensor.stride)
        dim = tuple(size if step else 1 for size, step in zip(selection.domain, stride, strict=True))
        return self._window(name, dim, stride, offset)

    def _results(self, node: Node, selection: Selection) -> Node:
        """The node, with new results over the domain. It rounds what it also stores, as it would have."""
        shape = {"dim": selection.domain, "stride": packed_strides(selection.domain)}
        outputs = {port: self.tensor_like(name, **shape) for port, name in node.outputs.items()}
        self.made |= {_Piece(name, selection): outputs[port] for port, name in node.outputs.items()}
        is_shared = any(self.tensors[n].role == "output" and self.graph.consumers[n] for n in node.outputs.values())
        return replace(node, outputs=outputs, rounds_result=node.rounds_result or is_shared)

    def _product(self, node: Node, piece: _Piece) -> None:
        b, selection = self.tensors[node.inputs["B"]], piece.selection
        rows, columns = _axes(piece, self.graph)
        steps, offset = selection.locate((*(0 for _ in selection.origin[1:]), b.stride[-1]))
        dim = (b.dim[-2], *(selection.domain[axis] for axis in columns))
        inputs = {**node.inputs, "B": self._window(b.name, dim, (b.stride[-2], *(steps[a] for a in columns)), offset)}
        op = MatmulPart(rows=rows, columns=columns, branch=self.branch)
        self.add(replace(self._results(node, selection), op=op, inputs=inputs))

    def read(self, piece: _Piece) -> str:
        """Adds what computes the piece, and returns the tensor that holds it."""
        if piece not in self.made:
            node = self.graph.producers.get(piece.name)
            operands = {port: self.read(each) for port, each in _operands(piece, self.graph).items()}
            if node is None:
                self.made[piece] = self._operand(*piece)
            elif node.op.pattern == "view":
                self.made[piece] = operands["X"]
            elif node.op.pattern == "contraction":
                self._product(node, piece)
            else:
                self.add(replace(self._results(node, piece.selection), inputs=operands))
        return self.made[piece]

    def _overwrite(self, op: Overwrite, node: Node, piece: _Piece) -> None:
        """The index keeps picking from a whole axis, so the piece may be a part only of the other axes."""
        y, index = self.tensors[piece.name], self.tensors[node.inputs["INDEX"]]
        domain, origin, whole = piece.selection.domain, piece.selection.origin, op.picked_dim(y.dim, index.dim)
        after = op.axis + len(index.dim) - op.batch_dims
        if any(domain[axis] != whole[axis] for axis in (*range(op.batch_dims), *range(op.axis, after))):
            raise _UnfusableError
        start = (*origin[: op.axis], 0, *origin[after:])
        offset = sum(first * step for first, step in zip(start, y.stride, strict=True))
        target = self._window(y.name, (*domain[: op.axis], y.dim[op.axis], *domain[after:]), y.stride, offset)
        inputs = {"INDEX": index.name, "UPDATES": self.read(_operands(piece, self.graph)["UPDATES"])}
        self.add(replace(node, op=replace(op, in_place=False), inputs=inputs, outputs={"Y": target}))

    def write(self, piece: _Piece) -> None:
        node = self.graph.producers[piece.name]
        if isinstance(node.op, Overwrite):
            self._overwrite(node.op, node, piece)
            return
        value, located = self.read(piece), piece.selection.locate(self.tensors[piece.name].stride)
        target = self._window(piece.name, piece.selection.domain, *located)
        self.pointwise(replace(node, rounds_result=False), "IDENTITY", target, value)


def _in_parts(region: Graph) -> Graph:
    writer = _Writer(region)
    prologue = set(map(id, ancestors([region.contractions[0].inputs["A"]], region.producers)))
    writer.nodes += (node for node in region.nodes if id(node) in prologue)
    outputs = [tensor.name for tensor in region.having("output")]
    branches = _branches([name for name in outputs if id(region.producers[name]) not in prologue], region)
    sides = max(len(branch.sums) for branch in branches)
    computed = sum(prod(piece.selection.domain) for branch in branches for piece in branch.sums)
    needed = sum(region.tensors[node.outputs["C"]].size for node in region.contractions)
    if sides > MOST_SIDES or sides * len(branches) > MOST_PRODUCTS or computed > needed:
        raise _UnfusableError
    for number, branch in enumerate(branches):
        writer.branch = number
        for piece in _with_sides(branch, sides, region):
            writer.write(piece)
    graph = replace(writer.result(), windows=writer.windows)
    written = {tensor.name for tensor in graph.having("output")}
    return replace(extract(graph, graph.nodes, written), windows=writer.windows)


def in_parts(region: Graph) -> Graph | None:
    """The region as MatmulPart nodes and their epilogues, or None if it cannot be, or would sum anything twice.

    An Overwrite has no X there: the copy of X to Y is left to the caller.
    """
    try:
        parts = _in_parts(region)
    except _UnfusableError:
        return None
    branches = branches_of(parts)
    are_alike = all(len({node.op for node in each.contractions}) == 1 and have_one_layout(each) for each in branches)
    return parts if are_alike and len({len(each.contractions) for each in branches}) == 1 else None
