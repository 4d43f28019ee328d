"""What a converter is given, and how it is registered."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, TypeVar

import ml_dtypes  # noqa: F401 (it gives NumPy the names of BFLOAT16 and FP8)
import numpy as np
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import views
from cudnn_compile.importing.aten.sizes import Sizes
from cudnn_compile.importing.sizes import Size
from cudnn_compile.importing.values import Refused, Value, constant, known
from cudnn_compile.reference.conversion import Array

Number = bool | int | float
Operand = Value | Number
Ints = Sequence[int]
Converter = Callable[..., Any]
Function = TypeVar("Function", bound=Converter)

CONVERTERS: dict[str, Converter] = {}
_DTYPES = {getattr(torch, dtype.array_name): dtype for dtype in DType if dtype is not DType.INT4}
# Halfway from the largest finite value to the next, where a tie goes to the even one.
_FP8_OVERFLOWS = {DType.FP8_E4M3: (ew.gt, 464.0), DType.FP8_E5M2: (ew.ge, 61440.0)}


@dataclass
class Walk:
    """What the converters of one graph share."""

    sizes: Sizes
    seed: Value | None = None  # INT64 [1], new at each call
    draws: int = 0
    origins: dict[Value, Any] = field(default_factory=dict)  # what one converter tells a later one about its result

    def draw(self) -> tuple[Value, int]:
        """The seed, and an offset that no other draw has."""
        if self.seed is None:
            raise Refused(
                "it is random, and an imported graph has no seed: call the model's eval() before exporting it, or make "
                "the noise an input"
            )
        self.draws += 1
        return self.seed, self.draws


@dataclass(frozen=True)
class Call:
    """One use of an operator. `dim` and `dtype` are those that PyTorch found for its first result."""

    node: torch.fx.Node
    walk: Walk

    @property
    def sizes(self) -> Sizes:
        return self.walk.sizes

    @property
    def example(self) -> torch.Tensor:
        result = self.node.meta["val"]
        return result if isinstance(result, torch.Tensor) else result[0]

    def dim_of(self, position: int) -> tuple[int, ...]:
        return self.sizes.of(self.node.meta["val"][position].shape)

    def dtype_of(self, position: int) -> DType:
        return our_dtype(self.node.meta["val"][position].dtype)

    def is_read(self, *positions: int) -> bool:
        """Whether anything reads one of these results of an operator that has several."""
        picks = [user for user in self.node.users if user.target is operator.getitem]
        return len(picks) < len(self.node.users) or any(pick.args[1] in positions and pick.users for pick in picks)

    def unspecified(self, position: int) -> Callable[[], Value | str]:
        """A result whose values mean nothing, such as a kernel's reserved space."""

        def result() -> Value | str:
            if getattr(self.node.meta["val"][position], "dtype", None) not in _DTYPES:
                return "unspecified"  # no graph can return it, but the converter of the gradient ignores it
            return ew.full(self.dim_of(position), 0, self.dtype_of(position))

        return result

    @property
    def dim(self) -> tuple[int, ...]:
        return self.sizes.of(self.example.shape)

    @property
    def dtype(self) -> DType:
        return our_dtype(self.example.dtype)

    @property
    def reads_a_wider_number(self) -> bool:
        """Whether an operand is a CPU tensor of rank 0, with more bits than the result."""
        operands = (each.meta.get("val") for each in self.node.all_input_nodes)
        numbers = (each for each in operands if isinstance(each, torch.Tensor) and each.ndim == 0 and each.is_cpu)
        return any(number.dtype.itemsize > self.dtype.size for number in numbers)

    def promoted(self, operand: Operand) -> Operand:
        """The operand in the result's type. A number beside floats keeps its precision, as in PyTorch's kernels."""
        if isinstance(operand, Value) or not self.dtype.is_float:
            return as_value(operand, self.dtype)
        return operand if isinstance(operand, Size) else float(operand)

    def value(self, operand: Operand) -> Value:
        return as_value(operand, self.dtype)


def converts(*names: str) -> Callable[[Function], Function]:
    """Registers a converter for overloads such as `add.Tensor`, `relu` (its default one) or `library::name`.

    It gets the Call, and then every argument in the order of the operator's schema, with the defaults filled in.
    It returns a Value, or a sequence with one for each result. A function in a result's place is called only if the
    result is read, and None is refused only then.
    """

    def register(converter: Function) -> Function:
        for name in names:
            qualified = name if "::" in name else f"aten::{name}"
            CONVERTERS[qualified] = converter
        return converter

    return register


def converts_each(converter: Converter, variants: Mapping[str, Any]) -> None:
    """Registers `converter` with a first argument for each key, which lists overloads with spaces between them."""
    for names, variant in variants.items():
        converts(*names.split())(partial(converter, variant))


def per_axis(values: Ints, count: int) -> list[int]:
    """One value stands for every spatial axis."""
    return list(values) * count if len(values) == 1 else list(values)


def our_dtype(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise Refused(f"{dtype} is not supported")
    return _DTYPES[dtype]


def array_of(tensor: Any) -> np.ndarray:
    """The tensor's values, with no copy if it is packed and on the CPU. Complex numbers become pairs."""
    if not isinstance(tensor, torch.Tensor) or tensor.is_meta or tensor.layout != torch.strided:
        raise Refused("it is not a dense tensor with values")
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    dtype = our_dtype(tensor.dtype)
    raw = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
    return np.asarray(raw.numpy()).view(dtype.array_name).reshape(tuple(tensor.shape))


@cache
def _saturates(dtype: DType) -> bool:
    """Later releases of PyTorch saturate on the way to E4M3, as a graph does. Earlier ones give NaN."""
    with unset_fake_temporarily():
        return bool(torch.tensor(math.inf, device="cpu").to(getattr(torch, dtype.array_name)).float().isfinite())


def _to_fp8(x: Value, dtype: DType) -> Value:
    """An overflow stays visible, as loss scaling needs. No graph can write E5M2's infinity, so that is NaN too."""
    if _saturates(dtype):
        return ew.cast(x, dtype)
    wide = ew.cast(x, DType.FLOAT)
    overflows, halfway = _FP8_OVERFLOWS[dtype]
    return ew.cast(ew.where(overflows(ew.pointwise("ABS", wide), halfway), math.nan, wide), dtype)


def as_value(operand: Operand, dtype: DType) -> Value:
    if isinstance(operand, Value):
        return _to_fp8(operand, dtype) if dtype.is_fp8 and operand.dtype is not dtype else ew.cast(operand, dtype)
    if not dtype.is_float or isinstance(operand, Size):
        return ew.cast(constant(operand), dtype)
    with np.errstate(over="ignore"):
        return constant(float(operand), dtype)


def constant_elements(x: Value, refusal: str) -> Array:
    """For a tensor that sets a size. A weight's elements are not used, so that the graph takes other checkpoints."""
    if x.depends_on != "constants":
        raise Refused(refusal)
    return known(x)


def before_widening(x: Value) -> Value:
    """x in the narrower type that it was cast from, or else x."""
    if x.kind == "RESHAPE" and (narrow := before_widening(x.operands[0])) is not x.operands[0]:
        return views.reshape(narrow, x.dim)
    is_widened = x.kind == "IDENTITY" and x.operands[0].dtype.is_16bit and x.dtype is DType.FLOAT
    return views.reshape(x.operands[0], x.dim) if is_widened else x


def common_dtype(a: Operand, b: Operand) -> DType:
    """PyTorch's promotion, in which a tensor of rank 0 counts for less than others, and a number for still less."""

    def stand_in(operand: Operand) -> Any:
        if not isinstance(operand, Value):
            return operand
        return torch.empty([1] * operand.rank, dtype=getattr(torch, operand.dtype.array_name), device="meta")

    return our_dtype(torch.result_type(stand_in(a), stand_in(b)))
