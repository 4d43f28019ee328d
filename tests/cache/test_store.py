"""Which plan a cache keeps, lookups, and the commands that look after a cache."""

import errno
import os
import shutil
import struct
import time
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cudnn_compile import CacheMissError, PlanCache, UsageError
from cudnn_compile.cache.entries import Entry, to_build
from cudnn_compile.cache.key import Machine
from cudnn_compile.cache.store import Store
from cudnn_compile.plan import plan_file
from tests.cache.samples import H100, cli, document, files_in, listed, request, stock, write

pytestmark = pytest.mark.usefixtures("known_cudnn")
H200 = Machine("NVIDIA H200 (sm_90, 132 SMs)", "9.29.0")
STATES = {  # from worst to best
    "unfinished": ("thorough", {"verified": False, "finished": False}),
    "unverified": ("thorough", {"verified": False}),
    "untuned": ("heuristic", {}),
    "tuned (default)": ("default", {}),
    "tuned (thorough)": ("thorough", {}),
}


def get(store, **options):
    return PlanCache(store.folder).get(document(), target="h100", **options)


def cache(store, *arguments, status=0):
    return cli("cache", *arguments, "--cache-dir", store.folder, status=status)


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from(list(STATES)), st.sampled_from(["0.0.9", "0.0.10"])), min_size=1, max_size=6))
def test_the_most_effort_stays_and_then_the_latest_release(tmp_path_factory, arrivals):
    store = Store(tmp_path_factory.mktemp("store"))
    for state, release in arrivals:
        stock(store, request(effort=STATES[state][0]), release=release, **STATES[state][1])
    held = store.find(request())
    best = max(arrivals, key=lambda each: (list(STATES).index(each[0]), len(each[1])))
    assert (str(held.merit), held.header["libraries"]["cudnn_compile"]) == best


def test_an_older_release_is_a_hit_that_a_build_refreshes_at_its_effort(store):
    stock(store, request(effort="thorough"), release="0.0.1")
    assert get(store).content.libraries["cudnn_compile"] == "0.0.1"
    assert to_build(request(), store.find(request()), on_gpu=True).settings.effort == "thorough"
    assert to_build(request(), store.find(request()), on_gpu=False) is None


def test_an_unfinished_plan_is_a_miss_with_its_remedy(store):
    stock(store, request(), verified=False, finished=False)
    with pytest.raises(CacheMissError, match="`cache build` on a GPU finishes it"):
        get(store)
    stock(store, request(), verified=False)
    assert not get(store).content.verified


def test_a_miss_in_no_folder_says_so_and_makes_none(store):
    with pytest.raises(CacheMissError, match="no such folder"):
        get(store)
    assert not store.folder.exists()


def test_a_hit_reads_one_file_and_writes_nothing(store, monkeypatch):
    path, reads, read = stock(store, request()), [], Entry.read
    stock(store, request(params={"T": 4}))
    monkeypatch.setattr(Entry, "read", lambda path: reads.append(path) or read(path))
    for name in ("listdir", "mkdir", "open", "utime"):
        monkeypatch.delattr(os, name)
    plan = get(store)
    monkeypatch.undo()
    assert plan.params == {"T": 8} and reads == [path]


def test_rounding_up_finds_the_least_built_value(store):
    for tokens in (4, 20, 32, 50):  # the sweep has 4, 8 and 32
        stock(store, request(params={"T": tokens}))
    stock(store, request(params={"T": 12}, deterministic=True))
    stock(store, request(params={"T": 14}, machine=H200))
    stock(store, request(params={"T": 16}), verified=False, finished=False)
    found = {tokens: get(store, T=tokens, round_up="T").params["T"] for tokens in (1, 4, 5, 21, 33)}
    assert found == {1: 4, 4: 4, 5: 20, 21: 32, 33: 50}
    assert get(store, T=5, round_up="T", deterministic=True).tensors["x"].dim == (1, 12, 16)
    with pytest.raises(CacheMissError, match="T is 50, not 51"):
        get(store, T=51, round_up="T")
    with pytest.raises(UsageError, match="round_up"):
        get(store, round_up="N")


def test_a_long_lived_cache_lists_a_folder_only_when_it_changes(store, monkeypatch):
    stock(store, request(params={"T": 20}))
    time.sleep(0.05)
    monkeypatch.setattr("cudnn_compile.cache.store.SETTLED_SECONDS", 0)
    lookup = partial(PlanCache(store.folder).get, document(), target="h100", T=9, round_up="T")
    assert lookup().params == {"T": 20}
    with monkeypatch.context() as patch:
        patch.delattr(os, "listdir")
        assert lookup().params == {"T": 20}
    stock(store, request(params={"T": 10}))
    assert lookup().params == {"T": 10}


DAMAGE = {
    "empty": lambda data, other: b"",
    "truncated": lambda data, other: data[:-1],
    "altered": lambda data, other: data.replace(b"leaky", b"lucky"),
    "another plan": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_reported_and_replaced(store, damage):
    path, other = stock(store, request(effort="thorough")), stock(store, request(params={"T": 4}))
    path.write_bytes(damage(path.read_bytes(), other.read_bytes()))
    with pytest.raises(CacheMissError, match=path.name):
        get(store)
    assert path.name in cache(store, "verify", status=1).stdout
    assert len(listed(store.folder)) == 1
    stock(store, request())
    assert "2 whole" in cache(store, "verify").stdout


def test_an_entry_in_a_later_format_is_left_alone(store):
    path = stock(store, request())
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, len(plan_file.MAGIC), plan_file.FORMAT_VERSION + 1)
    path.write_bytes(data)
    stock(store, request(effort="thorough"))
    cache(store, "prune")
    assert path.read_bytes() == data


def test_a_full_disk_loses_nothing(store, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    stock(store, request())
    before = files_in(store.folder)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UsageError, match="No space left"):
        stock(store, request(effort="thorough"))
    assert files_in(store.folder) == before


def test_merging_takes_what_is_new_or_better_and_whole(store, tmp_path):
    other = Store(tmp_path / "other")
    for each, efforts in ((store, ("thorough", "heuristic")), (other, ("default", "default"))):
        for tokens, effort in zip((4, 8), efforts, strict=True):
            stock(each, request(params={"T": tokens}, effort=effort))
    stock(other, request(machine=H200))
    stock(other, request(params={"T": 32})).write_bytes(b"broken")
    before = files_in(other.folder)
    assert "2 copied, 1 no better than its own, 1 damaged" in cache(store, "merge", other.folder, status=1).stdout
    rows = [(row["params"]["T"], row["device"], row["settings"]["effort"]) for row in listed(store.folder)]
    assert rows == [(4, H100.gpu, "thorough"), (8, H100.gpu, "default"), (8, H200.gpu, "default")]
    assert files_in(other.folder) == before
    cache(store, "merge", tmp_path / "missing", status=2)


@pytest.mark.parametrize(
    ("conditions", "gone"),
    [
        ([], set()),
        (["--all"], {"old", "other GPU", "unswept"}),
        (["--regions"], set()),
        (["--gpu", "h200"], {"other GPU"}),
        (["--cudnn", "9.19"], {"old", "unswept"}),
        (["--cudnn", "9.1"], set()),
        (["--older-than", "30"], {"old"}),
        (["--older-than", "30", "--gpu", "h200"], set()),
        (["--unused-by", "leaky.json"], {"unswept"}),
    ],
)
def test_pruning_removes_what_is_asked_and_only_entries(store, tmp_path, monkeypatch, conditions, gone):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "leaky.json")
    paths = {
        "old": stock(store, request(deterministic=True)),
        "other GPU": stock(store, request(machine=H200)),
        "unswept": stock(store, request(params={"T": 5})),
        "damaged": stock(store, request(params={"T": 4})),
    }
    family = paths["old"].parent
    paths["draft"] = family / f".{'0' * 16}.tmp"
    for path in (paths["damaged"], paths["draft"], family / f".{'1' * 16}.tmp", family / "notes.txt"):
        path.write_bytes(b"text")
    for path in (store.folder / "mine.plan", family / "mine.plan"):
        shutil.copy(paths["old"], path)
    for name in ("old", "draft"):
        os.utime(paths[name], (0, time.time() - 40 * 86400))
    before, expected = files_in(store.folder), {paths[name] for name in {*gone, "damaged", "draft"}}
    shown = cache(store, "prune", "--dry-run", *conditions).stdout
    assert files_in(store.folder) == before
    assert {path for path in before if path.name in shown} == expected
    cache(store, "prune", *conditions)
    assert before.keys() - files_in(store.folder).keys() == expected


def test_an_invalid_graph_prunes_nothing(store, tmp_path):
    path = stock(store, request())
    cache(store, "prune", "--unused-by", write(tmp_path / "bad.json", outputs=["nothing"]), status=1)
    assert path.exists()
