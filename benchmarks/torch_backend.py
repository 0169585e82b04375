"""`torch.distributed.all_reduce` on orthostrat, on Gloo, and on a backend that does nothing.

The jobs' trials alternate, and each size's result is verified.
"""

import argparse
from contextlib import ExitStack

from common import comparison
from common.comparison import OURS, SIZES, Runner, Work, ratio
from common.report import (
    MIB,
    Target,
    microseconds,
    print_table,
    print_targets,
    size_name,
    size_named,
)

NOTHING = "doing nothing"
LIBRARIES = {OURS: "through-torch", "Gloo": "gloo", NOTHING: "nothing"}
LEAST_SPEEDUPS = {8: 20, 16 * MIB: 3}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--sizes", type=size_named, nargs="+", default=SIZES[:-1], help="like 4K")
    parser.add_argument("--trials", type=int, default=21, help="for each backend and size")
    options = parser.parse_args()
    comparison.set_deadline()
    rows, targets, ranks = [], [], options.ranks
    with ExitStack() as stack:
        jobs = {
            name: stack.enter_context(
                comparison.start(comparison.under_our_launcher(ranks, each), ranks)
            )
            for name, each in LIBRARIES.items()
        }
        for size in options.sizes:
            runners = {name: Runner(job, Work("all_reduce", size)) for name, job in jobs.items()}
            seconds = comparison.measure(runners, options.trials)
            name, speedup = size_name(size), ratio(seconds["Gloo"], seconds[OURS])
            rows.append([name, *map(microseconds, seconds.values()), f"{speedup:,.1f}"])
            if size in LEAST_SPEEDUPS:
                targets.append(Target(f"{name}: speed-up", speedup, LEAST_SPEEDUPS[size]))
            if size == 8:
                cost = ratio(seconds[OURS], seconds[NOTHING])
                targets.append(Target(f"{name}: time over {NOTHING}", cost, 1.6, is_ceiling=True))
    print_table(f"{ranks} ranks: µs per call", ["size", *LIBRARIES, "speed-up over Gloo"], rows)
    print_targets(targets)


if __name__ == "__main__":
    main()
