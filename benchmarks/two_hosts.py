"""In-place float32 all-reduce on 2 hosts of 4 ranks, beside mpi4py's on the world communicator.

The hosts are network namespaces, which takes root. MPI uses TCP between them and its own shared
memory inside, and yields when idle. Each MPI that `make test` installs runs with its default
algorithm, and tuned. All jobs stay alive and their trials are interleaved, so that the machine's
drift affects them alike. Each size's result is verified. The target is that, from 1 MiB up,
orthostrat is 1.3 times as fast on each MPI as the fastest of those four.
"""

import argparse
import math
import statistics
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Listener
from pathlib import Path
from typing import NamedTuple

from common import comparison
from common.comparison import RANK_SCRIPT, Job, Runner, Work
from common.report import KIB, MIB, Target, microseconds, print_table, print_targets, size_name

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.hosts import Hosts, two_hosts
from support.mpis import MPICH, OPENMPI, Mpi
from support.processes import started

RANKS_PER_HOST = 4
TARGET, TARGET_FROM = 1.3, MIB


class JobSpec(NamedTuple):
    library: str
    mpi: Mpi
    settings: dict[str, str]


OURS, UNCHECKED, DEFAULT, TUNED = WAYS = ("orthostrat", "check=False", "default", "tuned")
# Both MPIs allocate a buffer in every call, which glibc would map and fault in anew each time.
KEPT_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
# Not for MPICH, which then stops yielding.
NO_LOCKS = {"MPI4PY_RC_THREAD_LEVEL": "single"}
# Rabenseifner's algorithm is the fastest of each here, ahead of their own hierarchical ones.
TUNED_MPICH = KEPT_MEMORY | {
    "MPIR_CVAR_ALLREDUCE_DEVICE_COLLECTIVE": "0",
    "MPIR_CVAR_ALLREDUCE_INTRA_ALGORITHM": "reduce_scatter_allgather",
}
TUNED_OPENMPI = KEPT_MEMORY | {
    "OMPI_MCA_coll": "^han",
    "OMPI_MCA_coll_tuned_use_dynamic_rules": "1",
    "OMPI_MCA_coll_tuned_allreduce_algorithm": "rabenseifner",
}
SPECS = {
    ("MPICH", OURS): JobSpec("orthostrat", MPICH, {}),
    ("MPICH", UNCHECKED): JobSpec("unchecked", MPICH, {}),
    ("MPICH", DEFAULT): JobSpec("mpi", MPICH, {}),
    ("MPICH", TUNED): JobSpec("mpi", MPICH, TUNED_MPICH),
    ("Open MPI", OURS): JobSpec("orthostrat", OPENMPI, {}),
    ("Open MPI", UNCHECKED): JobSpec("unchecked", OPENMPI, {}),
    ("Open MPI", DEFAULT): JobSpec("mpi", OPENMPI, NO_LOCKS),
    ("Open MPI", TUNED): JobSpec("mpi", OPENMPI, NO_LOCKS | TUNED_OPENMPI),
}

Key = tuple[str, str]


@contextmanager
def start(hosts: Hosts, spec: JobSpec) -> Iterator[Job]:
    ranks = 2 * RANKS_PER_HOST
    with Listener(backlog=ranks) as listener:
        arguments = (RANK_SCRIPT, spec.library, listener.address)
        launch = hosts.mpi_job(spec.mpi, RANKS_PER_HOST, *arguments, env=spec.settings)
        with started(*launch) as finish:
            job = [listener.accept() for _ in range(ranks)]
            try:
                yield job
            finally:
                for rank in job:
                    rank.send(None)
                sys.stderr.write(finish().stderr)


def report(results: dict[int, dict[Key, list[float]]]) -> None:
    least = math.inf
    for mpi in ("MPICH", "Open MPI"):
        rows = []
        for size, by_job in results.items():
            median = {key: statistics.median(seconds) for key, seconds in by_job.items()}
            baselines = (
                median[mpi, DEFAULT],
                min(median[mpi, DEFAULT], median[mpi, TUNED]),
                min(seconds for (_, way), seconds in median.items() if way in (DEFAULT, TUNED)),
            )
            speedups = [seconds / median[mpi, OURS] for seconds in baselines]
            if size >= TARGET_FROM:
                least = min(least, *speedups)
            times = [microseconds(by_job[mpi, way]) for way in WAYS]
            rows.append([size_name(size), *times, *(f"{speedup:.2f}" for speedup in speedups)])
        title = f"{mpi}: µs per call, and our speed-up over"
        print_table(title, ["size", *WAYS, "default", "its best", "either's"], rows)
    print_targets([Target(f"least speed-up from {size_name(TARGET_FROM)}", least, TARGET)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = [64 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB]
    parser.add_argument("--sizes", type=int, nargs="+", default=sizes, help="in bytes")
    parser.add_argument("--trials", type=int, default=15, help="for each library and size")
    options = parser.parse_args()
    comparison.set_deadline()
    with two_hosts() as hosts, ExitStack() as stack:
        jobs = {key: stack.enter_context(start(hosts, spec)) for key, spec in SPECS.items()}
        results = {
            size: comparison.measure(
                {key: Runner(job, Work("all_reduce", size)) for key, job in jobs.items()},
                options.trials,
                0.04,
            )
            for size in options.sizes
        }
    report(results)


if __name__ == "__main__":
    main()
