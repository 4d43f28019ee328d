"""How a graph would be cut for a device, and why. cuDNN is asked for its engines; nothing is compiled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from cudnn_compile import spec
from cudnn_compile.backends import generated
from cudnn_compile.codes import Code
from cudnn_compile.compiler import check_fits
from cudnn_compile.cuda import cudnn
from cudnn_compile.devices import load_target
from cudnn_compile.diagnostics import Diagnostic, UnsupportedError
from cudnn_compile.ir import Graph
from cudnn_compile.ir.regions import anonymize
from cudnn_compile.passes.partition import cuts, partition
from cudnn_compile.passes.placement import place_views
from cudnn_compile.passes.simplify import simplify
from cudnn_compile.tune.candidates import CudnnOffer, cudnn_offer, generated_kernels
from cudnn_compile.tune.settings import Settings, family_of
from cudnn_compile.workers.pools import WorkerPools

_MOST_NAMED = 6
_EVERY_ENGINE = Settings("thorough")


@dataclass(frozen=True)
class _Note:
    code: Code
    node: str
    message: str


def open_target(target: str) -> WorkerPools:
    """Unlike compiling, explaining needs no NVRTC."""
    device = load_target(target)
    cudnn.version()  # a missing library is reported as such, not as a worker's failure
    return WorkerPools(device, None)


def explain(file: spec.GraphFile, params: spec.Params, pools: WorkerPools) -> list[Diagnostic]:
    """A note for each cut and each step of a valid graph, in the order of the steps, or why it cannot be compiled."""
    graph = place_views(simplify(file.resolve(params)))
    try:
        check_fits(graph, pools.device)
    except UnsupportedError as error:
        return [file.diagnostic(Code.UNSUPPORTED_GRAPH, (), str(error))]
    regions, notes = partition(graph), []
    if len(regions) > 1:
        reason = "a step has one shape, and at most one product and one norm"
        ends = _listed([region.nodes[-1].name for region in regions[:-1]])
        notes.append(_Note(Code.CUT, regions[0].nodes[-1].name, f"the graph is cut after {ends}: {reason}"))
    notes += (note for region in regions for note in _explain_region(region, pools))
    return [file.diagnostic(note.code, file.node_places[note.node], note.message) for note in notes]


def _explain_region(region: Graph, pools: WorkerPools) -> Iterator[_Note]:
    offer = cudnn_offer(region, pools, _EVERY_ENGINE)
    names = [node.name for node in region.nodes]
    subject, first_cut = _listed(names), next(cuts(region), None)
    if not (offer.engines or generated.can_generate(region) or generated.fast(region, pools.device)):
        assert first_cut
        why = f"no generated kernel fuses them, and {_verdict(offer)}"
        yield _Note(Code.NEEDS_DRIVER if offer.needs_driver else Code.CUT, names[0], f"{subject} are cut apart: {why}")
        for part in first_cut.parts:
            yield from _explain_region(part, pools)
        return
    families = pools.once(("families", anonymize(region).key), partial(_families, region, pools))
    ours = f"generated kernels ({', '.join(families)}) fit" if families else "no generated kernel fits"
    repacking = "; copying its tensors to another layout or type competes" * bool(first_cut and first_cut.repacks)
    message = f"one step can run {subject}: {ours}{repacking}; {_verdict(offer)}"
    yield _Note(Code.NEEDS_DRIVER if offer.needs_driver else Code.STEP, names[0], message)


def _families(region: Graph, pools: WorkerPools) -> list[str]:
    fast, plain = generated_kernels(region, pools, _EVERY_ENGINE)
    return list(dict.fromkeys(family_of(schedule.engine) for schedule in fast or plain))


def _verdict(offer: CudnnOffer) -> str:
    if offer.needs_driver:
        return "cuDNN accepts the form, but only with a driver can it say whether it has an engine"
    if offer.engines:
        return f"cuDNN offers {', '.join(dict.fromkeys(family_of(engine.label) for engine in offer.engines))}"
    return f"cuDNN is ruled out: {offer.refusals[0].lost}"


def _listed(names: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - _MOST_NAMED
    return ", ".join(f"`{name}`" for name in distinct[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
