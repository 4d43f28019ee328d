"""Plans as PyTorch custom ops, for `torch.compile`, CUDA graphs and autograd."""

import hashlib
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import count, pairwise
from typing import Any

from cudnn_compile import ir
from cudnn_compile.diagnostics import InstallationError, UsageError
from cudnn_compile.runtime import checks, torch_arrays
from cudnn_compile.runtime.plan import Plan
from cudnn_compile.runtime.size_reader import SizeReader
from cudnn_compile.sizes import at
from cudnn_compile.version import __version__

try:
    import torch
except ImportError as error:
    raise InstallationError(f"cudnn_compile.torch needs PyTorch: {error}") from error

__all__ = ["Op", "custom_op", "differentiable"]

_Allocators = dict[str, Callable[[], Any]]  # of a call's outputs and its workspace

_ops: dict[tuple[Plan, str], "Op"] = {}  # PyTorch keeps an op for good, so each is defined once
_kernels: dict[Any, "_Implementation"] = {}  # by overload
_taken: set[str] = set()
_lock = threading.Lock()
_REMEMBERED = 256  # settings of a plan's ranges
_PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))
_library = torch.library.Library("cudnn_compile", "FRAGMENT")


class Op:
    """Called as a plan is: inputs go by name, as keywords or in one mapping, and the outputs come back in a dict.

    `overload` is the op in `torch.ops`. It takes `inputs` by position, with host scalars as CPU tensors.
    """

    def __init__(self, overload: Any, plan: Plan, written: Mapping[str, str]) -> None:
        # Plain data alone, which Dynamo can trace and a model's deepcopy can copy.
        self.overload = overload
        self.inputs = tuple(tensor.name for tensor in _inputs(plan))
        self._returned = tuple(tensor.name for tensor in _outputs(plan) if tensor.name not in written)
        self._written = dict(written)

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        given = {**inputs, **named} if inputs else named
        if sorted(given) != sorted(self.inputs):
            raise UsageError(f"the op takes {', '.join(self.inputs)}, but was given {', '.join(given) or 'nothing'}")
        arrays = [_as_tensor(name, given[name]) for name in self.inputs]
        outputs = None
        if not torch.compiler.is_compiling() and _is_unobserved(arrays):
            outputs = _kernels[self.overload].run_as_given(arrays)  # the dispatcher costs more than all the rest
        if outputs is None:
            results = _as_tuple(self.overload(*arrays))
            outputs = {name: results[position] for position, name in enumerate(self._returned)}
        for name, alias in self._written.items():
            outputs[name] = given[alias]
        return outputs


def custom_op(plan: Plan, *, in_place: bool = False) -> Op:
    """The plan as an op. With `in_place`, each output that has an `alias` is written into that input."""
    written = {tensor.name: tensor.alias for tensor in _outputs(plan) if in_place and tensor.alias}
    if in_place and not written:
        raise UsageError(f"{plan.name} cannot work in place: none of its outputs has an `alias`")
    for name, alias in written.items():
        output, source = plan.tensors[name], plan.tensors[alias]
        if (output.dtype, output.dim) != (source.dtype, source.dim) or not _has_strides(output, source.stride):
            raise UsageError(f"to be written in place, `{name}` needs the type, dims and strides of `{alias}`")
    return _define(plan, written)


def differentiable(forward: Plan, backward: Plan, gradients: Mapping[str, str] | None = None) -> Op:
    """`forward` as an op whose gradients `backward` computes.

    `gradients` gives, for tensors of `forward`, the name of the gradient in `backward`; by default `x` has `dx`.
    Every other input of `backward` is the tensor of the same name in `forward`, which is saved for it.
    """
    if gradients is None:
        gradients = {n: f"d{n}" for n in forward.tensors if f"d{n}" in backward.tensors.keys() - forward.tensors.keys()}
    return _define(forward, {}, _Derivative(forward, backward, gradients))


def _inputs(plan: Plan) -> list[ir.Tensor]:
    return [tensor for tensor in plan.tensors.values() if tensor.role != "output"]


def _outputs(plan: Plan) -> list[ir.Tensor]:
    return [tensor for tensor in plan.tensors.values() if tensor.role == "output"]


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return () if results is None else (results,) if isinstance(results, torch.Tensor) else tuple(results)


def _as_tensor(name: str, value: Any) -> Any:
    """Numbers travel as tensors: `torch.compile` would compile again for each value of an op's float argument."""
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, float):
        return torch.ones((), dtype=torch.float64, device="cpu") * value  # unlike torch.full, this keeps it symbolic
    if isinstance(value, int):
        return torch.full((), value, dtype=torch.int64 if value < 2**63 else torch.uint64, device="cpu")
    raise UsageError(f"`{name}` is a {type(value).__name__}, not a PyTorch tensor or a Python number")


def _is_unobserved(arrays: Sequence[Any]) -> bool:
    """Whether the dispatcher would only pass these on: autograd, a subclass, a tracer or the profiler has no part."""
    if torch.overrides.has_torch_function(arrays) or torch._C._len_torch_dispatch_stack():
        return False
    if torch._C._get_tracing_state() or torch._C._are_functorch_transforms_active():
        return False
    needs_gradient = torch.is_grad_enabled() and torch._C._any_requires_grad(*arrays)
    return not needs_gradient and not torch.autograd._profiler_enabled() and _PLAIN_TYPES.issuperset(map(type, arrays))


def _as_results(outputs: Mapping[str, Any]) -> Any:
    results = tuple(outputs.values())
    return results[0] if len(results) == 1 else results or None


def _check_is_one_number(name: str, array: Any) -> None:
    if array.numel() != 1:
        raise UsageError(f"host scalar `{name}` takes one number, not {array.numel()}")


def _dtype(tensor: ir.Tensor) -> Any:
    return getattr(torch, tensor.dtype.array_name)


def _empty(tensor: ir.Tensor, device: Any) -> Any:
    return torch.empty_strided(tensor.dim, tensor.stride, dtype=_dtype(tensor), device=device)


def _has_strides(tensor: ir.Tensor, stride: Sequence[int]) -> bool:
    return all(size == 1 or have == want for size, have, want in zip(tensor.dim, stride, tensor.stride, strict=False))


def _repeats_elements(tensor: ir.Tensor) -> bool:
    axes = sorted((step, size) for step, size in zip(tensor.stride, tensor.dim, strict=True) if size > 1)
    return any(outer < step * size for (step, size), (outer, _) in pairwise([(1, 1), *axes]))


def _conformed(tensor: ir.Tensor, array: Any) -> Any:
    """The array, or a copy with the plan's strides, alignment and sign.

    No copy can have strides that repeat elements, so such an array is passed on for the plan to check.
    """
    is_plain = array.layout == torch.strided and not array.is_neg()
    fits = is_plain and _has_strides(tensor, array.stride()) and array.data_ptr() % tensor.alignment == 0
    if fits or _repeats_elements(tensor):
        return array
    torch_arrays.checked_storage(tensor.name, array)  # the copy would read its memory unchecked
    return _empty(tensor, array.device).copy_(array.reshape(tensor.dim))


class _Implementation:
    """The op's schema, and its real and fake (meta) implementations."""

    def __init__(self, plan: Plan, written: Mapping[str, str], tensors: Mapping[str, ir.Tensor]) -> None:
        """`tensors` are the plan's, at some sizes."""
        self.plan, self.written = plan, written
        self.inputs = [tensor for tensor in tensors.values() if tensor.role != "output"]
        self.returned = [
            tensor for tensor in tensors.values() if tensor.role == "output" and tensor.name not in written
        ]
        self._names = [tensor.name for tensor in self.inputs]
        self._scalars = [tensor.name for tensor in self.inputs if tensor.role == "scalar"]
        self._first_array = next((i for i, tensor in enumerate(self.inputs) if tensor.role == "input"), None)
        self._as_given: tuple[Any, _Allocators] | None = None  # the last call's device, if it needed no copy

    @property
    def schema(self) -> str:
        """Arguments are numbered, since a tensor's name may be any text."""
        kinds = (f"Tensor(a{i}!)" if t.name in self.written.values() else "Tensor" for i, t in enumerate(self.inputs))
        arguments = ", ".join(f"{kind} in{i}" for i, kind in enumerate(kinds))
        return f"({arguments}) -> ({', '.join(['Tensor'] * len(self.returned))})"

    def _device(self, arrays: Sequence[Any]) -> Any:
        """Checks what fake tensors know too, and returns the device to run on."""
        devices = []
        for tensor, array in zip(self.inputs, arrays, strict=True):
            if tensor.role == "input":
                checks.check_type_and_shape(tensor, str(array.dtype).removeprefix("torch."), tuple(array.shape))
                devices.append(array.device)
            else:
                _check_is_one_number(tensor.name, array)
        return devices[0] if devices else torch.device("cuda", torch.cuda.current_device())

    def fake(self, *arrays: Any) -> Any:
        device = self._device(arrays)
        return _as_results({tensor.name: _empty(tensor, device) for tensor in self.returned})

    def run_as_given(self, arrays: Sequence[Any]) -> dict[str, Any] | None:
        """The outputs that it allocates, unless the arrays need a closer look: then it has done nothing."""
        as_given = self._as_given
        if as_given is None or self._first_array is None or arrays[self._first_array].device != as_given[0]:
            return None
        try:  # the plan checks them more quickly than we can
            return self._execute(dict(zip(self._names, arrays, strict=True)), as_given[1])
        except UsageError:
            return None

    def run(self, *arrays: Any) -> Any:
        if (results := self.run_as_given(arrays)) is not None:
            return _as_results(results)
        device = self._device(arrays)
        pairs = list(zip(self.inputs, arrays, strict=True))
        given = {t.name: _conformed(t, array) if t.role == "input" else array for t, array in pairs}
        copied = {tensor.name: array for tensor, array in pairs if given[tensor.name] is not array}
        if device.type == "cuda":
            self.plan.on_gpu(device.index)  # finishing a plan may change its workspace
        allocators = {t.name: torch_arrays.allocator(t.dim, t.stride, _dtype(t), device) for t in self.returned}
        if size := self.plan.workspace_bytes:  # PyTorch's allocator knows which streams and CUDA graphs may share it
            allocators[checks.WORKSPACE] = torch_arrays.allocator((size,), (1,), torch.uint8, device)
        results = self._execute(given, allocators)
        for name in copied.keys() & self.written.values():
            copied[name].copy_(given[name].reshape(copied[name].shape))
        self._as_given = None if copied else (device, allocators)
        return _as_results(results)

    def _execute(self, given: dict[str, Any], allocators: _Allocators) -> dict[str, Any]:
        results = {name: allocate() for name, allocate in allocators.items()}
        workspace = results.pop(checks.WORKSPACE, None)
        given |= results
        for name in self._scalars:
            _check_is_one_number(name, given[name])
            given[name] = given[name].item()
        for name, alias in self.written.items():
            given[name] = given[alias]
        self.plan.execute(given, workspace=workspace)
        return results


class _RangedImplementation(_Implementation):
    """For a plan with ranges. It hands each call to the implementation for that call's sizes."""

    def __init__(self, plan: Plan, written: Mapping[str, str]) -> None:
        super().__init__(plan, written, plan.tensors)
        assert plan.content.ranges
        self._reader = SizeReader(plan.content.ranges, plan.tensors)
        self._at = lru_cache(_REMEMBERED)(lambda items: _Implementation(plan, written, plan.tensors_at(**dict(items))))

    def _setting(self, arrays: Sequence[Any]) -> dict[str, int]:
        return self._reader.read(lambda name: tuple(arrays[self._names.index(name)].shape))

    def fake(self, *arrays: Any) -> Any:
        """The sizes may be PyTorch's symbols. Comparing them with the ranges gives Dynamo its guards."""
        return _Implementation(self.plan, self.written, at(self.plan.tensors, self._setting(arrays))).fake(*arrays)

    def run_as_given(self, arrays: Sequence[Any]) -> dict[str, Any] | None:
        return self._at(tuple(self._setting(arrays).items())).run_as_given(arrays)

    def run(self, *arrays: Any) -> Any:
        return self._at(tuple(self._setting(arrays).items())).run(*arrays)


def _squeezed(tensor: ir.Tensor) -> list[str]:
    """Two plans' varying sizes are equal if they are written alike."""
    return [repr(size) for size in tensor.dim if size != 1]


def _in_dims_of(tensor: ir.Tensor, array: Any, own: ir.Tensor) -> Any:
    """An array with the dims of `own`, as one with those of `tensor`."""
    sizes = iter([size for size, declared in zip(array.shape, own.dim, strict=False) if declared != 1])
    return array.reshape([1 if declared == 1 else next(sizes) for declared in tensor.dim])


class _Derivative:
    """Pairs a backward plan's tensors with a forward plan's. Their dims may differ in axes of size 1."""

    def __init__(self, forward: Plan, backward: Plan, gradients: Mapping[str, str]) -> None:
        self.inputs, self.outputs = _inputs(forward), _outputs(forward)
        self.own, self.wanted, self.gradients = forward.tensors, backward.tensors, dict(gradients)
        self.saved = [tensor.name for tensor in _inputs(backward) if tensor.name not in gradients.values()]
        self._check(forward, backward)
        self.op = custom_op(backward)

    def _check(self, forward: Plan, backward: Plan) -> None:
        for name, (least, most) in backward.ranges.items():
            low, high = forward.ranges.get(name, (least, most))
            if low < least or high > most:
                raise UsageError(
                    f"`{name}` is {low} to {high} in {forward.name}, but only {least} to {most} in {backward.name}"
                )
        for name, gradient in self.gradients.items():
            if name not in forward.tensors or forward.tensors[name].role == "scalar":
                raise UsageError(f"`gradients` names `{name}`, which is no input or output of {forward.name}")
            role = "input" if forward.tensors[name].role == "output" else "output"
            if gradient not in backward.tensors or backward.tensors[gradient].role != role:
                raise UsageError(f"the gradient of `{name}` must be an {role} of {backward.name}; `{gradient}` is not")
        incoming = [self.gradients[tensor.name] for tensor in self.outputs if tensor.name in self.gradients]
        if not 0 < len(incoming) < len(self.gradients) or len(set(incoming)) < len(incoming):
            raise UsageError(
                f"{backward.name} must take a gradient for each output of {forward.name} that has one, and return an "
                "input's: name them in `gradients`, such as {'y': 'dy', 'x': 'dx'}"
            )
        for name in self.saved:
            if name not in forward.tensors:
                raise UsageError(f"{backward.name} reads `{name}`, which is no gradient and not in {forward.name}")
            ours, theirs = forward.tensors[name], backward.tensors[name]
            if (ours.dtype, ours.role == "scalar") != (theirs.dtype, theirs.role == "scalar"):
                raise UsageError(
                    f"`{name}` is a {ours.dtype} {ours.role} of {forward.name}, "
                    f"but a {theirs.dtype} {theirs.role} of {backward.name}"
                )
        for name, other in (*self.gradients.items(), *((name, name) for name in self.saved)):
            ours, theirs = forward.tensors[name], backward.tensors[other]
            if _squeezed(ours) != _squeezed(theirs):
                raise UsageError(
                    f"`{name}` is {list(ours.dim)} in {forward.name}, but `{other}` is {list(theirs.dim)} in "
                    f"{backward.name}"
                )

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        names = (tensor.name for tensor in (*self.inputs, *self.outputs))
        arrays = dict(zip(names, (*inputs, *_as_tuple(output)), strict=True))
        for tensor in self.inputs:
            if arrays[tensor.name].requires_grad and tensor.name not in self.gradients:
                raise UsageError(f"`{tensor.name}` requires a gradient, which the backward plan lacks: detach it")
        ctx.mark_non_differentiable(*(arrays[t.name] for t in self.outputs if t.name not in self.gradients))
        ctx.save_for_backward(*(arrays[name] for name in self.saved))
        ctx.shapes = [array.shape for array in inputs]

    def backward(self, ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        saved = zip(self.saved, ctx.saved_tensors, strict=True)
        given = {name: _in_dims_of(self.wanted[name], array, self.own[name]) for name, array in saved}
        for tensor, gradient in zip(self.outputs, incoming, strict=True):
            if name := self.gradients.get(tensor.name):
                given[name] = _in_dims_of(self.wanted[name], gradient.to(_dtype(self.wanted[name])), tensor)
        results = self.op(given)
        return tuple(
            results[self.gradients[tensor.name]].reshape(shape) if tensor.name in self.gradients else None
            for tensor, shape in zip(self.inputs, ctx.shapes, strict=True)
        )


def _define(plan: Plan, written: Mapping[str, str], derivative: _Derivative | None = None) -> Op:
    # PyTorch's caches on disk know an op by its name alone, so the name stands for all that tracing sees.
    backward = derivative and (str(derivative.op.overload), derivative.gradients)
    traced = repr((__version__, list(plan.tensors.values()), written, backward, plan.ranges and plan.content.ranges))
    stem = f"{re.sub(r'[^0-9A-Za-z]+', '_', plan.name)}_{hashlib.sha256(traced.encode()).hexdigest()[:12]}"
    with _lock:
        if (plan, stem) not in _ops:
            name = next(name for number in count() if (name := f"plan_{stem}_{number}") not in _taken)
            _taken.add(name)
            kernel = (
                _RangedImplementation(plan, written) if plan.ranges else _Implementation(plan, written, plan.tensors)
            )
            _ops[plan, stem] = Op(_register(name, kernel, derivative), plan, written)
        return _ops[plan, stem]


def _register(name: str, kernel: _Implementation, derivative: _Derivative | None) -> Any:
    has_scalars = any(tensor.role == "scalar" for tensor in kernel.inputs)
    definition = torch.library.custom_op(
        f"cudnn_compile::{name}",
        kernel.run,
        mutates_args=[f"in{i}" for i, tensor in enumerate(kernel.inputs) if tensor.name in kernel.written.values()],
        schema=kernel.schema,
        tags=[torch.Tag.cudagraph_unsafe] if has_scalars else [],  # a CUDA graph would freeze them
    )
    definition.register_fake(kernel.fake)
    # `run` resolves negated views itself, since PyTorch's way fails for an op that writes one in place.
    _library.impl(name, torch.library.fallthrough_kernel, "Negative")
    if derivative:
        definition.register_autograd(derivative.backward, setup_context=derivative.save)
    overload = getattr(torch.ops.cudnn_compile, name).default
    _kernels[overload] = kernel
    return overload
