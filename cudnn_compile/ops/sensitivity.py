"""Where a rounding error can grow without bound, and the node that probes such places."""

from dataclasses import dataclass

from cudnn_compile.ir import Graph, Node, Operation
from cudnn_compile.ops.modes import MODES
from cudnn_compile.ops.pointwise import Pointwise

# The error of values that round the other way, where the float64 evaluation rounds too, as a share of a 16-bit type's
# roundoff. It is about twice the error of rounding: what an output is allowed where that evaluation does not round.
ROUNDING_FLIPS = 0.8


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
    copies = node.op.pattern == "view" or node.op == Pointwise("IDENTITY")
    return not copies or any(is_inexact(name, graph) for name in node.inputs.values())


def needs_short_chains(node: Node, graph: Graph) -> bool:
    """Whether a product must keep its tensor-core accumulations short: they truncate, so the error grows with K."""
    return node.needs_full_precision and not graph.options.allow_tf32
