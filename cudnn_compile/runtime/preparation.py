"""Running the launches that prepare weights, with no more in memory than they need."""

from collections.abc import Callable, Collection

from cudnn_compile.cuda import driver
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Role, Tensor
from cudnn_compile.plan.steps import Executable, Workspace, memory_uses
from cudnn_compile.runtime.loaded import Loaded
from cudnn_compile.runtime.view import View

ALLOCATION_ALIGNMENT = 256  # what the driver promises, and PyTorch and CuPy too


def view_in(memory: driver.Memory, tensor: Tensor, ordinal: int | None = None) -> View:
    """The tensor, in memory from `allocate`."""
    address = memory.address + -memory.address % tensor.alignment
    return View(address, tensor.dim, tensor.stride, tensor.dtype.array_name, ordinal, memory)


def allocate(context: driver.Context, tensor: Tensor) -> driver.Memory:
    return driver.Memory(context, tensor.nbytes + max(0, tensor.alignment - ALLOCATION_ALIGNMENT))


def buffer_of(name: str, size: int, role: Role = "virtual") -> Tensor:
    return Tensor(name, (size,), (1,), DType.UINT8, role)


def prepare_weights(
    loaded: Loaded,
    executable: Executable,
    weights: Collection[str],
    fetch: Callable[[str], View],
    kept: Collection[str],
    stream: int,
    allocator: Callable[[Tensor], View] | None = None,
) -> dict[str, View]:
    """Runs the executable's preparation, whose code `loaded` has. Returns the weights and buffers that are `kept`.

    A weight is fetched, and a buffer allocated, at its first use. Any other than those is let go after its last.
    Without an `allocator`, the buffers are the driver's memory.
    """
    context, windows, sizes = loaded.context, executable.workspace.windows, executable.workspace.prepared
    held: dict[str, View] = {}

    def hold(name: str) -> None:
        if name in held:
            return
        if name in weights:
            held[name] = fetch(name)
        else:
            buffer = buffer_of(name, sizes[name])
            held[name] = allocator(buffer) if allocator else view_in(allocate(context, buffer), buffer)

    uses = memory_uses(executable.preparation, windows)
    last_use = {name: position for position, names in enumerate(uses) for name in names}
    by_name = {window[0]: window for window in windows}
    for position, (launch, names) in enumerate(zip(executable.preparation, uses, strict=True)):
        for name in names:
            hold(name)
        own_windows = tuple(by_name[name] for name in launch.tensors if name in by_name)
        alone = Executable((launch,), Workspace(0, {}, own_windows))
        loaded.prepare({name: held[name].address for name in names}, {}, 0, stream, alone)()
        context.wait_until_idle()
        for name in set(names):
            if last_use[name] == position and name not in kept:
                del held[name]
    for name in kept:
        if name in weights:
            hold(name)
    return held
