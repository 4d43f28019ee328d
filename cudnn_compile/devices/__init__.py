"""Descriptions of GPUs, in the JSON form of cuDNN's device properties."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cudnn_compile.diagnostics import UsageError

_FOLDER = Path(__file__).parent

# Sustained 16-bit tensor-core FLOPs per multiprocessor and clock, by compute capability. Hopper's is measured
# (798 TFLOP/s on an H100 SXM); the others are the peak rates. An overestimate only makes a search run longer.
_TENSOR_FLOPS = {80: 2048, 86: 1024, 89: 1024, 90: 3053, 120: 1024}
_NEWER_TENSOR_FLOPS = 8192
_SUSTAINED_BANDWIDTH = 0.895  # of the pins' rate: 3.0 of 3.35 TB/s on an H100 SXM
_BUS_WIDTH = {"NVIDIA H200": 6016}  # bits; cuDNN 9.19's properties leave it out
_DEFAULT_BUS_WIDTH = 5120


@dataclass(frozen=True)
class Device:
    """A GPU model. `properties` is what cuDNN needs to choose engines without a driver; empty for a local GPU."""

    name: str
    capability: int  # 90 for compute capability 9.0
    multiprocessors: int
    shared_memory: int  # the most that one block may ask for
    memory: int
    l2_bytes: int
    clock_khz: int
    memory_clock_khz: int
    bus_width: int
    properties: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def features(self) -> frozenset[str]:
        """The hardware features that kernels may use."""
        present = {
            "mma": self.capability >= 80,  # mma.sync on 16-bit types, with ldmatrix and cp.async
            "fp8_mma": self.capability >= 89,
            "tma": self.capability >= 90,
            "dependent_launch": self.capability >= 90,  # programmatic dependent launch
            "wgmma": self.capability == 90,  # Blackwell dropped it
        }
        return frozenset(name for name, has_it in present.items() if has_it)

    @property
    def architecture(self) -> str:
        """NVRTC's name for the device. WGMMA needs the architecture-specific target."""
        return f"sm_{self.capability}a" if "wgmma" in self.features else f"sm_{self.capability}"

    @property
    def model(self) -> str:
        """What a plan is tied to. The multiprocessor count tells a MIG slice from the whole card."""
        return f"{self.name} (sm_{self.capability}, {self.multiprocessors} SMs)"

    @property
    def bytes_per_second(self) -> float:
        return _SUSTAINED_BANDWIDTH * 2e3 * self.memory_clock_khz * self.bus_width / 8

    def flops(self, element_size: int) -> float:
        """The matrix rate for operands of `element_size` bytes; FLOAT and DOUBLE run off the 16-bit tensor cores."""
        tensor = _TENSOR_FLOPS.get(self.capability, _NEWER_TENSOR_FLOPS)
        per_clock = tensor * 2 / element_size if element_size <= 2 else 256
        return per_clock * self.multiprocessors * self.clock_khz * 1e3


def known_targets() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.json"))


def load_target(target: str) -> Device:
    """The device that `--target` names: a bundled one, or a file of cuDNN device properties."""
    path = _FOLDER / f"{target.lower()}.json" if target.lower() in known_targets() else Path(target)
    try:
        found = json.loads(path.read_bytes())
        device = Device(
            name=str(found["deviceName"]),
            capability=int(found["deviceVer"]) // 10,
            multiprocessors=int(found["multiProcessorCount"]),
            shared_memory=int(found["maxSharedMemoryPerBlockOptin"]),
            memory=int(found["totalGlobalMem"]),
            l2_bytes=int(found["l2CacheSize"]),
            clock_khz=int(found["smClockRateKHz"]),
            memory_clock_khz=int(found["memClockRateKHz"]),
            bus_width=int(found.get("memoryBusWidth", _BUS_WIDTH.get(found["deviceName"], _DEFAULT_BUS_WIDTH))),
        )
    except OSError as error:
        choices = ", ".join(known_targets())
        raise UsageError(f"target {target!r} is neither one of {choices} nor a file: {error.strerror}") from None
    except KeyError as error:
        raise UsageError(f"{path} is not a file of cuDNN device properties: it has no {error}") from None
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is not a file of cuDNN device properties: {error}") from None
    # cuDNN 9.29 requires these three keys, which 9.19 neither writes nor minds.
    device.properties.update(
        {"smCountOrigin": 0, "oversizedSharedMemoryPerBlock": 0, "memoryBusWidth": device.bus_width, **found}
    )
    return device
