"""Lookups through the records of graph files: quick, and never stale."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cudnn_compile
from cudnn_compile import CacheMissError, PlanCache, UsageError, spec
from cudnn_compile.cache import records
from cudnn_compile.cache.store import PLANS, RECORDS, Store
from cudnn_compile.pipeline.building import CompileInput
from cudnn_compile.plan import plan_file
from tests.cache.samples import H100, cli, document, files_in, request, stock, write

pytestmark = pytest.mark.usefixtures("known_cudnn")
PACKAGE = Path(cudnn_compile.__file__).parent


def record(store, path, *flags):
    """`cache build` finds every plan there, and only writes the records."""
    assert " 0 built" in cli("cache", "build", path, "--cache-dir", store.folder, "--target", "h100", *flags).stdout


def get(store, path, **options):
    return PlanCache(store.folder).get(path, target="h100", **options)


@pytest.fixture
def recorded(store, tmp_path):
    for tokens in (4, 8, 32):
        stock(store, request(params={"T": tokens}))
    record(store, path := write(tmp_path / "g.json"))
    return path


def test_a_recorded_file_is_not_parsed_and_gives_the_same_plan(recorded, store, monkeypatch):
    expected = {tokens: get(store, document(), T=tokens).content for tokens in (4, 8)}
    before = files_in(store.folder)
    monkeypatch.delattr(spec, "GraphFile")
    assert plan_file.encode(get(store, recorded).content) == plan_file.encode(expected[8])
    assert get(store, recorded, T=4).content == get(store, str(recorded), T=4, round_up="T").content == expected[4]
    assert files_in(store.folder) == before


def test_a_recorded_lookup_imports_no_reader(recorded, store, libraries):
    script = (
        "import sys, cudnn_compile; from cudnn_compile.cuda import cudnn;"
        f"cudnn.version = lambda: {H100.cudnn_version!r};"
        "cudnn_compile.PlanCache(sys.argv[1]).get(sys.argv[2], target='h100'); print(*sys.modules)"
    )
    command = [sys.executable, "-c", script, store.folder, recorded]
    imported = subprocess.check_output(command, text=True, cwd=PACKAGE.parent).split()
    assert not {"pydantic", "yaml", "numpy", "click", "cudnn_compile.spec"}.intersection(imported)


def test_records_depend_on_all_the_code_that_reads_a_graph():
    covered = {path for pattern in records.READER_CODE for path in PACKAGE.glob(pattern)}
    used = set()

    def note(frame, *_):
        used.add(Path(frame.f_code.co_filename))

    sys.setprofile(note)
    try:
        records.Point.of(CompileInput(PACKAGE.parent / "graphs/models/llama.yaml").resolve({"LAYERS": 1}))
    finally:
        sys.setprofile(None)
    outside = {str(path.relative_to(PACKAGE)) for path in used - covered if path.is_relative_to(PACKAGE)}
    assert outside <= {"files.py", "codes.py", "pipeline/options.py", "plan/plan_file.py", "tune/settings.py"}


def test_an_edit_is_seen_though_the_files_size_and_time_stay(recorded, store):
    cache, status = PlanCache(store.folder), recorded.stat()
    cache.get(recorded, target="h100")
    recorded.write_text(recorded.read_text().replace('"SUB"', '"ADD"'))
    os.utime(recorded, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(CacheMissError, match="it lacks POINTWISE mode=ADD"):
        cache.get(recorded, target="h100")


def test_a_record_is_of_the_text_that_was_parsed(store, tmp_path):
    stock(store, request())
    source = CompileInput(path := write(tmp_path / "g.json"))
    write(path, io_data_type="HALF")
    records.Records(store).add(source, source.resolve())
    with pytest.raises(CacheMissError):
        get(store, path)


def test_a_record_leads_to_the_plan_that_is_there_now(recorded, store):
    better = stock(store, request(effort="thorough"))
    assert get(store, recorded).content.settings["effort"] == "thorough"
    better.unlink()
    with pytest.raises(CacheMissError, match="the nearest is"):
        get(store, recorded)


@pytest.mark.parametrize("other", [{"deterministic": True}, {"exclude_engines": iter(["cudnn"])}, {"T": 9}])
def test_other_options_miss(other, recorded, store):
    with pytest.raises(CacheMissError):
        get(store, recorded, **other)


@pytest.mark.parametrize("wrong", [{"T": 8.5}, {"T": True}, {"U": 8}, {"round_up": "U"}, {"max_workspace": -1}])
def test_wrong_calls_are_still_refused(wrong, recorded, store):
    with pytest.raises(UsageError):
        get(store, recorded, **wrong)


def test_a_graph_that_shares_a_key_gets_its_own_names(recorded, store, tmp_path):
    text = json.dumps(document(name="twin", params={"T": 8, "SPARE": 1}))
    for number, twin in enumerate([text, text.replace('"a"', '"positive"')]):
        (path := tmp_path / f"{number}.json").write_text(twin)
        record(store, path)
        assert get(store, path).content == get(store, json.loads(twin)).content
        assert get(store, path).content.graph == spec.to_document(spec.load(path))


@settings(max_examples=20)
@given(st.data())
def test_a_damaged_or_misplaced_record_changes_no_answer(tmp_path_factory, data):
    store = Store(tmp_path_factory.mktemp("store"))
    source = CompileInput(write(store.folder / "g.json"))
    for tokens in (4, 8):
        stock(store, request(params={"T": tokens}))
        records.Records(store).add(source, source.resolve({"T": tokens}))
    contents = files_in(store.folder / RECORDS)
    victim, other = (data.draw(st.sampled_from(sorted(contents))) for _ in range(2))
    cut = data.draw(st.integers(0, len(contents[victim])))
    damages = [contents[other], contents[victim][:cut], contents[victim].replace(b'"T": 8', b'"T": 4'), b"\xff"]
    victim.write_bytes(data.draw(st.sampled_from(damages)))
    assert get(store, source.file.path).tensors["y"].dim == (1, 8, 16)
    assert get(store, source.file.path, T=4).tensors["y"].dim == (1, 4, 16)


def test_a_cache_without_records_is_parsed_for_once(store, tmp_path, monkeypatch):
    stock(store, request())
    cache, path = PlanCache(store.folder), write(tmp_path / "g.json")
    first = cache.get(path, target="h100")
    monkeypatch.delattr(spec, "GraphFile")
    assert cache.get(path, target="h100").content == first.content and not (store.folder / RECORDS).exists()


def test_a_graph_may_come_through_a_pipe(recorded, store, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.json")
    threading.Thread(target=write, args=(pipe,), daemon=True).start()
    assert get(store, pipe).params == {"T": 8}


def test_a_build_succeeds_where_records_cannot_be_written(store, tmp_path):
    stock(store, request())
    (store.folder / RECORDS).write_text("in the way")
    record(store, path := write(tmp_path / "g.json"), "--set", "T=8")
    assert get(store, path).params == {"T": 8}


def test_records_are_merged_and_pruned_with_their_plans(recorded, store, tmp_path):
    cli("cache", "merge", store.folder, "--cache-dir", merged := tmp_path / "merged")
    assert sorted(files_in(merged).values()) == sorted(files_in(store.folder).values())
    cli("cache", "prune", "--unused-by", write(tmp_path / "few.json", sweep={"T": [8]}), "--cache-dir", merged)
    assert (len(files_in(merged / PLANS)), len(files_in(merged / RECORDS))) == (1, 2)
    cli("cache", "prune", "--all", "--cache-dir", merged)
    assert not files_in(merged)
