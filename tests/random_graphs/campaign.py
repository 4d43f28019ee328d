"""Compiles random graphs, runs their plans, and compares them with the NumPy reference.

    python -m tests.random_graphs.campaign --count 500 [--family core] [--engine cudnn] [--ranges] [--failures DIR]

A failing graph is shrunk and written to DIR. With --ranges, some of each graph's sizes vary, and its plan runs at their
bounds and at random sizes, between guard bytes.
"""

import argparse
import json
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import count, islice
from pathlib import Path

from cudnn_compile import Error, reference, spec
from cudnn_compile.pipeline import building
from cudnn_compile.pipeline.running import run_on_host_arrays
from cudnn_compile.plan import plan_file
from cudnn_compile.reference.accuracy import wrong_outputs
from cudnn_compile.runtime.plan import Plan
from cudnn_compile.tune.settings import EFFORTS, Settings
from tests.random_graphs import FAMILIES, random_graph, random_inputs, shrink
from tests.random_graphs.ranges import settings_to_try, with_ranges
from tests.ranges.checking import faults_of_plan


def run_plan(content, graph, inputs):
    """What is wrong with each output of the plan, after a round trip through its file format."""
    with Plan(plan_file.decode(plan_file.encode(content), graph.name)) as plan:
        results = run_on_host_arrays(plan, inputs)
    exact, rounded = (reference.evaluate(graph, inputs, rounded=rounded) for rounded in (False, True))
    return wrong_outputs(graph, results, exact, rounded)


def check(document, seed, pools, settings):
    """The plan, if there is one, and what is wrong."""
    graph = spec.load(document)
    try:
        content = building.build(graph, pools, settings)
        if graph.band:
            return content, faults_of_plan(content, document, settings_to_try(graph.band, seed), seed)
        return content, run_plan(content, graph, random_inputs(graph, seed))
    except Error as error:
        return None, {error.label: str(error)}


def rejections(content):
    """The candidates that lost for another reason than speed or having no engine."""
    trials = (trial for step in content.steps for trial in step.trials)
    return [trial for trial in trials if trial.time_us is None and not trial.engine.endswith(("cudnn", "generated"))]


def _documents(first, families, ranges):
    for seed in count(first):
        document = random_graph(seed, families[seed % len(families)])
        if document := with_ranges(document, seed) if ranges else document:
            yield seed, document


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--family", choices=FAMILIES, action="append", help="by default, each in turn")
    parser.add_argument("--effort", choices=EFFORTS, default="default")
    parser.add_argument("--engine", action="append", default=[])
    parser.add_argument("--ranges", action="store_true")
    parser.add_argument("--failures", type=Path)
    parser.add_argument("--rejections", action="store_true", help="list the candidates that failed to build or verify")
    options = parser.parse_args()
    settings, tally, start = Settings.of(options.effort, options.engine, ()), Counter(), time.monotonic()
    documents = dict(islice(_documents(options.first, options.family or FAMILIES, options.ranges), options.count))
    with building.open_pools() as pools, ThreadPoolExecutor(32) as threads:
        started = {threads.submit(check, documents[seed], seed, pools, settings): seed for seed in documents}
        for done, outcome in enumerate(as_completed(started), 1):
            seed, (content, faults) = started[outcome], outcome.result()
            if done % 25 == 0:
                print(f"{done} done in {time.monotonic() - start:.0f} s", flush=True)
            tally["wrong" if content and faults else "right" if content else "refused"] += 1
            tally.update(f"{step.kind} steps" for step in (content.steps if content else ()))
            for trial in rejections(content) if content and options.rejections else ():
                print(f"{documents[seed]['name']}: rejected {trial.engine}: {trial.lost[:300]}", flush=True)
            if faults:
                engines = content and [step.engine for step in content.steps]
                print(f"{documents[seed]['name']}: FAILED {faults} {engines}", flush=True)
            if faults and options.failures:
                small = documents[seed]
                if not options.ranges:
                    small = shrink(small, lambda each, seed=seed: check(each, seed, pools, settings)[1], 20)
                options.failures.mkdir(parents=True, exist_ok=True)
                (options.failures / f"graph_{seed}.json").write_text(json.dumps(small, indent=1))
    print(f"{dict(sorted(tally.items()))} in {time.monotonic() - start:.0f} s")
    sys.exit(tally["right"] != options.count)


if __name__ == "__main__":
    main()
