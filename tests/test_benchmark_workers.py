"""The benchmark's processes and tables, with stand-ins for the work on the GPU."""

import json
import os
import signal
import threading
from pathlib import Path

import pytest
from click.testing import CliRunner

from benchmarks import report, run
from benchmarks.other_sizes import documents
from benchmarks.workers import Job, run_jobs
from cudnn_compile import spec

TIMES = {"ours": 10.0, "frontend": 30.0, "eager": 20.0, "compiled": 15.0}


def stand_in(job, starting, wait_for_quiet):
    """Goes wrong as the graph's name says."""
    fault = job.path.stem
    if fault == "invalid":
        raise ValueError("no such graph")
    for name in job.entrants:
        starting(name)
        if (fault, name) == ("crash", "frontend"):
            os.kill(os.getpid(), signal.SIGKILL)
        if (fault, name) == ("hang", "eager"):
            threading.Event().wait()
    starting(None)
    wait_for_quiet()
    row = {name: {"us": TIMES[name]} for name in job.entrants}
    row["ours"] |= {"floor_us": 9.0, "faults": {"y": "far off"} if fault == "wrong" else {}}
    return {"device": "A GPU", **row}


def compiles(job, *callbacks):
    return {"compile_s": 2.0}


def test_a_fault_costs_one_entrant_on_one_graph(tmp_path):
    names = ["crash", "invalid", "hang", "fine"]
    jobs = [Job(Path(name), tuple(TIMES), tmp_path, tmp_path, 2 if name == "hang" else 120) for name in names]
    rows = list(run_jobs(stand_in, jobs, together=3))
    assert [row["name"] for row in rows] == names
    assert [report.speedup(row) for row in rows] == [1.5, None, 1.5, 1.5]
    assert [problem for row in rows for problem in report.problems(row, TIMES)] == [
        "crash, frontend: the process ended with status -9",
        "invalid: ValueError: no such graph",
        "hang, eager: no answer in 2 s",
    ]


@pytest.mark.parametrize(("name", "verdict", "status"), [("fine", "yes", 0), ("wrong", "**no**", 1)])
def test_the_command_prints_tables_and_writes_figures_for_the_chart(tmp_path, monkeypatch, name, verdict, status):
    monkeypatch.setattr(run, "measure", stand_in)
    monkeypatch.setattr(run, "compile_plan", compiles)
    (tmp_path / f"{name}.yaml").touch()
    figures = tmp_path / "out" / "figures.json"
    result = CliRunner().invoke(run.main, [str(tmp_path), "--peers", "frontend,eager", "--json", str(figures)])
    assert result.exit_code == status
    assert f"| {name} | 9.00 | 30.0 | 20.0 | - | 10.0 | 2.00 | 3.00 | {verdict} |" in result.stdout
    assert json.loads(figures.read_bytes())["graphs"][0]["ours"]["compile_s"] == 2

    pytest.importorskip("matplotlib")
    from benchmarks import chart

    assert CliRunner().invoke(chart.main, [str(figures), "-o", str(tmp_path / "chart.svg")]).exit_code == 0
    assert ">2.00<" in (tmp_path / "chart.svg").read_text()


def test_the_second_suite_has_the_same_workloads_at_other_sizes():
    originals = set()
    for graph in map(spec.load, documents()):
        original = spec.load(max((p for p in run.SUITE.rglob("*.yaml") if graph.name.startswith(p.stem)), key=str))
        originals.add(original.name)
        for name, tensor in graph.tensors.items():
            assert tensor.span == tensor.size
            assert tensor.axis_order[-1] == original.tensors[name].axis_order[-1]
        assert all(t.dim != original.tensors[t.name].dim for t in graph.having("output"))
    assert len(originals) == 20
