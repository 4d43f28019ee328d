"""SCAN."""

from collections.abc import Mapping

import numpy as np

from cudnn_compile.ir import Shape
from cudnn_compile.ops.scan import Scan
from cudnn_compile.reference.conversion import Array
from cudnn_compile.reference.evaluation import Ports, apply, summed_terms

_FUNCTIONS: Mapping[str, np.ufunc] = {"ADD": np.add, "MUL": np.multiply, "MIN": np.minimum, "MAX": np.maximum}


@apply.register
def _scan(op: Scan, ports: Ports) -> dict[str, Array]:
    return {"Y": _FUNCTIONS[op.mode].accumulate(ports["X"], op.axis)}


@summed_terms.register
def _terms(op: Scan, dims: Mapping[str, Shape]) -> int:
    return dims["X"][op.axis]
