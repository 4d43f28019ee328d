"""Generated kernels as candidates."""

from collections.abc import Callable
from functools import partial

from cudnn_compile.backends.generated import persistent
from cudnn_compile.backends.generated.families import FAMILIES
from cudnn_compile.backends.generated.proposals import PLAIN, proposals
from cudnn_compile.backends.interface import Candidate, Offer, Priority, Toolchain
from cudnn_compile.ir import Graph
from cudnn_compile.passes.cost import expected_us

_BEHIND, _FAR_BEHIND = 1.15, 4  # times the best estimate


class GeneratedBackend:
    name = "generated"
    builds_quickly = True

    @property
    def family_names(self) -> list[str]:
        return sorted({persistent.FAMILY, *(family.name for family in FAMILIES)})

    def has_family(self, name: str) -> bool:
        return name in self.family_names

    def offer(self, region: Graph, toolchain: Toolchain, is_allowed: Callable[[str], bool]) -> Offer:
        found = proposals(region, toolchain.device, (family for family in FAMILIES if is_allowed(family.name)))
        candidates: list[Candidate] = []
        for family, slowdown, schedule in found:
            is_hopeless = slowdown > _FAR_BEHIND * found[0].slowdown or (family == PLAIN and len(found) > 1)
            is_further_try = any(each.family == family for each in candidates)
            if is_hopeless:
                priority = Priority.LAST_RESORT
            elif is_further_try and family != found[0].family and slowdown > _BEHIND * found[0].slowdown:
                priority = Priority.IF_FAMILY_IS_CLOSE
            else:
                priority = Priority.ALWAYS
            estimate, build = expected_us(region, toolchain.device, slowdown), partial(toolchain.compile, schedule)
            candidates.append(Candidate(self.name, family, schedule.engine, estimate, priority, build))
        return Offer(candidates)
