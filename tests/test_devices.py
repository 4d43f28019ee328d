"""Descriptions of GPUs."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import cudnn_compile
from cudnn_compile import UsageError
from cudnn_compile.cuda import cudnn
from cudnn_compile.devices import known_targets, load_target
from tests.cache.samples import cli

GRAPHS = Path(__file__).parents[1] / "graphs"


@pytest.mark.parametrize(
    ("capability", "architecture", "features"),
    [
        (75, "sm_75", ""),
        (80, "sm_80", "mma"),
        (86, "sm_86", "mma"),
        (89, "sm_89", "mma fp8_mma"),
        (90, "sm_90a", "mma fp8_mma tma dependent_launch wgmma"),
        (100, "sm_100", "mma fp8_mma tma dependent_launch"),
        (120, "sm_120", "mma fp8_mma tma dependent_launch"),
    ],
)
def test_features_follow_from_the_compute_capability(capability, architecture, features):
    device = replace(load_target("h100"), capability=capability)
    assert (device.architecture, device.features) == (architecture, frozenset(features.split()))


@pytest.mark.parametrize(
    ("target", "fp8", "half", "single", "bandwidth"),
    [("a100", 312, 312, 19.5, 2039), ("l40s", 733, 362, 91.6, 864), ("b200", 4500, 2250, 75, 7700)],
)
def test_rates_are_the_published_ones(target, fp8, half, single, bandwidth):
    """In dense TFLOP/s and GB/s. An A100 has no FP8, and a B200's figures are for less than its highest clock."""
    device = load_target(target)
    assert [device.flops(size) / 1e12 for size in (1, 2, 4)] == pytest.approx([fp8, half, single], rel=0.06)
    assert 0.85 * bandwidth < device.bytes_per_second / 1e9 < bandwidth


@pytest.mark.parametrize("target", known_targets())
def test_cudnn_builds_for_every_target_without_a_driver(target, libraries):
    plan = cudnn_compile.compile(GRAPHS / "wgrad_3x3.yaml", target=target, engines=["cudnn"], cache=False).content
    assert plan.needs_cudnn and plan.device == load_target(target).model and target.upper() in plan.device


@pytest.mark.parametrize("command", [["compile"], ["validate"], ["cache", "build"]])
def test_help_lists_every_target(command):
    assert ", ".join(known_targets()) in " ".join(cli(*command, "--help").stdout.split())


def test_an_unknown_target_lists_the_known_ones():
    with pytest.raises(UsageError, match=f"'v100'.*{', '.join(known_targets())}.*--save-target"):
        load_target("v100")


def h200_file(tmp_path, **changes):
    """A key that is changed to None is left out."""
    content = {key: value for key, value in (load_target("h200").properties | changes).items() if value is not None}
    (tmp_path / "gpu.json").write_text(json.dumps(content))
    return str(tmp_path / "gpu.json")


@pytest.mark.parametrize(("name", "width"), [("NVIDIA H200", 6016), ("Another", 5120)])
def test_a_file_without_a_bus_width_takes_that_of_its_model(name, width, tmp_path):
    assert load_target(h200_file(tmp_path, deviceName=name, memoryBusWidth=None)).bus_width == width


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"multiProcessorCount": 0}, "multiProcessorCount is 0, not a positive whole number"),
        ({"deviceVer": 9.5}, "deviceVer is 9.5"),
        ({"l2CacheSize": float("inf")}, "l2CacheSize is Infinity"),
        ({"memoryBusWidth": "wide"}, 'memoryBusWidth is "wide"'),
        ({"maxGridSize": [None, 1, 1]}, r"maxGridSize is \[null, 1, 1\], not a list of whole numbers"),
        ({"deviceName": 7}, "deviceName is 7"),
        ({"totalGlobalMem": None}, "it has no 'totalGlobalMem'"),
    ],
)
def test_a_bad_target_file_names_its_fault(change, message, tmp_path):
    with pytest.raises(UsageError, match=f"gpu.json is not a file of cuDNN device properties: {message}"):
        load_target(h200_file(tmp_path, **change))


def test_whole_numbers_may_have_a_decimal_point(tmp_path):
    properties = load_target(h200_file(tmp_path, warpSize=32.0, multiProcessorCount=132.0)).properties
    assert json.dumps(properties) == json.dumps(load_target("h200").properties)


def test_a_file_that_cudnn_refuses_is_an_error_and_no_lost_contest(libraries, tmp_path):
    target = h200_file(tmp_path, warpSize=None)
    with pytest.raises(UsageError, match="does not accept the target file"):
        cudnn_compile.compile(GRAPHS / "wgrad_3x3.yaml", target=target, engines=["cudnn"], cache=False)


def test_a_saved_target_is_the_local_gpu(libraries, machine, tmp_path):
    path = tmp_path / "new" / "gpu.json"
    assert machine.device.model in cli("doctor", "--save-target", path).stdout
    again = cli("doctor", "--save-target", path, "--device", 0, "--format", "json")
    assert json.loads(again.stdout) == {"path": str(path), "model": machine.device.model}
    saved = load_target(str(path))
    assert saved == machine.device and cudnn.device_properties(0).keys() <= saved.properties.keys()
    cli("compile", GRAPHS / "examples/bias_relu.yaml", "--target", path, "-o", tmp_path)
    assert cudnn_compile.load(tmp_path / "bias_relu.plan").content.verified


@pytest.mark.parametrize("name", ["graph.json", "h100"])
def test_saving_a_target_replaces_no_other_file(name, machine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(name).write_text('{"nodes": []}')
    assert "is not a target file" in cli("doctor", "--save-target", name, status=2).stderr
    assert Path(name).read_text() == '{"nodes": []}'


def test_saving_a_target_needs_that_gpu(machine, tmp_path):
    refused = cli("doctor", "--save-target", tmp_path / "gpu.json", "--device", 99, status=2)
    assert "there is no GPU 99" in refused.stderr and not list(tmp_path.iterdir())
    assert "--save-target" in cli("doctor", "--device", 0, status=2).stderr
