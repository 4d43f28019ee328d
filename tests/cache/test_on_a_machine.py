"""Caches with a GPU, or the emulator."""

import json
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event

import numpy as np
import pytest

import cudnn_compile
from cudnn_compile.cache import regions
from cudnn_compile.cache.builders import LocalBuilders
from cudnn_compile.cache.key import Machine
from cudnn_compile.cache.store import REGIONS, Store
from cudnn_compile.cuda import nvrtc
from cudnn_compile.pipeline import building, options
from cudnn_compile.pipeline.running import run_on_host_arrays
from cudnn_compile.plan.steps import Schedule
from cudnn_compile.tune.search import Search
from tests.cache.samples import cli, document, listed, made_up_plan, request, write

pytestmark = pytest.mark.usefixtures("libraries", "machine")
ROOT = Path(__file__).parents[2]
OPTIONS = {"effort": "heuristic", "exclude_engines": ["cudnn"]}
FLAGS = ("--effort", "heuristic", "--exclude-engine", "cudnn")


def is_right(plan, x="x"):
    a, w = np.random.default_rng(0).standard_normal((2, 1, plan.params["T"], 16), np.float32)
    return np.allclose(run_on_host_arrays(plan, {x: a, "w": w})["y"], np.maximum(a, 0) - w / 2, atol=1e-6)


def in_a_new_process(code, *arguments):
    """The modules that it imported."""
    script = f"import sys, cudnn_compile; {code}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script, *arguments], text=True, cwd=ROOT).split())


@pytest.fixture(scope="module")
def built(tmp_path_factory, libraries, machine):
    folder = tmp_path_factory.mktemp("built")
    cli("cache", "build", write(folder / "g.json", sweep={"T": [8]}), "--cache-dir", folder, *FLAGS)
    return folder


def test_a_fetched_plan_runs_with_no_compiler(built):
    assert is_right(cudnn_compile.PlanCache(built).get(document(), T=5, round_up="T", exclude_engines="cudnn"))
    fetch = "cudnn_compile.PlanCache(sys.argv[1]).get(sys.argv[2], exclude_engines='cudnn').on_gpu(0)"
    assert not in_a_new_process(fetch, built, built / "g.json") & {
        "cudnn_compile.workers.pools",
        "cudnn_compile.backends",
    }


def test_doctor_prints_this_machines_part_of_the_key(built, user_cache):
    (row,), report = listed(built), json.loads(cli("doctor", "--format", "json").stdout)
    assert {"gpu": row["device"], "cudnn_version": row["cudnn_version"]} in report["cache_keys"]
    assert report["cache_dir"] == str(user_cache)


def test_another_graph_reuses_a_merged_region(built, user_cache, monkeypatch):
    cli("cache", "merge", built)
    assert "1 tuned region" in cli("cache", "list").stdout and "2 whole" in cli("cache", "verify").stdout
    other = json.loads(json.dumps(document()).replace('"x"', '"u"'))
    monkeypatch.delattr(Search, "_search")
    assert is_right(cudnn_compile.compile(other, **OPTIONS), "u")
    assert len(listed(user_cache)) == 2

    with pytest.raises(AttributeError, match="_search"):
        cudnn_compile.compile(other, **OPTIONS | {"effort": "default"})
    cli("cache", "prune", "--regions")
    assert len(listed(user_cache)) == 2 and not list(Store().paths(REGIONS))


@pytest.mark.parametrize("change", ["release", "nvrtc", "gpu", "cudnn_version"])
def test_a_region_serves_only_the_software_and_gpu_that_made_it(store, monkeypatch, change):
    asked, steps = request(), made_up_plan(request()).steps
    finalists = Schedule(steps, {"scratch": 48}), Schedule(steps * 2)
    regions.Regions(asked, store).save("region", finalists)
    assert regions.Regions(asked, store).load("region") == finalists
    if change == "release":
        monkeypatch.setattr(regions, "__version__", "99.0")
    elif change == "nvrtc":
        monkeypatch.setattr(nvrtc, "version", lambda: "99.0")
    else:
        asked = replace(asked, machine=asked.machine._replace(**{change: "other"}))
    assert regions.Regions(asked, store).load("region") is None


@pytest.fixture(scope="module")
def unfinished(libraries, machine):
    """A plan as `--target` builds it for this GPU."""
    with building.pools_for(machine.device, None) as pools:
        asked = request(machine=Machine.of(machine.device), **OPTIONS)
        plan = building.build(asked.graph, pools, asked.settings)
    return asked, replace(plan, steps=tuple(replace(step, finished=False) for step in plan.steps))


def test_a_plan_built_without_a_gpu_is_finished_once(unfinished, tmp_path, monkeypatch):
    cudnn_compile.Plan(unfinished[1]).save(tmp_path / "p.plan")
    first = cudnn_compile.load(tmp_path / "p.plan")
    monkeypatch.delattr(building, "pools_for")
    second = cudnn_compile.load(tmp_path / "p.plan")
    assert second.content == first.content and second.content.verified and is_right(second)

    second.save(tmp_path / "finished.plan")
    load = "before = set(sys.modules); cudnn_compile.load(sys.argv[1]); [sys.modules.pop(name) for name in before]"
    assert not in_a_new_process(load, tmp_path / "finished.plan") & {"pydantic", "yaml", "click", "numpy"}


def test_a_build_on_a_gpu_finishes_an_entry(unfinished, store, tmp_path):
    store.add(*unfinished)
    command = ("cache", "build", write(tmp_path / "g.json"), "--set", "T=8", "--cache-dir", store.folder, *FLAGS)
    cli(*command, "--check", status=1)
    assert "1 built" in cli(*command).stdout
    assert [(row["finished"], row["verified"]) for row in listed(store.folder)] == [(True, True)]


def test_an_unverified_entry_neither_runs_nor_compiles(unfinished, store, monkeypatch, machine):
    asked, plan = unfinished
    store.add(asked, replace(plan, steps=tuple(replace(step, finished=True) for step in plan.steps)))
    monkeypatch.delattr(building, "pools_for")
    monkeypatch.setattr(options, "load_target", lambda _: machine.device)
    get = partial(cudnn_compile.PlanCache(store.folder).get, document(), exclude_engines="cudnn")
    with pytest.raises(cudnn_compile.CacheMissError, match="unverified; `cache build` on a GPU"):
        get()
    with pytest.raises(cudnn_compile.CacheMissError):
        get(T=5, round_up="T")
    described = get(target="this one")
    with pytest.raises(cudnn_compile.PlanError, match="does not run; `cache build` on a GPU"):
        described.on_gpu(0)


def test_every_gpu_builds_and_each_model_gets_every_point(machine, store, monkeypatch):
    from cudnn_compile.cuda import driver

    devices = [machine.device, machine.device, replace(machine.device, name="Another")]
    busy, used = [Event() for _ in devices], {}

    def build(graph, ordinal, *_):
        busy[ordinal].set()
        assert all(each.wait(30) for each in busy)
        used[graph.params["T"], devices[ordinal].name] = ordinal

    monkeypatch.setattr(driver, "gpu_count", lambda: len(devices))
    monkeypatch.setattr(driver, "describe", devices.__getitem__)
    monkeypatch.setattr(building, "pools_for", lambda device, ordinal: nullcontext(ordinal))
    monkeypatch.setattr(building, "build", build)
    builders = LocalBuilders(None, None)
    requests = [request(machine=each, params={"T": t}) for each in builders.machines for t in range(1, 41)]
    assert len(list(builders.build(requests, store))) == len(used) == 80
    assert set(used.values()) == {0, 1, 2}


def test_an_entry_from_too_new_an_nvrtc_is_a_miss_and_is_replaced(built, store):
    plan = cudnn_compile.PlanCache(built).get(document(), exclude_engines="cudnn").content
    too_new = replace(plan, libraries={**plan.libraries, "nvrtc": "99.0"})
    asked = request(machine=Machine(plan.device, plan.cudnn_version), **OPTIONS)
    store.add(asked, too_new)
    get = partial(cudnn_compile.PlanCache(store.folder).get, document(), exclude_engines="cudnn")
    with pytest.raises(cudnn_compile.CacheMissError, match="needs a driver for CUDA 99"):
        get()
    cli("cache", "build", built / "g.json", "--cache-dir", store.folder, "--check", *FLAGS, status=1)
    assert is_right(cudnn_compile.compile(document(), cache=store.folder, **OPTIONS))
    store.add(asked, too_new)  # as `cache merge` would
    assert get().content.libraries["nvrtc"] == nvrtc.version()


def test_a_region_keeps_its_windows(store):
    """A projection's kernel names parts of its weights and results, which have no other record."""
    asked = request()
    finalists = (Schedule(made_up_plan(asked).steps, {}, (("part", "t1", 128),)),)
    regions.Regions(asked, store).save("region", finalists)
    assert regions.Regions(asked, store).load("region") == finalists
