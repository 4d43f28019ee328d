"""Progress while a graph compiles."""

import logging
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from cudnn_compile import progress
from cudnn_compile.cli.compiling import Progress
from cudnn_compile.passes import sections
from tests.plans import build, mlp
from tests.test_plan_commands import write


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "cudnn_compile.progress")
    return caplog


def test_the_log_counts_distinct_regions_and_then_verification(pools, log, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_EVERY_S", 0)
    monkeypatch.setattr(sections, "_MOST_LAUNCHES_AT_ONCE", 4)
    content = build(mlp(blocks=12), pools)
    lines = [message.removeprefix(f"{content.name}: ") for message in log.messages]
    total = int(lines[0].removeprefix("compiling regions, 0 of "))
    assert 1 < total <= 4 < len(content.steps)
    assert lines[: total + 1] == [f"compiling regions, {done} of {total}" for done in range(total + 1)]
    assert lines[total + 1 :] and all(line.startswith("verifying sections") for line in lines[total + 1 :])
    assert progress.status() == ""


def test_a_quick_stage_logs_only_its_ends(log):
    with progress.stage("model", "counting", 1000) as advance:
        for _ in range(1000):
            advance()
    assert log.messages == ["model: counting, 0 of 1000", "model: counting, 1000 of 1000"]


def test_the_status_is_the_stage_with_the_most_left_and_a_failed_one_is_gone():
    with progress.stage("small", "verifying"):
        with suppress(KeyError), progress.stage("large", "counting", 5) as advance:
            advance()
            assert progress.status() == "large: counting, 1 of 5"
            raise KeyError
        assert progress.status() == "small: verifying"


def test_the_status_line_does_not_wrap(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    with progress.stage("a long name " * 9, "counting", 5):
        line = Progress()._line()
    assert len(line) == 39 and "counting, 0 of 5" in line


def test_a_terminal_shows_the_regions(libraries, tmp_path):
    ours, theirs = pty.openpty()
    arguments = "compile", write(tmp_path, "model", mlp(2)), "--target", "h100", "-o", tmp_path
    shown = b""
    with subprocess.Popen([sys.executable, "-m", "cudnn_compile", *arguments], stderr=theirs) as command:
        os.close(theirs)
        with suppress(OSError):  # how a terminal ends
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert command.returncode == 0 and b"model: compiling regions, " in shown
