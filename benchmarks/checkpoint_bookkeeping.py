"""What a checkpoint of very many small tensors costs each rank, beside an earlier commit.

Each step runs in a job of its own, and each load is verified. A step's cost is the processor time
and the growth of peak memory during the call, on the rank where they are highest.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common.comparison import DEADLINE
from common.report import Target, print_table, print_targets
from overhead import ROOT, build

import orthostrat

STEPS = ("first save", "save again", "load")
ROWS = 32
LEAST_SPEEDUP, MOST_MEMORY, MOST_GROWTH = 5, 0.5, 1.5


class Cost(NamedTuple):
    seconds: float
    mebibytes: float


def mebibytes(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


def run_rank(step: str, folder: Path, tensors: int, shapes: int) -> None:
    world, size = orthostrat.get_group(), orthostrat.get_world_size()
    layout, rows = orthostrat.Layout({"tp": size}), ROWS // size

    def part(number: int) -> np.ndarray:
        shape = rows, 1 + number % shapes
        return np.full(shape, number * size + world.rank, "float32")

    entries = {
        f"layers.{n // 100}.experts.{n % 100}.weight": (
            -part(n) if step == "load" else part(n),
            ("tp", None),
        )
        for n in range(tensors)
    }
    # Modules are imported and ranks connect before the measurement.
    orthostrat.save_sharded(folder / "empty", {}, layout)
    orthostrat.load_sharded(folder / "empty", {}, layout)
    call = orthostrat.load_sharded if step == "load" else orthostrat.save_sharded
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    world.barrier()
    memory, start = mebibytes("VmRSS"), time.process_time()
    call(folder / "run", entries, layout)
    costs = world.all_gather_object((time.process_time() - start, mebibytes("VmHWM") - memory))
    if step == "load" and not all(
        tensor.tobytes() == part(n).tobytes() for n, (tensor, _) in enumerate(entries.values())
    ):
        sys.exit("a wrong tensor was loaded")
    if world.rank == 0:
        print(json.dumps([max(column) for column in zip(*costs, strict=True)]))


def measure(package: Path, ranks: int, steps: tuple[str, ...], sizes: list[str]) -> list[Cost]:
    command = [sys.executable, "-m", "orthostrat", "run", "-n", str(ranks), __file__, *sizes]
    environment = os.environ | {"PYTHONPATH": str(package), "OMP_NUM_THREADS": "1"}
    outputs = [
        subprocess.check_output(
            [*command, "--step", step], env=environment, cwd=package, timeout=DEADLINE
        )
        for step in steps
    ]
    shutil.rmtree(package / "run")
    return [Cost(*json.loads(each)) for each in outputs]


def median(costs: list[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def compare(ours: Path, other: Path, options: argparse.Namespace) -> None:
    sizes = ["--tensors", str(options.tensors), "--shapes", str(options.shapes)]
    trials = [
        [
            *measure(other, 2, STEPS, sizes),
            *measure(ours, 2, STEPS, sizes),
            measure(ours, options.ranks, STEPS[::2], sizes)[-1],
        ]
        for _ in range(options.trials)
    ]
    *costs, wide = (median(list(column)) for column in zip(*trials, strict=True))
    pairs = list(zip(costs[len(STEPS) :], costs[: len(STEPS)], strict=True))
    speedups = [before.seconds / now.seconds for now, before in pairs]
    shares = [now.mebibytes / before.mebibytes for now, before in pairs]
    print_table(
        f"{options.tensors:,} tensors of {options.shapes:,} shapes on 2 ranks",
        ["", "seconds", options.since, "times faster", "MiB", options.since, "ratio"],
        [
            [
                step,
                *(f"{each:.2f}" for each in (now.seconds, before.seconds, speedup)),
                *(f"{each.mebibytes:.0f}" for each in (now, before)),
                f"{share:.2f}",
            ]
            for step, (now, before), speedup, share in zip(
                STEPS, pairs, speedups, shares, strict=True
            )
        ],
    )
    narrow = costs[-1]
    growths = [many / few for many, few in zip(wide, narrow, strict=True)]
    print_table(
        "A load's cost for each rank",
        ["", "2 ranks", f"{options.ranks} ranks", "ratio"],
        [
            [unit, *(f"{each:.2f}" for each in row)]
            for unit, *row in zip(("seconds", "MiB"), narrow, wide, growths, strict=True)
        ],
    )
    print_targets(
        [
            Target("least speed-up", min(speedups), LEAST_SPEEDUP),
            Target("largest share of the memory", max(shares), MOST_MEMORY, is_ceiling=True),
            Target("a load's growth with the ranks", max(growths), MOST_GROWTH, is_ceiling=True),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--since", metavar="COMMIT", default="eb2e9f5")
    parser.add_argument("--tensors", type=int, default=100_000)
    parser.add_argument("--shapes", type=int, default=20, help="how many differ")
    parser.add_argument("--ranks", type=int, choices=[4, 8, 16, 32], default=16, help="beside 2")
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--step", choices=STEPS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        run_rank(options.step, Path.cwd(), options.tensors, options.shapes)
        return
    with tempfile.TemporaryDirectory() as folder:
        ours, other, earlier = (Path(folder, name) for name in ("ours", "other", "earlier"))
        subprocess.run(["git", "clone", "--quiet", ROOT, earlier], check=True)
        subprocess.run(["git", "checkout", "--quiet", options.since], cwd=earlier, check=True)
        build(ours, ROOT)
        build(other, earlier)
        compare(ours, other, options)


if __name__ == "__main__":
    main()
