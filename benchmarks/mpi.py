"""In-place all-reduce on the MPI backend, with and without comparing calls, and mpi4py's.

Trials of a few milliseconds alternate in the same processes, and mpi4py's call is non-blocking, on
the same MPI. Each size's result is verified. Exits with 1 if, from 4 KiB up, ours with check=False
takes over 1.1 times as long as mpi4py's, or if from 64 KiB up comparing adds over 10%.
"""

import argparse
import operator
import statistics
import sys

from common import comparison
from common.comparison import OURS, SIZES, JobSpec, Runner, Work
from common.report import KIB, microseconds, print_table, size_name

FORMS = {OURS: "plain", "check=False": "unchecked", "mpi4py": "nonblocking"}
TARGET = 1.1
RATIOS = {(OURS, "check=False"): 64 * KIB, ("check=False", "mpi4py"): 4 * KIB}
"""With the size from which each must meet the target."""


def compare(name: str, mpi: JobSpec, ranks: int, collective: str, trials: int) -> bool:
    """Prints the table, and returns whether the targets were met."""
    rows, worst = [], dict.fromkeys(RATIOS, 0.0)
    environment = {**mpi.environment, "MPI4PY_RC_THREAD_LEVEL": "multiple"}
    with comparison.start(JobSpec(mpi.launcher, "on-mpi", environment), ranks) as job:
        for size in SIZES[: SIZES.index(comparison.largest_size(ranks)) + 1]:
            runners = {n: Runner(job, Work(collective, size, form)) for n, form in FORMS.items()}
            seconds = comparison.measure(runners, trials)
            rows.append([size_name(size), *map(microseconds, seconds.values())])
            for (one, other), least_size in RATIOS.items():
                # Trial by trial, as the machine's speed jumps between levels.
                ratio = statistics.median(map(operator.truediv, seconds[one], seconds[other]))
                worst[one, other] = max(worst[one, other], ratio * (size >= least_size))
                rows[-1].append(f"{ratio:.2f}")
    heads = ["size", *FORMS, *map(" over ".join, RATIOS)]
    print_table(f"{name}, {ranks} ranks: µs per {collective}", heads, rows)
    for pair, least_size in RATIOS.items():
        print(f"\nWorst of {' over '.join(pair)} from {size_name(least_size)}: {worst[pair]:.2f}")
    return max(worst.values()) <= TARGET


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    comparison.add_mpi_options(parser)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2])
    parser.add_argument("--collective", default="all_reduce")
    parser.add_argument("--trials", type=int, default=21, help="for each call and size")
    options = parser.parse_args()
    comparison.set_deadline()
    met = [
        compare(name, mpi, ranks, options.collective, options.trials)
        for ranks in options.ranks
        for name, mpi in comparison.mpis(ranks, options.mpich, options.openmpi).items()
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
