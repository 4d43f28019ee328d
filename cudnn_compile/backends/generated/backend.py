"""Generated kernels as candidates."""

from collections.abc import Callable
from functools import partial

from cudnn_compile.backends.generated.families import FAMILIES
from cudnn_compile.backends.generated.proposals import PLAIN, proposals
from cudnn_compile.backends.interface import Candidate, Offer, Priority, Toolchain
from cudnn_compile.ir import Graph
from cudnn_compile.passes.cost import expected_us

_FAR_BEHIND = 4  # times the best estimate


class GeneratedBackend:
    name = "generated"
    builds_quickly = True

    @property
    def family_names(self) -> list[str]:
        return sorted({family.name for family in FAMILIES})

    def has_family(self, name: str) -> bool:
        return name in self.family_names

    def offer(self, region: Graph, toolchain: Toolchain, is_allowed: Callable[[str], bool]) -> Offer:
        found = proposals(region, toolchain.device, (family for family in FAMILIES if is_allowed(family.name)))
        candidates = []
        for family, slowdown, schedule in found:
            is_hopeless = slowdown > _FAR_BEHIND * found[0].slowdown or (family == PLAIN and len(found) > 1)
            priority = Priority.LAST_RESORT if is_hopeless else Priority.ALWAYS
            estimate, build = expected_us(region, toolchain.device, slowdown), partial(toolchain.compile, schedule)
            candidates.append(Candidate(self.name, family, schedule.engine, estimate, priority, build))
        return Offer(candidates)
