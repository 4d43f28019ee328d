"""The settings of scheduler.cuh, and the numbers of a block's tile as index expressions."""

from collections.abc import Sequence
from dataclasses import dataclass

from cudnn_compile.backends.generated.codegen.index import Index, variable
from cudnn_compile.backends.generated.codegen.source import (
    in_ranges,
)
from cudnn_compile.rounding import even_share
from cudnn_compile.sizes import least, most, varies


def usable_slices(steps: int, wanted: int) -> int:
    """As many slices of K as are wanted, or fewer, so that none is ever empty."""
    return min(wanted, least(steps)) if varies(steps) else even_share(steps, wanted)


@dataclass(frozen=True)
class Scheduler:
    """`tiles_m` counts a cluster's tiles as one. `tiles_n` has the number of tiles along N for each branch."""

    tiles_m: int
    tiles_n: tuple[int, ...]
    batches: int
    steps: int
    slices: int
    band: int
    cluster: int = 1

    @property
    def count(self) -> int:
        return self.tiles_m * sum(self.tiles_n) * self.batches * self.slices

    @property
    def m(self) -> Index:
        return variable("tile.m", self.tiles_m * self.cluster)

    def n(self, branch: int) -> Index:
        """It counts from the branch's first tile, in the code that `by_branch` is given."""
        return variable("tile_n", self.tiles_n[branch])

    @property
    def batch(self) -> Index:
        return variable("tile.batch", self.batches)

    @property
    def k_slice(self) -> Index:
        return variable("tile.slice", self.slices)

    @property
    def step(self) -> Index:
        return variable("step", self.steps)

    def by_branch(self, codes: Sequence[str]) -> str:
        return in_ranges("tile.n", "tile_n", list(zip(self.tiles_n, codes, strict=True)))

    def __str__(self) -> str:
        """An expression for it."""
        assert self.slices == usable_slices(self.steps, self.slices)
        settings = self.slices, min(most(self.band), most(self.tiles_m)), self.cluster, int(varies(self.steps))
        counts = self.tiles_m, sum(self.tiles_n), self.batches, self.steps
        return f"TileScheduler<{', '.join(map(str, settings))}>({', '.join(map(str, counts))})"
