import json

from click.testing import CliRunner

from cudnn_compile.cli import main
from cudnn_compile.cuda import cudnn, nvrtc
from cudnn_compile.diagnostics import InstallationError


def doctor(*arguments):
    return CliRunner().invoke(main, ["doctor", *arguments])


def test_each_component_is_found_or_explained():
    result = doctor("--format", "json")
    report = json.loads(result.stdout)
    assert [part["name"] for part in report["components"]] == ["cuDNN", "NVRTC", "driver"]
    assert all(bool(part["found"]) != bool(part["problem"]) for part in report["components"])
    assert "numpy" in report["packages"]
    assert result.exit_code == (0 if report["can_compile_for_target"] else 2)


def test_a_missing_library_is_the_installations_fault(monkeypatch):
    def missing():
        raise InstallationError("install the cu12 extra")

    monkeypatch.setattr(cudnn, "version", missing)
    result = doctor()
    assert result.exit_code == 2
    assert "missing: install the cu12 extra" in result.stdout and "but not compiled" in result.stdout


def test_an_nvrtc_that_is_too_new_for_the_driver_is_reported(libraries, machine, monkeypatch):
    assert json.loads(doctor("--format", "json").stdout)["can_tune_and_run"]
    monkeypatch.setattr(nvrtc, "version", lambda: "99.0")
    report = json.loads(doctor("--format", "json").stdout)
    assert report["can_compile_for_target"] and not report["can_tune_and_run"]
    assert any("NVRTC 99.0 needs a driver for CUDA 99" in warning for warning in report["warnings"])
    assert "the driver is too old" in doctor().stdout
