"""Checking one family's candidates for a graph of one region. Without a GPU, Hopper's are emulated too."""

from dataclasses import replace

import pytest

from cudnn_compile.backends.generated.families import FAMILIES
from cudnn_compile.backends.generated.proposals import proposals
from cudnn_compile.passes.assembly import executable
from cudnn_compile.passes.partition import partition
from cudnn_compile.passes.simplify import simplify
from cudnn_compile.workers.threads import in_parallel
from tests import emulator


def _only_region(whole):
    (region,) = partition(simplify(whole))
    return region


def _schedules(region, device, family):
    return [each.schedule for each in proposals(region, device, (f for f in FAMILIES if f.name == family))]


def candidates(whole, device, family):
    region = _only_region(whole)
    return region, _schedules(region, device, family)


def device_for(family, pools):
    device = replace(pools.device, capability=90) if emulator.is_plugged_in() else pools.device
    if not any(each.name == family and each.needs <= device.features for each in FAMILIES):
        pytest.skip(f"this GPU lacks what `{family}` needs")
    return device


def assert_family_right(whole, pools, family, *, chosen=slice(None)):
    return assert_right_for_region(_only_region(whole), pools, family, chosen=chosen)


def assert_right_for_region(region, pools, family, *, chosen=slice(None)):
    """The verifier, which also watches the bytes around each tensor, accepts them. Returns their engines."""
    sources = _schedules(region, device_for(family, pools), family)
    if emulator.is_plugged_in():  # it has no multicast
        sources = [each for each in sources if "cluster of 2" not in each.engine]
    sources = sources[chosen]
    assert sources
    verdicts = pools.judge(region, list(map(executable, in_parallel(pools.compile, sources))), timed=False)
    faults = {schedule.engine: v.fault for schedule, v in zip(sources, verdicts, strict=True) if v.fault}
    assert not faults, faults
    return [schedule.engine for schedule in sources]
