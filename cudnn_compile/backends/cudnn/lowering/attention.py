"""SDPA, in the two forms that cudnn-frontend gives cuDNN 9.19, since its engines match those and no others.

Without a mask or a bias it is one operation. Otherwise it is decomposed: two products, with the softmax between them.
"""

from collections.abc import Mapping
from math import inf

from cudnn_compile import ir
from cudnn_compile.backends.cudnn.lowering.axes import Frame, Refused, Sides
from cudnn_compile.backends.cudnn.lowering.builder import Attribute, Builder, data_type, reference
from cudnn_compile.backends.cudnn.lowering.dispatch import Frames, choose_frames, describe
from cudnn_compile.backends.cudnn.lowering.pointwise import Chain
from cudnn_compile.dtypes import DType
from cudnn_compile.ops.attention import LENGTHS, GuardedSdpa, Sdpa, half_type, has_dense_rows

_UNCHANGED_AXES = ((0,), (1,), (2,), (3,))
_INT = DType.INT32
_COMPRESSED_BELOW = -(2.0**126)


def _is_decomposed(op: Sdpa, node: ir.Node) -> bool:
    return op.right_bound is not None or "Bias" in node.inputs


def _may_overflow(bias_type: DType) -> bool:
    """Whether a finite bias can be so low that cuDNN's engines take it for -inf: see `_Attention.compress_lowest`."""
    return bias_type.largest > -_COMPRESSED_BELOW


@choose_frames.register
def _(op: Sdpa, sides: Sides) -> Frames:
    if len(sides.region.nodes) > 1:
        raise Refused("cuDNN's attention fuses with no other node")
    frames = {port: Frame((1, 1, 1, *sides.at(port).dim)[-4:], _UNCHANGED_AXES) for port in sides.of(sides.anchor)}
    if _is_decomposed(op, sides.anchor):
        frames["K"] = Frame(sides.at("K").dim, ((0,), (1,), (3,), (2,)), (0, 1, 3, 2))
    return frames


def _check(op: Sdpa, node: ir.Node, tensors: Mapping[str, ir.Tensor]) -> None:
    queries, keys = tensors["Q"].dim[2], tensors["K"].dim[2]
    if half_type(tensors) is not tensors["O"].dtype or node.compute is DType.DOUBLE:
        raise Refused("cuDNN's attention needs Q, K, V and O in one 16-bit type, and computes in FLOAT")
    if not all(has_dense_rows(tensors[port]) for port in "QKVO"):
        raise Refused("cuDNN's attention needs each row contiguous, and on a 16-byte boundary")
    if any(tensors[port].dtype is not DType.FLOAT for port in ("Stats", "Attn_scale") if port in tensors):
        raise Refused("cuDNN's attention needs its scale and statistics in FLOAT")
    if keys == 1:
        raise Refused("cuDNN's attention is not offered a single key")
    if LENGTHS.keys() & tensors.keys() and not isinstance(op, GuardedSdpa):
        raise Refused("cuDNN's attention reads past the sequence lengths, so it needs steps before and after it")
    if op.is_bottom_right and (queries > keys or "Bias" in tensors):
        raise Refused("cuDNN's bottom-right mask takes no bias, and no more queries than keys")
    if (bias := tensors.get("Bias")) and (bias.strides_over(bias.dim)[-1] != 1 or bias.alignment < 16):
        raise Refused("cuDNN's attention needs a bias that is aligned, and contiguous along the keys")
    if bias and "Stats" in tensors and _may_overflow(bias.dtype):
        raise Refused("cuDNN's statistics are wrong for a row that Bias hides with its type's lowest number")


@describe.register
def _(op: Sdpa, node: ir.Node, frames: Frames, builder: Builder) -> None:
    names = {**node.inputs, **node.outputs}
    tensors = {port: builder.region.tensors[name] for port, name in names.items()}
    _check(op, node, tensors)
    given = {port: builder.tensor(name, frames[port]) for port, name in names.items()}
    if op.attn_scale_value is not None:
        given["Attn_scale"] = builder.constant(frames["O"], op.attn_scale_value)
    if _is_decomposed(op, node):
        bias_type = tensors["Bias"].dtype if "Bias" in tensors else None
        _Attention(builder, frames["O"], given).decompose(op, tensors["O"].dtype, bias_type)
    else:
        ports = {("SCALE" if port == "Attn_scale" else port.upper()) + "DESC": at for port, at in given.items()}
        builder.add("OPERATION_SDPA_FWD", {name: reference(at) for name, at in ports.items()})


class _Attention:
    """Adds the descriptors of decomposed attention. `given` has the tensor descriptor at each port."""

    def __init__(self, builder: Builder, frame: Frame, given: Mapping[str, int]) -> None:
        self.builder, self.frame, self.given = builder, frame, given
        self.dim = (*builder.dim(given["Q"])[:3], builder.dim(given["K"])[3])

    def decompose(self, op: Sdpa, dtype: DType, bias_type: DType | None) -> None:
        given = self.given
        scores = self.multiply(given["Q"], given["K"], self.temporary(), "N")
        scores = self.apply("MUL", scores, given["Attn_scale"])
        if "Bias" in given:
            scores = self.apply("ADD", scores, given["Bias"])
            if bias_type and _may_overflow(bias_type):
                scores = self.compress_lowest(scores)
        if "SEQ_LEN_Q" in given:
            indices = [self.index(scores, axis, _INT) for axis in (2, 3)]
            inside = [
                self.predicate("CMP_LT", index, given[port]) for index, port in zip(indices, LENGTHS, strict=True)
            ]
            scores = self.mask(scores, self.predicate("LOGICAL_AND", *inside))
        if op.right_bound is not None:
            row, column = (self.index(scores, axis, DType.FLOAT) for axis in (2, 3))
            if op.is_bottom_right:
                for mode, port, size in (("ADD", "SEQ_LEN_KV", self.dim[3]), ("SUB", "SEQ_LEN_Q", self.dim[2])):
                    length = given[port] if port in given else self.builder.constant(self.frame, size, _INT)
                    row = self.apply(mode, row, length, dtype=_INT, compute=_INT)
            if op.right_bound:
                bound = self.builder.constant(self.frame, op.right_bound, _INT)
                row = self.apply("ADD", row, bound, dtype=_INT, compute=_INT)
            scores = self.mask(scores, self.predicate("CMP_GE", row, column))
        row_max = self.reduce("MAX", scores)
        weights = self.apply("EXP", self.apply("SUB", scores, row_max))
        row_sum = self.reduce("ADD", weights)
        chain = Chain(self.builder, self.frame)
        chain.apply("ADD", [row_max, chain.apply("LOG", [row_sum])], given.get("Stats"))
        self.multiply(self.apply("DIV", weights, row_sum, dtype=dtype), given["V"], given["O"], "K")

    def compress_lowest(self, scores: int) -> int:
        """Moves the lowest finite scores a little towards 0, in their order, and leaves -inf as it is.

        The engines multiply a score by log2(e), which turns those below -2.4e38 into -inf. A row that a mask hides
        with the type's lowest number would then give zeros, not the average of V.
        """
        knee = {"RELU_LOWER_CLIP": ("DOUBLE", [_COMPRESSED_BELOW]), "RELU_LOWER_CLIP_SLOPE": ("DOUBLE", [0.25])}
        return self.apply("RELU_FWD", scores, **knee)  # type: ignore[arg-type]

    def temporary(self, dtype: DType = DType.FLOAT) -> int:
        return self.builder.temporary(self.frame, self.dim, dtype)

    def apply(
        self, mode: str, *operands: int, dtype: DType = DType.FLOAT, compute: DType = DType.FLOAT, **more: Attribute
    ) -> int:
        settings = {"MATH_PREC": data_type(compute), **more}
        return Chain(self.builder, self.frame).apply(mode, operands, self.temporary(dtype), settings)

    def index(self, scores: int, axis: int, compute: DType) -> int:
        return self.apply("GEN_INDEX", scores, dtype=_INT, compute=compute, AXIS=("INT64", [axis]))

    def predicate(self, mode: str, *operands: int) -> int:
        return self.apply(mode, *operands, dtype=DType.BOOLEAN, compute=DType.BOOLEAN)

    def mask(self, scores: int, visible: int) -> int:
        """The scores, with -inf wherever `visible` is false."""
        return self.apply("BINARY_SELECT", scores, self.builder.constant(self.frame, -inf), visible)

    def reduce(self, mode: str, operand: int) -> int:
        builder = self.builder
        result = builder.temporary(self.frame, (*self.dim[:3], 1), DType.FLOAT)
        settings = {"OPERATOR": ("REDUCTION_OPERATOR_TYPE", [mode]), "COMP_TYPE": data_type(DType.FLOAT)}
        ports = {"DESC": builder.add("REDUCTION", settings), "XDESC": operand, "YDESC": result}
        builder.add("OPERATION_REDUCTION", {name: reference(at) for name, at in ports.items()})
        return result

    def multiply(self, a: int, b: int, result: int, key_axis: str) -> int:
        """Adds a matmul. Sequence lengths limit its M and its `key_axis`: N or K, whichever counts the keys."""
        product = self.builder.add("MATMUL", {"COMP_TYPE": data_type(DType.FLOAT)})
        ports = {"ADESC": a, "BDESC": b, "CDESC": result, "DESC": product}
        if "SEQ_LEN_Q" in self.given:
            limits = zip(("M", key_axis), LENGTHS, strict=True)
            ports |= {f"GEMM_{axis}_OVERRIDE_DESC": self.given[port] for axis, port in limits}
        self.builder.add("OPERATION_MATMUL", {name: reference(at) for name, at in ports.items()})
        return result
