"""Loads and prepares the launches of cuDNN's execution plans. cuDNN is imported only once one is loaded."""

import ctypes
from collections.abc import Mapping
from functools import cache, partial
from typing import TYPE_CHECKING

from cudnn_compile.cuda import driver
from cudnn_compile.plan import calling
from cudnn_compile.plan.steps import CudnnLaunch
from cudnn_compile.runtime.kernel_loader import host_value
from cudnn_compile.runtime.launches import Prepared
from cudnn_compile.runtime.scalars import Scalar

if TYPE_CHECKING:
    from cudnn_compile.cuda import cudnn


@cache
def cudnn_handle(context: driver.Context) -> "cudnn.Handle":
    from cudnn_compile.cuda import cudnn

    with context:
        return cudnn.Handle()


class CudnnLoader:
    """The `Loader` for launches of the kind `cudnn`."""

    def __init__(self, context: driver.Context) -> None:
        self._handle = cudnn_handle(context)
        self._plans: dict[bytes, cudnn.ExecutionPlan] = {}  # by their serialized form
        self._have_run: set[cudnn.ExecutionPlan] = set()

    def load(self, launch: CudnnLaunch) -> None:
        from cudnn_compile.cuda import cudnn

        if launch.plan not in self._plans:
            self._plans[launch.plan] = cudnn.ExecutionPlan(self._handle, launch.plan.decode())

    def prepare(
        self,
        launch: CudnnLaunch,
        addresses: Mapping[str, int],
        scalars: Mapping[str, Scalar],
        stream: int,
        sizes: object = None,
    ) -> Prepared:
        """An engine's own sizes never vary."""
        pointers, on_host = {}, []
        for uid, argument in calling.variant_pack(launch, scalars).items():
            if isinstance(argument, calling.Address):
                pointers[uid] = addresses[argument.tensor]
            else:
                on_host.append(host_value(argument, addresses, scalars))
                pointers[uid] = ctypes.addressof(on_host[-1])
        plan = self._plans[launch.plan]
        pack = plan.bind(pointers, addresses[launch.scratch] if launch.scratch else 0)
        return Prepared(partial(self._execute, plan, pack, stream), keep_alive=on_host)

    def _execute(self, plan: "cudnn.ExecutionPlan", pack: "cudnn.VariantPack", stream: int) -> None:
        if plan in self._have_run:
            plan.execute(self._handle, pack, stream)
            return
        with driver.capture_exempt():  # an engine may load and allocate when it first runs
            plan.execute(self._handle, pack, stream)
        self._have_run.add(plan)

    def close(self) -> None:
        for plan in self._plans.values():
            plan.close()
