"""The job of the worker that has the GPU: verifying candidates and timing them, one at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import inf

from cudnn_compile.cuda import driver
from cudnn_compile.diagnostics import DeviceError, UnsupportedError
from cudnn_compile.plan.steps import Executable
from cudnn_compile.runtime.loaded import Loaded
from cudnn_compile.verify.tools import Tools, tools_for
from cudnn_compile.verify.verification import Verdict, Verification
from cudnn_compile.verify.verifier import Verifier
from cudnn_compile.workers.pool import WorkerLostError, announce
from cudnn_compile.workers.timer import Timer, race

_HOPELESS = 3  # times the best
_LAUNCH_NOISE_US = 100  # what one uncaptured run may spend on the host


class _Session:
    def __init__(self, verification: Verification, tools: Tools, candidates: Mapping[int, Executable]) -> None:
        self.verification, self.tools = verification, tools
        self.verdicts: dict[int, Verdict] = {}
        self.standing: dict[int, Loaded] = {}
        self.rough: dict[int, float] = dict.fromkeys(candidates, 0.0)
        for number, candidate in candidates.items():
            with self.attempt(number):
                self.standing[number] = Loaded(tools.context, candidate)

    def drop(self, number: int, fault: str | None, time_us: float | None = None) -> None:
        self.verdicts[number] = Verdict(time_us, fault)
        self.standing.pop(number, None)

    @contextmanager
    def attempt(self, number: int) -> Iterator[None]:
        """A failure costs the candidate its place or, if it spoiled the context, the worker its life."""
        announce(number)
        try:
            yield
        except DeviceError as error:
            try:
                self.tools.context.synchronize()
            except DeviceError as lasting:
                raise WorkerLostError(f"it broke the CUDA context ({lasting})") from None
            self.drop(number, f"it failed to run: {error}")
        announce(None)

    def verify(self) -> None:
        verifier = Verifier(self.verification, self.tools)
        for dataset in verifier.datasets:
            if self.standing:
                verifier.load(dataset)
            for number, loaded in list(self.standing.items()):
                with self.attempt(number):
                    fault, self.rough[number] = verifier.examine(loaded)
                    if fault:
                        self.drop(number, fault)

    def time(self) -> None:
        best = min(self.rough[number] for number in self.standing)
        for number in list(self.standing):
            if self.rough[number] > _HOPELESS * best + _LAUNCH_NOISE_US:
                self.drop(number, None, self.rough[number])  # right, but too slow to be worth timing well
        workspace_bytes = max((each.executable.workspace.size for each in self.standing.values()), default=0)
        timer = Timer(self.verification, self.tools, workspace_bytes)
        entrants = {}
        for number, loaded in list(self.standing.items()):
            with self.attempt(number):
                entrants[number] = timer.record(loaded, best)
                self.tools.context.synchronize()
        entrants = {number: entrant for number, entrant in entrants.items() if number in self.standing}
        if entrants:
            self.verdicts.update({number: Verdict(took) for number, took in race(entrants, announce).items()})


def judge(
    ordinal: int, verification: Verification, candidates: Mapping[int, Executable], timed: bool
) -> dict[int, Verdict]:
    """Each candidate is loaded from its serialized form, as a plan would load it."""
    with driver.context(ordinal) as context:
        try:
            session = _Session(verification, tools_for(context, verification.tools), candidates)
            session.verify()
            if timed and session.standing:
                session.time()
        except driver.OutOfMemoryError:
            needed = (
                sum(t.nbytes * (2 if t.role == "output" else 1) for t in verification.tensors)
                + verification.rounded.workspace.size
            )
        except DeviceError as error:
            raise WorkerLostError(str(error)) from None
        else:
            return {number: session.verdicts.get(number, Verdict()) for number in candidates}
        raise UnsupportedError(
            f"verifying it takes at least {needed / 2**30:.1f} GiB of GPU memory, and {context.device.name} has "
            f"{driver.free_memory() / 2**30:.1f} GiB free of {context.device.memory / 2**30:.1f} GiB"
        )


def time(ordinal: int, verification: Verification, whole: Executable, parts: Sequence[Executable]) -> list[float]:
    """The whole runs first, so that each part finds real data in the workspace."""
    with driver.context(ordinal) as context:
        timer, times = Timer(verification, tools_for(context, verification.tools), whole.workspace.size), []
        for each in (whole, *parts):
            loaded = Loaded(context, each)
            times.append(race({0: timer.record(loaded, timer.record(loaded, inf)())}, announce)[0])
        return times
