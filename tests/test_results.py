"""Compiled plans give the reference's results."""

import numpy as np
import pytest

from cudnn_compile import UnsupportedError, reference, spec
from cudnn_compile.ops.modes import FLOAT_MODES
from cudnn_compile.tune.settings import Settings
from cudnn_compile.workers.threads import in_parallel
from tests import emulator
from tests.lowering.graphs import graph, matmul, norm, pointwise
from tests.plans import EPS, build, on_machine
from tests.random_graphs import random_graph, random_inputs
from tests.random_graphs.campaign import check, run_plan


def run(region, inputs, pools, **settings):
    return {name: np.float64(values) for name, values in on_machine(region, inputs, pools, **settings).items()}


def test_a_short_campaign(pools):
    faults = in_parallel(lambda seed: check(random_graph(seed), seed, pools, Settings())[1], range(200, 205))
    assert faults == [{}] * 5


@pytest.mark.parametrize("engine", ["map", "plain"])
@pytest.mark.parametrize("io", ["FLOAT", "BFLOAT16"])
def test_nan_and_infinity_pass_through_every_mode(io, engine, pools):
    nodes = [
        pointwise(name, "abc"[: mode.arity], name, **({"axis": 0} if name == "GEN_INDEX" else {}))
        for name, mode in FLOAT_MODES.items()
    ]
    values = [np.nan, np.inf, -np.inf, 0.0, 1.0, -1.0, 0.5, -2.0]
    inputs = dict(zip("abc", np.reshape(np.meshgrid(values, values, values), (3, -1)), strict=True))
    region = graph(dict.fromkeys(inputs, (len(values) ** 3,)), *nodes, outputs=FLOAT_MODES, io=io)
    results = run(region, inputs, pools, engines=[engine])
    wrong = {}
    for mode, expected in reference.evaluate(region, inputs, rounded=True).items():
        if (differs := ~np.isclose(results[mode], np.float64(expected), 1e-2, 1e-6, equal_nan=True)).any():
            at = differs.argmax()
            wrong[mode] = f"{[inputs[name][at] for name in 'abc']} gave {results[mode][at]}, not {expected[at]}"
    assert wrong == {}


@pytest.mark.parametrize("reader", ["epilogue", "product"])
def test_a_twin_product_does_not_read_a_view_of_its_sibling(reader, pools):
    turn = {"tag": "TRANSPOSE", "permutation": [1, 0], "inputs": {"X": "p"}, "outputs": {"Y": "turned"}}
    nodes = [matmul("a", "b", "p"), turn, matmul("a", "turned" if reader == "product" else "c", "q")]
    nodes += [pointwise("MUL", "pq", "r"), pointwise("ADD", ["r", "turned" if reader == "epilogue" else "c"])]
    weights = {name: {"dim": [32, 32], "layout": "column_major"} for name in "bc"}
    region = graph({"a": [32, 32], **weights}, *nodes, io="HALF")
    assert run_plan(build(region, pools), region, random_inputs(region, 0)) == {}


@pytest.mark.parametrize("engine", ["gemm", "plain"])
def test_a_float_product_adds_to_its_residual_in_place(engine, pools):
    tensors = {"a": [20, 7], "b": [7, 36], "r": [20, 36], "y": {"alias": "r"}}
    region = graph(tensors, matmul(result="p"), pointwise("ADD", "pr"), max_workspace=0)
    assert run_plan(build(region, pools, engines=[engine]), region, random_inputs(region, 0)) == {}


TIGHT = {
    "a prologue after the largest intermediate": (
        {"a": [32, 8], "b": [8, 32], "c": [32, 4], "d": [4, 4], "e": [4, 4]},
        [matmul(result="p"), matmul("p", "c", "z"), pointwise("NEG", "d", "n"), matmul("n", "e")],
        4096,
    ),
    "slices beside a staged output": (
        {"a": [4, 1024], "b": [1024, 4], "c": [16, 16], "z": {"alias": "c"}},
        [matmul("c", "c", "z"), matmul()],
        1024,
    ),
}


@pytest.mark.parametrize("case", TIGHT)
def test_just_enough_workspace(case, pools):
    tensors, nodes, limit = TIGHT[case]
    region = graph(tensors, *nodes, outputs="yz", max_workspace=limit)
    content = build(region, pools)
    assert content.workspace.size == limit
    assert run_plan(content, region, random_inputs(region, 0)) == {}
    with pytest.raises(UnsupportedError, match=f"needs {limit} bytes of workspace, but max_workspace is {limit - 1}"):
        build(graph(tensors, *nodes, outputs="yz", max_workspace=limit - 1), pools)


DIM = [6, 52]
PROBABILITIES = {"never": 0, "rare": 1e-6, "even": 0.5, "always": 1}
KEY = {"seed": np.array([-(2**62) - 5]), "offset": np.array([2**40 + 1])}


def mask(name, result):
    ports = {"inputs": {"Seed": "seed", "Offset": "offset"}, "outputs": {"Y": result}}
    return {
        "tag": "RNG",
        "distribution": "BERNOULLI",
        "bernoulli_probability": PROBABILITIES[name],
        "dim": DIM,
        **ports,
    }


@pytest.mark.parametrize("place", ["row_major", "column_major", "padded", "after a product", "before a norm"])
def test_a_mask_is_the_same_alone_and_fused_in_any_layout(place, pools):
    """Each fusion has positive data, so that an element is 0 only where it is dropped."""
    key = {name: [1] for name in KEY}
    alone = graph(key, *(mask(name, name) for name in PROBABILITIES), outputs=PROBABILITIES, io="HALF")
    expected = reference.evaluate(alone, KEY)
    assert not expected["never"].any() and expected["always"].all() and 0.4 < expected["even"].mean() < 0.6
    names, tensors, nodes = list(PROBABILITIES), {}, []
    if place == "after a product":
        tensors, nodes = {"a": [DIM[0], 8], "b": [8, DIM[1]]}, [matmul(result="x")]
        nodes += [node for n in names for node in (mask(n, f"{n}!"), pointwise("MUL", ["x", f"{n}!"], n))]
    elif place == "before a norm":
        names, tensors = ["even"], {"x": DIM, "scale": [1, DIM[1]], **EPS}
        nodes = [mask("even", "m"), pointwise("MUL", "xm", "t"), norm("t", "even")]
    else:
        tensors = dict.fromkeys(names, {"stride": [55, 1]} if place == "padded" else {"layout": place})
        nodes = [mask(name, name) for name in names]
    region = graph({**key, **tensors}, *nodes, outputs=names, io="HALF")
    inputs = {tensor.name: KEY.get(tensor.name, np.ones(tensor.dim)) for tensor in region.having("input")}
    for name, result in run(region, inputs, pools).items():
        np.testing.assert_array_equal(result != 0, expected[name] != 0, name)


@pytest.mark.parametrize(("seed", "engines"), [(730326, []), (732027, ["cudnn"])])
def test_random_graphs_that_once_failed(seed, engines, pools):
    effort = "heuristic" if emulator.is_plugged_in() else "default"  # emulated times mean nothing, and take minutes
    assert check(random_graph(seed), seed, pools, Settings.of(effort, engines, ()))[1] == {}


def test_a_double_norm_of_constant_rows_is_exact_whatever_the_order_of_its_sums(pools):
    seed = 2000308
    whole = spec.load(random_graph(seed, "norms"))
    inputs = random_inputs(whole, seed)
    assert not run(whole, inputs, pools)["t3"].any()
    assert not reference.evaluate(whole, inputs)["t3"].any()


@pytest.mark.usefixtures("gpu")
def test_the_gradient_of_packed_attention_is_right_when_its_first_sequence_starts_late(pools):
    seed = 2001841
    content, faults = check(random_graph(seed, "attention"), seed, pools, Settings.of("default", ["cudnn"], ()))
    assert faults == {}
    assert any(step.engine.startswith("mend") for step in content.steps)


@pytest.mark.usefixtures("gpu")
def test_cudnns_truncated_sums_do_not_reach_a_float_output(pools):
    seed = 1401483  # a data gradient over 1,600 terms, which is too large for the emulator
    assert check(random_graph(seed), seed, pools, Settings.of("default", ["cudnn"], ()))[1] == {}
