"""Loads and prepares the launches of generated kernels."""

import ctypes
from collections.abc import Mapping
from functools import partial
from typing import Any

from cudnn_compile.cuda import driver
from cudnn_compile.plan import calling
from cudnn_compile.plan.steps import KernelLaunch, TensorMap
from cudnn_compile.runtime.launches import Prepared
from cudnn_compile.runtime.live_sizes import Cell, LiveSizes
from cudnn_compile.runtime.scalars import Scalar
from cudnn_compile.sizes import varies

_TENSOR_MAP_BYTES = 128


def _encoded(address: int, tiling: TensorMap) -> bytes:
    return driver.encode_tensor_map(
        address, tiling.dim, tiling.byte_strides, tiling.box, tiling.steps, calling.map_encoding(tiling)
    )


def _cell_of(argument: calling.Argument, addresses: Mapping[str, int], sizes: LiveSizes) -> Cell | None:
    """None if the argument does not vary."""
    if isinstance(argument, calling.Integer):
        return sizes.cell("int", argument.value, ctypes.c_int32, lambda held, value: setattr(held, "value", value))
    if not (isinstance(argument, calling.Tiled) and varies(*argument.tiling.dim, *argument.tiling.byte_strides)):
        return None
    address = addresses[argument.tensor]

    def encode(held: Any, tiling: TensorMap) -> None:
        held.raw = _encoded(address, tiling)

    return sizes.cell(address, argument.tiling, ctypes.c_char * _TENSOR_MAP_BYTES, encode)


def _set_grid(config: Any, grid: int) -> None:
    config.gridDimX = grid


def host_value(argument: calling.Argument, addresses: Mapping[str, int], scalars: Mapping[str, Scalar]) -> Any:
    """The ctypes object that the driver, or cuDNN, reads the argument from."""
    if isinstance(argument, calling.Address):
        return ctypes.c_uint64(addresses[argument.tensor])
    if isinstance(argument, calling.Tiled):
        return ctypes.create_string_buffer(_encoded(addresses[argument.tensor], argument.tiling))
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
        self,
        launch: KernelLaunch,
        addresses: Mapping[str, int],
        scalars: Mapping[str, Scalar],
        stream: int,
        sizes: LiveSizes | None = None,
    ) -> Prepared:
        kernel, arguments, cells = self._kernels[launch.cubin], [], []
        for argument in calling.kernel_arguments(launch):
            cell = _cell_of(argument, addresses, sizes) if sizes else None
            cells.append(cell)
            arguments.append(cell.held if cell else host_value(argument, addresses, scalars))
        if sizes and varies(launch.grid):
            key, make = (launch.block, launch.shared_bytes, stream), partial(kernel.own_config, launch.block, stream)
            cells.append(config := sizes.cell(key, launch.grid, make, _set_grid))
            call, kernel_call = kernel.prepare_with(config.held, arguments)
        else:
            call, kernel_call = kernel.prepare(launch.grid, launch.block, arguments, stream)
        return Prepared(call, (kernel_call, cells), kernel_call)

    def close(self) -> None:
        for module in self._modules:
            module.close()
