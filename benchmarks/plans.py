"""Making the plans that the benchmarks time, and saying what runs in them."""

import subprocess
import sys
import tempfile
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import cudnn_compile
from benchmarks.documents import write_graphs
from cudnn_compile import spec


def compile_command(graphs: Sequence[Path], folder: Path, options: Sequence[str] = ()) -> list[str]:
    paths = map(str, graphs)
    return [sys.executable, "-m", "cudnn_compile", "compile", *paths, "-o", str(folder), "--no-cache", *options]


def _graph_name(path: Path) -> str:
    with suppress(cudnn_compile.Error):  # compiling it reports the fault
        return spec.GraphFile(path).name
    return path.stem


def plan_names(graphs: Sequence[Path]) -> dict[Path, str]:
    """Each graph's own name. Graphs that share one get a checksum of their path after it."""
    names = {path: _graph_name(path) for path in graphs}
    uses = Counter(names.values())
    return {
        path: name if uses[name] == 1 else f"{name}_{zlib.crc32(bytes(path.resolve())):08x}"
        for path, name in names.items()
    }


def compile_missing(names: Mapping[Path, str], folder: Path, options: Sequence[str] = ()) -> None:
    """Compiles, in one command, each graph whose NAME.plan is not in `folder`. One that fails gets no plan."""
    with tempfile.TemporaryDirectory() as scratch:
        sources = []
        for path, name in names.items():
            if (folder / f"{name}.plan").exists():
                continue
            if name == _graph_name(path):
                sources.append(path)
            else:
                sources += _renamed_copy(path, name, Path(scratch))
        if sources:
            command = compile_command(sources, folder, options)
            subprocess.run(command, stdout=sys.__stderr__, check=False)  # standard output is for the tables


def _renamed_copy(path: Path, name: str, folder: Path) -> list[Path]:
    """An invalid graph gets no copy. Measuring it reports the fault."""
    with suppress(cudnn_compile.Error):
        return write_graphs([{**spec.to_document(spec.load(path)), "name": name}], folder)
    return []


def backends(plan: cudnn_compile.Plan) -> dict[str, int]:
    """How many steps are `cudnn` ones, and how many `generated`."""
    return dict(Counter(step.kind for step in plan.content.steps))


def engines(plan: cudnn_compile.Plan) -> str:
    """The engine of each step, without its configuration."""
    return " + ".join(step.engine.split()[0].rstrip(",") for step in plan.content.steps)
