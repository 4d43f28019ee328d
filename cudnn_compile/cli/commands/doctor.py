"""`cudnn-compile doctor`."""

import importlib
import json
import platform
import re
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import click

from cudnn_compile import devices
from cudnn_compile.cache.key import Machine
from cudnn_compile.cache.location import user_folder
from cudnn_compile.cli.options import format_option, single_option
from cudnn_compile.cuda import cudnn, nvrtc
from cudnn_compile.devices import Device
from cudnn_compile.diagnostics import Error, InstallationError, UsageError
from cudnn_compile.files import check_output, write_atomically
from cudnn_compile.version import __version__

_PACKAGES = re.compile(
    r"click|ml.dtypes|numpy|pydantic|pyyaml|safetensors|torch|cupy.*|cuda.*|nvidia.(cudnn|.*nvrtc).*"
)
_DRIVER_HELP = "install NVIDIA's driver on a machine with a GPU; `compile --target` needs neither"


@dataclass(frozen=True)
class Component:
    """Something that was looked for: what was `found`, or else the `problem`."""

    name: str
    found: str | None = None
    problem: str | None = None


def _probe(name: str, find: Callable[[], str], advice: str = "") -> Component:
    try:
        return Component(name, found=find())
    except Error as error:
        return Component(name, problem=f"{error}; {advice}" if advice else str(error))


def _driver() -> Any:
    """The module, whose import fails without the CUDA packages."""
    return importlib.import_module("cudnn_compile.cuda.driver")


def _nvrtc_mismatch() -> str | None:
    try:
        _driver().check_nvrtc()
    except Error as error:
        return str(error)
    return None


def _examine() -> dict[str, Any]:
    names = {str(package.name).lower() for package in metadata.distributions()}
    packages = {name: metadata.version(name) for name in sorted(names) if _PACKAGES.fullmatch(name)}
    libraries = [
        _probe("cuDNN", lambda: f"{cudnn.version()} at {cudnn.library_path()}"),
        _probe("NVRTC", nvrtc.version),
    ]
    driver = _probe("driver", lambda: f"CUDA {_driver().version()}", _DRIVER_HELP)
    gpus = [_driver().describe(ordinal) for ordinal in range(_driver().gpu_count())] if driver.found else []
    warnings = []
    if {"nvidia-cudnn-cu12", "nvidia-cudnn-cu13"} <= names:
        warnings.append(
            "nvidia-cudnn-cu12 and nvidia-cudnn-cu13 overwrite each other's files: uninstall both, then install one"
        )
    can_compile = all(library.found for library in libraries)
    mismatch = _nvrtc_mismatch() if libraries[1].found and driver.found else None
    if mismatch:
        warnings.append(mismatch)
    return {
        "version": __version__,
        "python": platform.python_version(),
        "packages": packages,
        "components": [asdict(component) for component in (*libraries, driver)],
        "gpus": [{"model": gpu.model, "memory_bytes": gpu.memory} for gpu in gpus],
        "cache_dir": str(user_folder()),
        "cache_keys": [each._asdict() for each in dict.fromkeys(map(Machine.of, gpus))] if libraries[0].found else [],
        "warnings": warnings,
        "can_compile_for_target": can_compile,
        "can_tune_and_run": can_compile and bool(gpus) and not mismatch,
    }


def _as_text(report: dict[str, Any]) -> str:
    rows = [("cudnn-compile", report["version"]), ("Python", report["python"]), *report["packages"].items()]
    rows += [(part["name"], part["found"] or f"missing: {part['problem']}") for part in report["components"]]
    rows += [(f"GPU {i}", f"{g['model']}, {g['memory_bytes'] / 2**30:.1f} GiB") for i, g in enumerate(report["gpus"])]
    rows += [("cache folder", report["cache_dir"])]
    rows += [("cache key", str(Machine(**key))) for key in report["cache_keys"]]
    if not report["gpus"] and report["components"][0]["found"]:
        rows += [("cache key", str(Machine("the --target", cudnn.version())))]
    rows += [("warning", warning) for warning in report["warnings"]]
    if report["can_tune_and_run"]:
        verdict = "Graphs can be compiled, tuned and run here."
    elif report["can_compile_for_target"] and report["gpus"]:
        verdict = "Graphs can be compiled here with --target, but the driver is too old for this NVRTC's kernels."
    elif report["can_compile_for_target"]:
        verdict = "Graphs can be compiled here with --target; tuning and running plans need a GPU."
    elif report["gpus"] and not report["components"][0]["found"]:
        verdict = "Plans with no cuDNN step can be run here, and graphs validated, but not compiled."
    else:
        verdict = "Graphs can be validated and run with --reference here, but not compiled."
    width = max(len(name) for name, _ in rows)
    return "\n".join([*(f"{name:{width}}  {value}" for name, value in rows), "", verdict])


def _save_target(path: Path, ordinal: int) -> Device:
    check_output(path, "a target file", devices.is_target_file)
    try:
        device: Device = _driver().describe(ordinal)
    except InstallationError as error:
        raise InstallationError(f"{error}; run --save-target on the machine that has the GPU") from None
    write_atomically(path, devices.target_file(device, cudnn.device_properties(ordinal)))
    return device


@click.command()
@format_option("text", "json")
@single_option(
    "--save-target",
    "target_path",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write a description of the local GPU, for `--target FILE` on a machine without it.",
)
@single_option("--device", type=click.IntRange(min=0), metavar="N", help="The GPU to save.  [default: 0]")
def command(output_format: str, target_path: Path | None, device: int | None) -> None:
    """Report the libraries and GPUs found, what is missing, and how to get it.

    The exit status is 2 if cuDNN or NVRTC is missing. A machine without a GPU is not at fault. With --save-target,
    only that file is written and reported.
    """
    if target_path is not None:
        model = _save_target(target_path, device or 0).model
        as_json = json.dumps({"path": str(target_path), "model": model}, indent=2)
        click.echo(as_json if output_format == "json" else f"Wrote {target_path} for {model}")
        return
    if device is not None:
        raise UsageError("--device names the GPU for --save-target; the report covers every GPU")
    report = _examine()
    click.echo(json.dumps(report, indent=2) if output_format == "json" else _as_text(report))
    if not report["can_compile_for_target"]:
        sys.exit(2)
