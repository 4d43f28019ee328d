"""No option of a command is dropped or ignored without a word."""

import json

import click
import numpy as np
import pytest

from cudnn_compile.cache.compiling import Compiler
from cudnn_compile.cli import main
from tests.plans import bias_relu
from tests.spec.samples import ROOT, rng
from tests.test_plan_commands import cli, write

EXAMPLE = ROOT / "graphs/examples/projection.yaml"


def commands(group):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        yield from commands(command) if isinstance(command, click.Group) else [command]


def test_every_option_sees_all_of_its_values():
    options = [
        (each.name, option) for each in commands(main) for option in each.params if isinstance(option, click.Option)
    ]
    assert len(options) > 40
    assert [(name, option.name) for name, option in options if not (option.is_flag or option.multiple)] == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["compile", EXAMPLE, "-o", "a", "-o", "b"], "given both a and b"),
        (["compile", EXAMPLE, "-o", "a", "--target", "h100", "--target", "h200"], "given both h100 and h200"),
        (["compile", EXAMPLE, "-o", "a", "--target", "h100", "--device", "0"], "--device names a GPU"),
        (["compile", EXAMPLE, "-o", "a", "--cache-dir", "c", "--no-cache"], "contradict"),
        (["cache", "build", EXAMPLE, "--target", "h100", "--device", "0"], "--device names a GPU"),
        (["cache", "build", EXAMPLE, "--set", "T=1", "--set", "T=8"], "T is given both 1 and 8"),
        (["cache", "prune", "--gpu", "H100", "--gpu", "H200"], "given both H100 and H200"),
        (["cache", "prune", "--older-than", "nan"], "a number of days"),
        (["inspect", "a.plan", "--format", "dot", "--all"], "does not show"),
        *((["cache", name, "--cache-dir", "absent"], "does not exist") for name in ("list", "verify", "prune")),
        (["cache", "merge", "absent", "--cache-dir", "c"], "does not exist"),
        (["cache", "list", "--cache-dir", EXAMPLE], "is not a folder"),
    ],
)
def test_a_call_that_cannot_be_honoured_in_full_does_nothing(arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli(*arguments)
    assert (result.exit_code, result.stdout) == (2, "") and words in result.stderr
    assert not list(tmp_path.iterdir())


def test_the_users_cache_need_not_exist_yet(user_cache):
    assert "0 plans" in cli("cache", "list").stdout and not user_cache.exists()


def test_the_same_value_may_be_given_twice():
    result = cli("infer", EXAMPLE, "--set", "T=3", "--set", "T=3", "--format", "json", "--format", "JSON")
    assert json.loads(result.stdout)["params"]["T"] == 3


def test_run_reads_every_file_of_inputs(tmp_path):
    np.savez(tmp_path / "x.npz", x=np.full((8, 32), -1))
    np.savez(tmp_path / "bias.npz", bias=np.full(32, 3))
    inputs = "--inputs", tmp_path / "x.npz", "--inputs", tmp_path / "bias.npz"
    assert (
        cli("run", write(tmp_path, "g", bias_relu()), *inputs, "--reference", "-o", tmp_path / "y.npz").exit_code == 0
    )
    assert (np.load(tmp_path / "y.npz")["y"] == 2).all()


def test_a_graph_too_large_for_the_host_is_no_internal_error(tmp_path):
    (tmp_path / "g.json").write_text(json.dumps(rng(dim=[2**28, 2**28])))
    np.savez(tmp_path / "in.npz")
    result = cli("run", tmp_path / "g.json", "--inputs", tmp_path / "in.npz", "--reference", "-o", tmp_path / "y.npz")
    assert result.exit_code == 2 and result.stderr.startswith("out of memory: the host")


def test_a_graph_that_exhausts_the_host_stops_no_other(libraries, tmp_path, monkeypatch):
    def compile_unless_huge(self, graph, settings, real=Compiler.compile):
        if graph.name == "huge":
            raise MemoryError
        return real(self, graph, settings)

    monkeypatch.setattr(Compiler, "compile", compile_unless_huge)
    sources = (write(tmp_path, name, bias_relu()) for name in ("huge", "fine"))
    result = cli("compile", *sources, "--target", "h100", "-o", tmp_path)
    assert result.exit_code == 2 and "out of memory" in result.stderr and "(in huge)" in result.stderr
    assert [path.name for path in tmp_path.glob("*.plan")] == ["fine.plan"]
