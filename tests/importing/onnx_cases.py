"""ONNX's own node tests, through the reference. `python -m tests.importing.onnx_cases` counts them."""

import functools
import re
import sys
import warnings
from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

from cudnn_compile import reference, spec
from cudnn_compile.diagnostics import UnsupportedError
from cudnn_compile.dtypes import DType
from cudnn_compile.importing.onnx import Model, named_sizes, translate

# The inputs that set a shape or choose an algorithm. A test gives them as data, where a model has constants.
SHAPE_LIKE = {
    "AffineGrid": [1],
    "BlackmanWindow": [0],
    "CenterCropPad": [1],
    "ConstantOfShape": [0],
    "CumProd": [1],
    "CumSum": [1],
    "DFT": [1, 2],
    "Dropout": [1, 2],
    "Expand": [1],
    "HammingWindow": [0],
    "HannWindow": [0],
    "NonZero": [0],
    "OneHot": [1],
    "Pad": [1, 3],
    "Range": [0, 1, 2],
    "Reshape": [1],
    "Resize": [1, 2, 3],
    "STFT": [1, 3],
    "Slice": [1, 2, 3, 4],
    "Split": [1],
    "Squeeze": [1],
    "Tile": [1],
    "TopK": [1],
    "Trilu": [1],
    "Unsqueeze": [1],
    "Upsample": [1],
    **{
        f"Reduce{kind}": [1]
        for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
    },
}

# These expect log1p's precision of a model that spells out log(1 + 8e-18). ONNX's own evaluator is their judge.
UNREACHABLE = re.compile("test_logsoftmax_small_log_probability_float64.*_expanded(_ver18)?$")
# These expect a FLOAT FFT's own rounding error, 2e-7, where the transform is exactly 0.
ROUNDED = re.compile("test_dft_inverse(_opset19)?$")


@dataclass(frozen=True)
class Outcome:
    kind: str  # passed, refused, wrong, or as ONNX's evaluator
    detail: str = ""


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the cases overflow on purpose
        return {case.name: case for case in load_model_tests(kind="node")}


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def prepared(case):
    """The case's model with its shape-like inputs as initializers, the other inputs by name, and what is expected."""
    given, expected = case.data_sets[0]
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    inputs = {declared.name: as_array(value) for declared, value in zip(model.graph.input, given, strict=False)}
    unexpanded = cases().get(re.sub("_expanded.*", "", case.name), case)
    for node in unexpanded.model.graph.node:
        for position in SHAPE_LIKE.get(node.op_type, []):
            if position < len(node.input) and (name := node.input[position]) in inputs:
                model.graph.initializer.append(numpy_helper.from_array(np.asarray(inputs.pop(name)), name))
    return model, inputs, [as_array(value) for value in expected]


def evaluated(imported, inputs):
    """The graph, and its outputs in order."""
    graph = spec.load(imported.document)
    outputs = reference.evaluate(graph, {**imported.weights, **inputs})
    return graph, [(graph.tensors[name], outputs[name]) for name in imported.document["outputs"]]


def difference(tensor, ours, expected, rtol, atol):
    """Says how an output differs from the expected one, if it does, by the tolerances of ONNX's own runner."""
    expected, ours = np.asarray(expected), reference.to_storage(ours, tensor.dtype)
    if (ours.dtype, ours.shape) != (expected.dtype, expected.shape or (1,)):
        return f"{tensor.name} is {tensor.dtype} {ours.shape}, not {expected.dtype} {expected.shape}"
    if tensor.dtype.is_float:
        rtol = max(rtol, 2**-6) if tensor.dtype is DType.BFLOAT16 else rtol
        wrong = ~np.isclose(ours.astype(np.float64), expected.astype(np.float64), rtol, atol, equal_nan=True)
    else:
        wrong = ours != expected
    return f"{tensor.name} has {ours[wrong][:4]}, not {expected.reshape(ours.shape)[wrong][:4]}" if wrong.any() else ""


def imported_case(case):
    """The case's translation, its inputs, and what is expected."""
    model, inputs, expected = prepared(case)
    return translate(Model(model), dict.fromkeys(named_sizes(Model(model)), 1)), inputs, expected


def outcome(case):
    try:
        imported, inputs, expected = imported_case(case)
    except UnsupportedError as error:
        return Outcome("refused", str(error))
    if is_unreachable := UNREACHABLE.match(case.name):
        expected = ReferenceEvaluator(prepared(case)[0]).run(None, inputs)
    _, outputs = evaluated(imported, inputs)
    if ROUNDED.match(case.name):
        expected = [each.round(5) for each in expected]
    for (tensor, ours), theirs in zip(outputs, expected, strict=True):
        if found := difference(tensor, ours, theirs, case.rtol, case.atol):
            return Outcome("wrong", found)
    return Outcome("as ONNX's evaluator" if is_unreachable else "passed")


if __name__ == "__main__":
    counts = Counter()
    for name, case in cases().items():
        if re.search(sys.argv[1] if sys.argv[1:] else "", name):
            result = outcome(case)
            counts[result.kind] += 1
            if result.kind != "passed":
                print(result.kind, name, " ".join(result.detail.split()))
    print(dict(counts))
