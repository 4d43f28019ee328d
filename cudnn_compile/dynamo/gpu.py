"""The backend's few questions to PyTorch about its GPUs."""

from collections.abc import Callable

import torch

from cudnn_compile.diagnostics import UsageError
from cudnn_compile.runtime.torch_arrays import PYTORCH


def is_gpu(device: torch.device) -> bool:
    return bool(device.type == "cuda")


def stream_getter(device: torch.device) -> Callable[[], int]:
    return PYTORCH.stream_getter(device.index)


def free_bytes(device: torch.device) -> int:
    return int(torch.cuda.mem_get_info(device)[0])


def check_is_not_capturing(device: torch.device, work: str) -> None:
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            raise UsageError(f"cudnn_compile cannot {work} while a CUDA graph is captured: make this call once before")
