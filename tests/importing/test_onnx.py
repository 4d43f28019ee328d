"""The ONNX translator, on ONNX's own node tests and on a published model."""

import os
import random
import re

import numpy as np
import pytest

pytest.importorskip("onnx")

import onnx

from cudnn_compile import UnsupportedError, import_model
from cudnn_compile.importing.onnx import Model, translate
from tests.importing import onnx_cases, open_cases
from tests.importing.running import run


def test_node_tests_pass_or_are_refused_by_name():
    outcomes = {name: onnx_cases.outcome(case) for name, case in onnx_cases.cases().items()}
    assert {name: result.detail for name, result in outcomes.items() if result.kind == "wrong"} == {}
    assert all(re.search(r"\n  \S+: .+\n    at ", each.detail) for each in outcomes.values() if each.kind == "refused")
    assert sum(result.kind == "passed" for result in outcomes.values()) >= 1000


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_node_tests_with_named_dimensions_are_right_at_other_sizes():
    small = [
        case for name, case in sorted(onnx_cases.cases().items()) if "expanded" not in name and "large" not in name
    ]
    results = {case.name: open_cases.faults(case) for case in random.Random(0).sample(small, 120)}
    assert {name: wrong for name, (wrong, _) in results.items() if wrong} == {}
    assert sum(compared for _, compared in results.values()) > 300


def parsed(text):
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 18, "my" : 1]>' + text)


def test_one_error_lists_every_unsupported_operator_and_its_place():
    model = parsed("""g (float[2, 3, 3] x) => (float[2] y) {
        d = Det(x)  p = Pad <mode = "other"> (d, pads)  c = my.Custom(p)  y = Unique(c) }""")
    model.graph.initializer.append(onnx_cases.numpy_helper.from_array(np.array([1, 1]), "pads"))
    with pytest.raises(UnsupportedError) as raised:
        translate(Model(model), {})
    for operator, result in {"Det": "d", "Pad": "p", "my.Custom": "c", "Unique": "y"}.items():
        assert re.search(f"{operator}: .+\n +at the node that writes {result}", str(raised.value))


def test_a_models_own_function_takes_its_callers_attributes():
    model = parsed("""g (float[n] x) => (float[n] y) { y = my.Leak <slope = 0.5> (x) }
        <domain: "my", opset_import: ["" : 18]>
        Leak <slope> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }""")
    (y,) = run(translate(Model(model), {"n": 2}), {"x": np.array([-4.0, 3.0])})
    assert y.tolist() == [-2, 3]


def test_operators_inside_a_refused_branch_are_listed():
    model = parsed("""g (bool c, float[3, 3] x) => (float y) {
        y = If <then_branch = a () => (float d) { d = Det(x) },
                else_branch = b () => (float e) { e = Abs(x) }> (c) }""")
    with pytest.raises(UnsupportedError, match=r"(?s)Det: .* writes d in If.*If: `cond`"):
        translate(Model(model), {})


def test_arithmetic_on_shapes_follows_the_params(tmp_path):
    model = parsed("""g (float[n, m, 6] x) => (float[n, k] y, int64[3] s) <int64[1] a = {0}, int64[1] b = {1},
        int64[1] two = {2}> {
        s = Shape(x)  rows = Slice(s, a, b)  rest = Slice(s, b, two)  triple = Mul(rest, two)  open = Neg(b)
        target = Concat <axis = 0> (rows, triple, open)  y = Reshape(x, target) }""")
    onnx.save(model, tmp_path / "m.onnx")
    x = np.arange(90.0).reshape(3, 5, 6)
    y, shape = run(import_model(tmp_path / "m.onnx"), {"x": x}, {"n": 3, "m": 5})
    assert (y.tolist(), shape.tolist()) == (x.reshape(3, 10, 3).tolist(), [3, 5, 6])


def test_upsampling_keeps_an_images_dimensions_open(tmp_path):
    model = parsed("""g (float[n, 2, h, w] x, float[2, 2, 3, 3] k) => (float[n, 2, a, b] y)
        <float[4] s = {1, 1, 2, 2}> {
        small = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (x, k)
        up = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"> (small, , s)
        shape = Shape(x)  back = Resize <mode = "linear"> (up, , , shape)
        y = ConvTranspose <strides = [2, 2]> (back, k) }""")
    onnx.save(model, tmp_path / "m.onnx")
    rng = np.random.default_rng(0)
    inputs = {"x": rng.random((3, 2, 7, 10), np.float32), "k": rng.random((2, 2, 3, 3), np.float32)}
    (found,) = run(import_model(tmp_path / "m.onnx"), inputs, {"n": 3, "h": 7, "w": 10})
    np.testing.assert_allclose(found, onnx_cases.ReferenceEvaluator(model).run(None, inputs)[0], rtol=1e-4)


@pytest.mark.skipif(os.environ.get("CUDNN_COMPILE_TEST_DOWNLOADS") != "1", reason="set CUDNN_COMPILE_TEST_DOWNLOADS=1")
def test_minilm_matches_onnxruntime():
    path = pytest.importorskip("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    tokens = np.random.default_rng(0).integers(1000, 30000, (2, 9))
    mask = (np.arange(9) < [[9], [5]]).astype(np.int64)
    inputs = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": tokens % 2}
    imported = import_model(path)
    assert [node["tag"] for node in imported.document["blocks"]["layer"]["nodes"]].count("SDPA") == 1
    (ours,) = run(imported, inputs, {"batch_size": 2, "sequence_length": 9})
    (theirs,) = pytest.importorskip("onnxruntime").InferenceSession(path).run(None, inputs)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
