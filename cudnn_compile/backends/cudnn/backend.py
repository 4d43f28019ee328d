"""cuDNN's engines as candidates."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from cudnn_compile.backends.cudnn import lowering
from cudnn_compile.backends.cudnn.estimates import estimated_us
from cudnn_compile.backends.interface import Candidate, Offer, Priority, Toolchain
from cudnn_compile.cuda import cudnn
from cudnn_compile.diagnostics import DeviceError
from cudnn_compile.ir import Graph
from cudnn_compile.plan.steps import CudnnLaunch, Schedule, Step, Trial
from cudnn_compile.runtime.scalars import BY_VALUE_TYPES

# How many of the heuristics' configurations the default effort builds. Those that cuDNN compiles at run time take
# about a second each, so they are limited for each engine and in all.
_COMPILED_PER_ENGINE, _COMPILED = 3, 5
_PRECOMPILED = 48
# A batch norm has one engine. Its heuristics' first choices were 6% behind its best, which differed in one knob.
_COMPILED_VARIANTS = 5


class CudnnBackend:
    name = "cudnn"
    builds_quickly = False
    family_names = ("cudnn:INDEX",)

    def has_family(self, name: str) -> bool:
        backend, _, index = name.partition(":")
        return backend == self.name and index.isdecimal()

    def offer(self, region: Graph, toolchain: Toolchain, is_allowed: Callable[[str], bool]) -> Offer:
        try:
            lowered = _lowered(region, toolchain.device.capability)
            engines, refusal = toolchain.cudnn_engines(lowered.description)
        except (lowering.Refused, DeviceError) as error:
            return Offer(refusals=[Trial(self.name, lost=str(error))])
        estimate = estimated_us(region, toolchain.device)
        if refusal == cudnn.NEEDS_DRIVER:
            return Offer([Candidate(self.name, self.name, self.name, estimate, Priority.ALWAYS, _await_driver)])
        if not engines:
            return Offer(refusals=[Trial(self.name, lost=refusal)])

        kept, refusals = [], []
        for engine in engines:
            if reason := lowering.forbidden(engine.notes, region):
                refusals.append(Trial(engine.label, lost=reason))
            elif is_allowed(_family(engine)):
                kept.append(engine)
        build = partial(_build, region, lowered, toolchain)
        priorities = dict(zip(kept, _priorities(kept), strict=True))
        if region.contraction is None:
            priorities |= dict.fromkeys(_variants(priorities), Priority.UNLESS_AT_FLOOR)
        candidates = [
            Candidate(self.name, _family(engine), engine.label, estimate, priority, partial(build, engine))
            for engine, priority in priorities.items()
        ]
        return Offer(candidates, refusals)


def _family(engine: cudnn.Engine) -> str:
    return f"cudnn:{engine.index}"


def _lowered(region: Graph, capability: int) -> lowering.Lowered:
    if region.band:
        region = lowering.with_fixed_sizes(region.nodes[0].op, region.nodes[0], region)
    for node in region.nodes:
        lowering.check_capability(node.op, node, region, capability)
    for tensor in region.having("scalar"):
        if tensor.dtype not in BY_VALUE_TYPES:
            raise lowering.Refused(f"cuDNN is given no host scalars of type {tensor.dtype}")
    return lowering.lower(region)


def _priorities(engines: Sequence[cudnn.Engine]) -> Iterator[Priority]:
    """The heuristics' first choice is timed even against a kernel that is at the floor."""
    compiled: Counter[int] = Counter()
    taken = 0
    for engine in engines:
        if "RUNTIME_COMPILATION" in engine.notes:
            has_room = compiled[engine.index] < _COMPILED_PER_ENGINE and compiled.total() < _COMPILED
            compiled[engine.index] += has_room
        else:
            has_room = taken < _PRECOMPILED
        if not has_room:
            yield Priority.LAST_RESORT
        else:
            yield Priority.UNLESS_AT_FLOOR if taken else Priority.ALWAYS
        taken += has_room


def _variants(priorities: Mapping[cudnn.Engine, Priority]) -> list[cudnn.Engine]:
    """If there is one engine: further configurations, which turn one knob that the chosen ones all leave alike."""
    if len({engine.index for engine in priorities}) != 1:
        return []
    chosen = [set(engine.knobs) for engine, priority in priorities.items() if priority is not Priority.LAST_RESORT]
    shared = set.intersection(*chosen)

    def is_variant(engine: cudnn.Engine) -> bool:
        changes = (knobs - set(engine.knobs) for knobs in chosen)
        return any(len(change) == 1 and change <= shared for change in changes)

    return [engine for engine in priorities if is_variant(engine)][:_COMPILED_VARIANTS]


def _await_driver() -> Schedule:
    raise DeviceError(cudnn.NEEDS_DRIVER)


def _build(region: Graph, lowered: lowering.Lowered, toolchain: Toolchain, engine: cudnn.Engine) -> Schedule:
    try:
        plan, scratch_bytes = toolchain.cudnn_plan(lowered.description, engine)
    except DeviceError as error:
        raise DeviceError(f"it failed to build: {error}") from None
    launch = CudnnLaunch(
        uids=tuple(lowered.tensors),
        operands=tuple(lowered.tensors.values()),
        writes=(*(tensor.name for tensor in region.having("output")), *lowered.buffers),
        constants=tuple(lowered.constants.items()),
        scratch="scratch" if scratch_bytes else None,
        plan=plan.encode(),
    )
    step = Step("cudnn", engine.label, tuple(node.name for node in region.nodes), (launch,))
    return Schedule((step,), lowered.buffers | ({"scratch": scratch_bytes} if scratch_bytes else {}))
