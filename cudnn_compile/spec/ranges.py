"""A graph's `ranges`: their bounds, and the uses of a varying parameter that no one plan could serve."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from cudnn_compile.codes import Code
from cudnn_compile.ir import Graph
from cudnn_compile.ops.base import Op, Use
from cudnn_compile.sizes import Band, Range, band_of, parameters_of, varies
from cudnn_compile.sizes import Requirement as VaryingRequirement
from cudnn_compile.sizes.reading import readings_of
from cudnn_compile.sizes.size import MOST_TERMS, polynomial_of
from cudnn_compile.spec import limits
from cudnn_compile.spec.faults import Fault, Faults, Refusal
from cudnn_compile.spec.requirements import Requirement

Bounds = Mapping[str, tuple[int, int]]


def usable_ranges(
    declared: Bounds, params: Mapping[str, int], swept: Collection[str], faults: Faults
) -> dict[str, tuple[int, int]]:
    """Those without a fault. An unknown parameter has been reported."""
    if len(declared) > limits.RANGES:
        faults.add(Code.LIMIT, ("ranges",), f"{len(declared)} ranges are over the limit of {limits.RANGES}")
        return {}
    usable = {}
    for name, (low, high) in declared.items():
        where, subject = ("ranges", name), f"the range of `{name}` is [{low}, {high}]"
        if not 0 <= low <= high:
            faults.add(Code.INVALID_VALUE, where, f"{subject}, but needs 0 <= least <= most")
        elif high > limits.RANGE_BOUND:
            faults.add(Code.LIMIT, where, f"{subject}, which is over the limit of {limits.RANGE_BOUND:,}")
        elif name in swept:
            message = f"`{name}` is under both `ranges` and `sweep`"
            faults.add(Code.CONFLICTING_KEYS, where, message, "a range is one plan, and a sweep a plan for each value")
        elif name in params and not low <= params[name] <= high:
            message = f"{subject}, which leaves out its value under `params`, {params[name]}"
            faults.add(Code.INVALID_VALUE, where, message, "the plan is tuned most for that value")
        elif name in params:
            usable[name] = low, high
    return usable


def whole_band(ranges: Bounds, requirements: Iterable[Requirement], params: Mapping[str, int], faults: Faults) -> Band:
    """Every setting that the graph serves, where the parameters have these values."""
    box = Band(tuple(Range(name, low, high, params[name]) for name, (low, high) in ranges.items()))
    varying, requires = {**params, **parameters_of(box)}, []
    for index, each in enumerate(requirements):
        try:
            left, right = each.sides(varying)
        except Refusal as refusal:
            faults.add(refusal.code, ("requires", index), f"`requires`: {refusal.message}")
            continue
        if varies(left, right):
            requires.append(VaryingRequirement(polynomial_of(left), each.relation, polynomial_of(right)))
    return replace(box, requires=tuple(requires))


def check_varying_attributes(op: Op, use: Use) -> None:
    for key, value in use.given.items():
        if key not in op.varying_attributes and band_of(value):
            use.fault(Code.CANNOT_VARY, key, f"`{key}` cannot vary, since kernels are built for its value")


def check_fixed_axes(op: Op, use: Use) -> None:
    for port, axes, meaning in op.fixed_axes(use):
        tensor = use.inputs.get(port) or use.outputs.get(port)
        if tensor and tensor.dim and varies(*tensor.dim[axes]):
            use.fault(
                Code.CANNOT_VARY, port, f"{port} `{tensor.name}` is {list(tensor.dim)}, but {meaning} cannot vary"
            )
            return


def as_fault_of_ranges(fault: Fault) -> Fault:
    """A fault that the graph has only while its sizes are expressions."""
    help = (
        "with `ranges`, two sizes agree only if they are the same expression, and a quotient is not known to be exact"
    )
    return fault._replace(code=Code.CANNOT_VARY, help=help)


def too_many_terms() -> Faults:
    faults, message = Faults(), f"a size that varies multiplies out to over the limit of {MOST_TERMS:,} terms"
    faults.add(Code.LIMIT, ("ranges",), message, "vary fewer parameters, or simplify the dims")
    return faults


def unreadable_parameters(graph: Graph, band: Band) -> Faults:
    """A call is given no parameters: it finds them from its inputs' shapes."""
    readings = readings_of({tensor.name: tensor.dim for tensor in graph.having("input")})
    readable, faults = {reading.parameter for reading in readings}, Faults()
    for name in (each.name for each in band.ranges if each.name not in readable):
        help = f"give some input an axis such as `{name}` or `2 * {name} + 1`"
        faults.add(Code.CANNOT_VARY, ("ranges", name), f"a call cannot tell `{name}` from its inputs' shapes", help)
    return faults
