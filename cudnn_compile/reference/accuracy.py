"""Whether a result is right.

An output's error against float64, as a norm, may be twice that of the rounded evaluation, and no element may be far
off. Two right evaluations differ by chance: in the last bits of their functions, in the order of their sums, and in
how few elements there are to average over. A slack, derived from the graph, covers that and no more.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import hypot, sqrt

import numpy as np
from numpy.typing import ArrayLike

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Node
from cudnn_compile.ops.attention_fp8 import SdpaFp8
from cudnn_compile.ops.precision import precision_of
from cudnn_compile.ops.sensitivity import ROUNDING_FLIPS, TF32_ROUNDOFF, may_flip
from cudnn_compile.reference.conversion import Array, to_storage
from cudnn_compile.reference.evaluation import summed_terms

_FUNCTION_ROUNDOFFS = 3  # a GPU's functions are within a few units in the last place
_FP8_FLIPS = 0.1  # a share of FP8's roundoff: about one value in 200 may round the other way
_FAR = 4  # an element is far off at this many times the error that rounding explains


@dataclass(frozen=True)
class _Slack:
    """Relative errors that a tensor inherits from the nodes before it."""

    arithmetic: float = 0.0  # the error of arithmetic in the compute types
    chance: float = 0.0  # rounding errors that a small tensor does not average out, and values rounded the other way
    roundoff: float = 0.0  # the unit roundoff of the coarsest type


def wrong_outputs(
    graph: Graph, results: Mapping[str, ArrayLike], exact: Mapping[str, ArrayLike], rounded: Mapping[str, ArrayLike]
) -> dict[str, str]:
    """What is wrong with each output that is not right; empty if all are.

    `exact` and `rounded` are `evaluate`'s two results, or another evaluation of the same meaning.
    """
    slacks, faults = _slacks(graph), {}
    for tensor in graph.having("output"):
        result, truth, reference = (np.asarray(values[tensor.name]) for values in (results, exact, rounded))
        if result.shape != truth.shape:
            fault: str | None = f"its shape is {list(result.shape)}, not {list(truth.shape)}"
        elif tensor.dtype.is_float:
            with np.errstate(all="ignore"):
                wide = (np.asarray(values, np.float64) for values in (result, truth, reference))
                fault = _float_fault(tensor.dtype, slacks[tensor.name], *wide)
        else:
            fault = _integer_fault(result, truth, reference)
        if fault:
            faults[tensor.name] = fault
    return faults


def _fp8_weights_roundoff(node: Node, graph: Graph) -> float:
    """FP8 attention may round its weights to FP8, which a result of few elements does not average out."""
    return graph.tensors[node.inputs["Q"]].dtype.roundoff if isinstance(node.op, SdpaFp8) else 0.0


def _slacks(graph: Graph) -> dict[str, _Slack]:
    slacks, always_rounded = dict.fromkeys(graph.tensors, _Slack()), precision_of(graph).rounded
    for node in graph.nodes:
        before = [_Slack(), *(slacks[name] for name in node.inputs.values())]
        roundoffs = _FUNCTION_ROUNDOFFS + sqrt(summed_terms(node.op, graph.dims_at(node))) / 2
        arithmetic = min(node.compute.roundoff, DType.FLOAT.roundoff) * roundoffs
        if graph.allows_tf32(node) and node.op.pattern == "contraction":
            arithmetic += TF32_ROUNDOFF
        weights = _fp8_weights_roundoff(node, graph)
        for name in node.outputs.values():
            dtype, size = graph.tensors[name].dtype, graph.tensors[name].size
            if name in always_rounded and may_flip(node, graph):
                flips = ROUNDING_FLIPS
            else:
                flips = _FP8_FLIPS if dtype.is_fp8 else 0.0
            chance = dtype.roundoff * (2 / sqrt(size) + flips)
            slacks[name] = _Slack(
                hypot(arithmetic, max(slack.arithmetic for slack in before)),
                hypot(chance, max(slack.chance for slack in before)),
                max(dtype.roundoff, weights, *(slack.roundoff for slack in before)),
            )
    return slacks


def _integer_fault(result: Array, exact: Array, rounded: Array) -> str | None:
    """An integer may differ from both evaluations only as often, and as far, as they differ from each other."""
    stray = (result != exact) & (result != rounded)
    if not stray.any():
        return None
    truth = exact.astype(np.float64)
    if stray.sum() <= (exact != rounded).sum() and abs(result - truth).max() <= abs(rounded - truth).max():
        return None
    return _describe(stray, "wrong", result, exact)


def _float_fault(dtype: DType, slack: _Slack, result: Array, exact: Array, rounded: Array) -> str | None:
    if not all(np.isfinite(values).all() for values in (result, exact, rounded)):
        unmatched = ~(_same_kind(result, exact) | _same_kind(result, rounded))
        if unmatched.any():
            return _describe(unmatched, "NaN or infinite on one side only", result, exact)
        # A finite element is measured against whichever evaluation is finite there.
        exact = np.where(np.isfinite(exact), exact, rounded)
        rounded = np.where(np.isfinite(rounded), rounded, np.nan_to_num(to_storage(exact, dtype)).astype(np.float64))
        result, exact, rounded = (np.where(np.isfinite(result), values, 0) for values in (result, exact, rounded))

    unit = max(float(abs(exact).max()), float(np.finfo(np.float64).tiny))  # keeps the squares in range
    magnitude, error, expected = abs(exact) / unit, abs(result - exact) / unit, abs(rounded - exact) / unit
    typical = _rms(magnitude)
    # A few large elements can make up the whole norm; then the tensor averages out as if it held only those.
    count = magnitude.size * (typical**2 / _rms(magnitude**2)) ** 2 if typical else 1.0
    if dtype is DType.DOUBLE:  # no second evaluation shows the error of a sum that a broadcast repeats
        count = min(count, len(np.unique(exact)))
    relative = slack.arithmetic * (1 + 32 / count) + slack.chance + 2 * slack.roundoff / sqrt(count)
    allowed = 2 * _rms(expected) + relative * typical
    if not _rms(error) <= allowed:
        worst = _element(int(error.argmax()), result, exact)
        return (
            f"its error is {_rms(error) * unit:.3g} (root mean square), past the {allowed * unit:.3g} allowed; {worst}"
        )
    # In DOUBLE the two evaluations are one, so only `typical` scales a sum that cancels. Zeros must not shrink it.
    if dtype is DType.DOUBLE and typical:
        typical = _rms(magnitude[magnitude > 0])
    far = error > _FAR * (expected.max() + (relative + slack.roundoff) * (magnitude + typical))
    return _describe(far, "far off", result, exact) if far.any() else None


def _same_kind(a: Array, b: Array) -> Array:
    return np.asarray((a == b) | (np.isnan(a) & np.isnan(b)) | (np.isfinite(a) & np.isfinite(b)))


def _rms(values: Array) -> float:
    return sqrt(float(np.vdot(values, values)) / values.size)


def _describe(marked: Array, problem: str, result: Array, exact: Array) -> str:
    return f"{marked.sum()} of {marked.size} elements are {problem}; {_element(int(marked.argmax()), result, exact)}"


def _element(position: int, result: Array, exact: Array) -> str:
    index = np.unravel_index(position, exact.shape)
    return f"at {[int(i) for i in index]} it holds {result[index]}, not {exact[index]}"
