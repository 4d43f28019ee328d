"""Generated CUDA kernels. Every region has a plain one, for any strides and types; the fast ones are candidates."""

from cudnn_compile.backends.generated.codegen.program import build_program
from cudnn_compile.backends.generated.codegen.source import MOST_BLOCKS, Generated
from cudnn_compile.backends.generated.gemm.contraction import Contraction, fast_contractions, plain_contraction
from cudnn_compile.backends.generated.gemm.prologue import prologue_of
from cudnn_compile.backends.generated.pointwise.side_by_side import side_by_side
from cudnn_compile.backends.generated.reduce import fused
from cudnn_compile.devices import Device
from cudnn_compile.diagnostics import UnsupportedError
from cudnn_compile.discovery import import_submodules
from cudnn_compile.ir import Graph
from cudnn_compile.plan.steps import Schedule, Step

import_submodules(__name__)


def _is_led_by_contractions(region: Graph) -> bool:
    """Whether all that is not elementwise work is a contraction of tensors in memory."""
    heavy = (node for node in region.nodes if node.op.pattern != "elementwise")
    return all(n.op.pattern == "contraction" and region.producers.keys().isdisjoint(n.inputs.values()) for n in heavy)


def can_generate(region: Graph) -> bool:
    """Whether a plain kernel takes the region as one step: sums or a leading contraction, and elementwise work."""
    if region.contraction:
        return not region.twin and _is_led_by_contractions(region)
    return all(node.op.pattern in ("elementwise", "rows") for node in region.nodes)


def plain(region: Graph, device: Device) -> Schedule:
    """Rounds at every declared type and approximates nothing: the fallback, and the verifier's reference."""
    if node := region.contraction:
        generated = plain_contraction(node.op, Contraction(region, node, device, literal_types=True))
    else:
        program = build_program(region, literal_types=True)
        generated = side_by_side(region, program, "plain") or fused.plain(program, device)
    if (blocks := _blocks(generated)) > MOST_BLOCKS:
        raise UnsupportedError(f"a step needs {blocks} blocks, but a launch has at most {MOST_BLOCKS}: split the batch")
    return _schedule(region, generated)


def fast(region: Graph, device: Device) -> list[Schedule]:
    """The tuned kernels that suit the region, the most promising first."""
    prologue = prologue_of(region)
    rest = prologue.rest if prologue else region
    if node := rest.contraction:
        if not _is_led_by_contractions(rest):
            return []
        found = fast_contractions(node.op, Contraction(rest, node, device, literal_types=False, prologue=prologue))
    elif not can_generate(region):
        return []
    else:
        program = build_program(region, literal_types=False)
        shared = side_by_side(region, program, "map, side by side")
        found = iter([shared]) if shared else fused.fast(program, device)
    launchable = {each.engine: each for each in found if _blocks(each) <= MOST_BLOCKS}
    return [_schedule(region, generated) for generated in launchable.values()]


def _blocks(generated: Generated) -> int:
    return max(launch.grid for launch in generated.launches)


def _schedule(region: Graph, generated: Generated) -> Schedule:
    step = Step("generated", generated.engine, tuple(node.name for node in region.nodes), generated.launches)
    return Schedule((step,), {tensor.name: tensor.nbytes for tensor in generated.buffers})
