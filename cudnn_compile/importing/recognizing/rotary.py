"""The rotary embedding, where the model computes its angles. Tables of sines that it keeps as weights stay products."""

from dataclasses import dataclass

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import views
from cudnn_compile.importing.recognizing.matching import Readers, either_way, is_harmless_cast, scaled, unwidened
from cudnn_compile.importing.values import Value, node
from cudnn_compile.ir import Shape


@dataclass(frozen=True)
class Table:
    """`factor` times the sines or cosines of `angles`, reshaped to `dim`. A doubled one holds each row twice over."""

    angles: Value
    dim: Shape
    factor: float
    is_doubled: bool


def rotation(value: Value, readers: Readers) -> Value | None:
    if value.kind not in ("ADD", "CONCATENATE") or any(readers[operand] != 1 for operand in value.operands):
        return None
    found = _by_turned_copy(value) if value.kind == "ADD" else _by_halves(value)
    if found is None or not 2 <= value.rank <= 4 or found[0].dim != value.dim:
        return None
    x, table = views.with_rank(unwidened(found[0]), 4), found[1]
    angles = views.with_rank(views.reshape(table.angles, (*table.dim[:-1], table.angles.dim[-1])), 4)
    order = (0, 1, 2, 3) if angles.dim[1] == 1 else (0, 2, 1, 3)  # the second is for [B, S, H, D]
    x, angles = views.transpose(x, order), views.transpose(angles, order)
    if angles.dim[1:] != (1, x.dim[2], x.dim[3] // 2):
        return None
    operands = {"INPUT": x, "FREQS": views.transpose(angles, (2, 0, 1, 3))}
    (turned,) = node(
        "ROPE", operands, {"OUTPUT": value.dtype}, output_scale=table.factor if table.factor != 1 else None
    )
    return views.reshape(views.transpose(turned, order), value.dim)


def _by_turned_copy(value: Value) -> tuple[Value, Table] | None:
    """x * cos + cat(-high, low) * sin."""
    for straight, crossed in either_way(value, "ADD"):
        cosines, sines = _product(straight, "COS", value.dtype), _product(crossed, "SIN", value.dtype)
        if not cosines or not sines or cosines[1] != sines[1] or not sines[1].is_doubled:
            continue
        parts = _two_parts(unwidened(sines[0]))
        if parts and parts[0].kind == "NEG" and _whole_of(parts[1], parts[0].operands[0]) is unwidened(cosines[0]):
            return cosines
    return None


def _by_halves(value: Value) -> tuple[Value, Table] | None:
    """cat(low * cos - high * sin, high * cos + low * sin)."""
    if not (parts := _two_parts(value)) or parts[0].kind != "SUB":
        return None
    low, high = (
        _product(each, kind, value.dtype) for each, kind in zip(parts[0].operands, ("COS", "SIN"), strict=True)
    )
    if not low or not high or low[1] != high[1] or low[1].is_doubled or not (x := _whole_of(low[0], high[0])):
        return None
    for straight, crossed in either_way(parts[1], "ADD"):
        if (_product(straight, "COS", value.dtype), _product(crossed, "SIN", value.dtype)) == (high, low):
            return x, low[1]
    return None


def _two_parts(value: Value) -> list[Value] | None:
    """What a concatenation of two tensors along the last axis joins."""
    is_pair = value.kind == "CONCATENATE" and value.attributes["axis"] == value.rank - 1 and len(value.operands) == 2
    return value.operands if is_pair else None


def _whole_of(low: Value, high: Value) -> Value | None:
    """The tensor whose rows these are the halves of."""
    if not (low.kind == high.kind == "SLICE" and low.operands == high.operands and low.dim == high.dim):
        return None
    (x,), half = low.operands, low.dim[-1]
    is_split = [each.attributes["slices"][-1] for each in (low, high)] == [[0, half], [half, 2 * half]]
    return x if is_split and x.dim == (*low.dim[:-1], 2 * half) else None


def _product(value: Value, kind: str, dtype: DType) -> tuple[Value, Table] | None:
    """The two factors of a tensor times a table of this kind."""
    return next(((x, table) for x, other in either_way(value, "MUL") if (table := _table(other, kind, dtype))), None)


def _table(value: Value, kind: str, dtype: DType) -> Table | None:
    dim, factor, is_doubled, is_angle = value.dim, 1.0, False, False
    while value.rank:
        if not is_doubled and (parts := _two_parts(value)) and parts[0] is parts[1]:
            is_doubled, value = True, parts[0]
        elif value.kind == "RESHAPE" and value.dim[-1:] == value.operands[0].dim[-1:]:
            (value,) = value.operands
        elif is_angle:
            return Table(value, dim, factor, is_doubled)
        elif value.kind == kind or is_harmless_cast(value, dtype):
            is_angle, (value,) = value.kind == kind, value.operands
        elif found := scaled(value):
            factor, value = factor * found[0], found[1]
        else:
            break
    return None
