"""The slots of an exported plan: each piece of memory that has an address of its own."""

from collections.abc import Sequence

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Role, Tensor
from cudnn_compile.plan.steps import Executable, Workspace, memory_used_by, memory_uses
from cudnn_compile.runtime.checks import WORKSPACE

Place = tuple[int, int]  # a slot, and the bytes past its address


def _bytes(name: str, size: int, role: Role) -> Tensor:
    return Tensor(name, (max(size, 1),), (1,), DType.UINT8, role)  # the driver allocates nothing smaller


class Slots:
    """The inputs and outputs, the workspace, the weights, and the buffers computed from them, in that order."""

    def __init__(self, tensors: Sequence[Tensor], preparation: Executable, calls: Sequence[Executable]) -> None:
        self.given = [tensor.as_passed for tensor in tensors if tensor.role != "scalar" and not tensor.weight]
        self.weights = [tensor.as_passed for tensor in tensors if tensor.weight]
        self.workspace_bytes = max(each.workspace.size for each in calls)
        workspace = _bytes(WORKSPACE, self.workspace_bytes, "output")
        buffers = [_bytes(name, size, "virtual") for name, size in preparation.workspace.prepared.items()]
        self.tensors = [*self.given, workspace, *self.weights, *buffers]
        self.by_name = {tensor.name: slot for slot, tensor in enumerate(self.tensors)}

        uses = memory_uses(preparation.launches, preparation.workspace.windows)
        self._last_uses: dict[str, int | str] = {
            name: position for position, names in enumerate(uses) for name in names
        }
        self._last_uses |= dict.fromkeys(memory_used_by(calls), "KEPT")

    def last_use(self, tensor: Tensor) -> int | str:
        """The launch of the preparation after which a weight or buffer is let go; or else KEPT or UNUSED."""
        return self._last_uses.get(tensor.name, "UNUSED")

    def places(self, workspace: Workspace) -> dict[str, Place]:
        """Where each tensor lies, for the launches that have this workspace."""
        places = {name: (slot, 0) for name, slot in self.by_name.items()}
        places |= {name: (self.by_name[WORKSPACE], offset) for name, offset in workspace.offsets.items()}
        return places | {name: (places[base][0], places[base][1] + offset) for name, base, offset in workspace.windows}
