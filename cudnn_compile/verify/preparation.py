"""Prepares a graph's verification: its input data, its reference evaluations and its tolerances."""

from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from math import hypot, inf, sqrt

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Node, Tensor
from cudnn_compile.ir.regions import ancestors
from cudnn_compile.ops.attention_backward import SdpaBackward
from cudnn_compile.ops.base import connected_inputs, main_output
from cudnn_compile.ops.integers import Indices, Integers, Offsets
from cudnn_compile.ops.pointwise import Pointwise
from cudnn_compile.ops.precision import precision_of
from cudnn_compile.ops.sensitivity import (
    ROUNDING_FLIPS,
    TF32_ROUNDOFF,
    may_collide,
    may_flip,
    needs_short_chains,
    uncertain_positions,
)
from cudnn_compile.ops.views import View
from cudnn_compile.passes.rules import integers_in_use, lengths_in_use, softmax_roundoff, sum_length
from cudnn_compile.passes.updates import in_place_updates
from cudnn_compile.plan.steps import Executable
from cudnn_compile.verify.reference_graphs import NudgeSteps, exact_graph, rounded_graph
from cudnn_compile.verify.verification import InputData, Tolerance, Verification

_SEQUENTIAL_SUM_SHARE = 0.7  # of its allowance, that a sum errs by if it takes its terms one by one
_LINEAR_MODES = ("IDENTITY", "NEG", "ADD", "SUB", "MUL", "DIV")
_UNIT_LIMIT = 2**31  # keeps offsets in such units within 64 bits


def _divisor_if_monotonic(node: Node, name: str, graph: Graph) -> int | None:
    """If a node keeps a tensor's integers sorted, what it divides them by: 1 unless it is a DIV."""
    if not isinstance(node.op, Pointwise) or "IN_1" not in node.inputs or node.inputs["IN_0"] != name:
        return None
    mode, other = node.op.mode, graph.tensors[node.inputs["IN_1"]]
    if mode in ("MUL", "DIV") and other.value is not None and 1 <= other.value < _UNIT_LIMIT:
        return int(other.value) if mode == "DIV" else 1
    return 1 if mode in ("ADD", "SUB", "MIN", "MAX") and other.size == 1 else None


def _integer_wishes(name: str, graph: Graph) -> Iterator[Integers]:
    """What each `integers` port that reads a tensor states, through any views and casts.

    Offsets are also followed through arithmetic that keeps them sorted, as a ragged tensor's are turned into rows.
    """
    # Each tensor has what it was divided by on the way, or None if it has met no arithmetic.
    waiting: list[tuple[str, int | None]] = [(name, None)]
    while waiting:
        name, unit = waiting.pop()
        for node in graph.consumers[name]:
            if isinstance(node.op, View) or (isinstance(node.op, Pointwise) and node.op.mode == "IDENTITY"):
                waiting.append((node.outputs[main_output(node)], unit))
            elif divisor := _divisor_if_monotonic(node, name, graph):
                waiting.append((node.outputs[main_output(node)], min((unit or 1) * divisor, _UNIT_LIMIT)))
            ports = (port for port, read in connected_inputs(node) if read == name and port.data == "integers")
            for wish in (integers_in_use(node.op, node, port.name, graph) for port in ports):
                if unit is None:
                    yield wish
                elif isinstance(wish, Offsets):
                    yield replace(wish, unit=wish.unit * unit)


def _integers_for(tensor: Tensor, graph: Graph) -> Integers | None:
    """The indices or offsets that suit all the ports that read an input, if any of them states some."""
    wishes = list(_integer_wishes(tensor.name, graph)) if tensor.dtype.kind in ("int", "uint") else []
    indices = [wish for wish in wishes if isinstance(wish, Indices)]
    if not indices or len(indices) < len(wishes):
        return next((wish for wish in wishes if isinstance(wish, Offsets)), None)
    return Indices(
        count=min(wish.count for wish in indices),
        distinct=any(wish.distinct for wish in indices),
        takes_strays=all(wish.takes_strays for wish in indices),
        in_runs=any(wish.in_runs for wish in indices),
        takes_repeats=all(wish.takes_repeats or not wish.distinct for wish in indices),
        group=max((wish.group for wish in indices if wish.distinct), key=lambda group: group or inf, default=None),
    )


def _input_data(name: str, graph: Graph) -> InputData:
    """The data that suits an input, as the ports that read it decide. Views in between are looked through."""
    if integers := _integers_for(graph.tensors[name], graph):
        return InputData("integers", integers=integers)
    while (readers := graph.consumers[name]) and isinstance(readers[0].op, View):
        name = readers[0].outputs["Y"]
    for node in readers:
        for port in (port for port, connected in connected_inputs(node) if connected == name):
            if port.data == "weight":
                return InputData("weight", sum_length(node.op, node, graph))
            if port.data == "length":
                least, most = lengths_in_use(node.op, node, port.name, graph)
                return InputData("length", most, least=least)
            if port.data and port.data != "integers":
                return InputData(port.data, takes_specials=False)
        if not isinstance(node.op, Pointwise):
            continue
        # An integer that is used together with a GEN_INDEX is an index along the same axis.
        for other in node.inputs.values():
            producer = graph.producers.get(other)
            axis = producer.op.axis if producer and isinstance(producer.op, Pointwise) else None
            if axis is not None and not graph.tensors[name].dtype.is_float:
                return InputData("index", graph.tensors[other].dim[axis])
    return InputData()


def _late_factors(graph: Graph) -> set[str]:
    """What scales a product of another product's rounded results.

    Such a sum may differ in sign where it is near 0. An infinite factor and a ReLU6 would turn that into 0 or 6.
    """
    depths: dict[str, int] = {}  # the products on the longest way to each tensor
    factors = set()
    for node in graph.nodes:
        depth = max((depths.get(name, 0) for name in node.inputs.values()), default=0)
        depths |= dict.fromkeys(node.outputs.values(), depth + (node.op.pattern == "contraction"))
        if depth > 1 and node.op == Pointwise("MUL"):
            factors |= {name for name in node.inputs.values() if not depths.get(name)}
    return factors


def input_data_for(graph: Graph) -> dict[str, InputData]:
    """The data for each input and host scalar.

    Whatever reaches a port that meets padding, or a late factor, is kept finite. So is an input at a port that
    `stays_finite`.
    """
    input_data = {tensor.name: _input_data(tensor.name, graph) for tensor in graph.having("input", "scalar")}
    finite = {name for node in graph.nodes for port, name in connected_inputs(node) if port.meets_padding}
    finite |= _late_factors(graph)
    finite |= {name for node in ancestors(finite, graph.producers) for name in node.inputs.values()}
    parameters = {name for node in graph.nodes for port, name in connected_inputs(node) if port.stays_finite}
    views = {name: node for name, node in graph.producers.items() if isinstance(node.op, View)}
    finite |= parameters | {node.inputs["X"] for node in ancestors(parameters, views)}
    for name in finite & input_data.keys():
        input_data[name] = replace(input_data[name], takes_specials=False)
    return input_data


def _operand_types(node: Node, graph: Graph) -> list[DType]:
    """Of a product's factors."""
    routes = {port.name for port, _ in connected_inputs(node) if port.data == "integers"}
    ports = (port for port in node.inputs if port not in routes and not port.endswith(("_scale", "B_offset")))
    factors = (node.inputs[port] for port in ports)
    return [graph.tensors[name].dtype for name in factors]


def _activates_fp8_sums(graph: Graph) -> bool:
    """Whether an activation follows a product that FP8 tensor cores may sum in 14 bits.

    Such a sum errs in proportion to its terms. Where it cancels, that is far more than the activation's usual result.
    """
    activations = (n for n in graph.nodes if isinstance(n.op, Pointwise) and n.op.mode not in _LINEAR_MODES)
    before = ancestors((name for node in activations for name in node.inputs.values()), graph.producers)
    products = (node for node in before if node.op.pattern == "contraction")
    return any(all(dtype.is_fp8 for dtype in _operand_types(node, graph)) for node in products)


def _allowance(node: Node, graph: Graph) -> float:
    """The relative error by which another right evaluation of the node may exceed the reference's."""
    roundoff = min(node.compute.roundoff, DType.FLOAT.roundoff)
    terms = sum_length(node.op, node, graph)
    error = roundoff * (1 + sqrt(terms - 1) / 2) + softmax_roundoff(node.op, node, graph)
    if node.op.pattern != "contraction":
        return error
    operands = _operand_types(node, graph)
    # FP8 tensor cores keep 14 bits of a sum, so they need `allow_tf32` too.
    tf32 = graph.allows_tf32(node) and (DType.FLOAT in operands or all(dtype.is_fp8 for dtype in operands))
    if tf32 or (all(dtype.size <= 2 for dtype in operands) and not needs_short_chains(node, graph)):
        error += roundoff * min(terms, 2**14) / 16  # tensor cores truncate as they add
    return error + TF32_ROUNDOFF if tf32 else error


def _sum_error(node: Node, graph: Graph) -> float:
    """The error of the reference's own sum, for a product on which tensor cores' truncation would show."""
    is_16bit = all(graph.tensors[name].dtype.size <= 2 for name in node.inputs.values())
    if is_16bit and needs_short_chains(node, graph) and not node.op.is_staged:
        return _SEQUENTIAL_SUM_SHARE * _allowance(node, graph)
    return 0.0


def _flips(tensor: Tensor, graph: Graph, always_rounded: Container[str]) -> float:
    """The relative error of values near a rounding boundary, which a right evaluation may round the other way."""
    if tensor.dtype.is_fp8:
        return tensor.dtype.roundoff / 8
    may_differ = tensor.name in always_rounded and may_flip(graph.producers[tensor.name], graph)
    return ROUNDING_FLIPS * tensor.dtype.roundoff if may_differ else 0.0


def _only_rounding(node: Node, graph: Graph) -> list[str]:
    """The gradients through a softmax over one key. They are 0, as a difference of two sums that round differently."""
    op = node.op
    if not isinstance(op, SdpaBackward) or "SINK_TOKEN" in node.inputs or node.inputs["O"] not in graph.producers:
        return []
    *_, queries, keys = op.extents(graph.dims_at(node)).scores
    sees_one_key = keys == 1 or (queries == 1 and op.right_bound == 0 and not op.is_bottom_right)
    return [name for port, name in node.outputs.items() if sees_one_key and port != "dV"]


def _tolerances(graph: Graph) -> dict[str, Tolerance]:
    """Each output's tolerance, from its own ancestors: a 16-bit tensor elsewhere does not loosen a FLOAT output's."""
    always_rounded = precision_of(graph).rounded
    allowances = {id(node): _allowance(node, graph) for node in graph.nodes}
    choices = {name for node in graph.nodes for name in uncertain_positions(node, graph)}
    choices |= {name for node in graph.nodes for name in _only_rounding(node, graph)}
    tolerances = {}
    for output in graph.having("output"):
        nodes = ancestors([output.name], graph.producers)
        names = {output.name, *(name for node in nodes for name in node.inputs.values() if name in graph.producers)}
        computed = [graph.tensors[name] for name in names]
        tolerances[output.name] = Tolerance(
            allowance=hypot(*(allowances[id(node)] for node in nodes)),
            roundoff=max(tensor.dtype.roundoff for tensor in computed),
            flips=max(_flips(tensor, graph, always_rounded) for tensor in computed),
            sum_error=hypot(*(_sum_error(node, graph) for node in nodes)),
            follows_a_choice=not choices.isdisjoint(names),
            is_unspecified=any(may_collide(node, graph) for node in nodes),
        )
    return tolerances


def prepare_verification(
    graph: Graph, build: Callable[[Graph, Graph], tuple[Executable, Executable, bytes]]
) -> Verification:
    """Everything that checking candidates for `graph` needs.

    `build` compiles the two reference graphs with plain kernels, and the verifier's own kernels.
    """
    tolerances = _tolerances(graph)
    arithmetic = 16 * max(tolerance.allowance for tolerance in tolerances.values())
    intermediate_types = (graph.tensors[name].dtype for name in graph.producers if graph.consumers[name])
    coarsest = max((dtype.roundoff for dtype in intermediate_types if not dtype.is_fp8), default=0)
    steps = NudgeSteps(operand=4 * coarsest + arithmetic, cast=arithmetic)
    exact, nudge = exact_graph(graph, steps)
    rounded_executable, exact_executable, tools = build(rounded_graph(graph), exact)
    has_softmax = any(softmax_roundoff(node.op, node, graph) for node in graph.nodes)
    return Verification(
        tensors=tuple(graph.having("input", "scalar", "output")),
        input_data=input_data_for(graph),
        rounded=rounded_executable,
        exact=exact_executable,
        exact_types={tensor.name: tensor.dtype for tensor in exact.having("output")},
        nudge=nudge,
        nudge_step=steps.operand,
        tolerances=tolerances,
        has_sums=any(node.op.pattern != "elementwise" for node in graph.nodes),
        is_linear=not has_softmax and all(node.op.pattern in ("contraction", "view") for node in graph.nodes),
        tools=tools,
        has_uneven_errors=has_softmax or _activates_fp8_sums(graph),
        updated={update.new: update.old for update in in_place_updates(graph)},
    )
