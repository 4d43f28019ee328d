"""A plan's launches as the tables that runtime/description.c declares."""

from collections.abc import Iterable, Mapping
from typing import AnyStr

from cudnn_compile.dtypes import DType
from cudnn_compile.export.c.formulas import Formulas
from cudnn_compile.export.c.memory import Place, Slots
from cudnn_compile.export.c.text import braces, string
from cudnn_compile.ir import Tensor
from cudnn_compile.plan import calling
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.plan.preparation import shared_preparation
from cudnn_compile.plan.steps import CudnnLaunch, Executable, KernelLaunch, Launch, TensorMap


def type_name(dtype: DType) -> str:
    return f"CUDNN_COMPILE_{dtype.name}"


def _position(table: dict[AnyStr, int], row: AnyStr) -> int:
    """Where the row is in the table, which gains it if it is new."""
    return table.setdefault(row, len(table))


class Tables:
    """`text` defines PROGRAM, and `info` initializes a cudnn_compile_info. They refer to `images` as IMAGE_0 and on."""

    def __init__(self, plan: PlanFile, info_name: str) -> None:
        preparation, calls = shared_preparation(plan.executables)
        self._formulas = Formulas(plan.ranges, [each.band for each in plan.bands])
        self._size = self._formulas.size
        self.slots = Slots(plan.tensors, preparation, calls)
        self.scalars = [tensor for tensor in plan.tensors if tensor.role == "scalar"]
        self.params = [each.name for each in self._formulas.params]
        self._scalar_indices = {tensor.name: index for index, tensor in enumerate(self.scalars)}
        self.images: dict[bytes, int] = {}
        self._arrays: dict[tuple[str, str], str] = {}  # their names, by type and initializer, in order of definition
        self._codes: dict[str, int] = {}
        self._maps: dict[str, int] = {}

        self.info = self._info(plan)
        slots = self._table("Slot", "SLOTS", map(self._slot, self.slots.tensors))
        preparing = self._launches("PREPARING", preparation)
        bands = [
            braces([len(each.launches), self._launches(f"BAND_{index}", each)]) for index, each in enumerate(calls)
        ]
        program = [
            f"&{info_name}",
            string(plan.libraries.get("nvrtc") if plan.has_launch(KernelLaunch.kind) else None),
            *(len(self.slots.tensors), len(self._codes), len(bands), len(preparation.launches)),
            "&FORMULAS",
            slots,
            self._table("Code", "CODES", self._codes),
            self._table("Band", "BANDS", bands),
            preparing,
            self._table("TensorMap", "MAPS", self._maps),
        ]
        definitions = (f"static const {kind} {name}[] = {rows};" for (kind, rows), name in self._arrays.items())
        whole = f"static const Program PROGRAM = {braces(program)};"
        self.text = "\n\n".join([self._formulas.definitions(), "\n".join(definitions), whole])

    def _array(self, kind: str, stem: str, values: Iterable[object]) -> str:
        """The name of a short array, which equal ones share. NULL if it is empty."""
        if not (listed := list(values)):
            return "NULL"
        return self._arrays.setdefault((kind, braces(listed)), f"{stem}_{len(self._arrays)}")

    def _table(self, kind: str, name: str, rows: Iterable[str]) -> str:
        """Likewise for an array with a row a line."""
        lines = "".join(f"  {row},\n" for row in rows)
        return self._arrays.setdefault((kind, f"{{\n{lines}}}"), name) if lines else "NULL"

    def _info(self, plan: PlanFile) -> str:
        scalars = (braces([string(tensor.name), type_name(tensor.dtype)]) for tensor in self.scalars)
        params = (braces([string(each.name), each.low, each.high]) for each in self._formulas.params)
        return braces(
            [
                string(plan.name),
                string(plan.device),
                string(plan.cudnn_version if plan.needs_cudnn else None),
                int(plan.verified),
                self.slots.workspace_bytes,
                *(len(self.slots.given), len(self.slots.weights), len(self.scalars), len(self.params)),
                self._table("cudnn_compile_scalar", "SCALARS", scalars),
                self._table("cudnn_compile_param", "PARAMS", params),
            ]
        )

    def _slot(self, tensor: Tensor) -> str:
        return braces(
            [
                string(tensor.name),
                type_name(tensor.dtype),
                len(tensor.dim),
                braces(map(self._size, tensor.dim)),
                braces(map(self._size, tensor.stride)),
                tensor.alignment,
                int(tensor.role == "output"),
                self.slots.by_name[tensor.alias] if tensor.alias else -1,
                self.slots.last_use(tensor),
            ]
        )

    def _launches(self, name: str, executable: Executable) -> str:
        places = self.slots.places(executable.workspace)
        return self._table("Launch", name, [self._launch(launch, places) for launch in executable.launches])

    def _launch(self, launch: Launch, places: Mapping[str, Place]) -> str:
        shape: list[object]  # the code, the grid, the block and the shared bytes
        if isinstance(launch, CudnnLaunch):
            pack = calling.variant_pack(launch, self._scalar_indices)
            arguments = [self._argument(argument, places) for argument in pack.values()]
            scratch = launch.scratch and self._argument(calling.Address(launch.scratch), places)
            arguments.append(scratch or "ADDRESS(-1, 0)")
            shape, uids = [self._code(None, launch.plan, {}), 0, 0, 0], self._array("int64_t", "UIDS", pack)
        else:
            arguments = [self._argument(argument, places) for argument in calling.kernel_arguments(launch)]
            code = self._code(launch.entry, launch.cubin, calling.function_attributes(launch))
            shape, uids = [code, self._size(launch.grid), launch.block, launch.shared_bytes], "NULL"
        pair = calling.copied_pair(launch)
        copied = [f"{{{self._place(places[name])}}}" for name in pair] if pair else ["NOWHERE", "NOWHERE"]
        return braces([*shape, len(arguments), self._array("Argument", "ARGUMENTS", arguments), uids, *copied])

    def _place(self, place: Place) -> str:
        slot, offset = place
        return f"{slot}, {self._size(offset)}"

    def _argument(self, argument: calling.Argument, places: Mapping[str, Place]) -> str:
        match argument:
            case calling.Address(tensor):
                return f"ADDRESS({self._place(places[tensor])})"
            case calling.Tiled(tensor, tiling):
                return f"TILED({self._place(places[tensor])}, {self._tensor_map(tiling)})"
            case calling.HostScalar(tensor, is_wide):
                return f"{'WIDE' if is_wide else 'OWN'}_SCALAR({self._scalar_indices[tensor]})"
            case calling.Constant(bits):
                return f"CONSTANT({int.from_bytes(bits, 'little'):#x})"
            case calling.Integer(value):
                return f"INTEGER({self._size(value)})"

    def _tensor_map(self, tiling: TensorMap) -> int:
        sizes = [braces(map(self._size, each)) for each in (tiling.dim, tiling.byte_strides)]
        row = [len(tiling.dim), *sizes, braces(tiling.box), braces(tiling.steps), *calling.map_encoding(tiling)]
        return _position(self._maps, braces(row))

    def _code(self, entry: str | None, image: bytes, attributes: Mapping[str, int]) -> int:
        name = f"IMAGE_{_position(self.images, image)}"
        settings = self._array("Attribute", "ATTRIBUTES", map(braces, attributes.items()))
        return _position(self._codes, braces([string(entry), name, f"sizeof {name}", len(attributes), settings]))
