"""Only the part of a tensor that is read is computed, and it has the values that it would have had."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cudnn_compile import reference, spec
from cudnn_compile.ops.views import Taken
from cudnn_compile.passes.boxes import before_reshape
from cudnn_compile.passes.narrowing import narrow
from cudnn_compile.passes.simplify import simplify
from tests.lowering.graphs import graph, matmul, norm, pointwise
from tests.plans import EPS, build
from tests.projection_graphs import sliced, view
from tests.random_graphs import random_graph, random_inputs
from tests.random_graphs.campaign import run_plan


def layer(start, stop, **masks):
    """Attention and a linear layer on 2 sequences of 12 tokens, whose rows are flattened as PyTorch has them."""
    attention = {"tag": "SDPA", "attn_scale_value": 0.25, "inputs": dict(zip("QKV", "qkv", strict=True)), **masks}
    return graph(
        {**dict.fromkeys("qkv", (2, 2, 12, 16)), "w": [32, 32], "x": [2, 12, 32], "scale": [1, 1, 32], **EPS},
        {**attention, "outputs": {"O": "attended"}},
        view("TRANSPOSE", "attended", "by_token", permutation=[0, 2, 1, 3]),
        view("RESHAPE", "by_token", "rows", dim=[24, 32]),
        matmul("rows", "w", "mixed"),
        view("RESHAPE", "mixed", "tokens", dim=[2, 12, 32]),
        pointwise("ADD", ["tokens", "x"], "residual"),
        norm("residual", "normed"),
        sliced("normed", "y", (2, 12, 32), 1, start, stop),
        io="HALF",
    )


@pytest.mark.parametrize(
    ("whole", "queries", "rows"),
    [
        (layer(11, 12, causal_mask=True), 1, 2),
        (layer(0, 1), 1, 2),
        (layer(8, 9, causal_mask=True, left_bound=5), 4, 2),
        (layer(0, 1, causal_mask=True), 12, 2),
        (layer(0, 2), 12, 24),  # two of every twelve rows are no slice
    ],
)
def test_a_layer_computes_only_the_tokens_that_are_read(whole, queries, rows, pools):
    simple = simplify(whole)
    attention, product = map(simple.dims_at, simple.contractions)
    assert (attention["Q"][2], product["A"][0]) == (queries, rows)
    assert run_plan(build(whole, pools), whole, random_inputs(whole, 0)) == {}


def with_sliced_outputs(seed):
    rng, document = random.Random(seed), random_graph(seed, "rows" if seed % 3 == 0 else "core")
    for tensor in spec.load(document).having("output"):
        starts = [rng.randrange(size) * rng.randint(0, 1) for size in tensor.dim]
        slices = [[start, rng.choice([start + 1, size])] for start, size in zip(starts, tensor.dim, strict=True)]
        steps = [rng.choice([1, 1, 3]) for _ in starts]
        document["nodes"].append(view("SLICE", tensor.name, f"{tensor.name}_part", slices=slices, slice_strides=steps))
        document["tensors"].setdefault(tensor.name, {}).pop("alias", None)
        document["tensors"][f"{tensor.name}_part"] = {"data_type": tensor.dtype.name}
    return spec.load({**document, "outputs": [f"{name}_part" for name in document["outputs"]]})


def test_random_graphs_keep_their_results(monkeypatch):
    changed = 0
    for seed in range(120):
        whole = with_sliced_outputs(seed)
        with monkeypatch.context() as patch:
            patch.setattr("cudnn_compile.passes.simplify._VIEW_PASSES", ())
            wide = simplify(whole)
        narrowed = narrow(wide)
        if narrowed.nodes != wide.nodes and "ROPE" not in {node.op.tag for node in wide.nodes}:
            changed += 1
            inputs = random_inputs(whole, seed)
            expected, results = (reference.evaluate(each, inputs) for each in (wide, narrowed))
            for name, values in results.items():
                np.testing.assert_allclose(values, expected[name], rtol=1e-9, atol=1e-9, err_msg=f"seed {seed}")
    assert changed > 20


@given(st.data())
def test_a_box_before_a_reshape_has_the_same_elements(data):
    shapes = st.sampled_from([(24,), (1, 24), (2, 12), (4, 6, 1), (2, 3, 4), (3, 1, 8), (6, 2, 2)])
    source, result = data.draw(shapes), data.draw(shapes)
    box = tuple(
        range(data.draw(st.integers(0, size - 1)), size, data.draw(st.sampled_from([1, 2, 30]))) for size in result
    )
    boxes = before_reshape(tuple(Taken.of(each.start, each.stop, each.step) for each in box), source, result)
    larger, found = ([range(each.first, each.last + 1, each.step) for each in one] for one in boxes)
    assert all(set(wanted) <= set(held) for wanted, held in zip(box, larger, strict=True))
    numbers = np.arange(24)
    np.testing.assert_array_equal(
        numbers.reshape(source)[np.ix_(*found)].flat, numbers.reshape(result)[np.ix_(*larger)].flat
    )
