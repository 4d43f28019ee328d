"""How cuDNN's attention, which is built for the largest sizes of a band, is given tensors whose sizes vary.

It always gets lengths, so it skips the padding, and the draft is mended. Only the strides must be fixed:

- With ragged offsets the batch's stride may vary, and no row past a tensor's end belongs to a sequence. A tensor that
  lies token by token, or a cache of a fixed length, is then used where it is. But a caller's tensor that varies is
  copied: the engine is told of the largest sizes, and nothing promises that its tiles stop at the last row in use.
- Otherwise each tensor that varies is copied into one with room for the largest sizes. cuDNN multiplies the keys past
  a length by 0, and the draft of a NaN would be computed again, so the copies of K and V are filled with zeros.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import prod

from cudnn_compile.ir import Shape, Tensor, packed_strides
from cudnn_compile.ops.attention import Attention
from cudnn_compile.ops.attention_backward import SdpaBackward
from cudnn_compile.ops.attention_drafts import RaggedRows
from cudnn_compile.ops.attention_extents import PAGE_TABLES, SIDES, Side
from cudnn_compile.passes.padding import is_affordable, largest
from cudnn_compile.sizes import band_of, least, most, varies

_BY_TOKEN = (0, 2, 1, 3)
_PAIRS = ("Bias", "Dropout_mask")


@dataclass(frozen=True)
class Layout:
    """By port. `strides` are those for a tensor in the workspace, which the `moved` ones cannot do without."""

    ragged: Collection[str]
    strides: Mapping[str, Shape] = field(default_factory=dict)
    moved: Collection[str] = ()
    needing_zeros: Collection[str] = ()


def _varies(tensor: Tensor) -> bool:
    return varies(*tensor.dim, *tensor.stride)


def _may_be_overrun(tensor: Tensor) -> bool:
    return _varies(tensor) and not tensor.has_room and tensor.role != "virtual"


def _can_be_ragged(tensor: Tensor, is_backward: bool) -> bool:
    """Whether it is packed sequences, with at most some unused rows between them. A gradient's must have none."""
    (_, heads, rows, _), steps = tensor.dim, RaggedRows.of(tensor)
    head_stride = tensor.strides_over(tensor.dim)[1]
    if varies(head_stride, steps.row_stride) or not steps.row_stride or steps.batch_stride % steps.row_stride:
        return False
    gap = steps.batch_stride // steps.row_stride - rows if tensor.dim[0] > 1 else 0
    return gap == 0 and (heads == 1 or head_stride < steps.row_stride) if is_backward else least(gap) >= 0


def _with_room(tensors: Mapping[str, Tensor], ports: Collection[str]) -> dict[str, Shape] | None:
    """The strides of copies that have room for the largest sizes. None if one would be too large."""
    strides = {}
    for port in ports:
        tensor, dim = tensors[port], largest(tensors[port].dim)
        strides[port] = packed_strides(dim)
        has_room = most(replace(tensor, stride=strides[port]).span) >= prod(dim)  # as its buffer will have
        if not (has_room and is_affordable(tensor, dim)):
            return None
    return strides


def layouts(op: Attention, tensors: Mapping[str, Tensor]) -> Iterator[Layout]:
    """The one layout of fixed sizes; or the ways that suit varying ones, the better first."""
    extents, is_backward = op.extents({port: t.dim for port, t in tensors.items()}), isinstance(op, SdpaBackward)

    def ports_of(*sides: Side) -> list[str]:
        return [port for side in sides for port in side.tensors if port in tensors and port not in paged]

    paged = [port for port, table in PAGE_TABLES.items() if table in tensors]
    packed = ports_of(*(side for side in SIDES if extents.of(side).is_packed))
    if band_of(tensors) is None:
        yield Layout(packed)
        return
    varying = ports_of(*(side for side in SIDES if any(_varies(tensors[port]) for port in ports_of(side))))
    pairs = _with_room(tensors, [port for port in _PAIRS if port in tensors and _varies(tensors[port])])
    is_half_paged = len(paged) == 1 and not set(PAGE_TABLES).isdisjoint(varying)
    if pairs is None or is_half_paged or any(varies(*tensors[port].stride) for port in paged):
        return
    by_token = {port: packed_strides(tensors[port].dim, _BY_TOKEN) for port in varying}
    moved = [
        port for port in varying if _may_be_overrun(tensors[port]) or not _can_be_ragged(tensors[port], is_backward)
    ]
    yield Layout(list(dict.fromkeys([*packed, *varying])), by_token | pairs, [*moved, *pairs])
    # A gradient adds up over the queries too, and each of its operands would need the zeros.
    if varying and not (packed or is_backward) and (roomy := _with_room(tensors, varying)):
        yield Layout((), roomy | pairs, [*roomy, *pairs], needing_zeros=("K", "V"))
