"""Caches of plans with ranges."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cudnn_compile import CacheMissError, GraphError, PlanCache, UsageError, spec
from cudnn_compile.cache.records import Records
from cudnn_compile.cache.regions import Regions
from cudnn_compile.cache.store import Store
from cudnn_compile.pipeline.building import CompileInput
from cudnn_compile.plan import plan_file
from cudnn_compile.plan.steps import KernelLaunch, Schedule, Step
from tests.cache.samples import cli, document, listed, request, stock, write

pytestmark = pytest.mark.usefixtures("known_cudnn")
RANGED = {"sweep": {}, "ranges": {"T": [1, 100]}, "requires": ["T != 13"]}


def ranged(tokens=8, **changes):
    return request(document(**RANGED | changes), params={"T": tokens})


def test_the_key_has_the_ranges_their_conditions_and_the_value_to_tune_for():
    others = [request(), ranged(9), ranged(requires=[]), ranged(ranges={"T": [2, 100]}), ranged(ranges={"T": [1, 99]})]
    assert len({each.key for each in (ranged(), *others)}) == 6
    assert ranged(requires=["T != 10 + 3", "T != 13"]).key == ranged().key
    assert ranged(ranges={"T": [8, 8]}).key == request().key


@pytest.fixture(scope="module")
def stocked(tmp_path_factory):
    """A graph file, and a cache with its plans that are tuned for 4 and for 64."""

    store = Store(tmp_path_factory.mktemp("ranged"))
    source = CompileInput(path := write(store.folder / "g.json", **RANGED))
    for tokens in (4, 64):
        stock(store, ranged(tokens))
    Records(store).add(source, source.resolve())
    return path, PlanCache(store.folder)


@settings(max_examples=15, suppress_health_check=["function_scoped_fixture"])
@given(st.integers(1, 100).filter(lambda tokens: tokens not in (13, 17)))
def test_any_size_in_the_range_gets_the_plan_that_is_tuned_nearest(stocked, tokens):
    path, cache = stocked
    by_reading = cache.get(document(**RANGED), target="h100", T=tokens)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(spec, "GraphFile")
        by_record = cache.get(path, target="h100", T=tokens)
    assert by_record.content == by_reading.content and by_record.params == {"T": 4 if tokens < 17 else 64}
    assert by_record.tensors_at(T=tokens)["y"].dim == (1, tokens, 16)


@pytest.mark.parametrize(
    ("asked", "error", "message"),
    [
        ({"T": 101}, UsageError, "T is 101, but its range is 1 to 100"),
        ({"T": -3}, UsageError, "T is -3, but its range is 1 to 100"),
        ({"T": 13}, GraphError, "T != 13"),
        ({"T": 5, "round_up": "T"}, UsageError, "leave out round_up"),
    ],
)
def test_a_size_that_no_plan_serves_is_refused(stocked, asked, error, message):
    with pytest.raises(error, match=message):
        stocked[1].get(stocked[0], target="h100", **asked)


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"ranges": {"T": [1, 200]}}, "T is 1 to 100, not 1 to 200"),
        ({"ranges": {}, "requires": []}, "T is 1 to 100, not 8"),
        ({"requires": []}, r"its `requires` is \['T != 13'\], not \[\]\. "),
    ],
)
def test_a_miss_says_how_the_ranges_differ(stocked, changes, difference):
    with pytest.raises(CacheMissError, match=difference):
        stocked[1].get(document(**RANGED | changes), target="h100")


def test_upkeep_knows_the_ranges(stocked):
    folder = stocked[1].folder
    assert [row["ranges"] for row in listed(folder)] == [{"T": [1, 100]}] * 2
    assert "leaky (T=4): any T from 1 to 100" in cli("cache", "list", "--cache-dir", folder).stdout
    assert "2 whole, 0 damaged" in cli("cache", "verify", "--cache-dir", folder).stdout


def test_a_sweep_has_a_plan_with_the_ranges_at_each_point(store, tmp_path, libraries):
    tensors = {"x": {"dim": ["B", "T", 16]}, "w": {"dim": [1, 1, 16]}, "half": {"value": 0.5}}
    path = write(
        tmp_path / "g.json", params={"B": 1, "T": 8}, ranges={"T": [2, 9]}, sweep={"B": [1, 4]}, tensors=tensors
    )
    built = cli("cache", "build", path, "--cache-dir", store.folder, "--target", "h100", "--exclude-engine", "cudnn")
    plan = PlanCache(store.folder).get(path, target="h100", exclude_engines="cudnn", B=3, T=5, round_up="B")
    assert "2 built" in built.stdout and plan.tensors_at(T=5)["y"].dim == (4, 5, 16)

    plan.save(saved := tmp_path / "g.plan")
    cli("compile", saved, "-o", tmp_path, "--target", "h200", "--set", "T=3")
    rebuilt = plan_file.read(saved)
    assert (rebuilt.params, rebuilt.graph["ranges"]) == ({"B": 4, "T": 3}, {"T": [2, 9]})
    refused = cli("compile", saved, "-o", tmp_path, "--target", "h200", "--set", "B=2", status=2)
    assert "has `B` fixed at 4" in refused.stderr


def test_a_regions_sizes_come_back_from_the_cache(store, libraries):
    tokens = ranged().graph.tensors["x"].dim[1]
    launch = replace(KernelLaunch("kernel", tokens, 128, (), ()), sizes=(tokens,), cubin=b"code")
    finalists = (Schedule((Step("generated", "map", (), (launch,)),), {"scratch": 4 * tokens}),)
    Regions(ranged(), store).save("region", finalists)
    assert Regions(ranged(), store).load("region") == finalists


def test_the_key_has_the_expression_of_a_constant_that_varies():
    def key(value):
        return ranged(tensors={**document()["tensors"], "half": {"value": value}}).key

    values = ["1 / T", "1 / sqrt(T)", "8 / (T * T)", 0.125, "T", "T + 1"]  # three are equal at the T to tune for
    assert len(set(map(key, values))) == len(values) and key("1 / T") == key("1/T")


def test_pruning_keeps_a_plan_that_serves_the_graph_whatever_it_is_tuned_for(store, tmp_path):
    serving, other = stock(store, ranged(64)), stock(store, ranged(ranges={"T": [1, 99]}))
    cli("cache", "prune", "--unused-by", write(tmp_path / "g.json", **RANGED), "--cache-dir", store.folder)
    assert serving.exists() and not other.exists()
