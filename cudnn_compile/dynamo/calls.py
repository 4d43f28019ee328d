"""One plan as a function of PyTorch tensors. All of its memory comes from PyTorch's allocator."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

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
from cudnn_compile.ir import Tensor
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.runtime.checks import check_overlaps
from cudnn_compile.runtime.torch_arrays import allocator
from cudnn_compile.sizes import at

if TYPE_CHECKING:
    from cudnn_compile.runtime.resident import CallSizes


Setting = tuple[tuple[str, int], ...]  # each parameter that varies, and its value in one call

_REMEMBERED = 256  # settings


class _Sized(NamedTuple):
    """What a call needs at one setting. `operands` is for those that vary."""

    operands: Operands | None
    allocators: list[Callable[[], torch.Tensor]]
    allocate_workspace: Callable[[], torch.Tensor | None]
    check_overlaps: Callable[[Sequence[int]], None] | None
    sizes: "CallSizes"

    def allocate(self) -> tuple[list[torch.Tensor], torch.Tensor | None]:
        """The workspace is freed as soon as the work is launched: the allocator reuses it only on the same stream."""
        return [allocate() for allocate in self.allocators], self.allocate_workspace()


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
        operands, updates = translation.operands, translation.updates
        layouts = {node: Layout.of(node, sizes) for node in operands}
        fixed = [node for node in operands if not layouts[node].varies]
        varying = [node for node in operands if layouts[node].varies]
        self.inputs, self._fixed_count = [*fixed, *varying], len(fixed)
        self._device, self._current_stream = device, gpu.stream_getter(device)
        self._fixed = Operands([operands[node] for node in fixed], [layouts[node] for node in fixed], device)
        self._varying = {operands[node]: layouts[node] for node in varying}
        self._results = [Layout.of(node, sizes) for node in piece.outputs]
        self._written = [position for position, node in enumerate(piece.outputs) if node in translation.outputs]
        self._updated = [position for position, node in enumerate(self.inputs) if node in updates]
        self._aliased = [position for position in self._updated if self.inputs[position] in translation.inputs]
        tensors = {tensor.name: tensor for tensor in content.tensors}
        watched = {
            position: tensors[updates.get(node, operands[node])]
            for position, node in enumerate(self.inputs)
            if node in arguments
        }
        may_overlap = len(watched) > 1 and any(tensor.role == "output" for tensor in watched.values())
        self._watched = watched if may_overlap else {}
        self._needs_seed = translation.seed is not None
        names = [
            *(operands[node] for node in self.inputs),
            *(updates[self.inputs[position]] for position in self._aliased),
            *translation.outputs.values(),
            *filter(None, [translation.seed]),
            *translation.constants,
        ]
        self._plan = compiling.load(content, device, names)
        self._sized: dict[Setting, _Sized] = {}
        self.held = Held(self._plan, translation, sizes, device)

    def __call__(self, tensors: Sequence[torch.Tensor], setting: Setting) -> list[torch.Tensor]:
        sized = self._sized.get(setting) or self._at(setting)
        given, held = tensors[: len(self.inputs)], tensors[len(self.inputs) :]
        if sized.operands is None:
            fitting, addresses = self._fixed.fit(given)
        else:
            fixed, addresses = self._fixed.fit(given[: self._fixed_count])
            varying, more = sized.operands.fit(given[self._fixed_count :])
            fitting, addresses = [*fixed, *varying], addresses + more
        if sized.check_overlaps:
            sized.check_overlaps(addresses)
        try:
            outputs, workspace = sized.allocate()
        except torch.OutOfMemoryError:
            if not compiling.stop_workers():
                raise
            outputs, workspace = sized.allocate()
        addresses += [addresses[position] for position in self._aliased]
        addresses += [outputs[position].data_ptr() for position in self._written]
        if self._needs_seed:
            held = (draw_seed(self._device), *held)
        addresses += [tensor.data_ptr() for tensor in held]
        self._plan.launch(
            addresses, 0 if workspace is None else workspace.data_ptr(), self._current_stream(), sized.sizes
        )
        if fitting is not given:
            for position in self._updated:
                if fitting[position] is not given[position]:
                    given[position].detach().copy_(fitting[position])
        return outputs

    def _at(self, setting: Setting) -> _Sized:
        values, device = dict(setting), self._device
        layouts = [layout.at(values) for layout in self._varying.values()]
        results = (layout.at(values) for layout in self._results)
        sizes = self._plan.sizes_of(values)
        size = self._plan.workspace_bytes_at(sizes)
        if len(self._sized) >= _REMEMBERED:
            self._sized.clear()
        sized = self._sized[setting] = _Sized(
            Operands(list(self._varying), layouts, device) if layouts else None,
            [allocator(layout.dim, layout.stride, layout.dtype, device) for layout in results],
            allocator((size,), (1,), torch.uint8, device) if size else lambda: None,
            _overlap_check(at(self._watched, values)) if self._watched else None,
            sizes,
        )
        return sized


def _overlap_check(watched: Mapping[int, Tensor]) -> Callable[[Sequence[int]], None]:
    """Dynamo has no guard that an argument which is written stays apart from the others, as it was when traced."""

    @lru_cache(64)
    def check(*addresses: int) -> None:
        try:
            check_overlaps(list(zip(watched.values(), addresses, strict=True)))
        except UsageError:
            raise UsageError(
                "an argument that is written overlaps another in memory, which it did not when PyTorch traced the "
                "function: call torch.compiler.reset() first"
            ) from None

    return lambda addresses: check(*[addresses[position] for position in watched])
