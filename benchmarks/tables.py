"""Markdown tables."""

from collections.abc import Collection, Sequence

Cell = str | float | None


def text(cell: Cell) -> str:
    if cell is None:
        return "-"
    if isinstance(cell, str):
        return cell
    return f"{cell:.2f}" if cell < 10 else f"{cell:.1f}"


def line(*cells: Cell) -> str:
    """A row of a table. None becomes a dash."""
    return f"| {' | '.join(map(text, cells))} |"


def heading(titles: Sequence[str], words: Collection[str] = ()) -> str:
    """The first column, and those in `words`, are aligned left."""
    rules = ("---" if title == titles[0] or title in words else "--:" for title in titles)
    return f"{line(*titles)}\n|{'|'.join(rules)}|"
