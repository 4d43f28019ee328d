"""How the benchmark of whole models judges a result."""

import pytest

torch = pytest.importorskip("torch")

from benchmarks.models import ranges, table, varying  # noqa: E402
from benchmarks.models.accuracy import errors, judge, results_in_float, step_of  # noqa: E402
from benchmarks.models.workloads import WORKLOADS, Call, decoder, fp8_mlp  # noqa: E402
from cudnn_compile import reference, spec  # noqa: E402

SMALL = {"layers": 2, "hidden": 32, "heads": 4, "kv_heads": 2, "ffn": 48, "vocabulary": 50}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def verdict(results, eager, exact):
    return judge(errors(results, exact), errors(eager, exact), exact)


def test_eagers_own_result_is_right_and_one_with_three_times_its_error_is_not():
    module, inputs = decoder(SMALL, 2, 16, 1)
    exact = results_in_float(module, inputs, trains=False)
    eager = step_of(module, module, inputs, trains=False)()
    worse = {"output": exact["output"] + 3 * (eager["output"] - exact["output"])}
    assert verdict(eager, eager, exact)["right"]
    assert verdict(worse, eager, exact)["error"] == pytest.approx(3, rel=1e-3)
    assert not verdict(worse, eager, exact)["right"]


@pytest.mark.parametrize("factor", [0, float("nan")])
def test_a_small_wrong_gradient_does_not_hide_among_large_ones(factor):
    parts = {"large": torch.nn.Linear(64, 64), "small": torch.nn.Linear(64, 1)}
    module = Call(lambda m, x: m.large(x).square().sum() + 1e-6 * m.small(x).sum(), **parts).bfloat16()
    inputs = (torch.randn(32, 64).bfloat16(),)
    exact = results_in_float(module, inputs, trains=True)
    eager = step_of(module, module, inputs, trains=True)()
    found = verdict(eager | {"small.weight": eager["small.weight"] * factor}, eager, exact)
    assert (found["right"], found["worst_tensor"]) == (False, "small.weight")


def test_a_layer_with_fp8_weights_has_a_result_in_float():
    module, inputs = fp8_mlp(16, 64, 64)
    (output,) = results_in_float(module, inputs, trains=False).values()
    assert output.dtype == torch.float32 and 0.1 < output.std() < 10


def test_the_table_marks_a_wrong_row_and_compares_with_the_fastest_peer():
    accuracy = {"right": False, "error": 5.0, "worst_error": 5.0, "worst_tensor": "output"}
    row = {"name": next(iter(WORKLOADS)), "ours": {"us": 2.0, "accuracy": accuracy}}
    row |= {"eager": {"us": 9.0}, "default": {"us": 6.0}, "max_autotune": {"us": 5.0}}
    assert table.speedup(row) == 2.5
    assert "**not right**" in table.table([row])


@pytest.mark.parametrize("name", ["decoder", "encoder"])
def test_a_model_that_varies_is_one_graph_from_a_single_token_up(name):
    if name == "encoder":
        pytest.importorskip("transformers")
    small = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    model = varying.prompts(SMALL, 20) if name == "decoder" else varying.padded_batches(6, 20, **small)
    graph, dims = varying.imported(model), varying.random_dims(model, 12)
    assert len(set(dims)) == 12 and len(ranges.spread(dims, 4)) == 4 and ranges.spread(dims, 30) == set(dims)
    for dim in ((1, 1), dims[7], model.most):
        inputs = model.inputs(dim)
        arrays = {name: each.numpy() for name, each in varying.arguments_of(graph, inputs).items()} | graph.weights
        exact = results_in_float(model.module, inputs, trains=False)["output"]
        whole = spec.load(graph.document).at(varying.setting_of(graph, dim))
        for each in (whole, spec.load(varying.static_document(graph, dim))):
            found = reference.evaluate(each, arrays)[next(iter(graph.outputs))]
            assert torch.dist(torch.from_numpy(found), exact) < 0.02 * exact.norm()
