"""Checking a candidate's numbers on the GPU. docs/verification.md gives the method and its reasons."""

from dataclasses import dataclass, replace
from math import inf, sqrt

from cudnn_compile.cuda import driver
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Tensor, packed_strides
from cudnn_compile.rounding import round_up
from cudnn_compile.runtime.loaded import Loaded
from cudnn_compile.runtime.scalars import Scalar
from cudnn_compile.verify.data import PROFILES, Dataset, data_for, host_scalars, large_mean
from cudnn_compile.verify.tools import Findings, References, Tools
from cudnn_compile.verify.verification import Verification

_GUARD_BYTES = 4096
_NAN_BYTE, _LARGE_BYTE = 0xFF, 0x7B  # bytes that, repeated, are NaN or a large finite number in every float type
LEAST_JUDGED_SHARE = 0.4  # this share of each output must be finite, and not decided by rounding
_MANY_SPECIALS = 1000
_FAR_FACTOR = 16  # an element is far off at this many times the usual error
_MOST_FAR_SHARE = 0.02  # on extreme data, which magnifies rounding, this share of an output may be far off
_LARGEST_MAGNIFIED_ALLOWANCE = 2**-6  # keeps a result of 0 far off, whatever the arithmetic
_STEEP_FACTOR = 16  # rounding decides an element that moves this many times as far as the nudge


class GuardedBuffer:
    """Memory between guard zones, aligned no better than is promised."""

    def __init__(self, tools: Tools, size: int, alignment: int = 16) -> None:
        lead = _GUARD_BYTES + alignment % 256 if alignment <= _GUARD_BYTES else alignment
        self.memory = driver.Memory(tools.context, round_up(lead + size + _GUARD_BYTES, 16))
        self.address, self.size = self.memory.address + lead, size


@dataclass(frozen=True)
class _Expectation:
    """What one output is compared with, and how closely."""

    references: References
    typical: float = 1.0  # the magnitude of a typical element
    tolerance: float = inf
    judged: float = 0.0  # the share of the elements that are finite, and not decided by rounding


class Verifier:
    """Holds one graph's data and references, for one dataset at a time."""

    def __init__(self, verification: Verification, tools: Tools) -> None:
        self._verification, self._tools = verification, tools
        self._inputs, self._outputs = verification.having("input"), verification.having("output")
        self._scalars = host_scalars(verification)
        self._profile: int | None = None
        self._dataset = Dataset.ORDINARY
        self._buffers = {t.name: GuardedBuffer(tools, t.nbytes, t.alignment) for t in self._inputs}
        for tensor in self._outputs:
            if tensor.alias:  # verified in place
                alignment = max(t.alignment for t in verification.tensors if t.name in (tensor.name, tensor.alias))
                self._buffers[tensor.alias] = GuardedBuffer(tools, self._buffers[tensor.alias].size, alignment)
                self._buffers[tensor.name] = self._buffers[tensor.alias]
            else:
                self._buffers[tensor.name] = GuardedBuffer(tools, tensor.nbytes, tensor.alignment)
        distinct = dict.fromkeys(self._buffers.values())
        # Subtracted from the poison byte, to tell the buffers apart. The workspace has 0.
        self._poison_offsets = {buffer: 1 + number % 15 for number, buffer in enumerate(distinct)}
        self._rounded = Loaded(tools.context, verification.rounded)
        # The outputs of each reference run: rounded, float64, and float64 nudged up and down.
        self._results = [{t.name: driver.Memory(tools.context, t.size * t.dtype.size) for t in self._outputs}]
        self._exact = self._prepare_exact()
        self._expected: dict[str, _Expectation] = {}

    def _prepare_exact(self) -> Loaded | None:
        """Loads the float64 evaluation. None if it does not fit in memory: the rounded one then stands in for it."""
        verification, context = self._verification, self._tools.context
        sizes = {t.name: t.size * verification.exact_types[t.name].size for t in self._outputs}
        runs = 3 if verification.nudge else 1
        if runs * sum(sizes.values()) + verification.exact.workspace.size > 0.9 * driver.free_memory():
            return None
        self._results += ({name: driver.Memory(context, size) for name, size in sizes.items()} for _ in range(runs))
        return Loaded(context, verification.exact)

    @property
    def datasets(self) -> list[Dataset]:
        return [dataset for dataset in Dataset if dataset is not Dataset.EXTREME or not self._verification.is_linear]

    def load(self, dataset: Dataset) -> None:
        """Evaluates the references on a dataset. The first call also chooses the range of the data."""
        self._dataset = dataset
        if self._profile is not None:
            self._evaluate(self._profile)
            return
        shares = []
        for profile in range(len(PROFILES)):
            self._evaluate(profile)
            shares.append(min(expected.judged for expected in self._expected.values()))
            if shares[-1] >= LEAST_JUDGED_SHARE or not self._inputs:
                return
        self._evaluate(shares.index(max(shares)))

    def _poison_byte(self, buffer: GuardedBuffer) -> int:
        """The byte that fills a buffer and its guard zones before a run.

        After the first dataset it differs between buffers, or an overrun that copies a guard zone would not show.
        """
        return _NAN_BYTE if self._dataset is Dataset.ORDINARY else _LARGE_BYTE - self._poison_offsets.get(buffer, 0)

    def _fill(self) -> None:
        """Poisons every buffer, guards and all, and writes the inputs."""
        for buffer in self._poison_offsets:
            self._tools.poison(buffer.memory.address, buffer.memory.size, self._poison_byte(buffer))
        for tensor in self._inputs:
            data = data_for(self._verification, tensor, self._profile or 0, self._dataset)
            self._tools.fill(self._buffers[tensor.name].address, tensor, data)

    def _evaluate(self, profile: int) -> None:
        """Runs the reference evaluations on inputs from one of PROFILES."""
        verification, tools = self._verification, self._tools
        self._profile = profile
        self._fill()
        inputs = {tensor.name: self._buffers[tensor.name].address for tensor in self._inputs}
        scratch = driver.Memory(
            tools.context, max(each.executable.workspace.size for each in (self._rounded, self._exact) if each)
        )
        for results, step in zip(self._results, (None, 0, 1, -1), strict=False):
            scalars = dict(self._scalars)
            if verification.nudge:
                scalars[verification.nudge] = Scalar(DType.DOUBLE)
                scalars[verification.nudge].set(step or 0.0)
            loaded = self._rounded if step is None else self._exact
            assert loaded
            outputs = {name: memory.address for name, memory in results.items()}
            loaded.prepare({**inputs, **outputs}, scalars, scratch.address, tools.stream.handle)()
        tools.context.synchronize()
        self._expected = {tensor.name: self._expectation_for(tensor) for tensor in self._outputs}

    def _expectation_for(self, tensor: Tensor) -> _Expectation:
        """Measures the magnitude of an output, and the error of its rounded evaluation."""
        addresses = [results[tensor.name].address for results in self._results]
        exact_type = self._verification.exact_types[tensor.name] if self._exact else tensor.dtype
        while len(addresses) < 4:  # the last run stands in for those that were not made
            addresses.append(addresses[-1])
        rounded, exact, up, down = addresses
        references = References(rounded, exact, up, down, exact_type)
        packed = replace(tensor, stride=packed_strides(tensor.dim, tensor.axis_order))
        found = self._compare(rounded, packed, _Expectation(references), steep=inf)
        # The geometric mean, which a pole's few huge values do not move.
        typical = 2 * 2 ** max(-1000, min(found.log_size / (found.nonzero or 1), 1000))
        # A row that weighs few keys, or that sums large values, is far larger than most, and so are its errors.
        if self._verification.has_uneven_errors or self._dataset is Dataset.EXTREME:
            typical = max(typical, found.largest / 4)
        found = self._compare(rounded, packed, _Expectation(references, typical))
        usual = sqrt(found.expected_error / found.signal) if 0 < found.signal < inf else 0.0
        inherited = self._verification.tolerances[tensor.name]
        flips = inherited.flips / 2 if inherited.roundoff < DType.FP8_E4M3.roundoff else 0  # the nudges find FP8's
        tolerance = _FAR_FACTOR * max(usual, flips, self._allowance(tensor)) + 2 * tensor.dtype.roundoff
        tolerance = tolerance if tensor.dtype.is_float else 0
        return _Expectation(references, typical, tolerance, found.judged / tensor.size)

    def _allowance(self, tensor: Tensor) -> float:
        """The relative error that right arithmetic may add. Subtracting a large mean magnifies it by that mean."""
        inherited, magnified = self._verification.tolerances[tensor.name], 1.0
        if self._dataset is Dataset.EXTREME:
            magnified = max((large_mean(t.dtype) for t in self._inputs if t.dtype.is_float), default=1.0)
        allowance = min(magnified * inherited.allowance, max(inherited.allowance, _LARGEST_MAGNIFIED_ALLOWANCE))
        return allowance if self._exact else allowance + 2 * inherited.roundoff

    def _compare(
        self, address: int, tensor: Tensor, expected: _Expectation, *, steep: float | None = None, erase: bool = False
    ) -> Findings:
        if steep is None:
            steep = (
                _STEEP_FACTOR * self._verification.nudge_step
                if tensor.dtype.is_float and not tensor.dtype.is_fp8
                else 0
            )
        return self._tools.compare(
            address,
            tensor,
            expected.references,
            typical=expected.typical,
            tolerance=expected.tolerance,
            steep=steep,
            any_special=self._verification.has_sums,  # there, the order of the terms decides between NaN and infinity
            poison=self._poison_byte(self._buffers[tensor.name]) if erase else None,
        )

    def check(self, candidate: Loaded) -> tuple[str | None, float]:
        """Runs a candidate once. Returns what is wrong with it, if anything, and how many microseconds it time_us."""
        tools = self._tools
        workspace = GuardedBuffer(tools, candidate.executable.workspace.size)
        tools.poison(workspace.memory.address, workspace.memory.size, self._poison_byte(workspace))
        self._fill()
        addresses = {name: buffer.address for name, buffer in self._buffers.items()}
        time_us = tools.stream.time(candidate.prepare(addresses, self._scalars, workspace.address, tools.stream.handle))
        faults = [self._output_fault(tensor) for tensor in self._outputs]
        fault = next(filter(None, faults), None) or self._stray_write(workspace)
        return fault and fault + self._dataset.value, time_us

    def _output_fault(self, tensor: Tensor) -> str | None:
        """What is wrong with an output, if anything. It leaves the output poisoned."""
        found = self._compare(self._buffers[tensor.name].address, tensor, self._expected[tensor.name], erase=True)
        far_off = f"{int(found.far + found.wrong_kind)} of {tensor.size} output elements are unwritten or far off"
        # In these two cases, each step has been judged on its own.
        if self._verification.tolerances[tensor.name].is_unspecified:
            return None
        if self._verification.tolerances[tensor.name].follows_a_choice:
            return far_off if self._dataset is Dataset.ORDINARY and found.wrong_kind > tensor.size / 2 else None
        if self._dataset is Dataset.EXTREME:
            return far_off if found.far + found.wrong_kind > _MOST_FAR_SHARE * tensor.size else None
        # An infinity times a sum near 0 takes its sign from rounding, which a RELU then turns into 0 or not.
        has_sums, excused = self._verification.has_sums, 0.0
        if self._dataset is Dataset.NON_FINITE and has_sums and found.special >= _MANY_SPECIALS:
            excused = 1 + found.special * min(self._verification.nudge_step, 0.01)
        if found.far or found.wrong_kind > excused:
            return far_off
        if found.disputed > 1 + found.agreed / 2:
            return f"it decides {int(found.disputed)} of {int(found.agreed)} ties the other way"
        inherited, allowance = self._verification.tolerances[tensor.name], self._allowance(tensor)
        signal, error, expected = sqrt(found.signal), sqrt(found.error), sqrt(found.expected_error)
        # A few elements' rounding can double a small tensor's error by chance.
        chance = 2 * max(inherited.roundoff, 4 * (allowance - inherited.sum_error)) * found.largest
        rounding = max(0.0, expected - inherited.sum_error * signal)  # the allowance already has room for the sums
        if tensor.dtype.is_float and error > 2 * rounding + (allowance + inherited.flips) * signal + chance:
            unit = signal or 1
            return f"its relative error is {error / unit:.1e}, where rounding explains {expected / unit:.1e}"
        return None

    def _stray_write(self, workspace: GuardedBuffer) -> str | None:
        """A fault if the candidate wrote anything but its workspace and its outputs, which are poisoned by now."""
        tools, overwritten = self._tools, {tensor.alias for tensor in self._outputs}
        for tensor in self._inputs:
            buffer = self._buffers[tensor.name]
            data = data_for(self._verification, tensor, self._profile or 0, self._dataset)
            if tensor.name not in overwritten and not tools.still_holds(buffer.address, tensor, data):
                return "it changed an input"
            tools.poison(buffer.address, tensor.nbytes, self._poison_byte(buffer))
        tools.poison(workspace.address, workspace.size, self._poison_byte(workspace))
        if not tools.is_all(workspace.memory, self._poison_byte(workspace)):
            return "it wrote outside its workspace"
        if not all(tools.is_all(buffer.memory, self._poison_byte(buffer)) for buffer in self._poison_offsets):
            return "it wrote outside its tensors"
        return None
