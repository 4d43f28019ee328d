"""Attention in steps: a draft by cuDNN, between a kernel that prepares its inputs and one that mends it in place.

cuDNN multiplies what lies past a sequence's length by 0, which does not hide a NaN. It may leave the rows without keys
unwritten, and it miscomputes those that a bias hides with a huge number. Such rows are few and easy to find, so mending
them costs far less than masking a copy of the cache. No graph file holds these nodes.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Tensor
from cudnn_compile.ops.attention import Attention, Sdpa, half_type
from cudnn_compile.ops.attention_backward import SdpaBackward
from cudnn_compile.ops.attention_extents import LENGTH_PORTS, PAGE_TABLES
from cudnn_compile.ops.attention_fp8 import FP8_SCALES, SdpaFp8
from cudnn_compile.ops.base import Port
from cudnn_compile.sizes import band_of

# A draft's Stats below this come from a bias that hides the whole row, and are not exact enough for the gradient.
LOWEST_TRUSTED_STATS = -(2.0**12)


def has_lengths(tensors: Mapping[str, Tensor]) -> bool:
    """Whether cuDNN is given sequence lengths, as it must be with page tables too, and where sizes vary."""
    return not tensors.keys().isdisjoint((*LENGTH_PORTS, *PAGE_TABLES.values())) or band_of(tensors) is not None


def needs_mending(op: Attention, tensors: Mapping[str, Tensor]) -> bool:
    """A HALF bias cannot lower a score far enough to spoil Stats. Only the mending node writes DSINK_TOKEN."""
    may_hide_rows = "Bias" in tensors and "Stats" in tensors
    if may_hide_rows and not isinstance(op, SdpaBackward):
        may_hide_rows = tensors["Bias"].dtype is not DType.HALF
    return has_lengths(tensors) or may_hide_rows or "DSINK_TOKEN" in tensors


def needs_draft(op: Attention, tensors: Mapping[str, Tensor]) -> bool:
    """Whether cuDNN can run the node only among other steps."""
    return not isinstance(op, Draft) and (needs_mending(op, tensors) or op.alibi_mask)


def why_not_cudnn(op: Attention, tensors: Mapping[str, Tensor]) -> str | None:
    """What keeps attention from cuDNN, in any layout and among any steps."""
    *_, queries, keys = op.extents({port: tensor.dim for port, tensor in tensors.items()}).scores
    results = [tensors[port].dtype for port in ("O", "dO", "dQ", "dK", "dV") if port in tensors]
    is_fp8, is_backward = isinstance(op, SdpaFp8), isinstance(op, SdpaBackward)
    floats = ("Stats", "Attn_scale", "SINK_TOKEN", "Dropout_scale", "Amax_S", "Amax_O", *FP8_SCALES)
    reasons = {
        "needs Q, K, V and the results in one 16-bit type": not is_fp8 and set(results) != {half_type(tensors)},
        "needs its scales, sinks and statistics in FLOAT": any(
            tensors[port].dtype is not DType.FLOAT for port in floats if port in tensors
        ),
        "is not offered a single key": keys == 1,
        "draws other random numbers than ours": op.keep_probability < 1,
        "is not offered Max or Sum_exp": "Max" in tensors or "Sum_exp" in tensors,
        "stores the scores' gradient for dBias": "dBias" in tensors,
        "has ALiBi only with a top-left causal mask": op.alibi_mask and (op.right_bound != 0 or op.is_bottom_right),
        "takes no bias or dropout with a bottom-right mask": op.is_bottom_right
        and ("Bias" in tensors or "Dropout_mask" in tensors),
        "needs lengths for more queries than keys with a window or a bottom-right mask": queries > keys
        and not has_lengths(tensors)
        and (op.is_bottom_right or op.left_bound is not None),
        "has no sinks for a single query": queries == 1 and "SINK_TOKEN" in tensors and not is_backward,
        "takes no bias or sinks in FP8": is_fp8 and ("Bias" in tensors or "SINK_TOKEN" in tensors),
        "gives maxima that cannot be mended with lengths": has_lengths(tensors)
        and ("Amax_S" in tensors or "Amax_O" in tensors),
    }
    return next((f"cuDNN's attention {reason}" for reason, applies in reasons.items() if applies), None)


def draft_port(port: str) -> str:
    """The input of a mending node that holds the draft of this output."""
    return f"Draft_{port}"


def prepared_port(port: str) -> str:
    """The input that cuDNN is given in place of the one at this port."""
    return f"Prepared_{port}"


def ragged_port(port: str) -> str:
    """The input that holds the offset, in elements, of each packed sequence in the tensor at this port."""
    return f"Ragged_{port}"


class RaggedRows(NamedTuple):
    """The strides that a tensor's ragged offsets are worked out from. Packed sequences have no batch stride."""

    batch_stride: int
    row_stride: int

    @classmethod
    def of(cls, tensor: Tensor) -> "RaggedRows":
        """With one row in each sequence, the next row is that of the next sequence."""
        batch_stride, _, row_stride, _ = tensor.strides_over(tensor.dim)
        return cls(batch_stride, row_stride if tensor.dim[2] > 1 else batch_stride or tensor.stride[2])


def _draft_ports(*outputs: str) -> tuple[Port, ...]:
    return tuple(Port(draft_port(port), "The draft.", True, meets_padding=True) for port in outputs)


@dataclass(frozen=True)
class DraftInputs(Sdpa):
    """Writes what cuDNN needs in place of attention's own inputs.

    At their `prepared_port`s these are both lengths, clamped, and the page tables, with every entry in range. Each
    tensor in `ragged` gets a `ragged_port`, and ALiBi gets `Slopes`, [1, H, 1, 1]. Where sizes vary, these have the
    dims of the largest ones, and the sequences past the batch are empty.
    """

    output_ports: ClassVar[tuple[Port, ...]] = (Port(prepared_port("SEQ_LEN_Q"), "The first of the results."),)

    ragged: tuple[tuple[str, RaggedRows], ...] = ()  # by port


@dataclass(frozen=True)
class Draft:
    """Attention that also has the results of `DraftInputs` as inputs. Only cuDNN runs it."""


@dataclass(frozen=True)
class Mend:
    """Attention that takes a row's results from a draft, unless the row has no work or the draft is not to be trusted.

    Where it does not trust one element, it may compute any others again too.
    """


@dataclass(frozen=True)
class SdpaDraft(Sdpa, Draft):
    pass


@dataclass(frozen=True)
class SdpaFp8Draft(SdpaFp8, Draft):
    pass


@dataclass(frozen=True)
class SdpaBackwardDraft(SdpaBackward, Draft):
    pass


@dataclass(frozen=True)
class SdpaMend(Sdpa, Mend):
    input_ports: ClassVar[tuple[Port, ...]] = (*Sdpa.input_ports, *_draft_ports("O", "Stats"))


@dataclass(frozen=True)
class SdpaFp8Mend(SdpaFp8, Mend):
    input_ports: ClassVar[tuple[Port, ...]] = (*SdpaFp8.input_ports, *_draft_ports("O", "Stats"))


@dataclass(frozen=True)
class SdpaBackwardMend(SdpaBackward, Mend):
    input_ports: ClassVar[tuple[Port, ...]] = (*SdpaBackward.input_ports, *_draft_ports("dQ", "dK", "dV"))


# The kinds of draft and of mending node for each tag.
STAGES: Mapping[str, tuple[type[Attention], type[Attention]]] = {
    Sdpa.tag: (SdpaDraft, SdpaMend),
    SdpaFp8.tag: (SdpaFp8Draft, SdpaFp8Mend),
    SdpaBackward.tag: (SdpaBackwardDraft, SdpaBackwardMend),
}
