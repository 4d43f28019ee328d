"""An executable whose kernels are on one GPU."""

import ctypes
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from cudnn_compile.cuda import driver
from cudnn_compile.runtime.scalars import Scalar
from cudnn_compile.steps import CudnnLaunch, Executable, KernelLaunch

if TYPE_CHECKING:
    from cudnn_compile.cuda import cudnn


@cache
def cudnn_handle(context: driver.Context) -> "cudnn.Handle":
    from cudnn_compile.cuda import cudnn

    with context:
        return cudnn.Handle()


class Launches:
    """Every launch of an executable, with its arguments, for one stream. It runs in the context that is current."""

    def __init__(self) -> None:
        self.calls: list[Callable[[], tuple[Any, ...] | None]] = []
        self.arguments: list[object] = []  # the host memory that the calls read

    def __call__(self) -> None:
        for call in self.calls:
            status = call()
            if status and status[0]:
                driver.check(status)


class Loaded:
    def __init__(self, context: driver.Context, executable: Executable) -> None:
        self.context, self.executable = context, executable
        self._modules: dict[bytes, driver.Module] = {}
        self._kernels: dict[bytes, driver.Kernel] = {}
        self._plans: dict[bytes, cudnn.ExecutionPlan] = {}
        with context, driver.capture_exempt():
            for launch in executable.launches:
                if isinstance(launch, CudnnLaunch):
                    self._load_plan(launch)
                elif launch.cubin not in self._modules:
                    module = self._modules[launch.cubin] = driver.Module(context, launch.cubin)
                    kernel = driver.Kernel(module, launch.entry, launch.shared_bytes, launch.carveout)
                    self._kernels[launch.cubin] = kernel

    def _load_plan(self, launch: CudnnLaunch) -> None:
        from cudnn_compile.cuda import cudnn

        if launch.plan not in self._plans:
            self._plans[launch.plan] = cudnn.ExecutionPlan(cudnn_handle(self.context), launch.plan.decode())

    def prepare(
        self, addresses: Mapping[str, int], scalars: Mapping[str, Scalar], workspace: int, stream: int
    ) -> Launches:
        where = {**addresses, **{name: workspace + at for name, at in self.executable.workspace.offsets.items()}}
        where |= {name: where[base] + offset for name, base, offset in self.executable.workspace.windows}
        prepared = Launches()
        prepared.arguments.append(scalars)
        for launch in self.executable.launches:
            if isinstance(launch, KernelLaunch):
                self._prepare_kernel(launch, where, scalars, stream, prepared)
            else:
                self._prepare_plan(launch, where, scalars, stream, prepared)
        return prepared

    def _prepare_kernel(
        self, launch: KernelLaunch, where: Mapping[str, int], scalars: Mapping[str, Scalar], stream: int, into: Launches
    ) -> None:
        tilings = (
            driver.encode_tensor_map(where[name], t.dim, t.byte_strides, t.box, t.steps) for name, t in launch.maps
        )
        values = [
            *map(ctypes.create_string_buffer, tilings),
            *(ctypes.c_uint64(where[name]) for name in launch.pointers),
            *(scalars[name].wide for name in launch.scalars),
        ]
        call, held = self._kernels[launch.cubin].prepare(launch.grid, launch.block, values, stream)
        into.calls.append(call)
        into.arguments.append(held)

    def _prepare_plan(
        self, launch: CudnnLaunch, where: Mapping[str, int], scalars: Mapping[str, Scalar], stream: int, into: Launches
    ) -> None:
        constants = {uid: ctypes.create_string_buffer(value) for uid, value in launch.constants}
        pointers = {uid: ctypes.addressof(value) for uid, value in constants.items()}
        for uid, name in zip(launch.uids, launch.operands, strict=True):
            pointers[uid] = ctypes.addressof(scalars[name].own) if name in scalars else where[name]
        plan = self._plans[launch.plan]
        pack = plan.bind(pointers, where[launch.scratch] if launch.scratch else 0)
        into.calls.append(partial(plan.execute, cudnn_handle(self.context), pack, stream))
        into.arguments.append(constants)

    def close(self) -> None:
        """Unloads the kernels, once the GPU has finished with them."""
        with self.context:
            self.context.synchronize()
            for plan in self._plans.values():
                plan.close()
        for module in self._modules.values():
            module.close()
