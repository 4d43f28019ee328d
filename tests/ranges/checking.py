"""Checks of graphs with ranges."""

import numpy as np

from cudnn_compile import Plan, reference, sizes, spec
from cudnn_compile.arrays import laid_out
from cudnn_compile.backends.generated.families import FAMILIES
from cudnn_compile.backends.generated.proposals import proposals
from cudnn_compile.cuda import driver
from cudnn_compile.passes.assembly import executable
from cudnn_compile.passes.partition import partition
from cudnn_compile.passes.placement import place_views
from cudnn_compile.passes.simplify import simplify
from cudnn_compile.pipeline.running import download
from cudnn_compile.plan import plan_file
from cudnn_compile.reference.accuracy import wrong_outputs
from cudnn_compile.rounding import round_up
from cudnn_compile.runtime.view import View
from cudnn_compile.workers.threads import in_parallel
from tests import emulator
from tests.candidates import device_for
from tests.random_graphs import random_inputs

_GUARD = 0xA5


def _between_guards(context, tensor, content):
    """Memory in which the tensor ends as late as its alignment allows: the emulator faults on what lies after that."""
    room = round_up(tensor.nbytes, tensor.alignment)
    total = round_up(room + 256, max(256, tensor.alignment)) + (0 if emulator.is_plugged_in() else 256)
    memory, start = driver.Memory(context, total), round_up(room + 256, max(256, tensor.alignment)) - room
    image = np.full(total, _GUARD, np.uint8)
    if content is not None:
        image[start : start + tensor.nbytes] = laid_out(tensor, content).view(np.uint8).ravel()
    driver.upload(memory.address, image.ctypes.data, total)
    return memory, start


def run_between_guards(plan, fixed, inputs):
    """The outputs of one call, and the names of the tensors whose neighbouring bytes it changed."""
    with driver.context(0) as context:
        given, placed = {}, {}
        for tensor in fixed.having("scalar"):
            value = np.asarray(inputs[tensor.name])
            given[tensor.name] = (value.astype(np.float64) if tensor.dtype.is_float else value).item()
        for tensor in fixed.having("input", "output"):
            memory, start = placed[tensor] = _between_guards(context, tensor, inputs.get(tensor.name))
            passed = tensor.as_passed
            address = memory.address + start
            given[tensor.name] = View(address, passed.dim, passed.stride, passed.dtype.array_name, 0, memory)
        plan.execute(given)
        overrun = []
        for tensor, (memory, start) in placed.items():
            image = np.frombuffer(driver.download(memory.address, memory.size), np.uint8)
            if (image[:start] != _GUARD).any() or (image[start + tensor.nbytes :] != _GUARD).any():
                overrun.append(tensor.name)
        return {tensor.name: download(given[tensor.name].address, tensor) for tensor in fixed.having("output")}, overrun


def faults_of_plan(content, document, settings, seed=0):
    """What is wrong at each of these settings, after a round trip through the plan's file format.

    The reference evaluates the file as it reads with those numbers for its parameters.
    """
    faults, file = {}, spec.GraphFile(document)
    with Plan(plan_file.decode(plan_file.encode(content), content.name)) as plan:
        for setting in settings:
            fixed = file.resolve(setting, fixed=True)
            inputs = random_inputs(fixed, seed)
            results, overrun = run_between_guards(plan, fixed, inputs)
            exact, rounded = (reference.evaluate(fixed, inputs, rounded=flag) for flag in (False, True))
            wrong = wrong_outputs(fixed, results, exact, rounded) | dict.fromkeys(overrun, "its guard bytes changed")
            faults |= {f"{name} at {dict(setting)}": fault for name, fault in wrong.items()}
    return faults


def regions_in(band, graph):
    """The graph's regions whose sizes vary within a band of it."""
    return [region for region in partition(place_views(simplify(sizes.in_band(graph, band)))) if region.band]


def faults_of_family(region, pools, family, settings, chosen=slice(None), named=""):
    """The engines of a family's candidates for a region, and what the verifier finds wrong at those settings."""
    found = proposals(region, device_for(family, pools), (each for each in FAMILIES if each.name == family))
    sources = [each.schedule for each in found if named in each.schedule.engine]
    if emulator.is_plugged_in():  # it has no multicast
        sources = [each for each in sources if "cluster of 2" not in each.engine]
    sources, faults = sources[chosen], {}
    built = list(map(executable, in_parallel(pools.compile, sources)))
    for setting in settings if built else ():
        verdicts = pools.judge(region.at(setting), sizes.at(built, setting), timed=False)
        faults |= {f"{s.engine} at {dict(setting)}": v.fault for s, v in zip(sources, verdicts, strict=True) if v.fault}
    return [schedule.engine for schedule in sources], faults
