"""What attention's features mean, which uses of them are faults, and how cudnn-frontend's JSON has them."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cudnn_compile import GraphError, reference, spec
from cudnn_compile.passes.rules import multiplications
from cudnn_compile.passes.simplify import simplify
from cudnn_compile.tune.settings import Settings
from tests.attention_graphs import (
    BOTH_OFFSETS,
    BOTTOM_RIGHT,
    PAGES,
    STREAM,
    TOP_LEFT,
    attention,
    fp8_attention,
    gradient,
)
from tests.lowering.graphs import graph
from tests.random_graphs import random_graph, random_inputs
from tests.random_graphs.campaign import check
from tests.spec.samples import ROOT

ONE_HEAD = {"batch": 1, "heads": (1, 1), "io": "DOUBLE"}
FOLDER = ROOT / "tests/data/frontend-json"


def weights_of(queries, keys, *ports, given=None, **attributes):
    """With scores of 0 and the identity for V, O is the softmax's result."""
    whole = attention(queries, keys, *ports, size=keys, **ONE_HEAD | attributes)
    zeros = {port: np.zeros(whole.tensors[port].dim) for port in "QK"}
    values = np.broadcast_to(np.eye(keys), whole.tensors["V"].dim)
    return reference.evaluate(whole, {**zeros, "V": values, **(given or {})})["O"]


@settings(max_examples=40)
@given(st.integers(1, 6), st.integers(1, 6), st.integers(1, 7), st.integers(0, 3), st.booleans())
def test_a_window_and_the_floor_count_the_same_keys(queries, keys, left, right, is_bottom_right):
    mask = (BOTTOM_RIGHT if is_bottom_right else TOP_LEFT) | {"left_bound": left, "right_bound": right}
    diagonal = np.arange(queries)[:, None] + (keys - queries) * is_bottom_right
    seen = (diagonal - left < np.arange(keys)) & (np.arange(keys) <= diagonal + right)
    np.testing.assert_array_equal(weights_of(queries, keys, **mask)[0, 0] > 0, seen)
    whole = simplify(attention(queries, keys, size=1, **ONE_HEAD | mask))
    assert multiplications(whole.contraction.op, whole.contraction, whole) == 2 * seen.sum()


def test_alibi_has_the_slopes_of_its_paper():
    weights = weights_of(2, 2, heads=(6, 1), alibi_mask=True, causal_mask=True)[0, :, 1]
    np.testing.assert_allclose(np.log(weights[:, 1] / weights[:, 0]), 2.0 ** -np.array([2, 4, 6, 8, 1, 3]))


def test_a_sink_takes_its_share_of_the_weights():
    weights = weights_of(1, 2, "SINK_TOKEN", given={"SINK_TOKEN": np.log(2)})
    np.testing.assert_allclose(weights.ravel(), [0.25, 0.25], rtol=1e-6)


def test_dropout_keeps_what_an_rng_node_draws():
    stream = {"Seed": -(2**62) - 5, "Offset": 3}
    weights = weights_of(5, 7, *STREAM, given=stream, batch=2, heads=(3, 1), dropout_probability=0.25)
    node = {"tag": "RNG", "distribution": "BERNOULLI", "bernoulli_probability": 0.75, "dim": [2, 3, 5, 7]}
    drawing = graph({port: [1] for port in STREAM}, node | {"inputs": {p: p for p in STREAM}, "outputs": {"Y": "y"}})
    np.testing.assert_allclose(weights, reference.evaluate(drawing, stream)["y"] / 7 / 0.75)


def test_packed_queries_and_pages_give_each_sequence_what_it_gets_alone():
    shape = {"heads": (2, 1), "size": 4, "io": "DOUBLE", **BOTTOM_RIGHT}
    whole = attention(6, 8, "CU_SEQ_LEN_Q", "SEQ_LEN_KV", *PAGES, page=4, **shape)
    pages = np.reshape([3, 0, 1, 99], (2, 1, 2, 1))
    inputs = random_inputs(whole, 0) | dict.fromkeys(PAGES, pages)
    inputs["CU_SEQ_LEN_Q"].flat, inputs["SEQ_LEN_KV"].flat = [1, 6, 8], [7, 3]
    o = reference.evaluate(whole, inputs)["O"]
    for rows, own_pages, keys in ((slice(1, 6), [3, 0], 7), (slice(6, 8), [1], 3)):
        cache = {port: np.concatenate(inputs[port][own_pages], axis=1)[None, :, :keys] for port in "KV"}
        alone = attention(rows.stop - rows.start, keys, batch=1, **shape)
        np.testing.assert_allclose(
            o[:, :, rows], reference.evaluate(alone, {"Q": inputs["Q"][:, :, rows], **cache})["O"]
        )
    assert not o[:, :, [0, 8]].any()


@pytest.mark.parametrize("port", ["Q", "K", "V", "Bias", "SINK_TOKEN"])
def test_the_gradients_are_the_forward_passes_derivatives(port):
    ports = (*BOTH_OFFSETS, *STREAM, "Bias", "SINK_TOKEN")
    features = {"softcap": 2.0, "alibi_mask": True, "left_bound": 4, "dropout_probability": 0.2, **BOTTOM_RIGHT}
    shape = {"size": 3, "io": "DOUBLE", "tensors": {"SINK_TOKEN": {"dim": [4], "data_type": "DOUBLE"}}, **features}
    forward, backward = (
        attention(6, 8, *ports, "Stats", **shape),
        gradient(6, 8, *ports, "dBias", "DSINK_TOKEN", **shape),
    )
    inputs = random_inputs(backward, 1)
    gradients = reference.evaluate(backward, inputs | reference.evaluate(forward, inputs))
    step = 1e-6 * np.random.default_rng(0).normal(size=inputs[port].shape)
    up, down = (reference.evaluate(forward, inputs | {port: inputs[port] + each})["O"] for each in (step, -step))
    expected = np.vdot(up - down, inputs["dO"]) / 2
    assert np.vdot(gradients["DSINK_TOKEN" if port == "SINK_TOKEN" else f"d{port}"], step) == pytest.approx(
        expected, 1e-6
    )


def test_fp8_attention_is_attention_on_the_scaled_tensors():
    whole = fp8_attention(3, 5, "Amax_O", size=4, tensors={"O": {"data_type": "FLOAT"}})
    inputs = random_inputs(whole, 0)
    scaled = {port: inputs[port].astype(np.float64) * inputs[f"Descale_{port}"] for port in "QKV"}
    plain = (
        reference.evaluate(attention(3, 5, size=4, io="DOUBLE"), scaled)["O"] * inputs["Scale_S"] * inputs["Descale_S"]
    )
    results = reference.evaluate(whole, inputs)
    np.testing.assert_allclose(results["O"], plain * inputs["Scale_O"])
    assert results["Amax_O"].item() == pytest.approx(abs(plain).max())


@pytest.mark.parametrize(
    ("make", "ports", "changes", "code", "words"),
    [
        (attention, (), {"left_bound": 0}, "invalid-value", "not 1 or more"),
        (attention, (), {"softcap": 0}, "invalid-value", "`softcap` is 0"),
        (attention, ("SEQ_LEN_KV",), {"left_bound": 3}, "missing-key", "`diagonal_alignment`"),
        (attention, STREAM, {"dropout_probability": 1}, "invalid-value", "below 1"),
        (attention, STREAM, {}, "missing-key", "Seed needs `dropout_probability`"),
        (attention, ("Seed",), {"dropout_probability": 0.1}, "missing-port", "needs Seed and Offset"),
        (attention, ("Dropout_mask",), {"dropout_probability": 0.1}, "conflicting-keys", "both set the dropout"),
        (attention, ("Dropout_scale",), {}, "missing-port", "needs Dropout_mask"),
        (attention, ("SINK_TOKEN",), {"tensors": {"SINK_TOKEN": [2]}}, "shape-mismatch", "one value a head"),
        (attention, PAGES, {"tensors": {"Page_table_K": [3, 1]}}, "shape-mismatch", "each of 2 sequences"),
        (attention, PAGES, {"tensors": {"Page_table_V": [2]}}, "shape-mismatch", "[batch, pages]"),
        (attention, BOTH_OFFSETS, {"tensors": {"CU_SEQ_LEN_KV": [2]}}, "shape-mismatch", "must be [3]"),
        (attention, BOTH_OFFSETS, {"tensors": {"CU_SEQ_LEN_Q": [1]}}, "shape-mismatch", "at least two"),
        (attention, ("CU_SEQ_LEN_Q",), {"tensors": {"K": [1, 2, 8, 64]}}, "shape-mismatch", "counts 2 sequences"),
        (gradient, ("dBias",), {}, "missing-port", "dBias needs the input Bias"),
        (gradient, (), {"tensors": {"Stats": [2, 4, 8]}}, "shape-mismatch", "Stats"),
        (gradient, (), {"tensors": {"dO": [2, 4, 8, 32]}}, "shape-mismatch", "dO"),
        (gradient, ("Page_table_K",), {}, "unknown-port", "Page_table_K"),
        (fp8_attention, (), {"io": "HALF"}, "type-mismatch", "FP8_E4M3 or FP8_E5M2"),
        (fp8_attention, (), {"tensors": {"Scale_S": [2]}}, "shape-mismatch", "one element"),
    ],
)
def test_a_fault_gets_one_error(make, ports, changes, code, words):
    with pytest.raises(GraphError) as caught:
        make(8, 8, *ports, **changes)
    (fault,) = (each for each in caught.value.diagnostics if each.severity == "error")
    assert str(fault.code) == code and words in fault.message


def dump(name):
    return json.loads((FOLDER / f"{name}.json").read_bytes())


def errors_of(document):
    with pytest.raises(GraphError) as caught:
        spec.load(document)
    return [each for each in caught.value.diagnostics if each.severity == "error"]


@pytest.mark.parametrize(
    ("name", "tag", "attributes", "keys"),
    [
        ("releases/sdpa_window_1_8", "SDPA", {"left_bound": 16}, None),
        ("attention/paged_window", "SDPA", {"left_bound": 5, "max_seq_len_kv": 14, **BOTTOM_RIGHT}, (7, 2, 8, 16)),
        ("attention/fp8", "SDPA_FP8_FWD", TOP_LEFT, (3, 2, 8, 16)),
        (
            "attention/dropout_backward_built",
            "SDPA_BWD",
            {"dropout_probability": 0.1, "alibi_mask": True},
            (3, 2, 8, 16),
        ),
        ("attention/ragged_backward_built", "SDPA_BWD", {"max_seq_len_q": 8, "max_seq_len_kv": 12}, (1, 2, 30, 16)),
    ],
)
def test_the_frontends_json_is_read(name, tag, attributes, keys):
    whole = spec.load(dump(name))
    node = whole.contraction
    assert node.op.tag == tag and vars(node.op).items() >= attributes.items()
    assert keys is None or whole.dims_at(node)["K"] == whole.dims_at(node)["V"] == keys


@pytest.mark.parametrize("is_cumulative", [False, True])
def test_ragged_offsets_count_elements_and_may_leave_gaps(is_cumulative):
    document = dump("attention/ragged_backward_built")
    lengths = {"q_lengths": [2, 8, 3], "k_lengths": [4, 12, 1]}
    if is_cumulative:
        inputs = document["nodes"][0]["inputs"]
        inputs["CU_SEQ_LEN_Q"] = inputs.pop("SEQ_LEN_Q")
        next(each for each in document["tensors"] if each["name"] == "q_lengths")["dim"][0] = 4
        lengths["q_lengths"] = [0, 2, 10, 13]
    whole = spec.load(document)
    given = lengths | {"q_offsets": np.multiply([0, 4, 15, 20], 64), "k_offsets": np.multiply([0, 5, 20, 30], 32)}
    inputs = random_inputs(whole, 0) | {name: np.reshape(values, (-1, 1, 1, 1)) for name, values in given.items()}
    rows = np.flatnonzero(reference.evaluate(whole, inputs)["dq"].any(axis=(0, 1, 3)))
    assert rows.tolist() == [0, 1, *range(4, 12), 15, 16, 17]


def test_a_side_that_is_only_partly_ragged_is_refused():
    document = dump("attention/ragged_backward_built")
    stats = next(each for each in document["tensors"] if each["name"] == "stats")
    del stats["ragged_offset_uid"], stats["ragged_offset_name"]
    assert [each.message for each in errors_of(document)] == [
        "tensor `o` is ragged, but Stats of the same node must then be ragged too"
    ]


@pytest.mark.parametrize(
    ("tag", "remedy"),
    [
        ("SDPA_MXFP8_FWD", "SDPA_FP8_FWD"),
        ("SDPA_FP8_BWD", "SDPA_BWD"),
        ("SDPA_MXFP8_BWD", "SDPA_BWD"),
        ("CUSTOM_REDUCTION", "REDUCTION"),
    ],
)
def test_the_frontends_other_tags_are_refused_by_name(tag, remedy):
    document = dump("attention/fp8")
    document["nodes"][0]["tag"] = tag
    (fault,) = errors_of(document)
    assert f"`{tag}` is not supported" in fault.message and remedy in fault.help


def test_the_rounded_reference_rounds_the_weights_times_scale_s_as_cudnn_does():
    whole = fp8_attention(1, 1, size=4, tensors={"O": {"data_type": "FLOAT"}})
    inputs = random_inputs(whole, 0) | {"Scale_S": 1.45}
    exact, rounded = (reference.evaluate(whole, inputs, rounded=flag)["O"] for flag in (False, True))
    np.testing.assert_allclose(rounded, exact * 1.5 / 1.45, rtol=1e-5)


def test_lengths_that_broadcast_are_copied_to_memory_of_their_own(pools):
    document = random_graph(131, "attention")  # its SEQ_LEN_KV has a stride of 0, and the gradient needs a copy of it
    assert [0] in [entry.get("stride") for entry in document["tensors"].values()]
    assert check(document, 131, pools, Settings.of("heuristic", (), ()))[1] == {}
