"""A plan for a caller that owns all the memory and vouches for it, as the `torch.compile` backend does."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing

from cudnn_compile.cuda import driver, fork
from cudnn_compile.ir import Tensor
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.plan.preparation import shared_preparation
from cudnn_compile.plan.steps import Executable, Workspace, memory_used_by
from cudnn_compile.runtime.loaded import Loaded
from cudnn_compile.runtime.preparation import buffer_of, prepare_weights
from cudnn_compile.runtime.resident import FIXED, CallSizes, Resident
from cudnn_compile.runtime.view import View


class UncheckedPlan:
    """A verified plan with no host scalars, on one GPU. Its work on weights is run apart from its calls.

    `prepared` has the buffers that carry the results of that work, and `prepared_from` the weights that it reads.
    """

    def __init__(self, content: PlanFile, ordinal: int, names: Sequence[str]) -> None:
        """`names` has every input and output, in the order in which `launch` takes them."""
        fork.check()
        self._executable, calls = shared_preparation(content.executables)
        read, used = memory_used_by(calls), memory_used_by([self._executable])
        self.prepared = [buffer_of(*each) for each in self._executable.workspace.prepared.items() if each[0] in read]
        self.prepared_from = [name for name in names if name in used]
        tensors = {tensor.name: tensor for tensor in content.tensors}
        self._resident = Resident(ordinal, content, calls, [*(tensors[name] for name in names), *self.prepared])
        self._workspace_bytes = [each.workspace.size for each in calls]
        self.sizes_of = self._resident.sizes_of

    def workspace_bytes_at(self, sizes: CallSizes) -> int:
        """What the band of these sizes uses, which may be far less than the largest."""
        return self._workspace_bytes[sizes.band]

    def prepare(self, weights: Mapping[str, View], allocate: Callable[[Tensor], View], stream: int) -> dict[str, View]:
        """Fills the `prepared` buffers, in memory from `allocate`, and waits for that."""
        code = Executable(self._executable.preparation, Workspace(0, {}))
        kept = {buffer.name for buffer in self.prepared}
        with self._resident.context as context, driver.capture_exempt(), closing(Loaded(context, code)) as loaded:
            return prepare_weights(loaded, self._executable, weights, weights.__getitem__, kept, stream, allocate)

    def launch(self, addresses: Sequence[int], workspace: int, stream: int, sizes: CallSizes = FIXED) -> None:
        """`addresses` has those of `names`, and then those of the `prepared` buffers. `sizes` is from `sizes_of`."""
        self._resident.run(addresses, workspace, stream, {}, sizes)
