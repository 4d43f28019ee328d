"""SDPA."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

from cudnn_compile.codes import Code
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Shape, Tensor, packed_strides
from cudnn_compile.ops.base import Inference, Op, Port, Result, Use
from cudnn_compile.ops.matmul import warn_of_float_operand
from cudnn_compile.ops.shapes import broadcast

LENGTHS = {"SEQ_LEN_Q": "Q", "SEQ_LEN_KV": "K"}  # each with the port whose rows it counts
_LENGTH = "[B] or [B, 1, 1, 1], or one value for all: the number of {} in use. It is clamped to the range from 0 to {}."


def half_type(tensors: Mapping[str, Tensor]) -> DType | None:
    """The 16-bit type of Q, K and V, if they share one. The probabilities may then be rounded to it."""
    dtype = tensors["Q"].dtype
    return dtype if dtype.is_16bit and tensors["K"].dtype is tensors["V"].dtype is dtype else None


def has_dense_rows(tensor: Tensor) -> bool:
    """Whether each row is contiguous and starts on a 16-byte boundary, as tensor cores need."""
    steps = [step for size, step in zip(tensor.dim[:-1], tensor.stride, strict=False) if size > 1]
    is_aligned = all(count and count * tensor.dtype.size % 16 == 0 for count in (*steps, tensor.dim[-1]))
    return is_aligned and tensor.stride[-1] == 1 and tensor.alignment >= 16


@dataclass(frozen=True)
class Sdpa(Op):
    """Attention: O = softmax(scale * Q @ K^T + Bias) @ V over the keys that a query sees; 0 if it sees none."""

    tag = "SDPA"
    pattern = "contraction"
    is_staged = True
    input_ports = (
        Port("Q", "[B, H, queries, D].", meets_padding=True),
        Port("K", "[B, a divisor of H, keys, D]. Neighbouring heads of Q share one of K.", meets_padding=True),
        Port("V", "[B, a divisor of H, keys, D_V].", meets_padding=True),
        Port("Attn_scale", "One element, above 0.", True, DType.FLOAT, data="positive", by_value=True),
        Port("Bias", "Broadcasts to [B, H, queries, keys]; -inf hides a key.", True, data="mask", meets_padding=True),
        Port("SEQ_LEN_Q", _LENGTH.format("queries", "Q's"), True, DType.INT32, data="length", by_value=True),
        Port("SEQ_LEN_KV", _LENGTH.format("keys", "K's"), True, DType.INT32, data="length", by_value=True),
    )
    output_ports = (
        Port("O", "[B, H, queries, D_V], row-major."),
        Port("Stats", "[B, H, queries, 1]: the log of the softmax's sum; -inf with no key.", True, "compute"),
    )
    shorthands: ClassVar[Mapping[str, object]] = {
        "causal_mask": Annotated[bool, "`true` is `right_bound: 0`."],
        "padding_mask": Annotated[bool, "Whether a sequence length is connected; checked if given."],
        "generate_stats": Annotated[bool, "Whether Stats is connected; checked if given."],
    }
    frontend_unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **dict.fromkeys(("alibi_mask", "stats_use_log2", "is_mxfp8"), (False, "false")),
        **dict.fromkeys(("left_bound", "sliding_window_length"), ()),
        **dict.fromkeys(("max_seq_len_kv", "max_total_seq_len_q", "max_total_seq_len_kv"), ()),
        "dropout_probability": ("00000000",),
        "mma_core_mode": ("HALF",),
    }

    attn_scale_value: Annotated[
        float | None,
        "The scale, usually `1 / sqrt(D)`. This or Attn_scale is required, except in cudnn-frontend's JSON.",
    ] = None
    right_bound: Annotated[int | None, "A query sees this many keys past the diagonal: 0 is the causal mask."] = None
    diagonal_alignment: Annotated[
        str | None,
        "Whether the diagonal runs through the first query and key, or the last ones in use. Required with "
        "`right_bound` where their numbers may differ.",
        ("TOP_LEFT", "BOTTOM_RIGHT"),
    ] = None

    @classmethod
    def from_frontend(cls, node: dict[Any, Any], tensors: Mapping[str, dict[Any, Any]]) -> None:
        for hint in ("implementation", "unfuse_fma", "rescale_threshold"):
            node.pop(hint, None)
        if "is_inference" in node:  # until release 1.12
            node.setdefault("generate_stats", not _pop_flag(node, "is_inference"))
        _mask_from_frontend(node)
        node.setdefault("attn_scale_value", 1.0)
        # Once it has built a graph, the frontend has turned the scale into a tensor too, and may have transposed K.
        if "Attn_scale" in tensors:
            del node["attn_scale_value"]
        match tensors.get("K"):
            case {"dim": [b, h, d, keys], "stride": [s0, s1, 1, s3]} if s3 != 1:
                tensors["K"] |= {"dim": [b, h, keys, d], "stride": [s0, s1, s3, 1]}

    def check(self, use: Use) -> None:
        if self.attn_scale_value is not None and "Attn_scale" in use.names:
            use.fault(Code.CONFLICTING_KEYS, "attn_scale_value", "`attn_scale_value` and Attn_scale both set the scale")
        if self.right_bound is not None and self.right_bound < 0:
            use.fault(Code.INVALID_VALUE, "right_bound", f"`right_bound` is {self.right_bound}, not 0 or more")
        if self.right_bound is not None and "causal_mask" in use.given:
            use.fault(Code.CONFLICTING_KEYS, "causal_mask", "`causal_mask` and `right_bound` both set the mask")
        for key, ports in (("padding_mask", list(LENGTHS)), ("generate_stats", ["Stats"])):
            connected = any(port in use.names for port in ports)
            if use.given.get(key, connected) != connected:
                message = f"`{key}` is {str(not connected).lower()}, but {' or '.join(ports)} is"
                use.fault(Code.CONFLICTING_KEYS, key, f"{message}{'' if connected else ' not'} connected")

    def infer(self, use: Use) -> Inference | None:
        for port in "QKV":
            if len(use.inputs[port].dim) != 4:
                use.fault(Code.SHAPE_MISMATCH, port, f"{use.show(port)} must be [batch, heads, sequence, size]")
        if use.failed:
            return None
        q, k, v = (use.inputs[port].dim for port in "QKV")
        use.expect_dim("K", (q[0], *k[1:3], q[3]), f"with the batch and head size of {use.show('Q')}")
        if not use.failed:
            use.expect_dim("V", (k[0], v[1], k[2], v[3]), f"with the batch and sequence length of {use.show('K')}")
        for port in "KV":
            if q[1] % use.inputs[port].dim[1]:
                message = f"the heads of {use.show(port)} must divide those of {use.show('Q')}"
                use.fault(Code.SHAPE_MISMATCH, port, message, "the axes are batch, heads, sequence and size")
            warn_of_float_operand(use, "Q", port)
        self._check_scale(use, q[3])
        _check_bias_and_lengths(use, (*q[:3], k[2]))
        o, stats = (*q[:3], v[3]), (*q[:3], 1)
        return self._with_mask(use, q[2] != k[2]), {
            "O": Result(o, packed_strides(o), float_only=True),
            "Stats": Result(stats, packed_strides(stats), float_only=True),
        }

    def _check_scale(self, use: Use, size: int) -> None:
        key, scale = "attn_scale_value", self.attn_scale_value
        if "Attn_scale" in use.inputs:
            use.expect_scalar("Attn_scale")
            key, scale = "Attn_scale", use.inputs["Attn_scale"].value
        elif scale is None:
            help = f"the usual one is `attn_scale_value: 1 / sqrt({size})`, or {size**-0.5!r}; or connect Attn_scale"
            use.fault(Code.MISSING_KEY, None, "its scale is missing", help)
        if scale is not None and not 0 < scale < math.inf:
            use.fault(Code.INVALID_VALUE, key, f"the scale is {scale}, but must be above 0 and finite")

    def _with_mask(self, use: Use, lengths_differ: bool) -> "Sdpa":
        """This op with `causal_mask` folded into `right_bound`, and with an alignment only if it has a mask."""
        bound = 0 if use.given.get("causal_mask") else self.right_bound
        key = "diagonal_alignment"
        if bound is None:
            if self.diagonal_alignment:
                use.fault(Code.UNUSED_ATTRIBUTE, key, f"`{key}` has no effect without a mask", "set `right_bound: 0`")
            return replace(self, diagonal_alignment=None)
        if not self.diagonal_alignment and (lengths_differ or LENGTHS.keys() & use.inputs.keys()):
            message = f"the numbers of queries and keys may differ, so its causal mask needs `{key}`"
            help = "BOTTOM_RIGHT suits queries that follow a KV cache; TOP_LEFT is PyTorch's `is_causal`"
            use.fault(Code.MISSING_KEY, None, message, help)
        return replace(self, right_bound=bound, diagonal_alignment=self.diagonal_alignment or "TOP_LEFT")

    @property
    def is_bottom_right(self) -> bool:
        return self.diagonal_alignment == "BOTTOM_RIGHT"


def _pop_flag(node: dict[Any, Any], key: str) -> bool:
    return node.pop(key, False) in (True, "true")


def _mask_from_frontend(node: dict[Any, Any]) -> None:
    """Until release 1.9, two flags set the mask. From 1.14 to 1.18 they are written again, but the bound decides."""
    top_left, bottom_right = _pop_flag(node, "causal_mask"), _pop_flag(node, "causal_mask_bottom_right")
    alignment = "BOTTOM_RIGHT" if bottom_right else "TOP_LEFT"
    if "right_bound" in node:
        node.setdefault("diagonal_alignment", alignment)
    elif top_left or bottom_right:
        node |= {"right_bound": 0, "diagonal_alignment": alignment}
        if top_left and bottom_right:
            node["causal_mask"] = True  # the frontend refuses two masks, and so does `check`
    else:
        node.pop("diagonal_alignment", None)


def _check_bias_and_lengths(use: Use, scores: Shape) -> None:
    if bias := use.inputs.get("Bias"):
        if broadcast(bias.dim, scores) != scores:
            use.fault(Code.SHAPE_MISMATCH, "Bias", f"{use.show('Bias')} must broadcast to the scores, {list(scores)}")
        if bias.dtype is DType.BOOLEAN:
            help = "Bias is added to the scores: turn a mask into 0 and -inf with BINARY_SELECT"
            use.fault(Code.TYPE_MISMATCH, "Bias", f"Bias `{bias.name}` is BOOLEAN", help)
    for port in LENGTHS:
        if length := use.inputs.get(port):
            use.expect_type(port, DType.INT32, DType.INT64)
            if length.size > 1 and length.dim not in (scores[:1], (scores[0], 1, 1, 1)):
                message = f"{use.show(port)} must be [{scores[0]}] or [{scores[0]}, 1, 1, 1]: one value a batch"
                use.fault(Code.SHAPE_MISMATCH, port, message)


@dataclass(frozen=True)
class GuardedSdpa(Sdpa):
    """SDPA with sequence lengths, under the conditions in which cuDNN computes it correctly.

    Both lengths are given, from 1 to the number of rows. K and V are finite past their length. The rows that should be
    zeros are overwritten afterwards.
    """
