"""The chart of whole models."""

import json

import pytest
from click.testing import CliRunner

pytest.importorskip("matplotlib")

from benchmarks import chart


def row(name, ours_us, right=True):
    peers = {"eager": {"us": 90.0}, "default": {"us": 60.0}, "max_autotune": {"us": 50.0}}
    return {"name": name, "device": "A GPU", "ours": {"us": ours_us, "accuracy": {"right": right}}, **peers}


def drawn(tmp_path, rows):
    (tmp_path / "models.json").write_text(json.dumps({"workloads": rows}))
    return CliRunner().invoke(chart.main, [str(tmp_path / "models.json"), "-o", str(tmp_path / "models.svg")])


def test_losses_wrong_results_and_failures_are_all_shown(tmp_path):
    rows = [row("ahead", 20.0), row("behind", 100.0), row("wrong", 25.0, False), {"name": "failed", "error": "why"}]
    assert drawn(tmp_path, rows).exit_code == 0
    picture = (tmp_path / "models.svg").read_text()
    for text in ("2.50", "0.50", "wrong (not right)", "failed", "not measured", "with max-autotune", "A GPU"):
        assert f">{text}<" in picture


def test_figures_without_a_ratio_are_refused(tmp_path):
    result = drawn(tmp_path, [{"name": "failed", "error": "why"}])
    assert result.exit_code == 1 and "has both our time and a peer's" in result.output
    assert not (tmp_path / "models.svg").exists()
