"""The tensors that a plan needs beside the graph's: its constants, and what it prepares from those and from weights."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.fx import Node
from torch.optim.optimizer import register_optimizer_step_post_hook

from cudnn_compile.dynamo import gpu
from cudnn_compile.dynamo.operands import Operands
from cudnn_compile.dynamo.traced import Layout
from cudnn_compile.dynamo.translating import Translation
from cudnn_compile.importing.aten.sizes import Sizes
from cudnn_compile.ir import Tensor
from cudnn_compile.runtime.torch_arrays import PYTORCH
from cudnn_compile.runtime.view import View

if TYPE_CHECKING:
    from cudnn_compile.runtime.unchecked import UncheckedPlan


@dataclass
class _Prepared:
    """What was prepared from one model's weights, when they had this `state`."""

    watchers: list[weakref.ref[torch.Tensor]]
    state: list[tuple[int, int]] | None = None
    buffers: dict[str, torch.Tensor] = field(default_factory=dict)
    tensors: list[torch.Tensor] = field(default_factory=list)


class Held:
    """Models of one class share a traced graph, so each set of weights has its own prepared buffers while it lives.

    `sources` are the graph's inputs that preparing reads.
    """

    def __init__(self, plan: "UncheckedPlan", translation: Translation, sizes: Sizes, device: torch.device) -> None:
        self._plan, self._device = plan, device
        self._constants = {name: _upload(array, device) for name, array in translation.constants.items()}
        self.sources: Mapping[Node, str] = {
            node: name for node, name in translation.inputs.items() if name in plan.prepared_from
        }
        self._operands = Operands(list(self.sources.values()), [Layout.of(n, sizes) for n in self.sources], device)
        self._by_weights: dict[tuple[int, ...], _Prepared] = {}
        self.count = len(self._constants) + len(plan.prepared)
        if self.sources:
            _watched().add(self)

    def tensors(self, weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The constants, and then the plan's prepared buffers, for these values of `sources`."""
        key = tuple(map(id, weights))
        if (prepared := self._by_weights.get(key)) is None:
            forget = _forgetter(self._by_weights, key)
            prepared = self._by_weights[key] = _Prepared([weakref.ref(weight, forget) for weight in weights])
        state = [(weight.data_ptr(), 0 if weight.is_inference() else weight._version) for weight in weights]
        if state != prepared.state:
            self._prepare(weights, prepared)
            prepared.state = state
        return prepared.tensors

    def mark_changed(self, weights: Iterable[torch.Tensor]) -> None:
        changed = set(map(id, weights))
        for key, prepared in list(self._by_weights.items()):
            if not changed.isdisjoint(key):
                prepared.state = None

    def _prepare(self, weights: Sequence[torch.Tensor], prepared: _Prepared) -> None:
        def allocate(buffer: Tensor) -> View:
            memory = prepared.buffers.get(buffer.name)  # they stay in place, for any CUDA graph that reads them
            if memory is None:
                memory = torch.empty(buffer.dim, dtype=torch.uint8, device=self._device)
            return PYTORCH.view_of(buffer.name, memory)

        if self._plan.prepared:
            gpu.check_is_not_capturing(self._device, "prepare frozen weights")
            given = dict(zip(self.sources.values(), self._operands.fit(weights)[0], strict=True)) | self._constants
            views = {name: PYTORCH.view_of(name, tensor) for name, tensor in given.items()}
            filled = self._plan.prepare(views, allocate, gpu.stream_getter(self._device)())
            prepared.buffers = {buffer.name: filled[buffer.name].array for buffer in self._plan.prepared}
        prepared.tensors = [*self._constants.values(), *prepared.buffers.values()]


@cache
def _watched() -> weakref.WeakSet[Held]:
    """Those that are told of each step of a fused optimizer, which leaves its parameters' versions as they are."""
    watched = weakref.WeakSet[Held]()

    def mark_changed(weights: Sequence[torch.Tensor]) -> None:
        for held in list(watched):
            held.mark_changed(weights)

    untraced = torch.compiler.disable(mark_changed)

    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            if group.get("fused"):
                untraced(group["params"])

    register_optimizer_step_post_hook(after_step)
    return watched


def _forgetter(table: dict[tuple[int, ...], _Prepared], key: tuple[int, ...]) -> Callable[[object], object]:
    return lambda _: table.pop(key, None)


def _upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    raw = np.array(array, order="C").reshape(-1).view(np.uint8)
    return torch.empty(raw.size, dtype=torch.uint8, device=device).copy_(torch.from_numpy(raw))
