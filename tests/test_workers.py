"""The tuner outlives its workers, and they do not outlive it."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from cudnn_compile import DeviceError, devices
from cudnn_compile.ir import Graph
from cudnn_compile.workers import jobs
from cudnn_compile.workers.pool import Pool, StoppedError, WorkerLostError
from cudnn_compile.workers.pools import WorkerPools
from tests import fake_jobs

ROOT = Path(__file__).parents[1]
PATIENCE = 120


@pytest.fixture
def pool():
    yield (opened := Pool(1))
    opened.close()


def act(pool, behaviour="fine", timeout=PATIENCE):
    return pool.run(fake_jobs.act, behaviour, timeout=timeout)


def parent_of(pid):
    """The id of a living process's parent, or None."""
    try:
        state, parent = Path(f"/proc/{pid}/stat").read_text("utf-8").rpartition(")")[2].split()[:2]
    except OSError:
        return None
    return None if state == "Z" else int(parent)


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


@pytest.mark.parametrize(
    ("behaviour", "reason"),
    [("crash", "crashed.*Killed"), ("exit", "exit status 3"), ("hang", "did not finish"), ("spoil", "broke the CUDA")],
)
def test_a_lost_worker_is_ended_and_replaced(behaviour, reason, pool):
    first = act(pool)
    with pytest.raises(WorkerLostError, match=reason):
        act(pool, behaviour, 0.1 if behaviour == "hang" else PATIENCE)
    assert parent_of(first) is None and act(pool) != first


def test_an_ordinary_failure_keeps_the_worker(pool):
    first = act(pool)
    with pytest.raises(ValueError, match="ordinary"):
        act(pool, "raise")
    with pytest.raises(DeviceError, match="lock"):
        act(pool, "unpicklable")
    assert act(pool) == first


def test_a_worker_that_died_idle_costs_no_job(pool):
    os.kill(first := act(pool), signal.SIGKILL)
    os.waitid(os.P_PID, first, os.WEXITED | os.WNOWAIT)
    assert act(pool) != first


def test_closing_ends_a_running_job(pool):
    worker = act(pool)
    with ThreadPoolExecutor(1) as thread:
        hanging = thread.submit(act, pool, "hang")
        wait_for(lambda: pool._busy)
        pool.close()
        assert isinstance(hanging.exception(), StoppedError) and parent_of(worker) is None


def test_the_candidates_after_a_fatal_one_are_still_judged(monkeypatch):
    monkeypatch.setattr(jobs, "judge", fake_jobs.judge)
    with WorkerPools(devices.load_target("h100"), None) as pools:
        monkeypatch.setattr(pools, "verification", lambda graph: None)
        verdicts = pools.judge(Graph("", {}, ()), ["fine", "crash", "fine", "spoil", "fine"], timed=True)
    assert [verdict.time_us for verdict in verdicts] == [1, None, 1, None, 1]
    assert "crashed" in verdicts[1].fault and "broke the CUDA context" in verdicts[3].fault


@pytest.mark.parametrize(("lasting", "outcome"), [(False, "it failed to run: a fault"), (True, "it broke the CUDA")])
def test_a_fault_that_outlasts_its_candidate_ends_the_worker(lasting, outcome, machine):
    from cudnn_compile.workers import bench

    def synchronize():
        if lasting:
            raise DeviceError("a fault")

    batch = bench._Candidates(None, SimpleNamespace(context=SimpleNamespace(synchronize=synchronize)), {})
    try:
        with batch.attempt(0):
            raise DeviceError("a fault")
    except WorkerLostError as error:
        assert lasting and outcome in str(error)
    else:
        assert batch.verdicts[0].fault == outcome


@pytest.mark.parametrize(("how", "exit_status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_an_interrupted_compile_leaves_no_worker_and_no_file(how, exit_status, for_h100, tmp_path):
    arguments = ["compile", ROOT / "graphs/llama_mlp_prefill.yaml", "--target", "h100", "-o", tmp_path]
    # A shell ignores SIGINT in the jobs that it runs in the background, and they pass that on.
    start = "import signal; signal.signal(2, signal.default_int_handler); from cudnn_compile.cli import main; main()"
    with subprocess.Popen([sys.executable, "-c", start, *arguments], cwd=ROOT, stderr=subprocess.PIPE) as command:
        workers = wait_for(
            lambda: [pid for pid in os.listdir("/proc") if pid.isdigit() and parent_of(pid) == command.pid]
        )
        command.send_signal(how)
        assert command.communicate(timeout=PATIENCE)[1] == b""
    assert command.returncode == exit_status
    wait_for(lambda: not any(map(parent_of, workers)))
    assert list(tmp_path.iterdir()) == []
