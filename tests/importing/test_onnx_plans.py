"""Seeded samples of ONNX's node tests, as plans. `tests/gpu` runs a larger one."""

import random
from contextlib import suppress

import numpy as np
import pytest

pytest.importorskip("onnx")
pytest.importorskip("cuda.bindings")

from cudnn_compile import spec
from cudnn_compile.diagnostics import Error, UnsupportedError
from tests.importing.onnx_cases import UNREACHABLE, cases, difference, imported_case
from tests.plans import on_machine


def sample(count, seed):
    """So many cases that are not refused and read an input, each of another operator."""
    by_operator = {}
    for case in random.Random(seed).sample(sorted(cases().values(), key=lambda case: case.name), len(cases())):
        operator = (case.model.graph.node[-1].op_type, len(case.model.graph.node) > 1)
        if len(by_operator) < count and operator not in by_operator and not UNREACHABLE.match(case.name):
            with suppress(UnsupportedError):
                imported = imported_case(case)[0]
                if imported.inputs.keys() & imported.document["tensors"].keys():
                    by_operator[operator] = case
    return list(by_operator.values())


def difference_as_a_plan(case, pools):
    """A plan's arithmetic is FLOAT, which cannot meet ONNX's absolute tolerance of 1e-7 where terms cancel."""
    imported, inputs, expected = imported_case(case)
    graph = spec.load(imported.document)
    given = {name: np.asarray(array) for name, array in {**imported.weights, **inputs}.items() if name in graph.tensors}
    results = on_machine(graph, {name: array.reshape(array.shape or 1) for name, array in given.items()}, pools)
    for name, theirs in zip(imported.outputs, expected, strict=True):
        slack = 4 * graph.tensors[name].dtype.roundoff if graph.tensors[name].dtype.is_16bit else 0
        if found := difference(
            graph.tensors[name], results[name], theirs, case.rtol + slack, case.atol + max(slack, 1e-5)
        ):
            return found
    return ""


def assert_sample_passes(count, seed, pools):
    found = {}
    for case in sample(count, seed):
        try:
            found[case.name] = difference_as_a_plan(case, pools)
        except Error as error:
            found[case.name] = repr(error)
    assert len(found) == count
    assert {name: detail for name, detail in found.items() if detail} == {}


def test_a_few_node_tests_pass_as_plans(pools):
    assert_sample_passes(6, 1, pools)
