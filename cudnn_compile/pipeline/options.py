"""The options that compiling and looking up share. A lookup imports this, and so none of the graph reader."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from cudnn_compile.devices import Device, load_target, target_choices
from cudnn_compile.diagnostics import InstallationError, UsageError
from cudnn_compile.ir import Options
from cudnn_compile.tune.settings import Settings

Target = str | os.PathLike[str]


def given_in(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def settings_in(options: Mapping[str, Any]) -> Settings:
    """The settings among some options, or among those that a plan records. Any that are absent have their defaults."""
    return Settings.of(**{name: options.get(name, default) for name, default in asdict(Settings()).items()})


def overrides_in(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the options that take the place of a graph's own."""
    limit = options.get("max_workspace", 0)
    if type(limit) is not int or limit < 0:
        raise UsageError(f"max_workspace is {limit!r}, but must be a number of bytes")
    names = (name for name in asdict(Options()) if name in options)
    return {name: limit if name == "max_workspace" else bool(options[name]) for name in names}


def local_device(ordinal: int | None) -> tuple[Device, int]:
    from cudnn_compile.cuda import driver

    ordinal = driver.chosen_ordinal(ordinal)
    return driver.describe(ordinal), ordinal


def find_device(target: Target | None, ordinal: int | None) -> tuple[Device, int | None]:
    """`target` and None, or else a local GPU and its ordinal: by default, this thread's current one."""
    if target is not None:
        return load_target(os.fspath(target)), None
    try:
        return local_device(ordinal)
    except InstallationError as error:
        advice = f"to work without a GPU, give a target, as in --target h100. The targets are {target_choices()}"
        raise InstallationError(f"{error}; {advice}") from None
