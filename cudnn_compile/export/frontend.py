"""A one-step cuDNN plan as the blob that cudnn-frontend's `Graph::deserialize` loads."""

import struct
from itertools import count
from pathlib import Path
from typing import NamedTuple

from cudnn_compile.diagnostics import UnsupportedError
from cudnn_compile.files import check_output, first_bytes
from cudnn_compile.ir import Tensor
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.plan.steps import CudnnLaunch
from cudnn_compile.rounding import round_up

_WORKSPACE_ALIGNMENT = 256
_LEFT_AS_IT_IS = 2  # the frontend's code for a tensor in the workspace that it neither fills nor zeroes


class Exported(NamedTuple):
    blob: bytes
    tensors: dict[int, Tensor]  # what the caller binds to each uid


def obstacle(plan: PlanFile) -> str | None:
    """Why the frontend, which runs one cuDNN plan and no other kernel, cannot run this one."""
    if plan.ranges:
        return "it has ranges, and the frontend runs one size"
    step, *others = plan.steps
    if others:
        return f"it has {len(plan.steps)} steps, and the frontend runs one"
    if not step.finished:
        return "it was built without a GPU, where cuDNN could not list its engines"
    if len(step.launches) > 1 or step.launches[0].kind != CudnnLaunch.kind:
        return f"its step is a generated kernel ({step.engine}), and the frontend runs only cuDNN's engines"
    return None


def to_frontend(plan: PlanFile) -> Exported:
    """Exports a plan that has no `obstacle`."""
    (launch,) = plan.executable.launches
    assert isinstance(launch, CudnnLaunch)
    operands, offsets = dict(zip(launch.uids, launch.operands, strict=True)), plan.workspace.offsets
    buffers = {uid: offsets[name] for uid, name in operands.items() if name in offsets}
    for name in sorted(set(launch.operands) - {tensor.name for tensor in plan.tensors} - offsets.keys()):
        raise UnsupportedError(
            f"{plan.name} cannot be exported: its engine takes `{name}`, a view of another tensor; "
            "declare that as an input or output, with the view's strides"
        )
    inner = [*launch.uids, *(uid for uid, _ in launch.constants)]
    tensors = {uid: tensor for uid, tensor in _numbered(plan.tensors).items() if tensor.name in launch.operands}
    for uid in tensors.keys() & inner:
        raise UnsupportedError(f"`{tensors[uid].name}` has uid {uid}, which the plan uses inside: choose another")
    # The frontend copies a pointer from one uid to one other, so a tensor with several inner uids is a chain.
    last = {tensor.name: uid for uid, tensor in tensors.items()}
    copies = []
    for uid, name in operands.items():
        if uid not in buffers:
            copies.append([last[name], [uid, 0]])
            last[name] = uid
    content = {
        "json_version": "2.0",
        "cudnn_backend_data": launch.plan.decode(),
        "variant_pack_uids": inner,
        "variant_pack_replacements": copies,
        # cuDNN is handed a constant's address and reads its own type there, so an int64 carries the bits of any.
        "pass_by_values": {
            str(uid): {"index": 0, "value": int.from_bytes(bits, "little", signed=True)}
            for uid, bits in launch.constants
        },
        "runtime_scalar_uids": [],
        "aligned_operands": {str(uid): [t.alignment, t.dtype.size] for uid, t in tensors.items() if t.role != "scalar"},
        # The frontend keeps the engine's temporaries at the start of the workspace, ahead of cuDNN's own.
        "fe_workspace_size": round_up(plan.workspace.size, _WORKSPACE_ALIGNMENT) if buffers else 0,
        "workspace_modifications": {str(uid): [_LEFT_AS_IT_IS, offset, []] for uid, offset in buffers.items()},
        "behavior_notes": [[]],  # the frontend asks cuDNN for them
    }
    return Exported(_ubjson(content), tensors)


def check_destination(path: Path, plan: Path) -> None:
    """Of existing files, only an earlier blob may be replaced."""
    check_output(path, "a blob that `export` wrote", _is_blob, [plan])


def _is_blob(path: Path) -> bool:
    start = b"{" + _ubjson("json_version")[1:]  # the first key of `to_frontend`
    return first_bytes(path, len(start)) == start


def _numbered(tensors: tuple[Tensor, ...]) -> dict[int, Tensor]:
    """The tensors by their declared uids. The others take the free numbers from 1, in order."""
    declared = {tensor.uid for tensor in tensors}
    free = (uid for uid in count(1) if uid not in declared)
    return {next(free) if tensor.uid is None else tensor.uid: tensor for tensor in tensors}


def _ubjson(value: object) -> bytes:
    """Encodes as UBJSON the four kinds of value that a blob needs. No library whose output suits has a wheel."""
    if isinstance(value, int):
        return struct.pack(">cq", b"L", value)
    if isinstance(value, str):
        return b"S" + _ubjson(len(value.encode())) + value.encode()
    if isinstance(value, list):
        return b"[" + b"".join(map(_ubjson, value)) + b"]"
    assert isinstance(value, dict)
    return b"{" + b"".join(_ubjson(key)[1:] + _ubjson(item) for key, item in value.items()) + b"}"  # keys lack the S
