"""A small graph, and plans for it that no compiler made."""

import copy
import json
from dataclasses import asdict

from click.testing import CliRunner

from cudnn_compile import __version__, spec
from cudnn_compile.cache.key import Machine, Request
from cudnn_compile.cli import main
from cudnn_compile.devices import load_target
from cudnn_compile.pipeline.building import CompileInput
from cudnn_compile.plan.bands import BandPlan
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.plan.steps import CudnnLaunch, Step, Workspace

H100 = Machine(load_target("h100").model, "9.19.0")
_GRAPH = {
    "name": "leaky",
    "params": {"T": 8},
    "sweep": {"T": [4, 8, 32]},
    "io_data_type": "FLOAT",
    "tensors": {"x": {"dim": [1, "T", 16]}, "w": {"dim": [1, "T", 16]}, "half": {"value": 0.5}},
    "nodes": [
        {"tag": "POINTWISE", "mode": "RELU_FWD", "inputs": {"IN_0": "x"}, "outputs": {"OUT_0": "a"}},
        {"tag": "POINTWISE", "mode": "MUL", "inputs": {"IN_0": "w", "IN_1": "half"}, "outputs": {"OUT_0": "b"}},
        {"tag": "POINTWISE", "mode": "SUB", "inputs": {"IN_0": "a", "IN_1": "b"}, "outputs": {"OUT_0": "y"}},
    ],
    "outputs": ["y"],
}


def document(**changes):
    return copy.deepcopy(_GRAPH) | changes


def write(path, **changes):
    path.write_text(json.dumps(document(**changes)))
    return path


def request(graph=None, machine=H100, params=None, **options):
    source = CompileInput(graph or document(), **options)
    return Request(source.resolve(params), source.settings, machine)


def made_up_plan(asked, *, verified=True, finished=True, release=__version__, calls_cudnn=True, nvrtc=None):
    graph = asked.graph
    kind, launches = ("cudnn", (CudnnLaunch((), (), (), (), None, b"{}"),)) if calls_cudnn else ("generated", ())
    steps = tuple(Step(kind, node.op.tag, (node.name,), launches, finished) for node in graph.nodes)
    return PlanFile(
        name=graph.name,
        graph=spec.to_document(graph),
        params=dict(graph.params),
        settings={**asdict(graph.options), **asked.settings.to_json()},
        device=asked.machine.gpu,
        cudnn_version=asked.machine.cudnn_version,
        libraries={"cudnn_compile": release, **({"nvrtc": nvrtc} if nvrtc else {})},
        tuned=verified and asked.settings.effort != "heuristic",
        verified=verified,
        floor_us=1.0,
        tensors=tuple(graph.having("input", "scalar", "output")),
        steps=steps,
        workspace=Workspace(0, {}),
        ranges=graph.band,
        bands=(BandPlan(graph.band, 0, len(steps), Workspace(0, {}), 1.0, None),) if graph.band else (),
    )


def stock(store, asked, **state):
    store.add(asked, made_up_plan(asked, **state))
    return store.plan_path(asked)


def cli(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == status, result.output
    return result


def listed(folder):
    return json.loads(cli("cache", "list", "--cache-dir", folder, "--format", "json").stdout)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
