"""An operator with no converter is run by PyTorch itself if it reads only constants, as a window function does."""

from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils import _pytree as pytree

from cudnn_compile.importing.aten.calls import array_of
from cudnn_compile.importing.sizes import fixed
from cudnn_compile.importing.values import Refused, Value, constant, numbers_in


def is_foldable(target: Any, arguments: Any) -> bool:
    if not isinstance(target, torch._ops.OpOverload) or target.namespace != "aten":
        return False
    gives_tensors = {str(result.type) for result in target._schema.returns} == {"Tensor"}
    if target._schema.is_mutable or not gives_tensors or torch.Tag.nondeterministic_seeded in target.tags:
        return False
    return all(each.depends_on == "constants" for each in pytree.tree_leaves(arguments) if isinstance(each, Value))


def fold(target: Any, args: Any, kwargs: Any) -> Any:
    """The operator's results, as constants."""
    with unset_fake_temporarily():
        args, kwargs = pytree.tree_map(_on_the_host, (tuple(args), dict(kwargs)))
        try:
            results = target(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError) as error:
            raise Refused(f"PyTorch cannot compute it from these constants: {error}") from error
        return pytree.tree_map_only(torch.Tensor, lambda result: constant(array_of(result)), results)


def _on_the_host(argument: Any) -> Any:
    if isinstance(argument, torch.device):
        return torch.device("cpu")
    if not isinstance(argument, Value):
        return fixed(argument)
    elements = np.array(numbers_in(argument), argument.dtype.array_name)
    raw = torch.from_numpy(elements.reshape(-1).view(np.uint8))
    return raw.view(getattr(torch, argument.dtype.array_name)).reshape(fixed(argument.dim))
