"""A pipeline's measured bubble beside `Schedule.bubble`, with stages that only sleep.

The bubble is a step's time beyond that of the busiest stage's passes, divided by the latter. Each
micro-batch has a size of its own, and every value that arrives is verified.
"""

import argparse
import statistics
import subprocess
import sys
import time
from typing import Any

import numpy as np
from common.report import Target, print_table, print_targets

import orthostrat
from orthostrat import Layout, OrthogonalStrategy, PPGroup, Schedule

CASES = [("1f1b", 8, 1), ("1f1b", 3, 1), ("1f1b", 8, 2), ("1f1b", 5, 2), ("gpipe", 8, 1)]
ELEMENTS = 16 << 10
MOST_POINTS = 3


def time_step(pp: PPGroup, schedule: Schedule, forward_seconds: float) -> tuple[float, float]:
    """The step's seconds, and those of the busiest stage's passes."""
    times = np.zeros(2)

    def make_pass(seconds: float) -> Any:
        def run(value: Any, micro_batch: int, _: int) -> Any:
            start = time.perf_counter()
            output = np.full(ELEMENTS + micro_batch, micro_batch, "float32")
            if value is not None and not np.array_equal(value, output):
                sys.exit("a wrong value arrived")
            time.sleep(max(0, start + seconds - time.perf_counter()))
            times[1] += time.perf_counter() - start
            return output

        return run

    passes = make_pass(forward_seconds), make_pass(2 * forward_seconds)
    pp.group.barrier()
    start = time.perf_counter()
    pp.run(
        *passes,
        schedule.micro_batches,
        empty=np.empty,
        chunks=schedule.chunks,
        schedule=schedule.kind,
    )
    times[0] = time.perf_counter() - start
    pp.group.all_reduce(times, "max")
    return times[0], times[1]


def measure(stages: int, forward_seconds: float, trials: int) -> None:
    pp = OrthogonalStrategy.from_layout(Layout({"pp": stages})).strategy_group("pp")
    time_step(pp, Schedule("1f1b", stages, stages, chunks=2), 0)  # It connects every link.
    rows, worst = [], 0.0
    for kind, micro_batches, chunks in CASES:
        schedule = Schedule(kind, stages, micro_batches, chunks=chunks)
        steps = [time_step(pp, schedule, forward_seconds) for _ in range(trials)]
        bubble = statistics.median(whole / busy - 1 for whole, busy in steps)
        worst = max(worst, abs(bubble - schedule.bubble) * 100)
        rows.append([repr(schedule), f"{schedule.bubble:.1%}", f"{bubble:.1%}"])
    if pp.is_first_stage:
        title = f"Forward passes of {forward_seconds * 1e3:g} ms, and backward passes of twice that"
        print_table(title, ["schedule", "formula", "measured"], rows)
        print_targets([Target("points from the formula", worst, MOST_POINTS, is_ceiling=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", type=int, default=4)
    parser.add_argument("--forward-ms", type=float, default=20, help="for one pass of one chunk")
    parser.add_argument("--trials", type=int, default=3, help="for each schedule")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        orthostrat.init(timeout=60)
        measure(options.stages, options.forward_ms / 1e3, options.trials)
    else:
        launcher = [sys.executable, "-m", "orthostrat", "run", "-n", str(options.stages)]
        sys.exit(subprocess.call([*launcher, *sys.argv, "--as-rank"]))


if __name__ == "__main__":
    main()
