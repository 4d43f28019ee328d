"""Placing a picture's boxes in rows, so that arrows point down and seldom cross."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from statistics import fmean
from typing import NamedTuple
from unicodedata import east_asian_width

from cudnn_compile.cli.drawing.picture import Arrow, Box, Picture

LINE_HEIGHT, PADDING = 15, 6
_CHARACTER_WIDTH = 6.7  # of an 11-pixel monospace font
_LONGEST_LINE = 56
_GAP, _ROW_GAP, _MARGIN = 18, 36, 14
_LONGEST_ARROW = 12  # rows; a tensor from further up is named again beside its reader, which keeps the size linear
_SWEEPS = 4
_CENTRING = 0.3  # how strongly a row is drawn to the middle, or else a long graph would drift sideways


@dataclass(eq=False, repr=False)
class Cell:
    """A box or, without one, a place where an arrow passes through a row. `x` is its middle and `y` its top."""

    box: Box | None
    row: int
    width: float = 0
    height: float = 0
    x: float = 0
    y: float = 0
    above: list["Cell"] = field(default_factory=list)
    below: list["Cell"] = field(default_factory=list)


class Layout(NamedTuple):
    cells: list[Cell]
    routes: list[tuple[Arrow, list[Cell]]]
    width: float
    height: float


def shortened(line: str) -> str:
    half = _LONGEST_LINE // 2
    return line if len(line) <= _LONGEST_LINE else f"{line[: half - 1]}…{line[-half:]}"


def badge(box: Box) -> str:
    if not box.steps:
        return ""
    return f"step …{box.steps[-1]}" if len(box.steps) > 1 else f"step {box.steps[-1]}"


def _cell(box: Box, row: int) -> Cell:
    lines = [f"{shortened(box.lines[0])}  {badge(box)}", *map(shortened, box.lines[1:])]
    columns = max(sum(1 + (east_asian_width(character) in "WF") for character in line) for line in lines)
    return Cell(box, row, columns * _CHARACTER_WIDTH + 4 * PADDING, len(lines) * LINE_HEIGHT + 2 * PADDING)


def _rows(picture: Picture) -> list[int]:
    """Each box goes as high as it can, and then sinks to just above its first reader."""
    rows = [0] * len(picture.boxes)
    readers = defaultdict(list)
    for arrow in sorted(picture.arrows, key=lambda arrow: arrow.target):
        rows[arrow.target] = max(rows[arrow.target], rows[arrow.source] + 1)
        readers[arrow.source].append(arrow.target)
    for source in sorted(readers, reverse=True):
        rows[source] = min(rows[target] for target in readers[source]) - 1
    return rows


def _route(picture: Picture, cells: list[Cell]) -> list[tuple[Arrow, list[Cell]]]:
    """The cells that each arrow passes. Arrows of one tensor share their way, and the cells for it are added."""
    added: dict[tuple[str, int], Cell] = {}
    routes = []
    for arrow in picture.arrows:
        source, target = cells[arrow.source], cells[arrow.target]
        assert source.box
        is_far = target.row - source.row > (1 if source.box.role in ("constant", "scalar") else _LONGEST_ARROW)
        if is_far:
            echo = Box((arrow.tensor,) if source.box.role == "node" else source.box.lines, "echo")
            route = [added.setdefault((arrow.tensor, -target.row), _cell(echo, target.row - 1))]
        else:
            passed = range(source.row + 1, target.row)
            route = [source, *(added.setdefault((arrow.tensor, row), Cell(None, row)) for row in passed)]
        routes.append((arrow, [*route, target]))
    for upper, lower in dict.fromkeys(pair for _, route in routes for pair in pairwise(route)):
        upper.below.append(lower)
        lower.above.append(upper)
    cells += added.values()
    return routes


def _spread(row: list[Cell], ideal_x: dict[Cell, float]) -> None:
    """Orders a row by each cell's ideal x, and places it as near as fits: cells that collide move as one block."""
    row.sort(key=ideal_x.__getitem__)
    ends = accumulate(cell.width + _GAP for cell in row)
    offsets = [end - cell.width / 2 for end, cell in zip(ends, row, strict=True)]
    blocks: list[tuple[float, int]] = []
    for cell, offset in zip(row, offsets, strict=True):
        total, count = ideal_x[cell] - offset, 1
        while blocks and blocks[-1][0] / blocks[-1][1] > total / count:
            earlier = blocks.pop()
            total, count = total + earlier[0], count + earlier[1]
        blocks.append((total, count))
    shifts = (total / count for total, count in blocks for _ in range(count))
    for cell, offset, shift in zip(row, offsets, shifts, strict=True):
        cell.x = offset + shift


def _arrange(rows: list[list[Cell]]) -> None:
    """The barycentre heuristic: each cell moves towards the mean x of its neighbours."""

    def follow(row: list[Cell], neighbours: Callable[[Cell], list[Cell]]) -> None:
        ideal_x = {cell: fmean(other.x for other in neighbours(cell) or [cell]) for cell in row}
        pull = _CENTRING * fmean(ideal_x.values())
        _spread(row, {cell: x - pull for cell, x in ideal_x.items()})

    for _ in range(_SWEEPS):
        for row in rows:
            follow(row, lambda cell: cell.above)
        for row in reversed(rows):
            follow(row, lambda cell: cell.below)
    for _ in range(_SWEEPS):
        for row in rows:
            follow(row, lambda cell: [cell, *cell.above, *cell.below])


def lay_out(picture: Picture) -> Layout:
    cells = list(map(_cell, picture.boxes, _rows(picture)))
    routes = _route(picture, cells)
    rows: list[list[Cell]] = [[] for _ in range(1 + max(cell.row for cell in cells))]
    for cell in cells:
        rows[cell.row].append(cell)
    _arrange(rows)
    left, top = min(cell.x - cell.width / 2 for cell in cells) - _MARGIN, float(_MARGIN)
    for row in rows:
        height = max(cell.height for cell in row)
        for cell in row:
            cell.height = cell.height or height
            cell.x, cell.y = cell.x - left, top + (height - cell.height) / 2
        top += height + _ROW_GAP
    return Layout(cells, routes, max(cell.x + cell.width / 2 for cell in cells) + _MARGIN, top - _ROW_GAP + _MARGIN)
