"""Measures `validate`: its start-up, many files, and large graphs. Run `python -m benchmarks.validate`.

Each figure is the least CPU time and peak memory of several new processes, which other load disturbs least.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.documents import SUITE, suite_files

BASELINE = "import click, pydantic, yaml\nclass Model(pydantic.BaseModel):\n    size: int"


def run(arguments: list[str]) -> tuple[float, float]:
    """Seconds of CPU time, and MB of peak memory."""
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def validate(path: Path) -> list[str]:
    return ["-m", "cudnn_compile", "validate", str(path)]


def copies(folder: Path, count: int) -> Path:
    folder.mkdir()
    for index, path in zip(range(count), itertools.cycle(suite_files())):
        (folder / f"{index}.yaml").write_text(path.read_text().replace(f"name: {path.stem}", f"name: copy_{index}"))
    return folder


def chain(path: Path, length: int) -> Path:
    """Its nodes come last first, so that they must be sorted."""
    with path.open("w") as file:
        file.write(f"io_data_type: HALF\ntensors:\n  t0: {{dim: [8, 64]}}\noutputs: [t{length}]\nnodes:\n")
        for i in reversed(range(length)):
            file.write(
                f"- {{tag: POINTWISE, mode: ADD, inputs: {{IN_0: t{i}, IN_1: t0}}, outputs: {{OUT_0: t{i + 1}}}}}\n"
            )
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        jobs = {
            "Importing click, yaml and one pydantic model": ["-c", BASELINE],
            "One suite file": validate(SUITE / "matmul_dropout_norm.yaml"),
            "1,000 suite files": validate(copies(folder / "many", 1000)),
            "5,000 nodes": validate(chain(folder / "small.yaml", 5_000)),
            "50,000 nodes": validate(chain(folder / "large.yaml", 50_000)),
        }
        samples = [[run(job) for job in jobs.values()] for _ in range(rounds)]
    print("| Job | CPU time, s | Peak memory, MB |\n|---|--:|--:|")
    for label, runs in zip(jobs, zip(*samples, strict=True), strict=True):
        print(f"| {label} | {min(seconds for seconds, _ in runs):.3f} | {min(memory for _, memory in runs):.0f} |")


if __name__ == "__main__":
    main()
