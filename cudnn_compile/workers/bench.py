"""The job of the worker that has the GPU: verifying candidates and timing them, one at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import inf

from cudnn_compile.cuda import driver
from cudnn_compile.diagnostics import DeviceError, UnsupportedError
from cudnn_compile.plan.steps import Executable
from cudnn_compile.runtime.loaded import Loaded
from cudnn_compile.verify import agreement
from cudnn_compile.verify.tools import Tools, tools_for
from cudnn_compile.verify.verification import Verdict, Verification
from cudnn_compile.verify.verifier import Verifier
from cudnn_compile.workers.pool import WorkerLostError, announce
from cudnn_compile.workers.timer import Timer, median_times

_TOO_SLOW_RATIO = 3  # a candidate whose single run is this many times slower than the best is not timed further
_LAUNCH_NOISE_US = 100  # what one uncaptured run may spend on the host


class _Candidates:
    """One graph's candidates, by number: those that remain, and the verdicts on the others."""

    def __init__(self, verification: Verification, tools: Tools, candidates: Mapping[int, Executable]) -> None:
        self.verification, self.tools = verification, tools
        self.verdicts: dict[int, Verdict] = {}
        self.remaining: dict[int, Loaded] = {}
        self.estimates_us: dict[int, float] = dict.fromkeys(candidates, inf)
        for number, candidate in candidates.items():
            with self.attempt(number):
                self.remaining[number] = Loaded(tools.context, candidate)

    def drop(self, number: int, fault: str | None, time_us: float | None = None) -> None:
        self.verdicts[number] = Verdict(time_us, fault)
        self.remaining.pop(number, None)

    @contextmanager
    def attempt(self, number: int) -> Iterator[None]:
        """Drops the candidate if the block fails. A sticky error, which corrupts the context, ends the worker."""
        announce(number)
        try:
            yield
        except DeviceError as error:
            try:
                self.tools.context.synchronize()
            except DeviceError as sticky:
                raise WorkerLostError(f"it broke the CUDA context ({sticky})") from None
            self.drop(number, f"it failed to run: {error}")
        announce(None)

    def verify(self, proven_us: Mapping[int, float]) -> None:
        """Those in `proven_us` have passed before, and took that long."""
        self.estimates_us.update(proven_us)
        verifier = Verifier(self.verification, self.tools)
        for dataset in verifier.datasets:
            unproven = {number: loaded for number, loaded in self.remaining.items() if number not in proven_us}
            if unproven:
                verifier.load(dataset)
            for number, loaded in unproven.items():
                with self.attempt(number):
                    fault, time_us = verifier.check(loaded)
                    # The least of its runs: a busy host can hold one launch back for milliseconds.
                    self.estimates_us[number] = min(self.estimates_us[number], time_us)
                    if fault:
                        self.drop(number, fault)

    def time(self) -> None:
        best = min(self.estimates_us[number] for number in self.remaining)
        for number, loaded in list(self.remaining.items()):
            is_fair = not loaded.executable.once  # else the run also prepared weights, which no call does
            if is_fair and self.estimates_us[number] > _TOO_SLOW_RATIO * best + _LAUNCH_NOISE_US:
                self.drop(number, None, self.estimates_us[number])  # right, but too slow to be worth timing well
        workspace_bytes = max((each.executable.workspace.size for each in self.remaining.values()), default=0)
        timer = Timer(self.verification, self.tools, workspace_bytes)
        measures = {}
        for number, loaded in list(self.remaining.items()):
            with self.attempt(number):
                measures[number] = timer.capture(loaded, best)
                self.tools.context.synchronize()
        measures = {number: measure for number, measure in measures.items() if number in self.remaining}
        if measures:
            self.verdicts.update(
                {number: Verdict(time_us) for number, time_us in median_times(measures, announce).items()}
            )


def judge(
    ordinal: int,
    verification: Verification,
    candidates: Mapping[int, Executable],
    timed: bool,
    proven_us: Mapping[int, float],
) -> dict[int, Verdict]:
    """Verifies the candidates and, if `timed`, times the right ones. Each is loaded as a plan would load it."""
    with driver.context(ordinal) as context:
        try:
            batch = _Candidates(verification, tools_for(context, verification.tools), candidates)
            batch.verify(proven_us)
            if timed and batch.remaining:
                batch.time()
        except driver.OutOfMemoryError:
            needed = (
                sum(t.nbytes * (2 if t.role == "output" else 1) for t in verification.tensors)
                + verification.rounded.workspace.size
            )
        except DeviceError as error:
            raise WorkerLostError(str(error)) from None
        else:
            return {number: batch.verdicts.get(number, Verdict()) for number in candidates}
        raise UnsupportedError(
            f"verifying it takes at least {needed / 2**30:.1f} GiB of GPU memory, and {context.device.name} has "
            f"{driver.free_memory() / 2**30:.1f} GiB free of {context.device.memory / 2**30:.1f} GiB"
        )


def disagreements(
    ordinal: int, verification: Verification, trusted: Executable, plans: Sequence[Executable]
) -> list[str | None]:
    """How each plan's results differ from those of `trusted`, if they do."""
    with driver.context(ordinal) as context:
        try:
            tools, loaded = tools_for(context, verification.tools), [Loaded(context, each) for each in plans]
            return agreement.disagreements(verification, tools, Loaded(context, trusted), loaded)
        except driver.OutOfMemoryError:
            raise
        except DeviceError as error:  # it may have corrupted the context
            raise WorkerLostError(str(error)) from None


def time(ordinal: int, verification: Verification, whole: Executable, parts: Sequence[Executable]) -> list[float]:
    """The microseconds of `whole`, then of each part. In that order, the parts find real data in the workspace."""
    with driver.context(ordinal) as context:
        timer, times = Timer(verification, tools_for(context, verification.tools), whole.workspace.size), []
        for each in (whole, *parts):
            loaded = Loaded(context, each)
            estimate_us = timer.capture(loaded, inf)()  # a replay of one call
            times.append(median_times({0: timer.capture(loaded, estimate_us)}, announce)[0])
        return times


def compare(ordinal: int, verification: Verification, plans: Sequence[Executable], estimate_us: float) -> list[float]:
    """The microseconds of each of these whole plans, when it runs between other programs' kernels."""
    with driver.context(ordinal) as context:
        timer = Timer(verification, tools_for(context, verification.tools), max(each.workspace.size for each in plans))
        loaded = [Loaded(context, each) for each in plans]
        measures = {number: timer.capture(each, estimate_us, separated=True) for number, each in enumerate(loaded)}
        return list(median_times(measures, announce).values())
