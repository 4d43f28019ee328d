"""How long cuDNN's first choice usually takes. This decides whether an untuned plan uses it."""

from cudnn_compile.devices import Device
from cudnn_compile.ir import Graph
from cudnn_compile.ops.attention import Sdpa
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.passes.cost import expected_us
from cudnn_compile.passes.rules import repackings

_MEASURED_CAPABILITY = 90


def estimated_us(region: Graph, device: Device) -> float:
    """Where it has not been measured against the generated kernels, cuDNN is taken to run at the floor."""
    return expected_us(region, device, _slowdown(region) if device.capability == _MEASURED_CAPABILITY else 1.0)


def _slowdown(region: Graph) -> float:
    """Its time over the floor, on the layers of `benchmarks/layers` on an H100."""
    node = region.contraction
    if node is None:
        return 1.25
    has_prologue = not region.producers.keys().isdisjoint(node.inputs.values())
    if has_prologue or any(repackings(node.op, node, region)):
        return 3.5
    if isinstance(node.op, Sdpa):
        return 1.4
    if isinstance(node.op, Matmul):
        return 1.3 if len(region.nodes) == 1 else 1.8
    return 1.7
