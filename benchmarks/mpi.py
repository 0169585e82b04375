"""In-place all-reduce on the MPI backend, with and without comparing calls, and mpi4py's.

Trials of a few milliseconds alternate in the same processes, and mpi4py's call is non-blocking, on
the same MPI. Each size's result is verified.
"""

import argparse

from common import comparison
from common.comparison import OURS, SIZES, JobSpec, Runner, Work
from common.report import KIB, Target, microseconds, print_table, print_targets, size_name

FORMS = {OURS: "plain", "check=False": "unchecked", "mpi4py": "nonblocking"}
TARGET = 1.1
RATIOS = {(OURS, "check=False"): 64 * KIB, ("check=False", "mpi4py"): 4 * KIB}
"""With the size from which each must meet the target."""


def compare(name: str, mpi: JobSpec, ranks: int, collective: str, trials: int) -> None:
    rows, worst = [], dict.fromkeys(RATIOS, 0.0)
    environment = {**mpi.environment, "MPI4PY_RC_THREAD_LEVEL": "multiple"}
    with comparison.start(JobSpec(mpi.launcher, "on-mpi", environment), ranks) as job:
        for size in SIZES[: SIZES.index(comparison.largest_size(ranks)) + 1]:
            runners = {n: Runner(job, Work(collective, size, form)) for n, form in FORMS.items()}
            seconds = comparison.measure(runners, trials)
            rows.append([size_name(size), *map(microseconds, seconds.values())])
            for (one, other), least_size in RATIOS.items():
                ratio = comparison.ratio(seconds[one], seconds[other])
                worst[one, other] = max(worst[one, other], ratio * (size >= least_size))
                rows[-1].append(f"{ratio:.2f}")
    heads = ["size", *FORMS, *map(" over ".join, RATIOS)]
    print_table(f"{name}, {ranks} ranks: µs per {collective}", heads, rows)
    print_targets(
        Target(
            f"{' over '.join(pair)}, from {size_name(size)}", worst[pair], TARGET, is_ceiling=True
        )
        for pair, size in RATIOS.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    comparison.add_mpi_options(parser)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2])
    parser.add_argument("--collective", default="all_reduce")
    parser.add_argument("--trials", type=int, default=21, help="for each call and size")
    options = parser.parse_args()
    comparison.set_deadline()
    for ranks in options.ranks:
        for name, mpi in comparison.mpis(ranks, options).items():
            compare(name, mpi, ranks, options.collective, options.trials)


if __name__ == "__main__":
    main()
