"""Asking each family of kernels what it has for a region."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from cudnn_compile.backends.generated.codegen.sizes import for_kernels
from cudnn_compile.backends.generated.codegen.source import MOST_BLOCKS
from cudnn_compile.backends.generated.families import FAMILIES, Family, Fusion
from cudnn_compile.backends.generated.pointwise.families import scatter_copies
from cudnn_compile.devices import Device
from cudnn_compile.diagnostics import UnsupportedError
from cudnn_compile.ir import Graph
from cudnn_compile.ops.matmul import OffsetMatmul
from cudnn_compile.ops.matmul_part import MatmulPart
from cudnn_compile.passes.amax import trailing_amax
from cudnn_compile.passes.chains import is_chain
from cudnn_compile.passes.column_sums import column_sums
from cudnn_compile.passes.product_parts import in_parts
from cudnn_compile.passes.prologues import recomputable_prologue
from cudnn_compile.passes.row_sums import ends_in_row_sums
from cudnn_compile.passes.siblings import reads_through_views
from cudnn_compile.plan.steps import KernelLaunch, Schedule, Step
from cudnn_compile.sizes import Band, in_band, parameters_of

PLAIN = "plain"


class Proposal(NamedTuple):
    family: str
    slowdown: float
    schedule: Schedule  # with source in place of cubins


def _fusions(region: Graph) -> set[Fusion] | None:
    """What a family must be able to fuse to take the region. None if no kernel could take it."""
    if not region.contractions:
        return set()
    if is_chain(region):
        return {"chain"}
    are_parts = isinstance(region.contractions[0].op, MatmulPart) or reads_through_views(region)
    fusions: set[Fusion] = {"siblings"} if len(region.contractions) > 1 or are_parts else set()
    if any(isinstance(node.op, OffsetMatmul) for node in region.contractions):
        fusions.add("offsets")
    if recomputable_prologue(region):
        return fusions | {"prologue"}
    if trailing_amax(region):
        return fusions | {"amax"}
    if column_sums(region):
        return fusions | {"column sums"}
    if ends_in_row_sums(region):
        return fusions | {"row sums"}
    operands = (name for node in region.contractions for name in node.inputs.values())
    has_sums = any(node.op.pattern == "rows" for node in region.nodes)
    return fusions if region.producers.keys().isdisjoint(operands) and not has_sums else None


def _able(families: Iterable[Family], region: Graph, device: Device) -> Iterator[Family]:
    node, fusions = region.contraction or region.standalone, _fusions(region)
    for family in families:
        ops = family.contractions + family.standalone
        takes_op = isinstance(node.op, ops) if node else not ops
        takes_sizes = family.reads_sizes or region.band is None
        if (
            takes_op
            and takes_sizes
            and fusions is not None
            and fusions <= family.fuses
            and family.needs <= device.features
        ):
            yield family


def _given_sizes(launches: tuple[KernelLaunch, ...], band: Band | None) -> tuple[KernelLaunch, ...]:
    """Each kernel with the parameters whose numbers it lists, and with sizes that no longer print as source."""
    if band is None:
        return launches
    parameters = list(parameters_of(band).values())
    return in_band(tuple(replace(each, sizes=tuple(parameters[n] for n in each.sizes)) for each in launches), band)


def proposals(region: Graph, device: Device, families: Iterable[Family]) -> list[Proposal]:
    """The kernels of these families that suit the region, the most promising first."""
    found: dict[str, Proposal] = {}
    region = for_kernels(region)
    nodes = tuple(node.name for node in region.nodes)
    work = in_parts(region) if reads_through_views(region) else region
    if work is None:
        return []
    windows = tuple((name, base, offset) for name, (base, offset) in work.windows.items() if work is not region)
    copies = [] if work is region else scatter_copies(region)
    for family in _able(families, work, device):
        for kernel in family.propose(work, device):
            engine = f"{family.name} {kernel.configuration}".strip()
            step = Step("generated", engine, nodes, _given_sizes((*copies, *kernel.launches), region.band))
            schedule = Schedule(
                (step,), {tensor.name: tensor.nbytes for tensor in kernel.buffers}, windows + kernel.windows
            )
            if all(launch.grid <= MOST_BLOCKS for launch in kernel.launches):
                found[engine] = Proposal(family.name, kernel.slowdown or family.slowdown, schedule)
    return sorted(found.values(), key=lambda proposal: proposal.slowdown)


def has_plain_kernel(region: Graph) -> bool:
    """Whether a plain kernel takes the region as one step: sums or a leading contraction, and elementwise work."""
    return _fusions(region) in (set(), {"offsets"})


def plain(region: Graph, device: Device) -> Schedule:
    """Rounds at every declared type and approximates nothing: the fallback, and the verifier's reference."""
    found = proposals(region, device, (family for family in FAMILIES if family.name == PLAIN))
    if not found:
        raise UnsupportedError(f"a step needs more than the {MOST_BLOCKS} blocks of one launch: split the batch")
    return found[0].schedule


def fast(region: Graph, device: Device) -> list[Schedule]:
    """Every kernel for the region but the plain one, the most promising first."""
    return [each.schedule for each in proposals(region, device, (f for f in FAMILIES if f.name != PLAIN))]
