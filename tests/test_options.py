"""The options of `compile` are honoured and recorded. Plans are built for an H100, where cuDNN lists its engines."""

import pytest

from cudnn_compile import UnsupportedError, UsageError, spec
from cudnn_compile.backends.cudnn import lowering
from cudnn_compile.backends.cudnn.backend import CudnnBackend
from cudnn_compile.pipeline import building
from cudnn_compile.tune.settings import Settings
from tests.lowering.graphs import graph, matmul, pointwise, wgrad
from tests.plans import bias_relu, build, mlp


def gradient(io="HALF", **options):
    tensors = {name: {"dim": [8, 32, size, size], "layout": "channels_last"} for name, size in (("x", 18), ("dy", 16))}
    return graph({**tensors, "y": [32, 32, 3, 3]}, wgrad(2), io=io, **options)


def notes(region, pools):
    offered = {each.engine for each in CudnnBackend().offer(region, pools, lambda family: True).candidates}
    engines, _ = pools.cudnn_engines(lowering.lower(region).description)
    return {note for engine in engines if engine.label in offered for note in engine.notes}


def test_tensor_cores_get_float_only_with_allow_tf32(for_h100):
    assert "TENSOR_CORE" in notes(gradient("FLOAT", allow_tf32=True), for_h100) - notes(gradient("FLOAT"), for_h100)


def test_deterministic_rules_out_the_engines_that_vary(for_h100):
    varying, steady = (notes(gradient(allow_tf32=True, deterministic=flag), for_h100) for flag in (False, True))
    assert "NONDETERMINISTIC" in varying - steady and steady


def test_options_override_the_graphs_and_are_recorded(for_h100):
    document = spec.to_document(bias_relu(allow_tf32=True, deterministic=True))
    region = building.CompileInput(document, allow_tf32=False, max_workspace=4096).resolve()
    content = build(region, for_h100, exclude=["CUDNN"])
    expected = {"allow_tf32": False, "deterministic": True, "max_workspace": 4096, "exclude_engines": ["cudnn"]}
    assert content.settings.items() >= expected.items()
    assert spec.load(content.graph).options == region.options


@pytest.mark.parametrize("limit", [-1, 1.5, True, "1"])
def test_max_workspace_is_a_number_of_bytes(limit):
    with pytest.raises(UsageError, match="number of bytes"):
        building.CompileInput(spec.to_document(bias_relu()), max_workspace=limit)


def test_max_workspace_gives_up_a_split_sum(for_h100):
    free, limited = (
        build(graph({"a": [128, 8192], "b": [8192, 128]}, matmul(), io="HALF", **options), for_h100)
        for options in ({}, {"max_workspace": 0})
    )
    assert free.workspace.size > 0 == limited.workspace.size


def test_too_little_workspace_for_the_tensors_between_steps(for_h100):
    with pytest.raises(UnsupportedError, match=r"needs \d+ bytes of workspace, but max_workspace is 100"):
        build(mlp(max_workspace=100), for_h100, engines=["plain"])


def test_pins_and_exclusions_choose_the_engine(for_h100):
    def chosen(**settings):
        return build(gradient(), for_h100, **settings).steps[0].engine.split()[0]

    first = chosen(engines=["cudnn"])
    second = chosen(engines=["cudnn"], exclude=[first])
    assert first.startswith("cudnn:") and second.startswith("cudnn:") and first != second
    assert chosen(engines=[second]) == second
    assert not chosen(exclude=["cudnn"]).startswith("cudnn")


def test_a_pin_holds_against_a_faster_engine(pools):
    (step,) = build(bias_relu(), pools, "default", engines=["plain"]).steps
    assert step.engine.startswith("plain") and step.time_us and step.trials


def test_excluding_every_engine_says_so(for_h100):
    with pytest.raises(UnsupportedError, match="no permitted engine runs its ADD, RELU_FWD"):
        build(bias_relu(), for_h100, exclude=["cudnn", "generated"])


@pytest.mark.parametrize("settings", [("quick", [], []), ("default", ["cublas"], []), ("default", [], ["cudnn:x"])])
def test_an_unknown_effort_or_engine_lists_the_choices(settings):
    with pytest.raises(UsageError, match=r"thorough|cudnn:INDEX"):
        Settings.of(*settings)


def test_a_graph_too_large_for_the_card_gets_both_sizes(for_h100):
    with pytest.raises(UnsupportedError, match=r"take 128\.0 GiB .* has 79\.\d GiB"):
        build(graph({"x": [2**17, 2**17]}, pointwise("NEG", "x")), for_h100)
