"""What the attention nodes share, and SDPA."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Self

from cudnn_compile.codes import Code
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Shape, Tensor, packed_strides
from cudnn_compile.ops import attention_checks, attention_frontend
from cudnn_compile.ops.attention_extents import LENGTH_PORTS, PAGE_TABLES, SIDES, Extents, extents_of
from cudnn_compile.ops.base import FixedAxes, Inference, Op, Port, Result, Use

LENGTHS = tuple(side.lengths for side in SIDES)
_LENGTH = "[B] or [B, 1, 1, 1], or one value for all: the number of {} in use. It is clamped to the range from 0 to {}."
_OFFSETS = (
    "[B + 1] or [B + 1, 1, 1, 1]: cumulative lengths. If {} a batch of 1, the sequences are packed in it, and "
    "these are the rows at which each starts."
)
_PAGES = "[B, n] or [B, 1, n, 1]: each sequence's pages, in order. {} is then [pages, heads, page size, size]."

OPERAND_PORTS = (
    Port("Q", "[B, H, queries, D].", meets_padding=True),
    Port("K", "[B, a divisor of H, keys, D]. Neighbouring heads of Q share one of K.", meets_padding=True),
    Port("V", "[B, a divisor of H, keys, D_V].", meets_padding=True),
)
OPTIONAL_PORTS = (
    Port("Attn_scale", "One element, above 0.", True, DType.FLOAT, data="positive", by_value=True),
    Port("Bias", "Broadcasts to [B, H, queries, keys]; -inf hides a key.", True, data="mask", meets_padding=True),
    Port("SEQ_LEN_Q", _LENGTH.format("queries", "Q's"), True, DType.INT32, data="length", by_value=True),
    Port("SEQ_LEN_KV", _LENGTH.format("keys", "K's"), True, DType.INT32, data="length", by_value=True),
    Port("CU_SEQ_LEN_Q", _OFFSETS.format("Q has"), True, DType.INT32, data="integers"),
    Port("CU_SEQ_LEN_KV", _OFFSETS.format("K and V have"), True, DType.INT32, data="integers"),
    Port("Seed", "One integer, for `dropout_probability`.", True, DType.INT64, data="bits", by_value=True),
    Port("Offset", "One integer: the stream of that seed, as for RNG.", True, DType.INT64, data="bits", by_value=True),
    Port("Dropout_mask", "Broadcasts as Bias does, and multiplies the softmax's result.", True, data="positive"),
    Port("Dropout_scale", "One element that multiplies that mask.", True, DType.FLOAT, data="positive", by_value=True),
    Port(
        "SINK_TOKEN",
        "[H] or [1, H, 1, 1]: one more score in each softmax, with no value.",
        True,
        DType.FLOAT,
        meets_padding=True,
    ),
)
RNG_DUMP = Port("RNG_DUMP", "[B, H, queries, keys]: 1 where `dropout_probability` keeps a weight, else 0.", True)


def half_type(tensors: Mapping[str, Tensor]) -> DType | None:
    """The 16-bit type of Q, K and V, if they share one."""
    dtype = tensors["Q"].dtype
    return dtype if dtype.is_16bit and tensors["K"].dtype is tensors["V"].dtype is dtype else None


def has_dense_rows(tensor: Tensor) -> bool:
    """Whether each row is contiguous and starts on a 16-byte boundary, as tensor cores need."""
    steps = [step for size, step in zip(tensor.dim[:-1], tensor.stride, strict=False) if size > 1]
    is_aligned = all(count and count * tensor.dtype.size % 16 == 0 for count in (*steps, tensor.dim[-1]))
    return is_aligned and tensor.stride[-1] == 1 and tensor.alignment >= 16


def is_row_major(tensor: Tensor) -> bool:
    steps = zip(tensor.dim, tensor.stride, packed_strides(tensor.dim), strict=True)
    return all(size == 1 or own == packed for size, own, packed in steps)


@dataclass(frozen=True)
class Attention(Op):
    """The scores, masks and dropout of attention, which its gradient must repeat."""

    pattern = "contraction"
    is_staged = True
    varying_attributes = ("max_seq_len_q", "max_seq_len_kv")
    shorthands: ClassVar[Mapping[str, object]] = {
        "causal_mask": Annotated[bool, "`true` is `right_bound: 0`."],
        "padding_mask": Annotated[bool, "Whether a sequence length is connected; checked if given."],
    }

    attn_scale_value: Annotated[
        float | None,
        "The scale, usually `1 / sqrt(D)`. This or Attn_scale is required, except in cudnn-frontend's JSON.",
    ] = None
    right_bound: Annotated[int | None, "A query sees this many keys past the diagonal: 0 is the causal mask."] = None
    diagonal_alignment: Annotated[
        str | None,
        "Whether the diagonal runs through the first query and key, or the last ones in use. Required with a bound "
        "or ALiBi where their numbers may differ.",
        ("TOP_LEFT", "BOTTOM_RIGHT"),
    ] = None
    left_bound: Annotated[
        int | None, "A sliding window: a query sees this many keys up to the diagonal, that on it included."
    ] = None
    alibi_mask: Annotated[bool, "Subtracts each head's slope times a key's distance from the diagonal."] = False
    softcap: Annotated[float | None, "Turns each scaled score into `softcap * tanh(score / softcap)`."] = None
    dropout_probability: Annotated[
        float | None, "The share of the weights that Seed and Offset drop. The others are divided by 1 minus this."
    ] = None
    max_seq_len_q: Annotated[int | None, "With packed queries: the most that a sequence uses."] = None
    max_seq_len_kv: Annotated[int | None, "With packed or paged keys: the most that a sequence uses."] = None

    @classmethod
    def from_frontend(cls, node: dict[Any, Any], tensors: Mapping[str, dict[Any, Any]]) -> None:
        attention_frontend.translate(node, tensors)

    @property
    def is_bottom_right(self) -> bool:
        return self.diagonal_alignment == "BOTTOM_RIGHT"

    @property
    def has_diagonal(self) -> bool:
        return self.right_bound is not None or self.left_bound is not None or self.alibi_mask

    @property
    def keep_probability(self) -> float:
        return 1 - (self.dropout_probability or 0)

    def extents(self, dims: Mapping[str, Shape]) -> Extents:
        return extents_of(dims, self.max_seq_len_q, self.max_seq_len_kv)

    def weight_type(self, tensors: Mapping[str, Tensor]) -> DType | None:
        """The type that the softmax's weights, and their gradients, may be rounded to for the tensor cores."""
        return half_type(tensors)

    def check(self, use: Use) -> None:
        if self.attn_scale_value is not None and "Attn_scale" in use.names:
            use.fault(Code.CONFLICTING_KEYS, "attn_scale_value", "`attn_scale_value` and Attn_scale both set the scale")
        for key, least in (("right_bound", 0), ("left_bound", 1), ("max_seq_len_q", 1), ("max_seq_len_kv", 1)):
            if (value := getattr(self, key)) is not None and value < least:
                use.fault(Code.INVALID_VALUE, key, f"`{key}` is {value}, not {least} or more")
        if self.softcap is not None and not 1e-30 < self.softcap < 1e30:
            message = f"`softcap` is {self.softcap}, but must be between 1e-30 and 1e30"
            use.fault(Code.INVALID_VALUE, "softcap", message, "leave it out for no cap")
        if self.right_bound is not None and "causal_mask" in use.given:
            use.fault(Code.CONFLICTING_KEYS, "causal_mask", "`causal_mask` and `right_bound` both set the mask")
        for key, ports in (("padding_mask", LENGTHS), ("generate_stats", ("Stats",))):
            connected = not (LENGTH_PORTS if key == "padding_mask" else set(ports)).isdisjoint(use.names)
            if use.given.get(key, connected) != connected:
                message = f"`{key}` is {str(not connected).lower()}, but {' or '.join(ports)} is"
                use.fault(Code.CONFLICTING_KEYS, key, f"{message}{'' if connected else ' not'} connected")
        self._check_dropout(use)

    def fixed_axes(self, use: Use) -> Iterable[FixedAxes]:
        for port in ("Q", "K", "V"):
            yield FixedAxes(port, slice(1, 2), "the number of heads")
            yield FixedAxes(port, slice(3, 4), "the size of a head")
            if PAGE_TABLES.get(port) in use.names:
                yield FixedAxes(port, slice(2, 3), "the size of a page")

    def _check_dropout(self, use: Use) -> None:
        key, probability = "dropout_probability", self.dropout_probability
        if probability is None:
            for port in [port for port in ("Seed", "Offset", "RNG_DUMP") if port in use.names][:1]:
                use.fault(Code.MISSING_KEY, port, f"{port} needs `{key}`")
        elif not 0 <= probability < 1:
            use.fault(Code.INVALID_VALUE, key, f"`{key}` is {probability}, but must be at least 0 and below 1")
        elif "Dropout_mask" in use.names:
            use.fault(Code.CONFLICTING_KEYS, key, f"`{key}` and Dropout_mask both set the dropout")
        elif (probability or "RNG_DUMP" in use.names) and not use.names.keys() >= {"Seed", "Offset"}:
            use.fault(Code.MISSING_PORT, "inputs", f"`{key}` needs Seed and Offset")
        if "Dropout_scale" in use.names and "Dropout_mask" not in use.names:
            help = f"`{key}` scales the weights by itself"
            use.fault(Code.MISSING_PORT, "Dropout_scale", "Dropout_scale needs Dropout_mask", help)

    def _checked(self, use: Use) -> tuple[Self, Extents] | None:
        """Checks the inputs that all attention has. Gives this op in its normal form, or None after a fault."""
        attention_checks.check_ranks(use)
        if use.failed:
            return None
        extents = self.extents({port: tensor.dim for port, tensor in use.inputs.items()})
        attention_checks.check_varying_layout(use, extents)
        attention_checks.check_operands(use, extents)
        self._check_scale(use, use.inputs["Q"].dim[3])
        if not use.failed:
            attention_checks.check_optional_inputs(use, extents)
        is_paged = not use.inputs.keys().isdisjoint(PAGE_TABLES.values())
        limits = {"max_seq_len_q": extents.queries.is_packed, "max_seq_len_kv": extents.keys.is_packed or is_paged}
        for key in (key for key, applies in limits.items() if getattr(self, key) and not applies):
            use.fault(Code.UNUSED_ATTRIBUTE, key, f"`{key}` has no effect on sequences that are padded to one length")
        op = self._with_mask(use, set(extents.queries.limits) != set(extents.keys.limits))
        return None if use.failed else (op, extents)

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

    def _with_mask(self, use: Use, lengths_differ: bool) -> Self:
        """This op with `causal_mask` folded into `right_bound`, and with an alignment only if it has a diagonal."""
        op, key = replace(self, right_bound=0) if use.given.get("causal_mask") else self, "diagonal_alignment"
        if not op.has_diagonal:
            if self.diagonal_alignment:
                use.fault(Code.UNUSED_ATTRIBUTE, key, f"`{key}` has no effect without a mask", "set `right_bound: 0`")
            return replace(op, diagonal_alignment=None)
        # Packed self-attention has one tensor of offsets for both sides.
        offsets_differ = use.names.get("CU_SEQ_LEN_Q") != use.names.get("CU_SEQ_LEN_KV")
        may_differ = lengths_differ or offsets_differ or not use.names.keys().isdisjoint(LENGTHS)
        if may_differ and not self.diagonal_alignment:
            subject = "causal mask" if op.right_bound is not None else "diagonal"
            message = f"the numbers of queries and keys may differ, so its {subject} needs `{key}`"
            help = "BOTTOM_RIGHT suits queries that follow a KV cache; TOP_LEFT is PyTorch's `is_causal`"
            use.fault(Code.MISSING_KEY, None, message, help)
        return replace(op, diagonal_alignment=self.diagonal_alignment or "TOP_LEFT")


@dataclass(frozen=True)
class Sdpa(Attention):
    """Attention: O = softmax(scale * Q @ K^T + Bias) @ V over the keys that a query sees; 0 if it sees none."""

    tag = "SDPA"
    input_ports: ClassVar[tuple[Port, ...]] = (
        *OPERAND_PORTS,
        *OPTIONAL_PORTS,
        *(Port(table, _PAGES.format(port), True, DType.INT32, data="integers") for port, table in PAGE_TABLES.items()),
    )
    output_ports: ClassVar[tuple[Port, ...]] = (
        Port("O", "[B, H, queries, D_V], row-major; with packed queries, token by token."),
        Port("Stats", "[B, H, queries, 1]: the log of the softmax's sum; -inf with no key.", True, "compute"),
        Port("Max", "As Stats: the largest score.", True, "compute"),
        Port("Sum_exp", "As Stats: the sum of exp(score - Max).", True, "compute"),
        RNG_DUMP,
    )
    shorthands: ClassVar[Mapping[str, object]] = {
        **Attention.shorthands,
        "generate_stats": Annotated[bool, "Whether Stats is connected; checked if given."],
    }
    frontend_unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **dict.fromkeys(("stats_use_log2", "is_mxfp8"), (False, "false")),
        "mma_core_mode": ("HALF",),
    }

    def infer(self, use: Use) -> Inference | None:
        if not (checked := self._checked(use)):
            return None
        op, extents = checked
        rows = use.inputs["Q"].dim[:3]
        dims = {"O": (*rows, use.inputs["V"].dim[3]), **dict.fromkeys(("Stats", "Max", "Sum_exp"), (*rows, 1))}
        order = (0, 2, 1, 3) if extents.queries.is_packed else None
        results = {port: Result(dim, packed_strides(dim, order), float_only=True) for port, dim in dims.items()}
        return op, {**results, "RNG_DUMP": Result(extents.scores, packed_strides(extents.scores))}
