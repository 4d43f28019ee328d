"""An executable whose kernels are on one GPU."""

import ctypes
from collections.abc import Callable, Mapping
from functools import cache, partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

from cudnn_compile.cuda import driver, graphs
from cudnn_compile.plan.steps import CudnnLaunch, Executable, KernelLaunch
from cudnn_compile.runtime.scalars import Scalar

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
        self.arguments: list[object] = []  # for each call, what must be kept alive: a KernelCall, if it is a kernel

    def add(self, call: Callable[[], tuple[Any, ...] | None], arguments: object) -> None:
        self.calls.append(call)
        self.arguments.append(arguments)

    def __call__(self) -> None:
        for call in self.calls:
            status = call()
            if status and status[0]:
                driver.check(status)

    def as_graphs(self, context: driver.Context, stream: int) -> "Launches":
        """The same work, with each run of our kernels as one CUDA graph. That freezes their host scalars."""
        merged = Launches()
        pairs = zip(self.calls, self.arguments, strict=True)
        for _, group in groupby(pairs, key=lambda pair: isinstance(pair[1], driver.KernelCall)):
            run = list(group)
            kernels = [arguments for _, arguments in run if isinstance(arguments, driver.KernelCall)]
            if len(kernels) > 1:
                graph = graphs.chain(context, kernels)
                merged.add(graph.prepare(stream), graph)
            else:
                for call, arguments in run:
                    merged.add(call, arguments)
        return merged


class Loaded:
    def __init__(self, context: driver.Context, executable: Executable) -> None:
        self.context, self.executable = context, executable
        self._modules: dict[bytes, driver.Module] = {}
        self._kernels: dict[bytes, driver.Kernel] = {}
        self._plans: dict[bytes, cudnn.ExecutionPlan] = {}
        self._have_run: set[cudnn.ExecutionPlan] = set()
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
        for launch in self.executable.launches:
            if isinstance(launch, KernelLaunch):
                self._prepare_kernel(launch, where, scalars, stream, prepared)
            else:
                self._prepare_plan(launch, where, scalars, stream, prepared)
        return prepared

    def _prepare_kernel(
        self, launch: KernelLaunch, where: Mapping[str, int], scalars: Mapping[str, Scalar], stream: int, into: Launches
    ) -> None:
        values: list[Any] = []
        for name, tiling in launch.maps:
            encoded = driver.encode_tensor_map(where[name], tiling.dim, tiling.byte_strides, tiling.box, tiling.steps)
            values.append(ctypes.create_string_buffer(encoded))
        for name in launch.pointers:
            values.append(ctypes.c_uint64(where[name]))
        for name in launch.scalars:
            values.append(scalars[name].wide)
        into.add(*self._kernels[launch.cubin].prepare(launch.grid, launch.block, values, stream))

    def _prepare_plan(
        self, launch: CudnnLaunch, where: Mapping[str, int], scalars: Mapping[str, Scalar], stream: int, into: Launches
    ) -> None:
        constants = {uid: ctypes.create_string_buffer(value) for uid, value in launch.constants}
        pointers = {uid: ctypes.addressof(value) for uid, value in constants.items()}
        for uid, name in zip(launch.uids, launch.operands, strict=True):
            pointers[uid] = ctypes.addressof(scalars[name].own) if name in scalars else where[name]
        plan = self._plans[launch.plan]
        pack = plan.bind(pointers, where[launch.scratch] if launch.scratch else 0)
        into.add(partial(self._execute, plan, cudnn_handle(self.context), pack, stream), (constants, scalars))

    def _execute(
        self, plan: "cudnn.ExecutionPlan", handle: "cudnn.Handle", pack: "cudnn.VariantPack", stream: int
    ) -> None:
        if plan in self._have_run:
            plan.execute(handle, pack, stream)
            return
        with driver.capture_exempt():  # an engine may load and allocate when it first runs
            plan.execute(handle, pack, stream)
        self._have_run.add(plan)

    def close(self) -> None:
        """Unloads the kernels, once the GPU has finished with them."""
        with self.context, driver.capture_exempt():
            self.context.wait_until_idle()
            for plan in self._plans.values():
                plan.close()
        for module in self._modules.values():
            module.close()
