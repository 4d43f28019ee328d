"""What a plan's prepared launches take from its varying parameters, kept in host memory that is changed in place.

A model repeats a few grids and tensor maps over hundreds of launches. So a call at new sizes computes each of those
once, and prepares no launch again.
"""

from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakValueDictionary

from cudnn_compile.sizes import at, sizes_in
from cudnn_compile.sizes.bands import Setting


class Cell:
    """`held` is what the driver reads at each launch. `write` gives it a value of `formula`."""

    def __init__(self, formula: Any, held: Any, write: Callable[[Any, Any], object]) -> None:
        self.formula, self.held, self.write = formula, held, write
        self.parameters = {name for size in sizes_in(formula) for name in size.polynomial.names}


class LiveSizes:
    """The cells of some launches, which keep them alive. It is used by one thread at a time, between launches."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self._cells: WeakValueDictionary[Hashable, Cell] = WeakValueDictionary()

    def cell(
        self, key: Hashable, formula: Hashable, make: Callable[[], Any], write: Callable[[Any, Any], object]
    ) -> Cell:
        """The cell of a formula, for the use that `key` stands for."""
        if (cell := self._cells.get((key, formula))) is None:
            cell = Cell(formula, make(), write)
            write(cell.held, at(formula, self.setting))
            self._cells[key, formula] = cell
        return cell

    def change(self, setting: Setting) -> None:
        changed = {name for name, value in setting.items() if value != self.setting.get(name)}
        self.setting = {}  # if a write fails, the next change writes every cell
        for cell in list(self._cells.values()):
            if not changed.isdisjoint(cell.parameters):
                cell.write(cell.held, at(cell.formula, setting))
        self.setting = setting
