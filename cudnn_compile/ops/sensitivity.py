"""Where a rounding error can grow without bound, and the node that probes such places."""

from dataclasses import dataclass

from cudnn_compile.ir import Graph, Node, Operation
from cudnn_compile.ir.regions import ancestors
from cudnn_compile.ops.experts import GroupedMatmul
from cudnn_compile.ops.indexed import only_selects, position_ports
from cudnn_compile.ops.modes import MODES
from cudnn_compile.ops.pointwise import Pointwise
from cudnn_compile.ops.reduction import Reduction

# The error of values that round the other way, where the float64 evaluation rounds too, as a share of a 16-bit type's
# roundoff. It is about twice the error of rounding: what an output is allowed where that evaluation does not round.
ROUNDING_FLIPS = 0.8
TF32_ROUNDOFF = 2.0**-10  # its operands may be truncated


@dataclass(frozen=True)
class Nudge(Operation):
    """OUT_0 = IN_0 + step * IN_1 * (|IN_0| + typical). Only the verifier's reference holds this node."""

    tag = "NUDGE"
    step: float
    typical: float


def is_inexact(name: str, graph: Graph) -> bool:
    """Whether two right evaluations may disagree on this tensor in the last bits."""
    dtype = graph.tensors[name].dtype
    return name in graph.producers and dtype.is_float and not dtype.is_fp8


def sensitive_ports(node: Node, graph: Graph) -> list[str]:
    """The input ports that feed an inexact value to a jump or a pole."""
    ports = [f"IN_{i}" for i in MODES[node.op.mode].sensitive] if isinstance(node.op, Pointwise) else []
    return [port for port in ports if is_inexact(node.inputs[port], graph)]


def may_flip(node: Node, graph: Graph) -> bool:
    """Whether two right evaluations may round the node's results differently: not if they only copy inputs."""
    copies = node.op.pattern == "view" or node.op == Pointwise("IDENTITY") or only_selects(node.op)
    return not copies or any(is_inexact(name, graph) for name in node.inputs.values())


def uncertain_positions(node: Node, graph: Graph) -> list[str]:
    """The node's outputs that say where the greatest values are, if rounding may decide that.

    A kernel that also computes the values that it ranks is left out, so that it is still judged in full.
    """
    if isinstance(node.op, Reduction) and node.op.finds_position:
        follows_product = any(
            each.op.pattern == "contraction" for each in ancestors([node.inputs["X"]], graph.producers)
        )
        return list(node.outputs.values()) if follows_product else []
    positions = [name for port, name in node.outputs.items() if port in position_ports(node.op)]
    ranked = graph.producers.get(node.inputs.get("X", ""))
    return positions if ranked and graph.tensors[node.inputs["X"]].dtype.is_float else []


def may_collide(node: Node, graph: Graph) -> bool:
    """Whether the node scatters rows by indices that other nodes compute, which random inputs need not keep apart."""
    scatters = isinstance(node.op, GroupedMatmul) and node.op.mode == "SCATTER" and not node.op.has_valid_routes
    return scatters and any(node.inputs[port] in graph.producers for port in ("TokenIndex", "TokenKs"))


def needs_short_chains(node: Node, graph: Graph) -> bool:
    """Whether a product must keep its tensor-core accumulations short: they truncate, so the error grows with K."""
    return node.needs_full_precision and not graph.allows_tf32(node)
