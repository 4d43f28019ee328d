"""The commands, on graphs and plans with ranges."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml

from cudnn_compile import spec
from cudnn_compile.cuda import driver
from cudnn_compile.pipeline import building
from cudnn_compile.plan import plan_file
from cudnn_compile.tune.settings import Settings
from tests.cache.samples import cli

GRAPH = {
    "name": "shares",
    "params": {"T": 9, "H": 8},
    "ranges": {"T": [2, 40]},
    "requires": ["T != 13"],
    "io_data_type": "FLOAT",
    "tensors": {"x": {"dim": ["T", "H"]}, "gain": {"dim": ["T", 1]}},
    "nodes": [
        {"tag": "POINTWISE", "mode": "SQRT", "inputs": {"IN_0": "x"}, "outputs": {"OUT_0": "root"}},
        {"tag": "SOFTMAX", "axis": 1, "inputs": {"X": "root"}, "outputs": {"Y": "shares"}},
        {
            "tag": "POINTWISE",
            "mode": "MUL",
            "inputs": {"IN_0": "shares", "IN_1": "gain"},
            "outputs": {"OUT_0": "parts"},
        },
        {"tag": "REDUCTION", "mode": "ADD", "axes": [0], "inputs": {"X": "parts"}, "outputs": {"Y": "y"}},
    ],
    "outputs": ["y"],
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    (path := tmp_path_factory.mktemp("ranged") / "shares.json").write_text(json.dumps(GRAPH))
    return path


@pytest.fixture(scope="module")
def plan(source, pools):
    content = building.build(spec.load(source), pools, Settings.of("heuristic", (), ["cudnn"]))
    plan_file.write(content, path := source.with_suffix(".plan"))
    return path


def changed(plan, folder, **changes):
    plan_file.write(replace(plan_file.read(plan), **changes), path := folder / "changed.plan")
    return path


def data(tokens):
    random = np.random.default_rng(tokens)
    return {"x": random.uniform(0, 4, (tokens, 8)), "gain": random.normal(size=(tokens, 1))}


def run(source, folder, inputs, *options, status=0):
    np.savez(folder / "in.npz", **inputs)
    result = cli("run", source, "--inputs", folder / "in.npz", "-o", folder / "out.npz", *options, status=status)
    return result.output if status else dict(np.load(folder / "out.npz"))


def test_infer_gives_expressions_or_numbers_and_either_is_a_graph(source):
    varying, fixed = (
        yaml.safe_load(cli("infer", source, *flags).stdout) for flags in ([], ["--fixed", "--set", "T=5"])
    )
    assert varying["tensors"]["parts"]["dim"] == ["T", 8] and spec.load(varying) == spec.load(source)
    assert fixed["tensors"]["parts"]["dim"] == [5, 8] and spec.load(fixed).band is None
    assert "FLOAT [T, 8]" in cli("infer", source, "--format", "dot").stdout


def test_inspect_shows_every_band_or_the_one_that_is_asked_for(plan):
    text = cli("inspect", plan).stdout
    assert "ranges: T = 2 to 40, where T != 13" in text and "input x: FLOAT [T, 8]" in text
    assert "band T = 2 to 16, with times and floors at T=9" in text and "band T = 17 to 40" in text
    one = cli("inspect", plan, "--set", "T=30").stdout
    assert "input x: FLOAT [30, 8]" in one and "band T = 17 to 40" in one and "band T = 2 to" not in one

    found = json.loads(cli("inspect", plan, "--format", "json").stdout)
    assert (found["ranges"], found["requires"], found["tensors"]["x"]["dim"]) == ({"T": [2, 40]}, ["T != 13"], ["T", 8])
    assert [band["ranges"]["T"] for band in found["bands"]] == [[2, 16], [17, 40]]
    assert found["steps"] == found["bands"][0]["steps"] != found["bands"][1]["steps"]


@pytest.mark.parametrize("form", ["html", "mermaid", "dot"])
def test_a_drawing_has_the_steps_of_one_band(plan, form):
    whole, one = (cli("inspect", plan, "--format", form, *flags).stdout for flags in ([], ["--set", "T=30"]))
    assert "[T, 8]" in whole and "[30, 8]" in one and "step 2" in whole and "step 3" not in whole
    if form == "html":
        cells = [
            cell.text for cell in ElementTree.fromstring(whole[whole.index("<body>") : -len("</html>\n")]).iter("td")
        ]
        assert {"T = 2 to 16", "T = 17 to 40"} <= set(cells)


def test_a_profile_sums_the_steps_of_one_band(plan, tmp_path):
    content = plan_file.read(plan)
    steps = tuple(
        replace(step, time_us=1.0 + (number >= content.bands[1].first_step))
        for number, step in enumerate(content.steps)
    )
    tuned = changed(plan, tmp_path, tuned=True, steps=steps)
    for flags, each_us in (([], 1), (["--set", "T=30"], 2)):
        kinds = json.loads(cli("inspect", tuned, "--profile", "--format", "json", *flags).stdout)["by_kind"]
        assert all(kind["time_us"] == each_us * len(kind["steps"]) for kind in kinds)


@pytest.mark.parametrize("command", ["inspect", "verify", "bench"])
@pytest.mark.parametrize(
    ("setting", "message"),
    [("T=41", "range is 2 to 40"), ("T=13", "requires T != 13"), ("H=4", "`H` fixed at 8"), ("U=1", "range for `U`")],
)
def test_a_size_that_the_plan_does_not_serve_is_the_calls_fault(plan, command, setting, message):
    assert message in cli(command, plan, "--set", setting, status=2).stderr


def test_verify_finds_a_fault_in_one_band_and_only_at_its_sizes(plan, tmp_path):
    content = plan_file.read(plan)
    broken = changed(plan, tmp_path, steps=(*content.steps[:-1], replace(content.steps[-1], launches=())))
    assert "right at T=7" in cli("verify", broken, "--set", "T=7").stdout
    assert "it is wrong" in cli("verify", broken, "--set", "T=17", status=1).stdout
    assert "it is wrong" in cli("verify", broken, status=1).stdout


def test_bench_times_each_band_or_one_size_against_its_own_floor(plan):
    (whole,), (one,) = (
        json.loads(cli("bench", plan, "--format", "json", *flags).stdout) for flags in ([], ["--set", "T=3"])
    )
    assert [band["timed_at"] for band in whole["bands"]] == [{"T": 9}, {"T": 26}] and one["params"]["T"] == 3
    assert whole["bands"][0]["time_us"] == whole["time_us"] > 0 and not one["bands"]
    assert one["floor_us"] / whole["floor_us"] == pytest.approx((3 * 9 + 8) / (9 * 9 + 8))
    assert one["steps"][0]["floor_us"] == pytest.approx(whole["steps"][0]["floor_us"] / 3)


@pytest.mark.parametrize("tokens", [2, 23])
def test_run_reads_the_sizes_from_the_data(source, plan, tokens, tmp_path):
    inputs = data(tokens)
    powers = np.exp(np.sqrt(inputs["x"]))
    parts = powers / powers.sum(1, keepdims=True) * inputs["gain"]
    for what, *flags in ([source, "--reference"], [plan, "--reference"], [plan, "--check"]):
        results = run(what, tmp_path, inputs, "--dump", "parts", *flags)
        np.testing.assert_allclose(results["parts"], parts, atol=1e-6)
        np.testing.assert_allclose(results["y"], parts.sum(0, keepdims=True), atol=1e-5)
    np.testing.assert_array_equal(run(plan, tmp_path, inputs)["y"], results["y"])


def test_a_check_loads_each_kernel_once_and_counts_the_steps_of_its_band(plan, tmp_path, monkeypatch):
    loaded, module = [], driver.Module
    monkeypatch.setattr(driver, "Module", lambda context, cubin: loaded.append(cubin) or module(context, cubin))
    said = run(plan, tmp_path, data(23) | {"x": -np.ones((23, 8))}, "--check", status=1)
    assert "(SQRT; step 1, " in said and "step 3" not in said and "184 of 184 elements are NaN" in said
    assert len(loaded) == len(set(loaded)) > 0


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (data(41), "T is 41, but its range is 2 to 40: `x` has shape [41, 8]"),
        (data(13), "requires T != 13"),
        (data(5) | {"gain": np.ones((6, 1))}, "[T, 1], which is [5, 1] where the inputs give T=5"),
        (data(5) | {"x": np.ones(8)}, "`x` has shape [8]"),
        ({"gain": np.ones((6, 1))}, "there is no data for 'x'"),
    ],
)
def test_data_of_wrong_sizes_is_refused(source, inputs, message, tmp_path):
    assert message in run(source, tmp_path, inputs, "--reference", status=2)
    assert not (tmp_path / "out.npz").exists()


def test_validate_explains_each_step_once_and_checks_the_largest_sizes(source, tmp_path, libraries):
    notes = json.loads(cli("validate", source, "--target", "h100", "--format", "json").stdout)
    messages = [note["message"] for note in notes]
    assert any("`reduction_1`" in each for each in messages) and len(messages) == len(set(messages))
    (huge := tmp_path / "huge.json").write_text(json.dumps(GRAPH | {"ranges": {"T": [2, 2**24]}}))
    assert "unsupported-graph" in cli("validate", huge, "--set", "H=4096", "--target", "h100", status=1).stdout


def test_the_export_for_the_frontend_asks_for_one_size(plan, tmp_path):
    refusal = cli("export", plan, "-o", tmp_path / "blob", status=1).stderr
    assert "it has ranges" in refusal and "infer GRAPH --fixed" in refusal


def test_run_reports_a_value_that_is_invalid_only_at_the_size_of_its_data(tmp_path):
    tensors = GRAPH["tensors"] | {"gain": {"value": "1 / (T - 22)"}}
    (path := tmp_path / "pole.json").write_text(json.dumps(GRAPH | {"tensors": tensors}))
    assert "`1 / (T - 22)` divides by zero" in run(path, tmp_path, data(22), "--reference", status=1)
