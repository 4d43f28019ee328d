"""The one-step candidates for a region: cuDNN's engines and generated kernels."""

from collections import Counter
from dataclasses import dataclass

from cudnn_compile.backends import generated
from cudnn_compile.backends.cudnn import lowering
from cudnn_compile.cuda import cudnn
from cudnn_compile.diagnostics import DeviceError
from cudnn_compile.ir import Graph
from cudnn_compile.plan.steps import CudnnLaunch, Schedule, Step, Trial
from cudnn_compile.runtime.scalars import BY_VALUE_TYPES
from cudnn_compile.tune.settings import Settings, family_of
from cudnn_compile.workers.pools import WorkerPools

# At the default effort: how many of the heuristics' configurations are built, of each engine and in all. Those that
# cuDNN compiles at run time take about a second each.
_COMPILED_PER_ENGINE, _COMPILED = 3, 5
_PRECOMPILED = 48

Built = Schedule | Trial  # or why it could not be


@dataclass(frozen=True)
class CudnnOffer:
    """The engines worth building, in the heuristics' order, and what was ruled out."""

    lowered: lowering.Lowered | None = None
    engines: tuple[cudnn.Engine, ...] = ()
    refusals: tuple[Trial, ...] = ()
    needs_driver: bool = False


def generated_kernels(region: Graph, pools: WorkerPools, settings: Settings) -> tuple[list[Schedule], list[Schedule]]:
    """The fast kernels and the plain one, as source."""
    fast = generated.fast(region, pools.device)
    plain = [generated.plain(region, pools.device)] if generated.can_generate(region) else []
    return [s for s in fast if not settings.excludes(s.engine)], [s for s in plain if not settings.excludes(s.engine)]


def compile_generated(schedule: Schedule, pools: WorkerPools) -> Built:
    try:
        return pools.compile(schedule)
    except DeviceError as error:
        return Trial(schedule.engine, lost=str(error))


def cudnn_offer(region: Graph, pools: WorkerPools, settings: Settings) -> CudnnOffer:
    if "cudnn" in settings.exclude_engines:
        return CudnnOffer()
    try:
        for tensor in region.having("scalar"):
            if tensor.dtype not in BY_VALUE_TYPES:
                raise lowering.Refused(f"cuDNN is given no host scalars of type {tensor.dtype}")
        lowered = lowering.lower(region)
        engines, refusal = pools.engines(lowered.description)
    except (lowering.Refused, DeviceError) as error:
        return CudnnOffer(refusals=(Trial("cudnn", lost=str(error)),))
    if not engines:
        return CudnnOffer(lowered, (), (Trial("cudnn", lost=refusal),), refusal == cudnn.NEEDS_DRIVER)
    kept: list[cudnn.Engine] = []
    refusals = []
    taken: Counter[object] = Counter()
    for engine in engines:
        compiled = "RUNTIME_COMPILATION" in engine.notes
        limited = settings.effort != "thorough" and family_of(engine.label) not in settings.engines
        enough = taken[engine.index] >= _COMPILED_PER_ENGINE or taken["compiled"] >= _COMPILED
        if reason := lowering.forbidden(engine.notes, region):
            refusals.append(Trial(engine.label, lost=reason))
        elif not settings.excludes(engine.label) and not (
            limited and (enough if compiled else len(kept) >= _PRECOMPILED)
        ):
            kept.append(engine)
            taken.update([engine.index, "compiled"] * compiled)
    return CudnnOffer(lowered, tuple(kept), tuple(refusals))


def build_cudnn(region: Graph, lowered: lowering.Lowered, engine: cudnn.Engine, pools: WorkerPools) -> Built:
    try:
        plan, scratch_bytes = pools.build(lowered.description, engine)
    except DeviceError as error:
        return Trial(engine.label, lost=f"it failed to build: {error}")
    launch = CudnnLaunch(
        uids=tuple(lowered.tensors),
        operands=tuple(lowered.tensors.values()),
        writes=tuple(tensor.name for tensor in region.having("output")),
        constants=tuple(lowered.constants.items()),
        scratch="scratch" if scratch_bytes else None,
        plan=plan.encode(),
    )
    step = Step("cudnn", engine.label, tuple(node.name for node in region.nodes), (launch,))
    return Schedule((step,), {"scratch": scratch_bytes} if scratch_bytes else {})
