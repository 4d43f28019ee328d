"""From a caller's arrays to a binding: viewing and checking them, and allocating the outputs that are missing."""

from collections.abc import Mapping, Sequence
from typing import Any

from cudnn_compile.cuda import driver, fork
from cudnn_compile.diagnostics import UsageError
from cudnn_compile.ir import Tensor
from cudnn_compile.runtime import arrays, checks
from cudnn_compile.runtime.binding import Binding
from cudnn_compile.runtime.handover import stream_to_export_for
from cudnn_compile.runtime.preparation import ALLOCATION_ALIGNMENT, buffer_of
from cudnn_compile.runtime.resident import Resident
from cudnn_compile.runtime.shortcut import Shortcut
from cudnn_compile.runtime.size_reader import SizeReader
from cudnn_compile.runtime.view import Library, View
from cudnn_compile.sizes.bands import Setting


class Arguments:
    """The tensors and host scalars of one call or binding, checked against those of a plan."""

    def __init__(
        self, tensors: Mapping[str, Tensor], given: Mapping[str, Any], stream: Any, sizes: SizeReader | None = None
    ) -> None:
        """`given` has only names of `tensors`. `stream` is the caller's argument, and may be None."""
        fork.check()
        self._tensors = tensors
        self._stream = None if stream is None else arrays.stream_handle(stream)
        self._library: Library | None = None  # the first array's: it gives the current stream, and the outputs
        self._views: dict[str, View] = {}
        self._scalars: dict[str, Any] = {}
        self._allocated: dict[str, Any] = {}
        dlpack_only = {}
        for name, value in given.items():
            if tensors[name].role == "scalar":
                self._scalars[name] = value
            elif library := arrays.library_of(value):
                self._views[name] = library.view_of(name, value)
                self._library = self._library or library
            else:
                dlpack_only[name] = value
        for name, value in dlpack_only.items():  # last, since their export takes the stream that the others decide
            self._views[name] = arrays.view_of(name, value, self._stream_to_export_for)
        self._setting: Setting = {}
        if sizes:
            self._setting = sizes.read(lambda name: self._views[name].dim)
            self._tensors = sizes.tensors_at(self._setting)
        for name, view in self._views.items():
            checks.check_array(self._tensors[name], view, self._setting)
        if not self._views:
            self._library = arrays.imported_library()

    def _stream_to_export_for(self, ordinal: int) -> int | None:
        stream = arrays.stream_getter(self._library, ordinal)() if self._stream is None else self._stream
        return stream_to_export_for(stream, ordinal)

    def ordinal(self) -> int:
        """The GPU that the arrays are on or, where there are none, the current one."""
        if self._views:
            return checks.common_ordinal(self._views)
        return self._library.current_ordinal() if self._library else 0

    def allocate(self, names: Sequence[str], ordinal: int) -> dict[str, Any]:
        """Adds outputs, which belong to the stream that will write them."""
        outputs = [self._tensors[name] for name in names]
        if self._library is None:
            raise UsageError(f"only PyTorch and CuPy outputs can be allocated: pass `{outputs[0].name}` to `execute`")
        with driver.capture_exempt():  # the allocator may need more memory while another thread captures
            made = self._library.allocate(outputs, ordinal, self._stream)
        for tensor, array in zip(outputs, made, strict=True):
            view = self._views[tensor.name] = self._library.view_of(tensor.name, array)
            checks.check_array(tensor, view)
            self._allocated[tensor.name] = array
        return self._allocated

    def bind(self, resident: Resident, workspace: Any, *, for_one_call: bool) -> Binding:
        views = self._views
        placed = [(self._tensors[name], view.address) for name, view in views.items()]
        if workspace is not None and resident.workspace_bytes:
            scratch = arrays.view_of("workspace", workspace, self._stream_to_export_for)
            checks.check_workspace(scratch, resident.workspace_bytes, resident.ordinal)
            views = {**views, checks.WORKSPACE: scratch}
            placed.append((_workspace_of(resident), scratch.address))
        checks.check_overlaps([*placed, *resident.borrowed])
        return Binding(
            resident,
            resident.sizes_of(self._setting),
            views,
            {name: tensor for name, tensor in self._tensors.items() if tensor.role == "scalar"},
            self._scalars,
            arrays.stream_getter(self._library, resident.ordinal),
            overwritten=[at for tensor, at in placed if tensor.role == "output" and tensor.name not in self._allocated],
            allocated=self._allocated.keys(),
            for_one_call=for_one_call,
        )

    def shortcut(self, resident: Resident, workspace: Any) -> Shortcut | None:
        """The quick way for later calls like this one, which has been bound. None if its arrays have none."""
        library = self._library
        given = [(self._tensors[name], view.array) for name, view in self._views.items() if name not in self._allocated]
        if workspace is not None and resident.workspace_bytes:
            given.append((_workspace_of(resident), workspace))
        if library is None or not given or any(view.library is not library for view in self._views.values()):
            return None
        if self._stream not in (None, library.stream_getter(resident.ordinal)()):
            return None
        allocated = [self._tensors[name] for name in self._allocated]
        if any(tensor.alignment > ALLOCATION_ALIGNMENT for tensor in allocated):  # a shortcut does not check those
            return None
        tensors, passed = zip(*given, strict=True)
        match = library.matcher(passed, tensors)
        return (
            Shortcut(resident, resident.sizes_of(self._setting), library, tensors, match, allocated) if match else None
        )


def _workspace_of(resident: Resident) -> Tensor:
    return buffer_of(checks.WORKSPACE, resident.workspace_bytes, "output")
