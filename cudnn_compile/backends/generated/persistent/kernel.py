"""The launches that run a span of steps: one that clears the counters, and the persistent kernel."""

from collections.abc import Sequence
from functools import cached_property

from cudnn_compile.backends.generated.codegen.source import carveout_for, filled, with_headers
from cudnn_compile.backends.generated.persistent.members import BlockShape, Member
from cudnn_compile.backends.generated.persistent.runs import Memory, Span
from cudnn_compile.devices import Device
from cudnn_compile.passes.assembly import lay_out
from cudnn_compile.plan.steps import KernelLaunch
from cudnn_compile.rounding import round_up

_COUNTER_BYTES = 128
_START_THREADS = 256
_TABLE_BYTES = 24 << 10


class PersistentKernel:
    """`buffer` names the memory of its counters, and of the buffers that only its members use."""

    def __init__(self, span: Span, memory: Memory, shape: BlockShape, device: Device, buffer: str) -> None:
        self.span, self.buffer = span, buffer
        self._memory, self._shape, self._device = memory, shape, device
        self._phases = span.phases(memory)
        self._members = [
            Member.of(launch, shape, device, self._weights(launch, floor_us))
            for launch, floor_us in zip(span.members, span.floors_us, strict=True)
        ]
        self._control_bytes = round_up(_COUNTER_BYTES * (2 + len(self._phases)), 256)
        uses = ([memory.owner(name) for launch in phase for name in launch.tensors] for phase in self._phases)
        self._private = lay_out(span.private_buffers(memory), uses)
        self.buffer_bytes = self._control_bytes + self._private.size

    def _weights(self, launch: KernelLaunch, floor_us: float) -> dict[int, int]:
        """The bytes of the arguments that no call writes, by position.

        A step's floor tells how much it reads, which leaves out a table of which it picks a few rows.
        """
        owners = list(map(self._memory.owner, launch.pointers))
        sizes = self._memory.unwritten_bytes
        most = 1.01e-6 * floor_us * self._device.bytes_per_second
        return {
            position: sizes[owner]
            for position, (name, owner) in enumerate(zip(launch.pointers, owners, strict=True))
            if 16 <= sizes.get(owner, 0) <= most and not self._memory.place(name)[1]
        }

    @property
    def _grid(self) -> int:
        return min(self._shape.resident * self._device.multiprocessors, self._tickets)

    @property
    def _tickets(self) -> int:
        return sum(member.tickets for member in self._members)

    @property
    def _control(self) -> str:
        return filled("persistent/control.cuh", phases=len(self._phases), control_bytes=self._control_bytes)

    def start(self, waves_ahead: int | None) -> KernelLaunch:
        """Blocks will prefetch the weights of the ticket that is so many waves after their own, or none.

        That choice is made here, so that the configurations share the persistent kernel, which is slow to compile.
        """
        entry = "cudnn_compile_persistent_start"
        source = filled(
            "persistent/start.cu",
            entry=entry,
            threads=_START_THREADS,
            control=self._control,
            phases=len(self._phases),
            lead=self._tickets if waves_ahead is None else waves_ahead * self._grid,
        )
        return KernelLaunch(entry, 1, _START_THREADS, (self.buffer,), (self.buffer,), source=with_headers(source))

    def _launch_table(self, kernels: Sequence[Member]) -> str:
        rows, members = [], iter(self._members)
        ticket = argument = awaited = 0
        for number, phase in enumerate(self._phases):
            first_ticket = ticket
            for launch in phase:
                member = next(members)
                fields = ticket, ticket + member.tickets, awaited, argument, number, kernels.index(member)
                rows.append(f"{{{', '.join(map(str, fields))}}}")
                ticket += member.tickets
                argument += len(launch.tensors)
            awaited = ticket - first_ticket
        return ",\n".join(rows)

    def place(self, name: str) -> tuple[str, int]:
        """The kernel's parameter in which a tensor lies, and its offset there."""
        owner, offset = self._memory.place(name)
        if owner in self._private.offsets:
            return self.buffer, self._control_bytes + self._private.offsets[owner] + offset
        return owner, offset

    def _argument_table(self, parameters: Sequence[str]) -> str:
        positions = {name: position for position, name in enumerate(parameters)}

        def entry(name: str) -> str:
            parameter, offset = self.place(name)
            return f"{{{positions[parameter]}, {offset}}}"

        return ",\n".join(", ".join(map(entry, launch.tensors)) for launch in self.span.members)

    @cached_property
    def launch(self) -> KernelLaunch:
        launches, shape = self.span.members, self._shape

        def shared_owners(names: list[str]) -> list[str]:
            return [
                owner for owner in dict.fromkeys(map(self._memory.owner, names)) if owner not in self._private.offsets
            ]

        pointers = shared_owners([name for launch in launches for name in launch.pointers])
        scalars = shared_owners([name for launch in launches for name in launch.scalars])
        writes = shared_owners([name for launch in launches for name in launch.writes])
        parameters = [self.buffer, *pointers, *scalars]
        numbers = range(1, len(parameters))
        kernels = list(dict.fromkeys(self._members))

        def cases(call: str) -> str:
            return "\n".join(f"case {i}: return member_{i}::{call};" for i in range(len(kernels)))

        entry = "cudnn_compile_persistent_kernel"
        source = filled(
            "persistent/kernel.cu",
            entry=entry,
            threads=shape.threads,
            resident=shape.resident,
            control=self._control,
            tickets=self._tickets,
            launch_count=len(launches),
            launch_table=self._launch_table(kernels),
            argument_count=self.span.owners.total(),
            argument_table=self._argument_table(parameters),
            parameter_count=len(parameters),
            parameters=", ".join(f"u64 p{i}" for i in numbers),
            copy_parameters="\n".join(f"parameters[{i}] = p{i};" for i in numbers),
            kernels="\n".join(member.code(f"member_{i}", shape) for i, member in enumerate(kernels)),
            prefetch_cases=cases("prefetch_weights(launch.first_argument, ticket)"),
            run_cases=cases("run_ticket(launch.first_argument, ticket, dependency)"),
        )
        shared_bytes = max(member.shared_bytes for member in kernels)
        return KernelLaunch(
            entry=entry,
            grid=self._grid,
            block=shape.threads,
            pointers=(self.buffer, *pointers),
            writes=(self.buffer, *writes),
            scalars=tuple(scalars),
            shared_bytes=shared_bytes,
            carveout=carveout_for(self._device, shared_bytes + _TABLE_BYTES, shape.resident),
            source=with_headers(source),
        )
