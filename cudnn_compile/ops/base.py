"""What every op declares, and what its checks and inference are given."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from cudnn_compile.codes import Code
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Node, Operation, Options, Shape, Tensor

Ranges = tuple[tuple[int, int], ...]


class Port(NamedTuple):
    name: str
    description: str
    optional: bool = False
    default_type: DType | Literal["compute"] | None = None  # in place of the graph's default
    like: str | None = None  # the port that an input declared without dims takes its dims and layout from
    # The random data that it is verified on. A `weight` is scaled down, so that the node's sums stay near 1.
    # For `integers`, the op says which in `passes.rules.integers_in_use`.
    data: Literal["weight", "positive", "bits", "length", "mask", "integers"] | None = None
    meets_padding: bool = False  # whether a NaN in it is multiplied by zero padding is left to the engine
    stays_finite: bool = False  # what a NaN or an infinity in it gives is left to the engine
    by_value: bool = False  # a contraction reads a constant or a host scalar here without a copy in memory
    repeats: bool = False  # the first of any number of ports, named 0, 1, 2 and so on


class FixedAxes(NamedTuple):
    port: str  # an input, or an output that declares its dims. It need not be connected.
    axes: slice
    meaning: str  # completes "... cannot vary"


class Target(NamedTuple):
    """What is known of a node's output before inference."""

    name: str
    dim: Shape | None
    is_output: bool


class Result(NamedTuple):
    """An inferred output. Without `dtype`, the graph's defaults decide."""

    dim: Shape
    stride: Shape
    dtype: DType | None = None
    float_only: bool = False
    types: tuple[DType, ...] = ()  # the only ones that it may be declared to have, if not empty


@dataclass
class Use:
    """One node of a file, as its op's checks and inference see it.

    `report(code, at, message, help)` points at a port or an attribute, or at the node if `at` is None.
    """

    names: Mapping[str, str]  # the tensor at each connected port
    given: Mapping[str, Any]  # the attributes that the file sets, shorthands included
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Target]
    options: Options
    report: Callable[[Code, str | None, str, str | None], None]
    failed: bool = False

    def fault(self, code: Code, at: str | None, message: str, help: str | None = None) -> None:
        self.failed |= code.severity == "error"
        self.report(code, at, message, help)

    def show(self, port: str) -> str:
        """An input as messages name it: A `x` [4, 8]."""
        return f"{port} `{self.names[port]}` {list(self.inputs[port].dim)}"

    def expect_dim(self, port: str, dim: Shape, reason: str) -> None:
        if self.inputs[port].dim != dim:
            self.fault(Code.SHAPE_MISMATCH, port, f"{self.show(port)} must be {list(dim)}, {reason}")

    def expect_scalar(self, port: str) -> None:
        if self.inputs[port].size != 1:
            self.fault(Code.SHAPE_MISMATCH, port, f"{self.show(port)} must have one element")

    def expect_type(self, port: str, *allowed: DType) -> None:
        tensor = self.inputs[port]
        if tensor.dtype not in allowed:
            message = f"{port} `{tensor.name}` is {tensor.dtype}, but must be {' or '.join(map(str, allowed))}"
            self.report(Code.TYPE_MISMATCH, port, message, f"give `{tensor.name}` `data_type: {allowed[0]}`")


Inference = tuple["Op", Mapping[str, Result]]


@dataclass(frozen=True)
class Op(Operation):
    """A node type that graph files may use.

    Each field is an attribute, typed `Annotated[TYPE, "description"]`; a tuple of choices may follow. `shorthands`
    are further attributes, typed likewise, which files may set and inference folds into the fields or the outputs.
    """

    input_ports: ClassVar[tuple[Port, ...]]
    output_ports: ClassVar[tuple[Port, ...]]
    shorthands: ClassVar[Mapping[str, object]] = {}
    varying_attributes: ClassVar[tuple[str, ...]] = ()  # those that may depend on a parameter under `ranges`
    # The attributes in cudnn-frontend's JSON that are not supported, each with the values that turn it off.
    frontend_unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    # The ports whose inputs and outputs default to `io_data_type` in that JSON, whatever their `default_type`.
    frontend_io_typed: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def from_frontend(cls, node: dict[Any, Any], tensors: Mapping[str, dict[Any, Any]]) -> None:
        """Edits a node of cudnn-frontend's JSON, and its tensors by port, where its defaults are not ours."""

    def check(self, use: Use) -> None:
        """Reports the faults that show without knowing the inputs."""

    def fixed_axes(self, use: Use) -> Iterable[FixedAxes]:
        """The axes whose sizes cannot vary under `ranges`. It is asked only of a node that is valid at fixed sizes."""
        return ()

    def infer(self, use: Use) -> Inference | None:
        """This op in its normal form, and its outputs by port; or None after a fault. `check` has passed."""
        raise NotImplementedError

    def exact_operands(self, use: Use) -> Sequence[Tensor] | None:
        """The operands which, if none is a float, make the work integer arithmetic. None: it never is."""
        return None


def connected_inputs(node: Node) -> list[tuple[Port, str]]:
    """The declaration of each input port that is in use, and its tensor."""
    ports = node.op.input_ports if isinstance(node.op, Op) else ()
    return [(port, node.inputs[port.name]) for port in ports if port.name in node.inputs]


def main_output(node: Node) -> str:
    """The port of the node's result. Any others are statistics or gradients of parameters."""
    assert isinstance(node.op, Op)
    return node.op.output_ports[0].name
