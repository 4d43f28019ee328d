"""Models that one plan serves at many sizes, and their way from PyTorch to that plan."""

import random
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from benchmarks.models.workloads import LLAMA_1B, SMOLLM_135M, decoder, encoder
from cudnn_compile.importing import aten
from cudnn_compile.importing.builder import Imported
from cudnn_compile.importing.models import readable
from cudnn_compile.importing.ranges import with_ranges

Dim = tuple[int, ...]


class Ranged(NamedTuple):
    """Each axis of the first input varies from 1 to `most`. `inputs` makes a call's arguments."""

    module: nn.Module
    inputs: Callable[[Dim], tuple[torch.Tensor, ...]]
    most: Dim
    typical: Dim


def prompts(sizes: Mapping[str, int], tokens: int = 4096) -> Ranged:
    module, _ = decoder(sizes, 1, tokens, tokens)
    module.decodes = False

    def inputs(dim: Dim) -> tuple[torch.Tensor, ...]:
        return torch.randint(sizes["vocabulary"], dim), torch.arange(dim[1])

    return Ranged(module.eval(), inputs, (1, tokens), (1, tokens // 2))


def padded_batches(batch: int = 64, tokens: int = 512, **config: int) -> Ranged:
    module, _ = encoder("BertModel", 1, 2, **config)

    def inputs(dim: Dim) -> tuple[torch.Tensor, ...]:
        lengths = torch.randint(dim[1] // 2, dim[1], (dim[0], 1)) + 1
        return torch.randint(5, 30000, dim), (torch.arange(dim[1]) < lengths).long()

    return Ranged(module.eval(), inputs, (batch, tokens), (batch // 2, tokens // 2))


RANGED: dict[str, Callable[[], Ranged]] = {
    "smollm": partial(prompts, SMOLLM_135M),
    "bert_base": padded_batches,
    "llama_1b": partial(prompts, LLAMA_1B),
}


def random_dims(model: Ranged, count: int) -> list[Dim]:
    """Distinct ones, evenly spread over the logarithm of each axis. The smallest comes first."""
    generator, dims = random.Random(0), set[Dim]()
    while len(dims) < min(count, np.prod(model.most)):
        dims.add(tuple(int((most + 1) ** generator.random()) for most in model.most))
    return sorted(dims, key=lambda dim: (np.prod(dim), dim))


def imported(model: Ranged) -> Imported:
    """As `import` gives it, with a range for each axis. The model is on the CPU."""
    bounds = dict(zip(model.typical, model.most, strict=True))  # the typical sizes tell the axes apart
    axes = {size: torch.export.Dim(f"axis{size}", max=most) for size, most in bounds.items() if most > 1}
    examples, shapes = model.inputs(model.typical), torch.export.ShapesCollection()
    for each in examples:
        shapes[each] = {axis: axes[size] for axis, size in enumerate(each.shape) if size in axes}
    with torch.no_grad():
        program = torch.export.export(model.module, examples, dynamic_shapes=shapes)
    result = readable(partial(aten.translate, program), aten.named_sizes(program))
    result = with_ranges(result, aten.declared_bounds(program))
    assert len(result.document.get("ranges", ())) == len(axes), (result.fixed, result.not_ranged)
    return result


def setting_of(graph: Imported, dim: Dim) -> dict[str, int]:
    """A parameter is named after its axis of the first input."""
    return {name: dim[int(name.rpartition("_")[2])] for name in graph.document["params"]}


def static_document(graph: Imported, dim: Dim) -> dict[str, Any]:
    return {key: each for key, each in graph.document.items() if key != "ranges"} | {"params": setting_of(graph, dim)}


def arguments_of(graph: Imported, inputs: tuple[torch.Tensor, ...]) -> dict[str, torch.Tensor]:
    """By the graph's names. Its other inputs are caches, whose first values are among the weights."""
    return dict(zip((name for name in graph.inputs if name not in graph.weights), inputs, strict=True))


def stored_tensors(graph: Imported, device: str) -> dict[str, torch.Tensor]:
    def tensor(array: np.ndarray) -> torch.Tensor:
        raw = torch.from_numpy(np.array(array).reshape(-1).view(np.uint8))
        return raw.to(device).view(getattr(torch, array.dtype.name)).reshape(array.shape)

    return {name: tensor(array) for name, array in graph.weights.items()}
