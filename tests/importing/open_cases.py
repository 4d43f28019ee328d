"""ONNX's node tests with their sizes made named dimensions: `python -m tests.importing.open_cases` tries them all."""

import re
import sys
import warnings
from collections import Counter
from functools import partial

import numpy as np

from cudnn_compile import GraphError, UnsupportedError, spec
from cudnn_compile.importing.onnx import Model, translate
from cudnn_compile.importing.onnx.loading import inputs_of
from cudnn_compile.importing.parameters import with_params
from tests.importing.onnx_cases import cases, prepared
from tests.importing.running import run


def opened(case):
    """The model, with a name for each size of its inputs; those sizes; and the inputs."""
    (model, inputs, _), sizes = prepared(case), {}
    for declared in inputs_of(model.graph):
        for size in declared.type.tensor_type.shape.dim:
            if size.dim_value > 0:
                sizes[f"d{size.dim_value}"] = size.dim_value
            size.dim_param = f"d{size.dim_value}"
    return Model(model), {"d0": 0} | sizes, inputs


def faults(case):
    """The settings at which the general graph differs from one imported there, and how many were compared."""
    model, sizes, inputs = opened(case)
    try:
        general = with_params(partial(translate, model), sizes)
    except UnsupportedError:
        return [], 0
    params, found, compared = general.document.get("params", {}), [], 0
    for setting in (params | {name: other} for name, size in params.items() for other in {1, size + 1, 3 * size}):
        try:
            spec.load(general.document, setting)
            particular = translate(model, sizes | setting)
        except (GraphError, UnsupportedError):
            continue
        given = {name: np.resize(inputs[name], dim) for name, dim in particular.inputs.items()}
        compared += 1
        for ours, theirs in zip(run(general, given, setting), run(particular, given), strict=True):
            ours, theirs = (np.atleast_1d(each).astype(np.float64) for each in (ours, theirs))
            if ours.shape != theirs.shape or not np.allclose(ours, theirs, 2e-3, 1e-3, equal_nan=True):
                found.append(setting)
    return found, compared


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    counts = Counter()
    for name, case in cases().items():
        if re.search(sys.argv[1] if sys.argv[1:] else "", name):
            wrong, compared = faults(case)
            counts.update(compared=compared, wrong=len(wrong))
            if wrong:
                print(name, wrong[0], flush=True)
    print(dict(counts))
