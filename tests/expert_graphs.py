"""Small grouped products for every mode and main loop, and the check of all their kernels."""

from dataclasses import replace

from cudnn_compile import Plan
from cudnn_compile.backends import generated
from cudnn_compile.ir.regions import anonymize
from cudnn_compile.passes.assembly import compose, executable
from cudnn_compile.passes.partition import partition
from cudnn_compile.passes.placement import place_views
from cudnn_compile.passes.simplify import simplify
from cudnn_compile.pipeline.running import run_on_host_arrays
from cudnn_compile.tune.settings import family_of
from cudnn_compile.workers.threads import in_parallel
from tests import emulator
from tests.lowering.graphs import graph, pointwise
from tests.plans import assert_right, build

_ROUTES = {"NONE": 1, "GATHER": 2, "SCATTER": 3, "COMBINE": 4}


def dequantize(name, *block_size):
    inputs = {"X": f"{name}_values", "scale": f"{name}_scale"}
    return {"tag": "BLOCK_SCALE_DEQUANTIZE", "block_size": list(block_size), "inputs": inputs, "outputs": {"Y": name}}


def grouped(
    mode, tokens, experts, k, n, *, top_k=2, sides=1, groups=None, layout="column_major", types=(None, None), **options
):
    """With `sides`, several products that are multiplied. An operand that is given a type has scales too."""
    rows = tokens * top_k
    routes = {
        "FirstTokenOffset": [groups or experts, 1, 1],
        "TokenIndex": [1, rows, 1],
        "TokenKs": [1, rows, 1],
        "TopKScores": [1, tokens, top_k],
    }
    tensors, nodes = dict(list(routes.items())[: _ROUTES[mode]]), []
    inputs = {port: port for port in tensors}

    def operand(name, dim, dtype, block_size, **placement):
        if dtype is None:
            tensors[name] = {"dim": dim, **placement}
            return
        tensors[f"{name}_values"] = {"dim": dim, "data_type": dtype, **placement}
        counts = [size // block for size, block in zip(dim, block_size, strict=True)]
        tensors[f"{name}_scale"] = {"dim": counts, **placement}
        nodes.append(dequantize(name, *block_size))

    operand("x", [1, tokens if mode == "GATHER" else rows, k], types[0], (1, 1, 128))
    results = ["y"] if sides == 1 else [f"c{side}" for side in range(sides)]
    for result in results:
        operand(f"w{result}", [experts, k, n], types[1], (1, 128, 1), layout=layout)
        ports = {"Token": "x", "Weight": f"w{result}", **inputs}
        nodes.append(
            {"tag": "MOE_GROUPED_MATMUL", "mode": mode, "top_k": top_k, "inputs": ports, "outputs": {"Output": result}}
        )
    nodes += [pointwise("MUL", results)] if sides > 1 else []
    return graph(tensors, *nodes, **{"io": "BFLOAT16", **options})


def weight_gradient(rows, groups, k, n, io="BFLOAT16"):
    inputs = {"DOutput": "dy", "Token": "x", "FirstTokenOffset": "FirstTokenOffset"}
    node = {"tag": "MOE_GROUPED_MATMUL_BWD", "inputs": inputs, "outputs": {"DWeight": "y"}}
    return graph({"x": [1, rows, k], "dy": [1, rows, n], "FirstTokenOffset": [groups, 1, 1]}, node, io=io)


def with_valid_routes(simple):
    """The simplified graph, as if MOE_ROUTE had made its routes."""
    (node,) = simple.nodes
    return replace(simple, nodes=(replace(node, op=replace(node.op, has_valid_routes=True)),))


def plans_by_engine(whole, pools, families, *, each=1, rewrite=lambda simple: simple):
    """A plan for each of the first kernels of these families. The graph must be one region."""
    device = replace(pools.device, capability=90) if emulator.is_plugged_in() else pools.device
    placed = place_views(rewrite(simplify(whole)))
    (part,) = map(anonymize, partition(placed))
    found, chosen = generated.fast(part.region, device), []
    for family in set(families.split()) - (set() if "wgmma" in device.features else {"hopper"}):
        own = [schedule for schedule in found if family_of(schedule.engine) == family]
        if emulator.is_plugged_in():  # it has no multicast
            own = [schedule for schedule in own if "cluster" not in schedule.engine]
        assert own, f"no {family} among {[schedule.engine for schedule in found]}"
        chosen += own[:each]
    model = build(whole, pools, engines=["plain"])
    schedules = [compose(placed, [(part, schedule)]) for schedule in in_parallel(pools.compile, chosen)]
    plans = {s.engine: replace(model, steps=s.steps, workspace=executable(s).workspace) for s in schedules}
    return {"plain": model, **plans}


def assert_plans_right(whole, plans, pools, inputs):
    """By the verifier, which also sees writes out of bounds, and against the reference on `inputs`."""
    verdicts = pools.judge(simplify(whole), [content.executable for content in plans.values()], timed=False)
    assert {engine: verdict.fault for engine, verdict in zip(plans, verdicts, strict=True) if verdict.fault} == {}
    for content in plans.values():
        with Plan(content) as plan:
            assert_right(whole, inputs, run_on_host_arrays(plan, inputs))
