"""Families of generated kernels. Each declares itself where it is written, and nothing else lists them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from cudnn_compile.devices import Device
from cudnn_compile.ir import Graph, Operation, Tensor
from cudnn_compile.plan.steps import KernelLaunch, Window

# What a kernel may take along with a contraction, besides an epilogue: the work that makes its A, further products of
# that A, the largest magnitude of its result, and sums down its columns or along its rows. A family that takes
# siblings is also given projections, as the MatmulPart nodes of `passes.product_parts`. A chain is convolutions that
# feed one another: see `passes.chains`. Offsets are those of an OffsetMatmul.
Fusion = Literal["prologue", "siblings", "amax", "column sums", "row sums", "chain", "offsets"]


@dataclass(frozen=True)
class Generated:
    """One way to compute a region. `buffers` are its temporaries."""

    configuration: str  # what tells it from the others of its family
    launches: tuple[KernelLaunch, ...]
    buffers: tuple[Tensor, ...] = ()
    slowdown: float | None = None  # in place of its family's
    windows: tuple[Window, ...] = ()  # on its temporaries


Proposer = Callable[[Graph, Device], Iterator[Generated]]


@dataclass(frozen=True)
class Family:
    name: str
    propose: Proposer
    slowdown: float
    contractions: tuple[type[Operation], ...]
    fuses: frozenset[Fusion]
    needs: frozenset[str]
    standalone: tuple[type[Operation], ...] = ()
    reads_sizes: bool = False


FAMILIES: list[Family] = []


def family(
    name: str,
    *,
    slowdown: float,
    contractions: tuple[type[Operation], ...] = (),
    standalone: tuple[type[Operation], ...] = (),
    fuses: tuple[Fusion, ...] = (),
    needs: tuple[str, ...] = (),
    reads_sizes: bool = False,
) -> Callable[[Proposer], Proposer]:
    """Declares a function that yields the kernels which suit a region, the most promising first.

    It is called for regions around one of `contractions`, for those of one of the `standalone` ops or, if it names
    neither, for the other regions; and only on a device with the features that it `needs`. `slowdown` is the family's
    usual time over the region's floor. Only one that `reads_sizes` at run time is given a region whose sizes vary.
    Several functions may share a name.
    """

    def declare(propose: Proposer) -> Proposer:
        abilities = contractions, frozenset(fuses), frozenset(needs), standalone, reads_sizes
        FAMILIES.append(Family(name, propose, slowdown, *abilities))
        return propose

    return declare
