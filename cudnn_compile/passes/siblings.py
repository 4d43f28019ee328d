"""Sibling products: those of one A, such as Q, K and V, or the gate and the up projection of an MLP.

Siblings whose results meet in an epilogue are the *sides* of one *branch*, and a kernel needs all their sums in one
thread. Branches have nothing in common but A, and may differ in N.
"""

from collections.abc import Hashable

from cudnn_compile.ir import Graph, Node
from cudnn_compile.ir.regions import ancestors, extract
from cudnn_compile.ops.experts import GroupedMatmul
from cudnn_compile.ops.indexing import Overwrite
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.ops.matmul_part import MatmulPart

MOST_SIDES = 4  # each takes a share of a thread's accumulators
MOST_PRODUCTS = 16  # keeps a kernel's parameters within their limit


def reads_through_views(region: Graph) -> bool:
    """Whether the region is a projection: its products' epilogue is more than elementwise work on their own shape."""
    return bool(region.contractions) and any(
        node.op.pattern == "view" or isinstance(node.op, Overwrite) for node in region.nodes
    )


def kinship(region: Graph) -> Hashable | None:
    """What siblings share. None unless the region is products, on narrow tensors in memory, and their epilogues."""
    node = region.contraction
    if (
        node is None
        or not isinstance(node.op, Matmul | GroupedMatmul)
        or any(each.op.pattern == "rows" for each in region.nodes)
        or reads_through_views(region)
    ):
        return None
    a, b = (region.tensors[node.inputs[port]] for port in "AB")
    if not all(tensor.role == "input" and tensor.dtype.size <= 2 for tensor in (a, b)):
        return None
    shares_b = tuple(stride == 0 for stride in b.strides_over(b.dim)[:-2])
    # B's scales and offsets need only be alike. Any other input must be the same.
    others = {port: name for port, name in node.inputs.items() if port != "B"}
    for port in others.keys() & {"B_scale", "B_offset"}:
        others[port] = region.tensors[others[port]].dtype.name
    b_form = b.dtype, b.dim[:-1], shares_b, b.stride[-2] == 1
    return node.op, tuple(sorted(others.items())), b_form, node.compute, node.needs_full_precision


def have_one_layout(region: Graph) -> bool:
    """Whether every product's B lies alike, as those of the sides of a branch must."""
    operands = (region.tensors[node.inputs["B"]] for node in region.contractions)
    return len({(tensor.dim, tensor.stride, tensor.alignment) for tensor in operands}) == 1


def branches_of(region: Graph) -> list[Graph]:
    """The region of each branch. Small work that several branches need is in each of them."""
    if len(region.contractions) == 1:
        return [region]
    needed = {t.name: {id(node) for node in ancestors([t.name], region.producers)} for t in region.having("output")}
    products = set(map(id, region.contractions))
    numbers = {id(node): node.op.branch for node in region.contractions if isinstance(node.op, MatmulPart)}
    groups: list[tuple[list[str], set[int]]] = []  # each branch's outputs, and its nodes
    for name in sorted(needed, key=lambda name: products.isdisjoint(needed[name])):
        if own := needed[name] & products:
            branches = {numbers[key] for key in own & numbers.keys()}
            own |= {key for key, number in numbers.items() if number in branches}
            meeting = [group for group in groups if group[1] & own]
        else:  # it was made on the way to an epilogue
            meeting = [group for group in groups if group[1] & needed[name]][:1] or groups[:1]
        outputs = [*(output for group in meeting for output in group[0]), name]
        groups = [group for group in groups if group not in meeting]
        groups.append((outputs, needed[name].union(*(group[1] for group in meeting))))

    def region_of(outputs: list[str], members: set[int]) -> Graph:
        nodes: list[Node] = [node for node in region.nodes if id(node) in members]
        return extract(region, nodes, outputs)

    return [region_of(*group) for group in groups]
