"""A generated kernel as a member of the persistent kernel: the same source, as a device function that a team calls."""

import re
from dataclasses import dataclass
from typing import Self

from cudnn_compile.backends.generated.codegen.source import filled, template
from cudnn_compile.devices import Device
from cudnn_compile.plan.steps import KernelLaunch, Launch
from cudnn_compile.rounding import ceil_div, round_up

# A template may be listed if its blocks do not work together, and all of a block's threads call `grid_dependency_wait`
# before they touch memory or return. No thread may return before a barrier that others reach, and no copy may be
# pending at the end. Its results must not depend on the order of its blocks.
TEMPLATES = (
    *("pointwise/map", "reduce/rows", "reduce/sweep"),
    *("gemm/thin", "gemm/stream", "gemm/mma", "gemm/tiny"),
    *("attention/flash", "attention/merge"),
)
_ENTRIES = frozenset("cudnn_compile_" + name.replace("/", "_") for name in TEMPLATES)
# A kernel with a cluster's attribute does not match.
_SIGNATURE = re.compile(r'extern "C" __global__ void\s+__launch_bounds__\(.*?\) \w+\(([^)]*)\) \{')
_STATIC_SHARED = re.compile(r"(?<!extern )__shared__ ([^;]+);")
_MACRO = re.compile(r"^#define (\w+)", re.MULTILINE)
_ADDS_ATOMICALLY = "atomicAdd("

_TICKET_BYTES = 128  # as in teams.cuh
_SHARED_ALIGNMENT = 128
_USUAL_STATIC_BYTES, _MOST_STATIC_BYTES = 32 << 10, 48 << 10  # the tables, and the members' static shared memory
_MOST_TEAMS = 15  # each takes a named barrier
_MOST_PREFETCHED = 64 << 10  # on a multiprocessor: what memory delivers in the 3 us between two tiles' loads


@dataclass(frozen=True)
class BlockShape:
    """The persistent kernel's blocks. They fill a multiprocessor's registers, at 128 a thread."""

    threads: int
    resident: int

    def __str__(self) -> str:
        return f"{self.resident}x{self.threads} threads"

    def shared_room(self, device: Device) -> int:
        """The dynamic shared memory of a block's teams together."""
        beside_others = device.shared_memory // self.resident - _USUAL_STATIC_BYTES
        return min(beside_others, device.shared_memory - _MOST_STATIC_BYTES) - _TICKET_BYTES


BLOCK_SHAPES = (BlockShape(512, 1), BlockShape(256, 2))


def can_be_member(launch: Launch, shape: BlockShape, device: Device) -> bool:
    if not isinstance(launch, KernelLaunch) or launch.entry not in _ENTRIES or launch.maps:
        return False
    signature = _SIGNATURE.search(launch.source)
    if not signature or len(signature[1].split(",")) != len(launch.tensors) or _ADDS_ATOMICALLY in launch.source:
        return False
    fits = launch.block <= shape.threads and _team_bytes(launch) <= shape.shared_room(device)
    return fits and launch.block % 32 == 0


def _team_bytes(launch: KernelLaunch) -> int:
    return round_up(launch.shared_bytes, _SHARED_ALIGNMENT)


def _for_each_team(declaration: re.Match[str]) -> str:
    """A declaration of static shared memory, with a copy for each team."""
    declarators = re.sub(r"\[[^]]*\]", "", declaration[1]).split(",")
    names = [declarator.split()[-1] for declarator in declarators]
    holder = f"{names[0]}_of_teams"
    references = (f"auto& {name} = {holder}[Team::number()].{name};" for name in names)
    return " ".join([f"__shared__ struct {{ {declaration[1]}; }} {holder}[Team::TEAMS];", *references])


@dataclass(frozen=True)
class Member:
    """`weights` has the position and the bytes of each argument that is worth prefetching."""

    source: str
    tiles: int
    threads: int
    team_bytes: int
    teams: int
    weights: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, launch: KernelLaunch, shape: BlockShape, device: Device, weights: dict[int, int]) -> Self:
        """A ticket has several tiles only where there are more of those than blocks."""
        team_bytes = _team_bytes(launch)
        room = min(shape.threads // launch.block, shape.shared_room(device) // max(team_bytes, 1), _MOST_TEAMS)
        teams = min(room, ceil_div(launch.grid, shape.resident * device.multiprocessors))
        return cls(launch.source, launch.grid, launch.block, team_bytes, teams, tuple(weights.items()))

    @property
    def tickets(self) -> int:
        return ceil_div(self.tiles, self.teams)

    @property
    def shared_bytes(self) -> int:
        """The block's dynamic shared memory."""
        return _TICKET_BYTES + self.teams * self.team_bytes

    def _prefetches(self, shape: BlockShape) -> str:
        total = sum(size for _, size in self.weights)
        part = min(1.0, _MOST_PREFETCHED / shape.resident * self.tickets / max(total, 1))
        calls = []
        for position, size in self.weights:
            share = round_up(ceil_div(size, self.tickets), 128)
            prefetched = round_up(max(1, int(part * share)), 128)
            calls.append(f"prefetch_share<{share}, {prefetched}, {size // 16 * 16}>(words[{position}], ticket);")
        return "\n".join(calls)

    def code(self, name: str, shape: BlockShape) -> str:
        """A namespace with the functions `run_ticket` and `prefetch_weights`."""
        signature = _SIGNATURE.search(self.source)
        assert signature
        types = [parameter.rpartition(" ")[0].strip() for parameter in signature[1].split(",")]
        arguments = (
            f"({each})global_pointer(words[{i}])" if each.endswith("*") else f"from_word<{each}>(words[{i}])"
            for i, each in enumerate(types)
        )
        code = self.source.replace(signature[0], f"INLINE void run_tile(Team& team, {signature[1]}) {{")
        code = code.replace(template("include/intrinsics.cuh"), "")  # the persistent kernel has it
        return filled(
            "persistent/member.cuh",
            name=name,
            tiles=self.tiles,
            threads=self.threads,
            shared_bytes=self.team_bytes,
            teams=self.teams,
            code=_STATIC_SHARED.sub(_for_each_team, code),
            undefine_macros="\n".join(f"#undef {macro}" for macro in _MACRO.findall(code)),
            arguments=", ".join(arguments),
            prefetches=self._prefetches(shape),
        )
