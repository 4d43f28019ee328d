"""Reads a `.pt2` file. That may unpickle, so it is as trusted as running code."""

import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from cudnn_compile.diagnostics import UsageError

# A program's JSON holds the structure of its inputs and outputs as more JSON, within a string.
_CONTAINER_TYPE = re.compile(rb'\\"type\\": ?\\"([\w.]+)\\"')


def load(path: Path | str) -> ExportedProgram:
    try:
        for name in _container_types(path) - pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.keys():
            _register_stand_in(name)
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "The given buffer is not writable"
            )  # PyTorch 2.11's, about its own reader
            return torch.export.load(path)
    except Exception as error:  # PyTorch's reader has no error type of its own.
        raise UsageError(f"PyTorch {torch.__version__} cannot read {path} as an exported program: {error}") from error


def _container_types(path: Path | str) -> set[str]:
    with zipfile.ZipFile(path) as archive:
        programs = [archive.read(name) for name in archive.namelist() if re.search(r"models/[^/]+\.json$", name)]
    return {name.decode() for program in programs for name in _CONTAINER_TYPE.findall(program)}


def _register_stand_in(name: str) -> None:
    """PyTorch reads no program that returns a class it does not know, such as transformers' ModelOutput.

    We need only the keys, so the model's library need not be installed. A class registered later replaces this.
    """

    class Container:
        def __init__(self, children: Any, keys: Any) -> None:
            self.children, self.keys = list(children), keys

    pytree.register_pytree_node(
        Container, lambda container: (container.children, container.keys), Container, serialized_type_name=name
    )
