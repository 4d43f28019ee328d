"""What a converter is given, and the table of converters."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing.values import Refused, Value, known

if TYPE_CHECKING:
    from onnx import GraphProto

Meaning = TypeVar("Meaning")


def _lacking(*_: object) -> NoReturn:
    raise Refused("this form of it is not supported")


@dataclass(frozen=True)
class Call:
    """One use of an operator. Indexing by name gives an attribute, its default, or None."""

    attributes: Mapping[str, Any]
    version: int  # the opset in which this form of the operator appeared
    outputs: Sequence[str]  # an omitted one is ""
    expand: Callable[[], Sequence[Value | None]] = _lacking  # translates its definition as an ONNX function instead
    run: Callable[["GraphProto", Sequence[Value]], list[Value]] = _lacking  # translates a subgraph on these inputs

    def __getitem__(self, name: str) -> Any:
        return self.attributes.get(name)

    def get(self, name: str, default: Any) -> Any:
        return self.attributes.get(name, default)

    def choice(self, name: str, meanings: Mapping[Any, Meaning]) -> Meaning:
        if self[name] not in meanings:
            raise Refused(f"`{name}` is {self[name]!r}, which is not supported")
        return meanings[self[name]]

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and bool(self.outputs[output])

    def numbers(self, name: str, operand: Value | None) -> Any:
        """A list that later opsets give as an operand, which must be constant, and earlier ones as an attribute."""
        return self[name] if operand is None else known(operand, f"`{name}`").reshape(-1).tolist()

    def number(self, name: str, operand: Value | None) -> Any:
        return self[name] if operand is None else known(operand, f"`{name}`").item()


# It takes the Call and then the operator's inputs, with None for an omitted one.
Converter = Callable[..., Value | Sequence[Value | None]]
Registered = TypeVar("Registered", bound=Converter)
CONVERTERS: dict[str, Converter] = {}


def converts(*operators: str) -> Callable[[Registered], Registered]:
    def register(converter: Registered) -> Registered:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        return converter

    return register


def as_real(x: Value) -> Value:
    """A narrow float as FLOAT, and an integer as DOUBLE."""
    return ew.widened(x) if x.dtype.is_float else ew.cast(x, DType.DOUBLE)
