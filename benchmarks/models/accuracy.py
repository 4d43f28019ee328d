"""A workload's results, and their error against the same workload in FLOAT."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

Results = dict[str, torch.Tensor]

_ALLOWED = 2  # times eager's error
_ALLOWED_IN_ONE_TENSOR = 10  # a small tensor's error is a matter of chance, but a wrong one must not hide in the total


def step_of(
    module: nn.Module, forward: Callable[..., torch.Tensor], inputs: Sequence[Any], trains: bool
) -> Callable[[], Results]:
    """One call of `forward`, which is `module` or a compiled form of it; if it `trains`, with its backward pass."""
    parameters = {name: each for name, each in module.named_parameters() if each.requires_grad}

    def infer() -> Results:
        with torch.no_grad():
            return {"output": forward(*inputs)}

    def train() -> Results:
        loss = forward(*inputs)
        gradients = torch.autograd.grad(loss, list(parameters.values()))
        return {"loss": loss.detach(), **dict(zip(parameters, gradients, strict=True))}

    return train if trains else infer


class _QuantizedProductsInFloat(TorchFunctionMode):
    """PyTorch's kernels for quantized operands take or give only 16-bit floats."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch._scaled_mm:
            a, b, a_scale, b_scale = args
            return (a.float() * a_scale) @ (b.float() * b_scale)
        if function is torch._weight_int4pack_mm:
            x, packed, group_size, scales = args
            identity = torch.eye(x.shape[1], dtype=torch.bfloat16, device=x.device)
            return x @ function(identity, packed, group_size, scales.bfloat16()).float()
        return function(*args, **(kwargs or {}))


def results_in_float(module: nn.Module, inputs: Sequence[torch.Tensor], trains: bool) -> Results:
    wide = copy.deepcopy(module).float()
    wide_inputs = [each.float() if each.is_floating_point() else each for each in inputs]
    with _QuantizedProductsInFloat(), torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        return step_of(wide, wide, wide_inputs, trains)()


def errors(results: Results, exact: Results) -> dict[str, float]:
    """The 2-norm of each result's error."""
    return {name: torch.dist(results[name].float(), exact[name]).item() for name in exact}


def judge(found: Mapping[str, float], eager: Mapping[str, float], exact: Results) -> dict[str, Any]:
    """The errors `found` as a multiple of eager's, over all results and in the worst one, and whether that is right."""
    sizes = {name: tensor.norm().item() for name, tensor in exact.items()}
    total, eager_total, size = (torch.tensor(list(each.values())).norm() for each in (found, eager, sizes))
    usual = [max(eager[name], sizes[name] * (eager_total / size).item()) for name in exact]
    ratios = torch.tensor([found[name] for name in exact]) / torch.tensor(usual).clamp(min=1e-30)
    worst = int(ratios.argmax())  # NaN counts as the largest
    return {
        "error": (total / eager_total).item(),
        "worst_tensor": list(exact)[worst],
        "worst_error": ratios[worst].item(),
        "right": bool(total <= _ALLOWED * eager_total and ratios[worst] <= _ALLOWED_IN_ONE_TENSOR),
    }
