"""What a job's first all-reduces add to a rank's peak resident memory, beside Gloo and MPI."""

import argparse

from common import comparison
from common.comparison import OURS, Runner, Work
from common.report import MIB, print_table, size_name


def mebibytes_added(spec: comparison.JobSpec, ranks: int, size: int) -> str:
    with comparison.start(spec, ranks) as job:
        return f"{Runner(job, Work('all_reduce', size, 'memory')).run_trial(1) / MIB:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    comparison.add_mpi_options(parser)
    options = parser.parse_args()
    comparison.set_deadline()
    rows = []
    for ranks in (2, 8):
        specs = {
            name: comparison.under_our_launcher(ranks, name.lower()) for name in (OURS, "Gloo")
        }
        specs |= comparison.mpis(ranks, options)
        for size in (MIB, comparison.largest_size(ranks)):
            added = [mebibytes_added(each, ranks, size) for each in specs.values()]
            rows.append([str(ranks), size_name(size), *added])
    print_table("The most MiB added to any rank", ["ranks", "size", *specs], rows)


if __name__ == "__main__":
    main()
