"""Finds a stage's op modules, so that adding an op edits no registry."""

import importlib
import pkgutil
import sys


def import_submodules(package: str) -> None:
    """Imports every module under `package`; each registers what it handles as it loads."""
    for module in pkgutil.walk_packages(sys.modules[package].__path__, f"{package}."):
        importlib.import_module(module.name)
