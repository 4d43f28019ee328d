"""The kinds of value in a graph file, each with its reader and its JSON Schema.

The readers take text, as a file gives it, and Python's own values, as a dict does.
"""

import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, cast

from pydantic import BeforeValidator, PlainValidator, WithJsonSchema

from cudnn_compile.codes import Code
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Shape, packed_strides
from cudnn_compile.ops.shapes import channels_last, column_major
from cudnn_compile.spec import expressions, limits, spelling
from cudnn_compile.spec.expressions import Expression, Number
from cudnn_compile.spec.faults import Refusal, describe, did_you_mean
from cudnn_compile.spec.requirements import read_requirement

Strides = Callable[[Shape], Shape]

LAYOUTS: Mapping[str, Strides] = {
    "row_major": packed_strides,
    "column_major": column_major,
    "channels_last": channels_last,
    "NCHW": packed_strides,
    "NHWC": channels_last,
}
TYPE_SPELLINGS: Mapping[DType, tuple[str, ...]] = {
    DType.DOUBLE: ("float64", "fp64", "f64"),
    DType.FLOAT: ("float32", "fp32", "f32"),
    DType.HALF: ("float16", "fp16", "f16"),
    DType.BFLOAT16: ("bf16",),
    DType.FP8_E4M3: ("float8_e4m3fn", "e4m3"),
    DType.FP8_E5M2: ("float8_e5m2", "e5m2"),
    DType.INT8: ("i8",),
    DType.UINT8: ("u8",),
    DType.INT32: ("i32",),
    DType.INT64: ("i64",),
    DType.BOOLEAN: ("bool",),
    DType.INT4: ("i4",),
}
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WHOLE_AS_FLOAT = re.compile(r"-?[0-9]+(\.0*|(\.[0-9]*)?[eE]\+?[0-9]+)")  # 32.0 and 1e9
_WHOLE = re.compile(r"[-+]?[0-9_]+")
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def _expected(kind: str, value: object, help: str | None = None) -> Refusal:
    return Refusal(Code.INVALID_VALUE, f"expected {kind}, found {describe(value)}", help)


def _is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))


def read_name(value: Any) -> str:
    if not isinstance(value, str):
        if not (_is_integer(value) and int(value).bit_length() <= 128):
            raise _expected("a name", value)
        return str(value)
    if len(value) > limits.NAME_LENGTH:
        raise Refusal(Code.LIMIT, f"{describe(value)} is over the limit of {limits.NAME_LENGTH} characters")
    if not value or _UNPRINTABLE.search(value):
        raise Refusal(Code.INVALID_NAME, f"{describe(value)} is empty or has a control character")
    return value


def read_graph_name(value: Any) -> str:
    name = read_name(value)
    if name.startswith(".") or "/" in name or "\\" in name or len(name.encode()) > limits.GRAPH_NAME_BYTES:
        help = f"a graph's name has no slash, no leading dot and at most {limits.GRAPH_NAME_BYTES} bytes"
        raise Refusal(Code.INVALID_NAME, f"{describe(name)} cannot name a plan file", help)
    return name


def _read_parameter_name(value: Any) -> str:
    if not expressions.IDENTIFIER.fullmatch(name := read_name(value)):
        help = "use letters, digits and `_`, and start with no digit"
        raise Refusal(Code.INVALID_NAME, f"{describe(name)} cannot stand in an expression", help)
    return name


def _read_integer(value: Any) -> int | Expression:
    if isinstance(value, str) and _WHOLE_AS_FLOAT.fullmatch(value):
        value = float(value)
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    if _is_integer(value):
        if int(value) not in expressions.INT64:
            raise _expected("a signed 64-bit integer", value)
        return int(value)
    if not isinstance(value, str):
        raise _expected("an integer", value)
    return cast(int | Expression, _read_expression(value, "integer"))


def _read_expression(text: str, kind: expressions.Kind) -> Number | Expression:
    """The expression or, if it has no parameters, its result."""
    expression = expressions.parse(text, kind)
    return expression if expression.names else expression.evaluate({})


def read_fixed_integer(value: Any) -> int:
    if isinstance(number := _read_integer(value), Expression):
        raise _expected("an integer", value)
    return number


def _fixed_integer(help: str) -> PlainValidator:
    """`help` is for an expression or a fraction in its place."""

    def read(value: Any) -> int:
        try:
            return read_fixed_integer(value)
        except Refusal as refusal:
            raise Refusal(refusal.code, refusal.message, refusal.help or help) from None

    return PlainValidator(read)


def _read_byte_count(value: Any) -> int:
    if (count := read_fixed_integer(value)) < 0:
        raise _expected("0 or more bytes", value)
    return count


def _read_real(value: Any, kind: expressions.Kind = "real") -> Number | Expression:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise _expected("a number", value)
    spelled = re.sub(r"\.(?=inf|nan)", "", value.lower()) if isinstance(value, str) else value
    try:
        number = float(spelled)
    except OverflowError:
        raise _expected("a number", value) from None
    except ValueError:
        return _read_expression(str(value), kind)
    if math.isinf(number) and "inf" not in str(spelled):
        raise _expected("a number that a DOUBLE can hold", value, "infinity is `inf`")
    return math.nan if math.isnan(number) else number  # one NaN object, so that equal graphs compare equal


def _read_scalar(value: Any) -> Number | Expression:
    """What is written as an integer stays an exact int, and what is written as a float stays a float."""
    if isinstance(value, bool) or (isinstance(value, str) and value.lower() in ("true", "false")):
        return int(read_flag(value))
    number = _read_real(value, "number")
    is_whole = _is_integer(value) or (isinstance(value, str) and _WHOLE.fullmatch(value))
    if is_whole and isinstance(number, float) and value != "-0":  # only a float can hold the sign of -0
        return int(value)
    return number


def read_flag(value: Any) -> bool:
    if not isinstance(value, bool | str) or str(value).lower() not in _FLAGS:
        raise _expected("`true` or `false`", value)
    return _FLAGS[str(value).lower()]


def _require_list(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        help = None if isinstance(value, Mapping) else f"put it in brackets: `[{describe(value).strip('`')}]`"
        raise _expected("a list", value, help)
    return value


def _require_axes(value: Any) -> Any:
    if len(_require_list(value)) > limits.RANK:
        raise Refusal(Code.LIMIT, f"{len(value)} axes are over the limit of {limits.RANK}")
    return value


def _require_pair(value: Any) -> Any:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise _expected("`[start, stop]`", value)
    return value


def _require_bounds(value: Any) -> Any:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise _expected("`[least, most]`", value)
    return value


def _require_mapping(value: Any) -> Any:
    if not isinstance(value, Mapping):
        raise _expected("a mapping", value)
    return value


def any_case(words: Iterable[str]) -> str:
    """A pattern for these words. JSON Schema has no flag to ignore case."""
    spelled = ("".join(f"[{c.upper()}{c.lower()}]" if c.isalpha() else c for c in word) for word in words)
    return f"^({'|'.join(spelled)})$"


def choice(options: Mapping[str, object], synonyms: Mapping[str, object] | None = None) -> tuple[Any, Any]:
    """The annotations for one of `options`, in any letter case. Editors offer the options, but not the synonyms."""
    spellings = {**options, **(synonyms or {})}
    meanings = {word.upper(): meaning for word, meaning in spellings.items()}

    def read(value: Any) -> object:
        word = str(value) if isinstance(value, str | DType) else ""
        if word.upper() in meanings:
            return meanings[word.upper()]
        listed = f"the choices are {', '.join(options)}"
        problem = "is not supported" if spelling.is_among(word, spelling.UNSUPPORTED_CHOICES) else "is not a choice"
        help = did_you_mean(spelling.intended(word, spellings), listed)
        raise Refusal(Code.INVALID_VALUE, f"{describe(value)} {problem}", help)

    schema = {"anyOf": [{"enum": list(options)}, {"type": "string", "pattern": any_case(spellings)}]}
    return PlainValidator(read), WithJsonSchema(schema)


def _json(*types: str) -> WithJsonSchema:
    return WithJsonSchema({"type": list(types) if len(types) > 1 else types[0]})


AsList = BeforeValidator(_require_list)
AsMapping = BeforeValidator(_require_mapping)

# Other YAML readers, an editor's among them, take `on` and `1` for a boolean and a number, and `1e-5` for text.
Name = Annotated[str, PlainValidator(read_name), _json("string", "number", "boolean")]
GraphName = Annotated[str, PlainValidator(read_graph_name), _json("string", "number", "boolean")]
ParameterName = Annotated[str, PlainValidator(_read_parameter_name), _json("string")]
Integer = Annotated[Any, PlainValidator(_read_integer), _json("integer", "string")]
FixedInteger = Annotated[int, PlainValidator(read_fixed_integer), _json("integer", "string")]
Parameter = Annotated[
    int,
    _fixed_integer("a graph's `params` are integers: write a real number or an expression where it is used"),
    _json("integer", "string"),
]
ByteCount = Annotated[int, PlainValidator(_read_byte_count), _json("integer", "string")]
Integers = Annotated[tuple[Integer, ...], BeforeValidator(_require_axes)]
Ranges = Annotated[
    tuple[Annotated[tuple[Integer, ...], BeforeValidator(_require_pair)], ...], BeforeValidator(_require_axes)
]
_Bound = Annotated[
    int,
    _fixed_integer("a bound is a number; a comparison under `requires`, such as `T <= CACHE`, narrows it"),
    _json("integer", "string"),
]
Bounds = Annotated[tuple[_Bound, ...], BeforeValidator(_require_bounds)]
Real = Annotated[Any, PlainValidator(_read_real), _json("number", "string")]
Reals = Annotated[tuple[Real, ...], BeforeValidator(_require_axes)]
Scalar = Annotated[Any, PlainValidator(_read_scalar), _json("number", "string", "boolean")]
Comparison = Annotated[Any, PlainValidator(read_requirement), _json("string")]
Flag = Annotated[bool, PlainValidator(read_flag), _json("boolean")]

_layout_reader, _layout_schema = choice({name: name for name in LAYOUTS})
Layout = Annotated[str, _layout_reader, _layout_schema]
_type_reader, _type_schema = choice(
    DType.__members__, {word: dtype for dtype, words in TYPE_SPELLINGS.items() for word in words}
)
DataType = Annotated[DType, _type_reader, _type_schema]
