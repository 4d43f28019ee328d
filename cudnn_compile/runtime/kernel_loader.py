"""Loads and prepares the launches of generated kernels."""

import ctypes
from collections.abc import Mapping
from typing import Any

from cudnn_compile.cuda import driver
from cudnn_compile.plan.steps import KernelLaunch
from cudnn_compile.runtime.launches import Prepared
from cudnn_compile.runtime.scalars import Scalar


class KernelLoader:
    """The `Loader` for launches of the kind `kernel`."""

    def __init__(self, context: driver.Context) -> None:
        self._context = context
        self._modules: list[driver.Module] = []
        self._kernels: dict[bytes, driver.Kernel] = {}  # by cubin

    def load(self, launch: KernelLaunch) -> None:
        if launch.cubin not in self._kernels:
            module = driver.Module(self._context, launch.cubin)
            self._modules.append(module)
            self._kernels[launch.cubin] = driver.Kernel(module, launch.entry, launch.shared_bytes, launch.carveout)

    def prepare(
        self, launch: KernelLaunch, addresses: Mapping[str, int], scalars: Mapping[str, Scalar], stream: int
    ) -> Prepared:
        arguments: list[Any] = []
        for name, tiling in launch.maps:
            encoded = driver.encode_tensor_map(
                addresses[name], tiling.dim, tiling.byte_strides, tiling.box, tiling.steps, tiling.element_bytes
            )
            arguments.append(ctypes.create_string_buffer(encoded))
        for name in launch.pointers:
            arguments.append(ctypes.c_uint64(addresses[name]))
        for name in launch.scalars:
            arguments.append(scalars[name].wide)
        call, kernel_call = self._kernels[launch.cubin].prepare(launch.grid, launch.block, arguments, stream)
        return Prepared(call, kernel_call, kernel_call)

    def close(self) -> None:
        for module in self._modules:
            module.close()
