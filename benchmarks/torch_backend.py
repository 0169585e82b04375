"""`torch.distributed.all_reduce` on orthostrat, beside the same call on Gloo.

The two jobs' trials alternate, and each size's result is verified. Exits with 1 if ours is not 20
times faster at 8 B and 3 times at 16 MiB.
"""

import argparse
import statistics
import sys
from contextlib import ExitStack

from common import comparison
from common.comparison import OURS, SIZES, Runner, Work
from common.report import MIB, microseconds, print_table, size_name

LIBRARIES = {OURS: "through-torch", "Gloo": "gloo"}
TARGETS = {8: 20, 16 * MIB: 3}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--trials", type=int, default=21, help="for each backend and size")
    options = parser.parse_args()
    comparison.set_deadline()
    rows, met, ranks = [], True, options.ranks
    with ExitStack() as stack:
        jobs = {
            name: stack.enter_context(
                comparison.start(comparison.under_our_launcher(ranks, each), ranks)
            )
            for name, each in LIBRARIES.items()
        }
        for size in SIZES[: SIZES.index(max(TARGETS)) + 1]:
            runners = {name: Runner(job, Work("all_reduce", size)) for name, job in jobs.items()}
            seconds = comparison.measure(runners, options.trials).values()
            ours, gloo = map(statistics.median, seconds)
            met &= gloo / ours >= TARGETS.get(size, 0)
            rows.append([size_name(size), *map(microseconds, seconds), f"{gloo / ours:,.1f}"])
    print_table(f"{ranks} ranks: µs per call", ["size", *LIBRARIES, "times faster"], rows)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
