"""Checks of one cut of a region whose sizes vary."""

from dataclasses import replace

from cudnn_compile.backends import generated
from cudnn_compile.ir.regions import anonymize
from cudnn_compile.ops.attention_drafts import Draft, Mend
from cudnn_compile.passes.assembly import compose, executable
from cudnn_compile.sizes import at
from cudnn_compile.sizes.samples import distinct, edges, odd_setting
from cudnn_compile.tune.search import in_place


def faults_of_cut(region, cut, pools, schedule_of):
    """What the verifier finds wrong at the band's edges and at odd sizes, with these kernels for the parts."""
    parts = [(part, pools.compile(schedule_of(part.region, pools.device))) for part in map(anonymize, cut.parts)]
    plan = executable(in_place(cut, compose(cut.graph, parts)))
    settings = distinct([*edges(region.band), odd_setting(region.band)])
    verdicts = {str(each): pools.judge(region.at(each), [at(plan, each)], timed=False)[0] for each in settings}
    return {setting: verdict.fault for setting, verdict in verdicts.items() if verdict.fault}


def with_source_changed(schedule, old, new):
    *others, step = schedule.steps
    assert any(old in launch.source for launch in step.launches)
    launches = tuple(replace(launch, source=launch.source.replace(old, new)) for launch in step.launches)
    return replace(schedule, steps=(*others, replace(step, launches=launches)))


def faults_of_draft(region, cut, pools, draft_of, *, trusts_draft=True):
    """`faults_of_cut` for attention. A mending kernel that distrusts a draft would hide its unwritten rows."""

    def schedule_of(part, device):
        op = part.nodes[0].op
        if isinstance(op, Draft):
            return draft_of(part, device)
        schedule = next(iter(generated.fast(part, device)), None) or generated.plain(part, device)
        if trusts_draft and isinstance(op, Mend):
            return with_source_changed(schedule, "in_any_thread(is_wrong)", "false")
        return schedule

    return faults_of_cut(region, cut, pools, schedule_of)
