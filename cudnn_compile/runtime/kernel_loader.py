"""Loads and prepares the launches of generated kernels."""

import ctypes
from collections.abc import Mapping
from typing import Any

from cudnn_compile.cuda import driver
from cudnn_compile.plan import calling
from cudnn_compile.plan.steps import KernelLaunch
from cudnn_compile.runtime.launches import Prepared
from cudnn_compile.runtime.scalars import Scalar


def host_value(argument: calling.Argument, addresses: Mapping[str, int], scalars: Mapping[str, Scalar]) -> Any:
    """The ctypes object that the driver, or cuDNN, reads the argument from."""
    if isinstance(argument, calling.Address):
        return ctypes.c_uint64(addresses[argument.tensor])
    if isinstance(argument, calling.Tiled):
        address, tiling = addresses[argument.tensor], argument.tiling
        encoded = driver.encode_tensor_map(
            address, tiling.dim, tiling.byte_strides, tiling.box, tiling.steps, calling.map_encoding(tiling)
        )
        return ctypes.create_string_buffer(encoded)
    if isinstance(argument, calling.HostScalar):
        scalar = scalars[argument.tensor]
        return scalar.wide if argument.is_wide else scalar.own
    if isinstance(argument, calling.Integer):
        return ctypes.c_int32(argument.value)
    return ctypes.create_string_buffer(argument.bits)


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
            kernel = self._kernels[launch.cubin] = driver.Kernel(module, launch.entry, launch.shared_bytes)
            for name, value in calling.function_attributes(launch).items():
                kernel.set_attribute(name, value)

    def prepare(
        self, launch: KernelLaunch, addresses: Mapping[str, int], scalars: Mapping[str, Scalar], stream: int
    ) -> Prepared:
        arguments = [host_value(argument, addresses, scalars) for argument in calling.kernel_arguments(launch)]
        call, kernel_call = self._kernels[launch.cubin].prepare(launch.grid, launch.block, arguments, stream)
        return Prepared(call, kernel_call, kernel_call)

    def close(self) -> None:
        for module in self._modules:
            module.close()
