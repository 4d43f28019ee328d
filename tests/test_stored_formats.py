"""What earlier releases wrote must open, whatever cuDNN is installed. tests/data/format-* are never written again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import cudnn_compile
from cudnn_compile import spec
from cudnn_compile.cuda import cudnn
from cudnn_compile.plan import plan_file
from cudnn_compile.plan.steps import CudnnLaunch, KernelLaunch
from tests.cache.samples import cli, files_in, listed

STORED = Path(__file__).parent / "data/format-1"
KINDS = ("generated", "cudnn")  # of the one step in the plan of that name


@pytest.fixture
def cache(tmp_path):
    return shutil.copytree(STORED / "cache", tmp_path / "cache")


def test_a_generated_step_opens_whole():
    plan = plan_file.read(STORED / "generated.plan")
    (launch,) = plan.executable.launches
    assert isinstance(launch, KernelLaunch) and launch.cubin.startswith(b"\x7fELF") and launch.scalars == ("gain",)
    assert [(base, offset) for _, base, offset in plan.workspace.windows] == [("x", 32)]
    assert {t.name: (t.role, t.dim, t.dtype.name, t.uid) for t in plan.tensors} == {
        "x": ("input", (4, 32), "HALF", 7),
        "gain": ("scalar", (1,), "FLOAT", None),
        "y": ("output", (4, 16), "HALF", None),
    }


def test_a_cudnn_step_opens_whole_and_is_exported(tmp_path):
    (launch,) = plan_file.read(STORED / "cudnn.plan").executable.launches
    assert isinstance(launch, CudnnLaunch) and "engine" in json.loads(launch.plan)
    assert sorted(launch.operands) == ["dw", "dy", "x"] and launch.writes == ("dw",)
    assert "9.19.0" in cli("export", STORED / "cudnn.plan", "--format", "frontend", "-o", tmp_path / "blob").stdout


@pytest.mark.parametrize("kind", KINDS)
def test_a_plan_is_inspected(kind):
    path = STORED / f"{kind}.plan"
    found = json.loads(cli("inspect", path, "--format", "json").stdout)
    assert (found["name"], found["format_version"], found["cudnn_version"]) == (kind, 1, "9.19.0")
    assert [step["kind"] for step in found["steps"]] == [kind]
    for form in ("text", "html"):
        assert found["steps"][0]["nodes"][-1] in cli("inspect", path, "--format", form).stdout


def test_the_graph_inside_keeps_its_meaning(tmp_path):
    x = np.arange(128.0).reshape(4, 32)
    np.savez(tmp_path / "in.npz", x=x, gain=2.0)
    cli("run", STORED / "generated.plan", "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz", "--reference")
    assert np.array_equal(np.load(tmp_path / "out.npz")["y"], 2 * x[:, 16:] + 0.5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_plan_is_rebuilt_with_its_options(kind, libraries):
    old = plan_file.read(STORED / f"{kind}.plan")
    new = cudnn_compile.compile(STORED / f"{kind}.plan", target="h200").content
    assert "H200" in new.device and new.cudnn_version == cudnn.version()
    assert new.tensors == old.tensors and old.settings.items() <= new.settings.items()
    assert new.graph == spec.to_document(spec.load(STORED / f"{kind}.yaml"))


def test_a_cache_is_whole_and_keeps_its_keys(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(cudnn, "version", lambda: "9.19.0")
    assert "2 whole, 0 damaged" in cli("cache", "verify", "--cache-dir", cache).stdout
    assert "2 copied" in cli("cache", "merge", cache, "--cache-dir", tmp_path / "merged").stdout
    cli("cache", "prune", "--cache-dir", cache)
    assert [row["params"] for row in listed(cache)] == [{"T": 4}, {"T": 8}]
    plan = cudnn_compile.PlanCache(cache).get(STORED / "generated.yaml", target="h100", T=5, round_up="T")
    assert plan.tensors["y"].dim == (8, 16)


def test_a_cache_is_built_on(cache, libraries):
    before = files_in(cache)
    command = ("cache", "build", STORED / "generated.yaml", "--target", "h200", "--cache-dir", cache)
    assert "2 built" in cli(*command).stdout
    assert len(listed(cache)) == 4 and before.items() <= files_in(cache).items()


def test_format_2_opens_whole_and_joins_a_cache_of_format_1(cache, libraries, monkeypatch):
    stored = STORED.with_name("format-2")
    plan = plan_file.read(stored / "thin.plan")
    assert (plan.format_version, [launch.carveout for launch in plan.executable.launches]) == (2, [33])
    assert cudnn_compile.compile(stored / "thin.plan", target="h200").content.tensors == plan.tensors
    monkeypatch.setattr(cudnn, "version", lambda: "9.19.0")
    assert "1 copied" in cli("cache", "merge", stored / "cache", "--cache-dir", cache).stdout
    assert "3 whole, 0 damaged" in cli("cache", "verify", "--cache-dir", cache).stdout
    assert cudnn_compile.PlanCache(cache).get(stored / "thin.yaml", target="h100").tensors["y"].dim == (1, 32)


def test_format_3_opens_whole_and_joins_a_cache_of_format_1(cache):
    stored = STORED.with_name("format-3")
    generated, with_cudnn = (plan_file.read(stored / f"{name}.plan") for name in ("fp8", "cudnn"))
    assert (generated.format_version, with_cudnn.format_version) == (3, 3)
    assert [launch.kind for plan in (generated, with_cudnn) for launch in plan.executable.launches] == [
        "kernel",
        "cudnn",
    ]
    assert {name: tiling.element_bytes for name, tiling in generated.executable.launches[0].maps} == {"w": 1, "x": 2}
    assert "1 copied" in cli("cache", "merge", stored / "cache", "--cache-dir", cache).stdout
    assert "3 whole, 0 damaged" in cli("cache", "verify", "--cache-dir", cache).stdout
    assert cudnn_compile.PlanCache(cache).get(stored / "fp8.yaml", target="h100").tensors["y"].dim == (8, 64)


def test_a_plan_with_ranges_keeps_its_bands_and_the_sizes_in_its_launches():
    path = STORED.with_name("format-3") / "ranges/tail.plan"
    plan = plan_file.read(path)
    assert [str(each.band) for each in plan.bands] == ["B * T = 17 to 128", "B * T = 129 to 800"]
    assert {"B": 4, "T": 128} in plan.ranges and {"B": 4, "T": 129} not in plan.ranges
    fixed = plan.at({"B": 3, "T": 101})
    product, _ = fixed.executable.launches
    assert (product.grid, product.sizes, dict(product.maps)["x"].dim) == (48, (3, 101), (256, 303, 1, 1))
    assert fixed.workspace.windows == (("last", "x", 100 * 512),)
    assert spec.load(plan.graph) == spec.load(path.with_suffix(".yaml"))
    assert "input x: BFLOAT16 [B, T, 256]" in cli("inspect", path).stdout


def test_a_cache_with_ranges_keeps_its_key(cache, monkeypatch):
    stored = STORED.with_name("format-3") / "ranges"
    monkeypatch.setattr(cudnn, "version", lambda: "9.29.0")
    assert "1 copied" in cli("cache", "merge", stored / "cache", "--cache-dir", cache).stdout
    cli("cache", "prune", "--cache-dir", cache)
    assert "3 whole, 0 damaged" in cli("cache", "verify", "--cache-dir", cache).stdout
    plan = cudnn_compile.PlanCache(cache).get(stored / "tail.yaml", target="h100", exclude_engines="cudnn", T=33)
    assert plan.params == {"B": 2, "T": 64} and plan.tensors_at(B=1, T=33)["y"].dim == (1, 33, 256)
