"""One plan as a function of PyTorch tensors. All of its memory comes from PyTorch's allocator."""

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache

import torch
from torch.fx import Node

from cudnn_compile.diagnostics import UsageError
from cudnn_compile.dynamo import compiling, gpu
from cudnn_compile.dynamo.held import Held
from cudnn_compile.dynamo.operands import Operands
from cudnn_compile.dynamo.partition import Piece
from cudnn_compile.dynamo.traced import Layout
from cudnn_compile.dynamo.translating import Translation
from cudnn_compile.dynamo.whole_ops import draw_seed
from cudnn_compile.importing.aten.sizes import Sizes
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.runtime.checks import check_overlaps
from cudnn_compile.runtime.torch_arrays import allocator


class PlanCall:
    """It takes the values of the nodes in `inputs`, and then the tensors of `held`. It returns the piece's outputs."""

    def __init__(
        self,
        piece: Piece,
        translation: Translation,
        content: PlanFile,
        sizes: Sizes,
        device: torch.device,
        arguments: Collection[Node],
    ) -> None:
        """`arguments` are the graph's inputs that are no parameters or buffers."""
        operands = translation.operands
        self.inputs = list(operands)
        self._device, self._current_stream = device, gpu.stream_getter(device)
        self._operands = Operands(list(operands.values()), [Layout.of(node, sizes) for node in operands], device)
        layouts = (Layout.of(node, sizes) for node in piece.outputs)
        self._allocators = [allocator(layout.dim, layout.stride, layout.dtype, device) for layout in layouts]
        self._written = [position for position, node in enumerate(piece.outputs) if node in translation.outputs]
        self._updated = [position for position, node in enumerate(operands) if node in translation.updates]
        aliased = [node for node in translation.inputs if node in translation.updates]
        self._aliased = [position for position, node in enumerate(translation.inputs) if node in translation.updates]
        self._check_overlaps = _overlap_check(translation, content, arguments)
        self._needs_seed = translation.seed is not None
        names = [
            *operands.values(),
            *(translation.updates[node] for node in aliased),
            *translation.outputs.values(),
            *filter(None, [translation.seed]),
            *translation.constants,
        ]
        self._plan = compiling.load(content, device, names)
        size = self._plan.workspace_bytes
        self._allocate_workspace = allocator((size,), (1,), torch.uint8, device) if size else lambda: None
        self.held = Held(self._plan, translation, sizes, device)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        given, held = tensors[: len(self.inputs)], tensors[len(self.inputs) :]
        fitting, addresses = self._operands.fit(given)
        if self._check_overlaps:
            self._check_overlaps(addresses)
        try:
            outputs, workspace = self._allocate()
        except torch.OutOfMemoryError:
            if not compiling.stop_workers():
                raise
            outputs, workspace = self._allocate()
        addresses += [addresses[position] for position in self._aliased]
        addresses += [outputs[position].data_ptr() for position in self._written]
        if self._needs_seed:
            held = (draw_seed(self._device), *held)
        addresses += [tensor.data_ptr() for tensor in held]
        self._plan.launch(addresses, 0 if workspace is None else workspace.data_ptr(), self._current_stream())
        if fitting is not given:
            for position in self._updated:
                if fitting[position] is not given[position]:
                    given[position].detach().copy_(fitting[position])
        return outputs

    def _allocate(self) -> tuple[list[torch.Tensor], torch.Tensor | None]:
        """The workspace is freed as soon as the work is launched: the allocator reuses it only on the same stream."""
        return [allocate() for allocate in self._allocators], self._allocate_workspace()


def _overlap_check(
    translation: Translation, content: PlanFile, arguments: Collection[Node]
) -> Callable[[Sequence[int]], None] | None:
    """Dynamo has no guard that an argument which is written stays apart from the others, as it was when traced."""
    tensors = {tensor.name: tensor for tensor in content.tensors}
    watched = {
        position: tensors[translation.updates.get(node, name)]
        for position, (node, name) in enumerate(translation.operands.items())
        if node in arguments
    }

    @lru_cache(64)
    def check(*addresses: int) -> None:
        try:
            check_overlaps(list(zip(watched.values(), addresses, strict=True)))
        except UsageError:
            raise UsageError(
                "an argument that is written overlaps another in memory, which it did not when PyTorch traced the "
                "function: call torch.compiler.reset() first"
            ) from None

    if len(watched) < 2 or all(tensor.role == "input" for tensor in watched.values()):
        return None
    return lambda addresses: check(*[addresses[position] for position in watched])
