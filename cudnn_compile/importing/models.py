"""From a model's file to a graph that a person can read: chooses the translator, and the sizes to translate at."""

from collections.abc import Collection, Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from cudnn_compile import spec
from cudnn_compile.diagnostics import GraphError, InstallationError, UnsupportedError, UsageError
from cudnn_compile.importing.blocks import with_blocks
from cudnn_compile.importing.builder import Imported
from cudnn_compile.importing.parameters import Translate, with_params
from cudnn_compile.importing.ranges import Bounds, with_ranges
from cudnn_compile.ir import Graph
from cudnn_compile.spec.limits import RANGE_BOUND

_TRANSLATORS = {".onnx": ("onnx", "onnx"), ".pt2": ("aten", "torch")}  # our package, and the library that it needs


def import_file(path: Path, params: Mapping[str, int], ranges: Bounds) -> Imported:
    """`ranges` take the place of the bounds that the model declares."""
    if path.suffix.lower() not in _TRANSLATORS:
        raise UsageError(f"{path}: the name of a model must end in {' or '.join(_TRANSLATORS)}")
    if not path.is_file():
        raise UsageError(f"cannot read {path}: there is no such file")
    package, library = _TRANSLATORS[path.suffix.lower()]
    if find_spec(library) is None:
        raise InstallationError(f"importing {path} needs `{library}`; run: pip install {library}")
    translator = import_module(f"cudnn_compile.importing.{package}")
    model = translator.load(path)
    named = translator.named_sizes(model)
    _check_params(path, named, params)
    _check_ranges(path, named, params, ranges)
    sizes = {**named, **params}
    guessed = [name for name, size in sizes.items() if size is None]
    guesses = translator.guessed_sizes(model) if package == "onnx" else {}
    sizes |= {name: guesses.get(name, 1) for name in guessed}
    sizes |= {name: min(max(sizes[name], least), most) for name, (least, most) in ranges.items()}
    try:
        imported = readable(partial(translator.translate, model), sizes)
    except UnsupportedError as error:
        if not guessed:
            raise
        tried = " ".join(f"--set {name}={sizes[name]}" for name in guessed)
        raise UnsupportedError(f"{error}\nThe model leaves sizes open, so it was tried with {tried}") from None
    if missing := [name for name in guessed if name in imported.fixed and name not in ranges]:
        options = " ".join(f"--set {name}=N" for name in missing)
        raise UsageError(f"{path} leaves sizes open that its graph must fix; give them: {options}")
    bounds = {**(translator.declared_bounds(model) if package == "aten" else {}), **ranges}
    imported = with_ranges(imported, {name: (least, most) for name, (least, most) in bounds.items() if least < most})
    obstacles = dict.fromkeys(imported.fixed, "the graph changes with it") | imported.not_ranged
    for name in (name for name, (least, most) in ranges.items() if least < most and name in obstacles):
        raise UnsupportedError(f"{path}: `{name}` cannot have a range: {obstacles[name]}")
    return imported


def readable(translate: Translate, sizes: Mapping[str, int]) -> Imported:
    """The translation with `params` and `blocks`."""
    imported = with_params(translate, sizes)
    flat, folded = spec.load(imported.document), with_blocks(imported.document, imported.places)
    with suppress(GraphError):  # odd names may leave a block's copies none of their own
        if _are_equal(flat, spec.load(folded)):
            return replace(imported, document=folded)
    return imported


def _are_equal(a: Graph, b: Graph) -> bool:
    """Whether two graphs differ only in the order of their nodes, and in the names of their virtual tensors."""
    numbers: dict[Hashable, int] = {}  # for each way to compute a tensor

    def outputs(graph: Graph) -> dict[str, int]:
        found = {name: numbers.setdefault(name, len(numbers)) for name in graph.tensors if name not in graph.producers}
        for node in graph.nodes:
            operands = tuple((port, found[name]) for port, name in node.inputs.items())
            for port, name in node.outputs.items():
                recipe = repr(node.op), operands, port, graph.tensors[name].dtype
                found[name] = numbers.setdefault(recipe, len(numbers))
        return {tensor.name: found[tensor.name] for tensor in graph.having("output")}

    return outputs(a) == outputs(b)


def _check_is_named(path: Path, named: Collection[str], name: str) -> None:
    if name not in named:
        raise UsageError(f"{path} has no dimension `{name}`; it has {', '.join(named) or 'only fixed sizes'}")


def _check_params(path: Path, named: Collection[str], params: Mapping[str, int]) -> None:
    for name, size in params.items():
        _check_is_named(path, named, name)
        if type(size) is not int or size < 0:
            raise UsageError(f"dimension `{name}` must be an integer of 0 or more, not {size!r}")


def _check_ranges(path: Path, named: Collection[str], params: Mapping[str, int], ranges: Bounds) -> None:
    for name, bounds in ranges.items():
        _check_is_named(path, named, name)
        is_pair = isinstance(bounds, tuple | list) and list(map(type, bounds)) == [int, int]
        if not is_pair or not 1 <= bounds[0] <= bounds[1] <= RANGE_BOUND:
            raise UsageError(f"the range of `{name}` is {bounds!r}, but needs 1 <= least <= most <= {RANGE_BOUND}")
        if not bounds[0] <= params.get(name, bounds[0]) <= bounds[1]:
            raise UsageError(f"`{name}` is set to {params[name]}, but its range is {bounds[0]} to {bounds[1]}")
