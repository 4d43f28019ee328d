"""Descriptions of GPUs, in the JSON form of cuDNN's device properties."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cudnn_compile.diagnostics import UsageError

_FOLDER = Path(__file__).parent

# Dense 16-bit tensor-core FLOPs per SM and clock, by compute capability. Hopper's is the measured, sustained rate
# (798 TFLOP/s on an H100 SXM). The others give NVIDIA's published peaks: 312 TFLOP/s on an A100, 362 on an L40S and
# 2,250 on a B200. An overestimate only makes a search run longer.
_TENSOR_FLOPS = {80: 2048, 86: 1024, 89: 1024, 90: 3053, 100: 8192, 120: 1024}
_FLOAT_FLOPS = {80: 128}  # likewise for FLOAT without tensor cores: an A100's SM has 64 FP32 cores
_USUAL_FLOAT_FLOPS = 256
_SUSTAINED_BANDWIDTH = 0.895  # of the peak: 3.0 of 3.35 TB/s on an H100 SXM
_DEFAULT_BUS_WIDTH = 5120
_LARGEST_FILE_BYTES = 1 << 20  # a target file has about 1 KB

# A Device's whole-number fields, and their keys in cuDNN's device properties.
_PROPERTY_KEYS = {
    "multiprocessors": "multiProcessorCount",
    "shared_memory": "maxSharedMemoryPerBlockOptin",
    "memory": "totalGlobalMem",
    "l2_bytes": "l2CacheSize",
    "clock_khz": "smClockRateKHz",
    "memory_clock_khz": "memClockRateKHz",
    "bus_width": "memoryBusWidth",
}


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
    bus_width: int  # of the memory, in bits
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
        """FLOP/s of a matrix product whose operands have `element_size` bytes.

        FLOAT and DOUBLE do not use the tensor cores. Without FP8 tensor cores, 8-bit operands are widened to 16 bits.
        """
        tensor_cores = _TENSOR_FLOPS.get(self.capability, max(_TENSOR_FLOPS.values()))
        if element_size > 2:
            per_clock = _FLOAT_FLOPS.get(self.capability, _USUAL_FLOAT_FLOPS)
        elif element_size == 1 and "fp8_mma" in self.features:
            per_clock = 2 * tensor_cores
        else:
            per_clock = tensor_cores
        return per_clock * self.multiprocessors * self.clock_khz * 1e3


def known_targets() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.json"))


def target_choices() -> str:
    """What `--target` takes, for help texts and errors."""
    return f"{', '.join(known_targets())}, or a file from `doctor --save-target`"


def load_target(target: str) -> Device:
    """The device that `--target` names: a bundled one, or a file of cuDNN device properties."""
    path = _FOLDER / f"{target.lower()}.json" if target.lower() in known_targets() else Path(target)
    try:
        return _from_properties(json.loads(path.read_bytes(), parse_float=_int_if_whole))
    except OSError as error:
        raise UsageError(f"cannot read the target {target!r}: {error.strerror}; give {target_choices()}") from None
    except KeyError as error:
        raise UsageError(f"{path} is not a file of cuDNN device properties: it has no {error}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not a file of cuDNN device properties: {error}") from None


def _int_if_whole(text: str) -> float:
    """cuDNN refuses 132.0 for 132."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _from_properties(found: Any) -> Device:
    if not isinstance(found, dict):
        raise ValueError("it is not a JSON object")
    name = found["deviceName"]
    if not isinstance(name, str):
        raise ValueError(f"deviceName is {json.dumps(name)}, not a string")
    for key, value in found.items():  # cuDNN checks the types of other values, but not those inside a list
        if isinstance(value, list) and any(type(item) is not int for item in value):
            raise ValueError(f"{key} is {json.dumps(value)}, not a list of whole numbers")
    # cuDNN 9.29 requires these three keys, which 9.19 neither writes nor minds.
    properties = {"smCountOrigin": 0, "oversizedSharedMemoryPerBlock": 0, **found}
    if "memoryBusWidth" not in properties:
        properties["memoryBusWidth"] = _usual_bus_width(name)
    numbers = {field_name: _positive(properties, key) for field_name, key in _PROPERTY_KEYS.items()}
    return Device(name, _positive(properties, "deviceVer") // 10, **numbers, properties=properties)


def _positive(properties: Mapping[str, Any], key: str) -> int:
    value = properties[key]
    if type(value) is not int or value <= 0:
        raise ValueError(f"{key} is {json.dumps(value)}, not a positive whole number")
    return value


def _usual_bus_width(name: str) -> int:
    """That of the bundled device with this name, if there is one."""
    bundled = map(load_target, known_targets())
    return next((device.bus_width for device in bundled if device.name == name), _DEFAULT_BUS_WIDTH)


def target_file(device: Device, cudnn_properties: Mapping[str, Any]) -> bytes:
    """A file from which `load_target` gives `device`: cuDNN's properties of that GPU, with the driver's figures."""
    figures = {key: getattr(device, field_name) for field_name, key in _PROPERTY_KEYS.items()}
    content = {**cudnn_properties, **figures, "deviceName": device.name, "deviceVer": 10 * device.capability}
    return (json.dumps(content, indent=4) + "\n").encode()


def is_target_file(path: Path) -> bool:
    if path.stat().st_size > _LARGEST_FILE_BYTES:
        return False
    try:
        load_target(str(path.absolute()))  # as a path, even if the file is called h100
    except UsageError:
        return False
    return True
