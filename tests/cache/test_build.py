"""`cache build` and `compile` for a target: real compilers, and no GPU."""

import random
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import cudnn_compile
from cudnn_compile.cache.key import Machine
from cudnn_compile.cuda import nvrtc
from cudnn_compile.devices import load_target
from cudnn_compile.pipeline import building
from cudnn_compile.plan import plan_file
from tests.cache.samples import cli, document, files_in, listed, request, stock, write

pytestmark = pytest.mark.usefixtures("libraries")
ROOT = Path(__file__).parents[2]
QUICKLY = ("--target", "h100", "--exclude-engine", "cudnn")


def build(path, folder, *options, status=0):
    return cli("cache", "build", path, "--cache-dir", folder, *QUICKLY, *options, status=status)


def start_build(path, folder, *options):
    command = [sys.executable, "-m", "cudnn_compile", "cache", "build", path, "--cache-dir", folder, *QUICKLY, *options]
    return subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True, cwd=ROOT)


def tokens_in(folder):
    return [row["params"]["T"] for row in listed(folder)]


def test_a_build_makes_what_is_missing_and_goes_on_past_failures(tmp_path, store):
    graphs = tmp_path / "graphs"
    graphs.mkdir()
    good = write(graphs / "a.json")
    write(graphs / "b.json", name="extreme", sweep={"T": [0, 4, 2**40]})
    (graphs / "c.yaml").write_text("nodes: [")
    assert "missing: leaky (T=32)" in build(good, store.folder, "--check", status=1).stdout
    assert not store.folder.exists()

    first = build(graphs, store.folder, status=1)
    failed = [line for line in first.stderr.splitlines() if line.startswith("failed: ")]
    assert [line.split(": ")[1].rpartition("/")[2] for line in failed] == [
        "b.json (T=0)",
        "c.yaml",
        f"extreme (T={2**40})",
    ]
    assert "3 built, 3 failed" in first.stdout and " left] " in first.stderr
    assert tokens_in(store.folder) == [4, 8, 32]
    assert "3 up to date, 0 missing" in build(good, store.folder, "--check").stdout

    before = files_in(store.folder)
    min(before).write_bytes(b"broken")
    second = build(good, store.folder)
    assert "damaged entry" in second.stderr and "2 up to date, 1 built" in second.stdout
    assert files_in(store.folder) == before


def test_eight_builders_some_of_them_killed_leave_whole_entries(tmp_path, store):
    path, chance = write(tmp_path / "g.json", sweep={"T": list(range(1, 7))}), random.Random(1)

    def run(lines_until_killed):
        with start_build(path, store.folder) as process:
            for number, _ in enumerate(process.stderr):
                if number == lines_until_killed:
                    process.kill()
        return process.returncode

    with ThreadPoolExecutor(8) as threads:
        statuses = list(threads.map(run, [None, None, *(chance.randrange(4) for _ in range(6))]))
    assert statuses[:2] == [0, 0] and set(statuses) == {0, -signal.SIGKILL}
    assert "0 damaged" in cli("cache", "verify", "--cache-dir", store.folder).stdout
    build(path, store.folder)
    assert tokens_in(store.folder) == list(range(1, 7))


def test_a_killed_build_resumes(tmp_path, store):
    path = write(tmp_path / "g.json", sweep={"T": list(range(1, 7))})
    with start_build(path, store.folder) as process:
        next(line for line in process.stderr if line.startswith("[1/6"))
        process.kill()
    held = len(listed(store.folder))
    assert held and f"{held} up to date, {6 - held} built" in build(path, store.folder).stdout


def test_a_cluster_builds_every_plan_though_a_worker_is_killed(tmp_path, store):
    distributed = pytest.importorskip("distributed")
    (path := tmp_path / "graphs").mkdir()
    write(path / "g.json", sweep={"T": list(range(1, 8))})
    weights = {"x": {"dim": [1, "T", 16]}, "w": {"dim": [1, 1, 16], "weight": True}, "half": {"value": 0.5}}
    model = write(path / "model.json", name="model", tensors=weights, sweep={"T": [8]})
    # `dashboard=False` still serves the health pages, so they too are kept to this machine.
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=0, processes=True, scheduler_kwargs={"dashboard": False}, **local) as hub:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", hub.scheduler_address, "--host", "127.0.0.1"]
        command += ["--nthreads=1", "--no-nanny", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        command += [f"--local-directory={tmp_path}"]
        workers = [subprocess.Popen(command, cwd=ROOT) for _ in range(2)]
        try:
            with distributed.Client(hub) as client:
                client.wait_for_workers(2, timeout=120)
            with start_build(path, store.folder, "--scheduler", hub.scheduler_address) as process:
                said = []
                for line in process.stderr:
                    said.append(line)
                    if line.startswith("[1/8"):
                        workers[0].kill()
            assert process.returncode == 0 and workers[0].wait() == -signal.SIGKILL, said
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    assert tokens_in(store.folder) == list(range(1, 9))
    build(path, store.folder, "--check")
    assert cudnn_compile.PlanCache(store.folder).get(model, target="h100", exclude_engines="cudnn").tensors["w"].weight


@pytest.mark.parametrize("scheme", ["tcp", "unknown"])
def test_a_scheduler_that_does_not_answer_is_the_calls_fault(tmp_path, store, monkeypatch, scheme):
    pytest.importorskip("distributed")
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", "0.5s")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"{scheme}://127.0.0.1:{closed.getsockname()[1]}"
        with start_build(write(tmp_path / "g.json"), store.folder, "--scheduler", address) as process:
            said = process.stderr.read()
    assert process.returncode == 2 and "cannot reach the scheduler" in said and "Traceback" not in said


def test_compile_goes_through_the_users_cache(tmp_path, user_cache, monkeypatch):
    path, out = write(tmp_path / "g.json"), tmp_path / "out"
    cli("compile", path, "-o", out, *QUICKLY, "--no-cache")
    assert not user_cache.exists()
    fresh = plan_file.read(out / "leaky.plan")
    assert "from the cache" not in cli("compile", path, "-o", out, *QUICKLY).stderr

    monkeypatch.delattr(building, "pools_for")
    assert "from the cache" in cli("compile", path, "-o", out, *QUICKLY).stderr
    assert plan_file.read(out / "leaky.plan") == fresh
    twin = document(name="twin", params={"T": 1, "unused": 3})
    plan = cudnn_compile.compile(twin, params={"T": 8}, target="h100", exclude_engines=["cudnn"])
    assert (plan.name, plan.params, plan.content.steps) == ("twin", {"T": 8, "unused": 3}, fresh.steps)
    with pytest.raises(AttributeError, match="pools_for"):
        cudnn_compile.compile(path, target="h100", exclude_engines=["cudnn"], cache=False)


def test_a_cache_that_is_unwritable_or_damaged_fails_no_compile(tmp_path, user_cache):
    path, out = write(tmp_path / "g.json"), tmp_path / "out"
    assert "not being cached" in cli("compile", path, "-o", out, *QUICKLY, "--cache-dir", path).stderr
    cli("compile", path, "-o", out, *QUICKLY)
    (entry,) = files_in(user_cache / "plans")
    entry.write_bytes(b"broken")
    assert "passed over" in cli("compile", path, "-o", out, *QUICKLY).stderr
    cli("cache", "verify")


def test_compiling_a_plan_keeps_its_settings_unless_others_are_given(tmp_path):
    plan = tmp_path / "leaky.plan"
    options = ("--effort", "thorough", "--engine", "plain", "--deterministic")
    cli("compile", write(tmp_path / "g.json"), "-o", tmp_path, *QUICKLY, *options)
    recorded = plan_file.read(plan).settings
    cli("compile", plan, "-o", tmp_path, "--target", "h200")
    assert "H200" in plan_file.read(plan).device and plan_file.read(plan).settings == recorded
    again = cudnn_compile.compile(plan, target="h200", effort="heuristic").content.settings
    assert again == {**recorded, "effort": "heuristic"} and again["engines"] == ["plain"]


def test_a_target_gets_no_plan_of_a_newer_cuda_than_its_nvrtc(store):
    asked = request(machine=Machine.of(load_target("h100")), exclude_engines=["cudnn"])
    tuned = stock(store, asked, nvrtc="99.0").read_bytes()
    plan = cudnn_compile.compile(document(), target="h100", exclude_engines=["cudnn"], cache=store.folder)
    assert plan.content.libraries["nvrtc"] == nvrtc.version()
    assert store.plan_path(asked).read_bytes() == tuned
