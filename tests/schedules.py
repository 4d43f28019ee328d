"""Runs one candidate for a graph of one region, without the search or the verifier."""

from dataclasses import replace
from functools import cache

from cudnn_compile import Plan
from cudnn_compile.passes.assembly import executable
from cudnn_compile.pipeline.running import run_on_host_arrays
from tests.plans import bias_relu, build


@cache
def _any_plan(pools):
    return build(bias_relu(), pools, exclude=["cudnn"])


def run_schedule(whole, schedule, inputs, pools):
    """The graph's results from this compiled schedule."""
    parts = {"steps": schedule.steps, "workspace": executable(schedule).workspace}
    with Plan(replace(_any_plan(pools), tensors=tuple(whole.having("input", "scalar", "output")), **parts)) as plan:
        return run_on_host_arrays(plan, inputs)
