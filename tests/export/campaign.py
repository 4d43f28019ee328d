"""Exports random graphs as C, with some inputs as weights, and compares the results with the Python runtime's.

python -m tests.export.campaign --count 200 [--ranges] [--emulate]
"""

import argparse
import random
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

from cudnn_compile import UnsupportedError, spec
from cudnn_compile.pipeline import building
from cudnn_compile.sizes import varies
from tests import emulator
from tests.export.building import assert_runs_as_python_does
from tests.plans import build
from tests.random_graphs import FAMILIES, random_graph
from tests.random_graphs.ranges import settings_to_try, with_ranges
from tests.weights import marked


def check(seed, has_ranges, pools, folder, flags=("-O2",)):
    """Returns whether there was such a graph."""
    document, rng = random_graph(seed, FAMILIES[seed % len(FAMILIES)]), random.Random(seed)
    if has_ranges and (document := with_ranges(document, seed)) is None:
        return False
    whole = spec.load({**document, "deterministic": True})
    fixed_inputs = {tensor.name for tensor in whole.having("input") if not varies(*tensor.dim, *tensor.stride)}
    whole = marked(whole, lambda name: name in fixed_inputs and rng.random() < 0.5)
    settings = settings_to_try(whole.band, seed) if has_ranges else [{}]
    assert_runs_as_python_does(build(whole, pools), whole, folder, settings, flags=flags)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--ranges", action="store_true")
    parser.add_argument("--emulate", action="store_true", help="run on the emulator, not on a GPU")
    parser.add_argument("--flags", default="-O2", help="for the C compiler")
    options, tally = parser.parse_args(), Counter()
    with emulator.plugged_in() if options.emulate else nullcontext(), building.open_pools() as pools:
        for seed in range(options.first, options.first + options.count):
            try:
                with tempfile.TemporaryDirectory() as folder:
                    tally[
                        "same" if check(seed, options.ranges, pools, Path(folder), options.flags.split()) else "none"
                    ] += 1
            except UnsupportedError:
                tally["unsupported"] += 1
            except Exception:
                print(f"seed {seed} FAILED: {traceback.format_exc()}", flush=True)
                tally["failed"] += 1
    print(dict(tally))
    sys.exit(bool(tally["failed"]))


if __name__ == "__main__":
    main()
