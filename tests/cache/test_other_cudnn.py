"""Caches after a cuDNN upgrade, and with no cuDNN."""

from dataclasses import replace
from pathlib import Path

import pytest

import cudnn_compile
from cudnn_compile import CacheMissError, InstallationError, PlanCache
from cudnn_compile.cache.entries import Entry
from cudnn_compile.cache.key import NO_CUDNN
from cudnn_compile.cache.store import Store
from tests.cache.samples import H100, cli, document, files_in, listed, made_up_plan, request, stock, write

DATA = Path(__file__).parents[1] / "data"
OTHER_CUDNNS = pytest.mark.parametrize("version", ["9.99.0", None])


@OTHER_CUDNNS
def test_only_a_plan_that_calls_cudnn_becomes_a_miss(version, store, install_cudnn):
    stock(store, request(params={"T": 8}), calls_cudnn=True)
    stock(store, request(params={"T": 20}), calls_cudnn=False)
    install_cudnn(version)
    cache = PlanCache(store.folder)
    assert cache.get(document(), target="h100", T=20).content.cudnn_version == H100.cudnn_version
    assert cache.get(document(), target="h100", T=5, round_up="T").params == {"T": 20}
    with pytest.raises(CacheMissError, match=f"cuDNN version is 9.19.0, not {version or NO_CUDNN}"):
        cache.get(document(), target="h100", T=8)


@pytest.mark.parametrize("change", [{"target": "h200"}, {"deterministic": True}, {"T": 9}])
def test_the_rest_of_the_key_still_counts(change, store, install_cudnn):
    stock(store, request(), calls_cudnn=False)
    install_cudnn("9.99.0")
    with pytest.raises(CacheMissError, match="the nearest is leaky") as miss:
        PlanCache(store.folder).get(document(), **{"target": "h100", **change})
    assert "cuDNN version" not in str(miss.value)


@OTHER_CUDNNS
@pytest.mark.parametrize(("folder", "graph"), [("format-1", "generated.yaml"), ("format-2", "thin.yaml")])
def test_caches_of_earlier_formats_hit(folder, graph, version, install_cudnn):
    install_cudnn(version)
    plan = PlanCache(DATA / folder / "cache").get(DATA / folder / graph, target="h100")
    assert (plan.content.cudnn_version, plan.content.needs_cudnn) == ("9.19.0", False)


def test_the_installed_versions_plan_is_preferred_once_verified(store):
    asked = request().with_cudnn("9.99.0")
    stock(store, request(effort="heuristic").with_cudnn("9.30.0"), calls_cudnn=False)
    best = stock(store, request(effort="thorough"), calls_cudnn=False)
    own = stock(store, asked, verified=False)
    assert store.find(asked).path == best
    stock(store, asked)
    assert store.find(asked).path == own


def test_an_unfinished_plan_serves_only_its_own_version(store):
    stock(store, request(), verified=False, finished=False, calls_cudnn=False)
    assert store.find(request()) and not store.find(request().with_cudnn("9.99.0"))


def test_a_lookup_reads_no_plan_of_another_size(store, monkeypatch):
    paths = {tokens: stock(store, request(params={"T": tokens}), calls_cudnn=False) for tokens in range(1, 30)}
    read, real_read = set(), Entry.read
    monkeypatch.setattr(Entry, "read", lambda path: read.add(path) or real_read(path))
    assert Store(store.folder).find(request().with_cudnn("9.99.0")).path == paths[8]
    assert read & set(paths.values()) == {paths[8]}


@OTHER_CUDNNS
def test_a_build_lacks_only_the_plans_that_call_cudnn(version, store, install_cudnn, tmp_path):
    for tokens in (4, 8, 32):
        stock(store, request(params={"T": tokens}), calls_cudnn=tokens == 32)
    install_cudnn(version)
    before, options = files_in(store.folder / "plans"), ("--target", "h100", "--cache-dir", store.folder)
    checked = cli("cache", "build", write(tmp_path / "g.json"), "--check", *options, status=1).stdout
    assert "missing: leaky (T=32)" in checked and "2 up to date, 1 missing" in checked
    assert "from the cache" in cli("compile", tmp_path / "g.json", "-o", tmp_path, *options).stderr
    assert files_in(store.folder / "plans") == before


def test_compiling_a_miss_needs_cudnn(libraries, install_cudnn):
    install_cudnn(None)
    with pytest.raises(InstallationError, match="cuDNN 9 was not found"):
        cudnn_compile.compile(document(), target="h100")


def test_pruning_a_version_keeps_the_plans_that_do_not_need_it(store):
    kept = stock(store, request(params={"T": 4}), calls_cudnn=False)
    stock(store, request(params={"T": 8}))
    store.add_region(replace(made_up_plan(request(), calls_cudnn=False), cache_key="0" * 40))
    assert [row["needs_cudnn"] for row in listed(store.folder)] == [False, True]
    first, second, _ = cli("cache", "list", "--cache-dir", store.folder).stdout.splitlines()
    assert "with any cuDNN or none" in first and "with cuDNN 9.19.0" in second
    cli("cache", "prune", "--cudnn", "9.19", "--cache-dir", store.folder)
    assert list(files_in(store.folder)) == [kept]
