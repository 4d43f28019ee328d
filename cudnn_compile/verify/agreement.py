"""Checking that plans which run the same kernels in other ways give the very same results.

Such plans round alike, so no tolerance is needed, and a single stale value shows however deep the model is.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from cudnn_compile.ir import Tensor
from cudnn_compile.runtime.loaded import Loaded
from cudnn_compile.verify.data import PROFILES, data_for, host_scalars
from cudnn_compile.verify.tools import Data, Findings, References, Tools
from cudnn_compile.verify.verification import Verification
from cudnn_compile.verify.verifier import LEAST_JUDGED_SHARE, GuardedBuffer

_POISON = 0xFF
_WORKSPACE_BYTES = (0xFF, 0x00, 0x7B)  # what the workspace holds before each call


class _Agreement:
    """Holds a whole graph's random inputs, and the results of the plan that is known to be right."""

    def __init__(self, verification: Verification, tools: Tools, trusted: Loaded) -> None:
        self._verification, self._tools, self._trusted = verification, tools, trusted
        self._inputs = {tensor.name: tensor for tensor in verification.having("input")}
        self._outputs = verification.having("output")
        self._given = {name: GuardedBuffer(tools, t.nbytes, t.alignment) for name, t in self._inputs.items()}
        self._expected, self._found = self._allocate_outputs(), self._allocate_outputs()
        self._data: Mapping[str, Data] = {}

    def _allocate_outputs(self) -> dict[str, GuardedBuffer]:
        """Each has room for its alias."""
        buffers = {}
        for output in self._outputs:
            sharing = [t for t in self._verification.tensors if t.name in (output.name, output.alias)]
            size, alignment = max(t.nbytes for t in sharing), max(t.alignment for t in sharing)
            buffers[output.name] = GuardedBuffer(self._tools, size, alignment)
        return buffers

    def load(self, data: Mapping[str, Data]) -> bool:
        """Runs the trusted plan on these inputs. Returns whether enough of each output is finite to show a fault."""
        self._data = data
        for name, tensor in self._inputs.items():
            self._tools.fill(self._given[name].address, tensor, data[name])
        self._call(self._trusted, self._expected, GuardedBuffer(self._tools, self._trusted.executable.workspace.size))
        return all(
            tensor.span - self._compare(self._expected, tensor).special >= LEAST_JUDGED_SHARE * tensor.size
            for tensor in self._outputs
        )

    def _call(self, plan: Loaded, outputs: Mapping[str, GuardedBuffer], workspace: GuardedBuffer) -> None:
        """Outputs that have an alias are written in place."""
        tools, buffers = self._tools, {**self._given, **outputs}
        for tensor in self._outputs:
            buffer = outputs[tensor.name]
            tools.poison(buffer.memory.address, buffer.memory.size, _POISON)
            if tensor.alias:
                tools.fill(buffer.address, self._inputs[tensor.alias], self._data[tensor.alias])
                buffers[tensor.alias] = buffer
        addresses = {name: buffer.address for name, buffer in buffers.items()}
        plan.prepare(addresses, host_scalars(self._verification), workspace.address, tools.stream.handle)()
        tools.context.synchronize()

    def _compare(self, outputs: Mapping[str, GuardedBuffer], tensor: Tensor) -> Findings:
        """The gaps between the elements count too."""
        expected, flat = self._expected[tensor.name].address, replace(tensor, dim=(tensor.span,), stride=(1,))
        references = References(expected, expected, expected, expected, tensor.dtype)
        address = outputs[tensor.name].address
        return self._tools.compare(address, flat, references, typical=1, tolerance=0, steep=0, any_special=False)

    def fault(self, plan: Loaded) -> str | None:
        """How the plan differs from the trusted one, if it does in any of a few calls."""
        tools, workspace = self._tools, GuardedBuffer(self._tools, plan.executable.workspace.size)
        for byte in _WORKSPACE_BYTES:
            tools.poison(workspace.memory.address, workspace.memory.size, byte)
            self._call(plan, self._found, workspace)
            for tensor in self._outputs:
                found = self._compare(self._found, tensor)
                if count := int(found.far + found.wrong_kind):
                    return f"{count} elements of `{tensor.name}` differ from those of separate launches"
            tools.poison(workspace.address, workspace.size, byte)
            if not tools.is_all(workspace.memory, byte):
                return "it wrote outside its workspace"
        return None


def disagreements(
    verification: Verification, tools: Tools, trusted: Loaded, plans: Sequence[Loaded]
) -> list[str | None]:
    """How each plan's results differ from those of `trusted`, if they do.

    A model computes positions and lengths from integer inputs, and random ones may put those out of range. So it is
    also run with 1 in each integer input that no port reads directly.
    """
    agreement, inputs = _Agreement(verification, tools, trusted), verification.having("input")
    free = (t for t in inputs if not t.dtype.is_float and verification.input_data[t.name].kind in ("data", "index"))
    ones = {tensor.name: Data(1, 0) for tensor in free if not tensor.weight}
    faults: list[str | None] = [None] * len(plans)
    is_checked = False
    for fixed in [{}, ones] if ones else [{}]:
        drawn = ({t.name: data_for(verification, t, profile) for t in inputs} for profile in range(len(PROFILES)))
        if any(agreement.load(data | fixed) for data in drawn):
            faults = [fault or agreement.fault(plan) for fault, plan in zip(faults, plans, strict=True)]
            is_checked = True
    return (
        faults if is_checked else ["on random data the results are not finite, which would hide a fault"] * len(plans)
    )
