"""How a graph would be cut for a device, and why. cuDNN is asked for its engines; nothing is compiled."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from cudnn_compile import spec
from cudnn_compile.backends.cudnn.backend import CudnnBackend
from cudnn_compile.backends.generated.backend import GeneratedBackend
from cudnn_compile.backends.interface import Candidate, Offer, Priority
from cudnn_compile.codes import Code
from cudnn_compile.compiler import check_fits
from cudnn_compile.cuda import cudnn
from cudnn_compile.devices import load_target
from cudnn_compile.diagnostics import Diagnostic, UnsupportedError
from cudnn_compile.ir import Graph
from cudnn_compile.ir.regions import anonymize
from cudnn_compile.passes.bands import bands_of
from cudnn_compile.passes.partition import cuts, partition
from cudnn_compile.passes.placement import place_views
from cudnn_compile.passes.simplify import simplify
from cudnn_compile.passes.weights import mark_preparation
from cudnn_compile.sizes import Band, in_band
from cudnn_compile.workers.pools import WorkerPools

_MOST_NAMED = 6
_CUDNN = CudnnBackend()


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
    whole = file.resolve(params)
    bands = bands_of(whole) if whole.band else []
    try:
        by_band = [_notes(graph, pools) for graph in [in_band(whole, band) for band in bands] or [whole]]
    except UnsupportedError as error:
        return [file.diagnostic(Code.UNSUPPORTED_GRAPH, (), str(error))]
    notes = _merged(dict(zip(bands, by_band, strict=True))) if bands else by_band[0]
    return [file.diagnostic(note.code, file.node_places[note.node], note.message) for note in notes]


def _merged(by_band: Mapping[Band, Sequence[_Note]]) -> Iterator[_Note]:
    """Each note once. One that holds only in some of the bands names them."""
    bands_by_note: dict[_Note, list[Band]] = defaultdict(list)
    for band, notes in by_band.items():
        for note in dict.fromkeys(notes):
            bands_by_note[note].append(band)
    for note, bands in bands_by_note.items():
        where = f" (for {_spans(bands)})" if len(bands) < len(by_band) else ""
        yield replace(note, message=note.message + where)


def _spans(bands: Sequence[Band]) -> str:
    """Bands in order, as intervals of their measure. Neighbours are joined."""
    spans: list[tuple[int, int]] = []
    for band in bands:
        follows = spans and spans[-1][1] + 1 == band.least_measure
        spans.append((spans.pop()[0] if follows else band.least_measure, band.most_measure))
    texts = (f"{least} to {most}" if least < most else str(least) for least, most in spans)
    return f"{' * '.join(bands[0].measure)} = {', '.join(texts)}"


def _notes(whole: Graph, pools: WorkerPools) -> list[_Note]:
    graph = mark_preparation(place_views(simplify(whole)))
    check_fits(graph, pools.device)
    regions, notes = partition(graph), []
    if len(regions) > 1:
        reason = "a step has one shape, and at most one product and one norm"
        ends = _listed([region.nodes[-1].name for region in regions[:-1]])
        notes.append(_Note(Code.CUT, regions[0].nodes[-1].name, f"the graph is cut after {ends}: {reason}"))
    notes += (note for region in regions for note in _explain_region(region, pools))
    return notes


def _explain_region(region: Graph, pools: WorkerPools) -> Iterator[_Note]:
    theirs = _CUDNN.offer(region, pools, lambda family: True)
    families = pools.once(("families", anonymize(region).key), partial(_generated_families, region, pools))
    names = [node.name for node in region.nodes]
    subject, first_cut, needs_driver = _listed(names), next(cuts(region), None), _needs_driver(theirs)
    if not (families or (theirs.candidates and not needs_driver)):
        assert first_cut
        why = f"no generated kernel fuses them, and {_verdict(theirs)}"
        yield _Note(Code.NEEDS_DRIVER if needs_driver else Code.CUT, names[0], f"{subject} are cut apart: {why}")
        for part in first_cut.parts:
            yield from _explain_region(part, pools)
        return
    findings = [f"generated kernels ({', '.join(families)}) fit" if families else "no generated kernel fits"]
    if first_cut and first_cut.graph is not region and not first_cut.graph.windows:
        findings.append("copying its tensors to another layout or type competes")
    message = f"one step can run {subject}: {'; '.join(findings)}; {_verdict(theirs)}"
    yield _Note(Code.NEEDS_DRIVER if needs_driver else Code.STEP, names[0], message)


def _families(candidates: Iterable[Candidate]) -> list[str]:
    return list(dict.fromkeys(candidate.family for candidate in candidates))


def _generated_families(region: Graph, pools: WorkerPools) -> list[str]:
    candidates = GeneratedBackend().offer(region, pools, lambda family: True).candidates
    return _families(candidate for candidate in candidates if candidate.priority < Priority.LAST_RESORT)


def _needs_driver(offer: Offer) -> bool:
    return _families(offer.candidates) == [_CUDNN.name]  # it cannot name an engine


def _verdict(offer: Offer) -> str:
    if _needs_driver(offer):
        return "cuDNN accepts the form, but only with a driver can it say whether it has an engine"
    if offer.candidates:
        return f"cuDNN offers {', '.join(_families(offer.candidates))}"
    return f"cuDNN is ruled out: {offer.refusals[0].lost}"


def _listed(names: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - _MOST_NAMED
    return ", ".join(f"`{name}`" for name in distinct[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
