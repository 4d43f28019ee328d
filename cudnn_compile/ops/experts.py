"""The nodes of a mixture of experts: MOE_ROUTE, MOE_GROUPED_MATMUL and MOE_GROUPED_MATMUL_BWD."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

from cudnn_compile.codes import Code
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Tensor, packed_strides
from cudnn_compile.ops.base import FixedAxes, Inference, Op, Port, Result, Use
from cudnn_compile.ops.indexed import Indexed, expect_positions
from cudnn_compile.ops.matmul import ScaleBlocks, warn_of_float_operand
from cudnn_compile.ops.shapes import column_major, trimmed

_MOST_ROWS = 2**31 - 2**16  # rows and groups are counted in 32 bits
_ROUTE_PORTS = {
    "NONE": (),
    "GATHER": ("TokenIndex",),
    "SCATTER": ("TokenIndex", "TokenKs"),
    "COMBINE": ("TokenIndex", "TokenKs", "TopKScores"),
}


def _positions(name: str, description: str, *, optional: bool = True) -> Port:
    return Port(name, description, optional=optional, default_type=DType.INT32, data="integers")


_OFFSETS = _positions(
    "FirstTokenOffset",
    "[G, 1, 1]: the first row of each group. A group ends where the next starts, and the last at R.",
    optional=False,
)
# The products that kernels see. Their operands are the only ports that are not `optional`.
_ROUTES = (_positions("Offsets", ""), _positions("TokenIndex", ""), _positions("TokenKs", ""))


def _expect_rows(use: Use, port: str) -> None:
    if not (len(use.inputs[port].dim) == 2 or use.inputs[port].dim[:-2] == (1,)):
        use.fault(Code.SHAPE_MISMATCH, port, f"{use.show(port)} must be [1, rows, columns] or [rows, columns]")
    elif use.inputs[port].dim[-2] > _MOST_ROWS:
        use.fault(Code.LIMIT, port, f"{use.show(port)} is over the limit of {_MOST_ROWS} rows")


def _expect_list(use: Use, port: str) -> None:
    tensor = use.inputs[port]
    use.expect_type(port, DType.INT32, DType.INT64)
    if max(tensor.dim) < tensor.size:
        use.fault(Code.SHAPE_MISMATCH, port, f"{use.show(port)} must be a list: only one axis may be longer than 1")
    elif tensor.size > _MOST_ROWS:
        use.fault(Code.LIMIT, port, f"{use.show(port)} is over the limit of {_MOST_ROWS} elements")


@dataclass(frozen=True)
class MoeGroupedMatmul(Op):
    """Multiplies each of R rows by the weights of its expert. The rows are sorted into G groups, one expert each."""

    tag = "MOE_GROUPED_MATMUL"
    pattern = "contraction"
    input_ports: ClassVar[tuple[Port, ...]] = (
        Port("Token", "[1, R, K]; for GATHER, [1, S, K]. The first axis may be left out."),
        Port("Weight", "[E, K, N]. Group g has the expert g % E.", data="weight"),
        _OFFSETS,
        _positions("TokenIndex", "[1, R, 1]: which of the S tokens each row is for. Every mode but NONE needs it."),
        _positions("TokenKs", "[1, R, 1]: which of its token's `top_k` choices each row is. For SCATTER and COMBINE."),
        Port("TopKScores", "[1, S, top_k]: the factor of each choice. For COMBINE.", optional=True),
    )
    output_ports = (Port("Output", "[1, R, N]; for COMBINE, [1, S, N]. Row-major, with Token's rank."),)

    mode: Annotated[
        Literal["NONE", "GATHER", "SCATTER", "COMBINE"],
        "GATHER reads row r from Token's row TokenIndex[r]. SCATTER writes it to row TokenIndex[r] * top_k + "
        "TokenKs[r]. COMBINE then adds up each token's rows, times TopKScores.",
    ] = "NONE"
    top_k: Annotated[int, "The experts of a token: R = S * top_k. SCATTER needs it; TopKScores tells it too."] = 0

    def exact_operands(self, use: Use) -> Sequence[Tensor]:
        return [use.inputs[port] for port in ("Token", "Weight", "TopKScores") if port in use.inputs]

    def check(self, use: Use) -> None:
        needed = _ROUTE_PORTS[self.mode]
        for port in _ROUTE_PORTS["COMBINE"]:
            if port in needed and port not in use.names:
                use.fault(Code.MISSING_PORT, "inputs", f"the mode {self.mode} needs {port}")
            elif port in use.names and port not in needed:
                modes = " and ".join(mode for mode, ports in _ROUTE_PORTS.items() if port in ports)
                use.fault(Code.UNUSED_ATTRIBUTE, port, f"{port} has no effect on {self.mode}", f"it is for {modes}")
        if self.top_k < (self.mode == "SCATTER"):
            message = f"`top_k` is {self.top_k}, but must be the number of experts that a token goes to"
            use.fault(Code.INVALID_VALUE, "top_k", message)

    def infer(self, use: Use) -> Inference | None:
        token, weight, routes = use.inputs["Token"], use.inputs["Weight"], _ROUTE_PORTS[self.mode][:2]
        _expect_rows(use, "Token")
        for port in ("FirstTokenOffset", *routes):
            _expect_list(use, port)
        if len(weight.dim) != 3 or weight.dim[1] != token.dim[-1]:
            message = f"{use.show('Weight')} must be [experts, {token.dim[-1]}, N], to multiply {use.show('Token')}"
            help = "weights that are stored as [experts, N, K] take `layout: column_major`, or a TRANSPOSE"
            use.fault(Code.SHAPE_MISMATCH, "Weight", message, help)
        elif use.inputs["FirstTokenOffset"].size % weight.dim[0]:
            message = (
                f"{use.show('FirstTokenOffset')} needs an offset for each of {weight.dim[0]} experts, or a multiple"
            )
            use.fault(Code.SHAPE_MISMATCH, "FirstTokenOffset", message, "the end of the last group is not listed")
        if use.failed:
            return None
        rows = use.inputs["TokenIndex"].size if self.mode == "GATHER" else token.dim[-2]
        for port in (port for port in routes if use.inputs[port].size != rows):
            use.fault(Code.SHAPE_MISMATCH, port, f"{use.show(port)} must have an element for each of {rows} rows")
        top_k = self._top_k(use, rows)
        warn_of_float_operand(use, "Token", "Weight")
        dim = (*token.dim[:-2], rows // top_k if self.mode == "COMBINE" else rows, weight.dim[2])
        is_fp8 = token.dtype.is_fp8 or weight.dtype.is_fp8
        dtype = DType.FLOAT if is_fp8 and not use.outputs["Output"].is_output else None
        return replace(self, top_k=top_k), {"Output": Result(dim, packed_strides(dim), dtype)}

    def fixed_axes(self, use: Use) -> Iterable[FixedAxes]:
        yield from (FixedAxes(port, slice(None), "the experts") for port in ("Weight", "FirstTokenOffset"))
        yield FixedAxes("TopKScores", slice(-1, None), "the number of choices")

    def _top_k(self, use: Use, rows: int) -> int:
        if "TokenKs" not in _ROUTE_PORTS[self.mode]:
            return 0
        top_k = self.top_k or use.inputs["TopKScores"].dim[-1]
        if rows % top_k:
            use.fault(Code.SHAPE_MISMATCH, "top_k", f"{use.show('Token')} does not have {top_k} rows for each token")
        elif self.mode == "COMBINE" and trimmed(use.inputs["TopKScores"].dim) != trimmed((rows // top_k, top_k)):
            message = f"{use.show('TopKScores')} must be {[1, rows // top_k, top_k]}: one for each choice of each token"
            use.fault(Code.SHAPE_MISMATCH, "TopKScores", message)
        return top_k


@dataclass(frozen=True)
class MoeGroupedMatmulBackward(Op):
    """The gradient of MOE_GROUPED_MATMUL's Weight: for each group, its rows of Token, transposed, times DOutput's."""

    tag = "MOE_GROUPED_MATMUL_BWD"
    pattern = "contraction"
    input_ports = (
        Port("DOutput", "[1, R, N]. The first axis may be left out.", data="weight"),
        Port("Token", "[1, R, K], sorted into groups as DOutput is."),
        _OFFSETS,
    )
    output_ports = (Port("DWeight", "[G, K, N], column-major. An empty group gives zeros."),)

    def exact_operands(self, use: Use) -> Sequence[Tensor]:
        return use.inputs["Token"], use.inputs["DOutput"]

    def fixed_axes(self, use: Use) -> Iterable[FixedAxes]:
        yield FixedAxes("FirstTokenOffset", slice(None), "the experts")
        yield from (FixedAxes(port, slice(-1, None), "the size of a row") for port in ("DOutput", "Token"))

    def infer(self, use: Use) -> Inference | None:
        token, gradient = self.exact_operands(use)
        for port in ("Token", "DOutput"):
            _expect_rows(use, port)
        _expect_list(use, "FirstTokenOffset")
        if use.failed:
            return None
        if token.dim[-2] != gradient.dim[-2]:
            message = f"{use.show('DOutput')} and {use.show('Token')} must have the same number of rows"
            use.fault(Code.SHAPE_MISMATCH, "DOutput", message)
        warn_of_float_operand(use, "Token", "DOutput")
        dim = (use.inputs["FirstTokenOffset"].size, token.dim[-1], gradient.dim[-1])
        return self, {"DWeight": Result(dim, column_major(dim))}


@dataclass(frozen=True)
class MoeRoute(Indexed):
    """Sorts the tokens' choices by expert, keeping the tokens' order, into the rows that MOE_GROUPED_MATMUL takes."""

    tag = "MOE_ROUTE"
    pattern = "standalone"
    indexed_ports = ("Experts",)
    input_ports = (
        _positions(
            "Experts", "[..., top_k]: the experts of each of S tokens, as TOP_K's INDEX has them.", optional=False
        ),
    )
    output_ports = (
        Port("FirstTokenOffset", "[experts, 1, 1]: the first row of each expert.", default_type=DType.INT32),
        Port("TokenIndex", "[1, S * top_k, 1]: the token of each row.", default_type=DType.INT32),
        Port("TokenKs", "[1, S * top_k, 1]: which choice each row is.", optional=True, default_type=DType.INT32),
    )

    experts: Annotated[int, "The number of experts. A choice outside them counts as the nearest."]

    @property
    def only_selects(self) -> bool:
        return False

    def exact_operands(self, use: Use) -> Sequence[Tensor]:
        return []

    def check(self, use: Use) -> None:
        if not 1 <= self.experts <= _MOST_ROWS:
            use.fault(Code.INVALID_VALUE, "experts", f"`experts` is {self.experts}, but must be 1 to {_MOST_ROWS}")

    def fixed_axes(self, use: Use) -> Iterable[FixedAxes]:
        return [FixedAxes("Experts", slice(-1, None), "the number of choices")]

    def infer(self, use: Use) -> Inference | None:
        expect_positions(use, "Experts")
        if (rows := use.inputs["Experts"].size) > _MOST_ROWS:
            use.fault(Code.LIMIT, "Experts", f"{use.show('Experts')} is over the limit of {_MOST_ROWS} elements")
        dims = {"FirstTokenOffset": (self.experts, 1, 1), "TokenIndex": (1, rows, 1), "TokenKs": (1, rows, 1)}
        types = (DType.INT32, DType.INT64)
        return self, {port: Result(dim, packed_strides(dim), types=types) for port, dim in dims.items()}


@dataclass(frozen=True)
class GroupedMatmul(MoeGroupedMatmul):
    """What MOE_GROUPED_MATMUL expands to, in any mode but COMBINE. Ports and scales are a `BlockScaledMatmul`'s.

    With `has_valid_routes`, the offsets rise from 0 and every index is in range, which some engines rely on.
    """

    int4_ports = ("A", "B")
    input_ports = (
        Port("A", ""),
        Port("B", "", data="weight"),
        *_ROUTES,
        *(Port(f"{port}_scale", "", optional=True, data="positive") for port in "AB"),
    )
    output_ports = (Port("C", ""),)

    has_valid_routes: bool = False
    a_blocks: ScaleBlocks = ()
    b_blocks: ScaleBlocks = ()


@dataclass(frozen=True)
class GroupedWgrad(MoeGroupedMatmulBackward):
    """What MOE_GROUPED_MATMUL_BWD expands to. A is Token, and B is DOutput."""

    input_ports = (Port("A", ""), Port("B", "", data="weight"), _ROUTES[0])
    output_ports = (Port("C", ""),)

    has_valid_routes: bool = False


@dataclass(frozen=True)
class ValidRoutes(Op):
    """Gives a grouped product's routes the values that they count as, in INT32. Only a repacking makes this node."""

    tag = "MOE_ROUTE"
    is_internal = True
    pattern = "standalone"
    input_ports = _ROUTES
    output_ports = tuple(Port(f"Valid{port.name}", "", optional=True) for port in _ROUTES)

    rows: int
    tokens: int
    top_k: int
