"""In-place float32 all-reduce, beside Gloo, MPICH and Open MPI in one run.

All four jobs stay alive and take turns of a few milliseconds, so that the machine's drift hits them
alike. Each size's result is verified. Exits with 1 unless orthostrat is the fastest at every size.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection, Listener
from pathlib import Path
from typing import Any, NamedTuple

RANK_SCRIPT = str(Path(__file__).with_name("all_reduce_rank.py"))
KIB, MIB = 1 << 10, 1 << 20
SIZES = (8, 64, 512, 4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB)
LARGEST = {2: 64 * MIB, 8: 16 * MIB}
OURS = "orthostrat"
TURN_SECONDS = 0.02
DEADLINE = 900


class Contender(NamedTuple):
    command: list[str]
    environment: dict[str, str]


def contenders(ranks: int, mpich: Path, openmpi: Path) -> dict[str, Contender]:
    """Each with the settings that suit this number of ranks on this machine."""
    crowded = ranks > len(os.sched_getaffinity(0))
    run = [sys.executable, "-m", "orthostrat", "run", "-n", str(ranks), RANK_SCRIPT]

    def mpiexec(prefix: Path, *options: str) -> list[str]:
        launcher, python = str(prefix / "bin/mpiexec"), str(prefix / "bin/python")
        return [launcher, *options, "-n", str(ranks), python, RANK_SCRIPT, "mpi"]

    binding = ("--bind-to", "none" if crowded else "core")
    return {
        OURS: Contender([*run, OURS], {}),
        "Gloo": Contender([*run, "gloo"], {"GLOO_SOCKET_IFNAME": "lo"}),
        "MPICH": Contender(
            mpiexec(mpich, *binding), {"MPIR_CVAR_ENABLE_HEAVY_YIELD": str(int(crowded))}
        ),
        "Open MPI": Contender(
            mpiexec(openmpi, *binding, "--allow-run-as-root", "--oversubscribe"),
            {
                "OMPI_MCA_pml": "ob1",
                "OMPI_MCA_btl": "self,sm",
                "OMPI_MCA_mpi_yield_when_idle": str(int(crowded)),
            },
        ),
    }


class Turn(NamedTuple):
    seconds: float
    """Per call, on the slowest rank."""
    memory: int
    """The most that any rank's peak has grown since its tensor was allocated."""


Job = list["Connection[Any, Any]"]


@contextmanager
def start(contender: Contender, ranks: int, largest: int) -> Iterator[Job]:
    with Listener(backlog=ranks) as listener:
        launcher = subprocess.Popen(
            [*contender.command, str(listener.address), str(largest)],
            env={**os.environ, "OMP_NUM_THREADS": "1", **contender.environment},
            stdin=subprocess.DEVNULL,
        )
        try:
            job = [listener.accept() for _ in range(ranks)]
            yield job
            for rank in job:
                rank.send(None)
            launcher.wait()
        finally:
            launcher.terminate()


def take_turn(job: Job, size: int, calls: int) -> Turn:
    for rank in job:
        rank.send((size, calls))
    seconds, memory = zip(*(rank.recv() for rank in job), strict=True)
    return Turn(max(seconds), max(memory))


def calls_per_turn(job: Job, size: int) -> int:
    calls = 2
    while take_turn(job, size, calls).seconds * calls < TURN_SECONDS:
        calls *= 2
    return calls


def measure(jobs: dict[str, Job], size: int, turns: int) -> dict[str, list[Turn]]:
    calls = {name: calls_per_turn(job, size) for name, job in jobs.items()}
    results: dict[str, list[Turn]] = {name: [] for name in jobs}
    for _ in range(turns):
        for name, job in jobs.items():
            results[name].append(take_turn(job, size, calls[name]))
    return results


def size_name(size: int) -> str:
    unit, name = (MIB, "MiB") if size >= MIB else (KIB, "KiB") if size >= KIB else (1, "B")
    return f"{size // unit} {name}"


def print_table(title: str, heading: list[str], rows: list[list[str]]) -> None:
    print(f"\n{title}\n")
    for row in [heading, ["---"] * len(heading), *rows]:
        print("|", " | ".join(cell.rjust(10) for cell in row), "|")


def compare(ranks: int, options: argparse.Namespace) -> bool:
    """Prints the tables, and returns whether we were the fastest throughout."""
    sizes = [size for size in SIZES if size <= LARGEST.get(ranks, min(LARGEST.values()))]
    field = contenders(ranks, options.mpich, options.openmpi)
    with ExitStack() as stack:
        jobs = {
            name: stack.enter_context(start(contender, ranks, sizes[-1]))
            for name, contender in field.items()
        }
        results = {size: measure(jobs, size, options.turns) for size in sizes}
    times, memory, leads = [], [], []
    for size, turns in results.items():
        median = {name: statistics.median(turn.seconds for turn in turns[name]) for name in field}
        leads.append(min(median[name] for name in field if name != OURS) / median[OURS])
        cells = [f"{seconds * 1e6:,.{2 if seconds < 1e-4 else 0}f}" for seconds in median.values()]
        times.append([size_name(size), *cells, f"{leads[-1]:.2f}"])
        memory.append([size_name(size), *(f"{turns[name][-1].memory / MIB:.1f}" for name in field)])
    print_table(f"{ranks} ranks: median µs per call", ["size", *field, "lead"], times)
    print(f"\nLead over the best peer, geometric mean: {statistics.geometric_mean(leads):.2f}")
    print_table(f"{ranks} ranks: peak MiB added to a rank", ["size", *field], memory[-4:])
    return min(leads) > 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for library in ("mpich", "openmpi"):
        parser.add_argument(
            f"--{library}",
            type=Path,
            required=True,
            help=f"a virtual environment with {library}, mpi4py and numpy",
        )
    parser.add_argument("--ranks", type=int, nargs="+", default=list(LARGEST))
    parser.add_argument("--turns", type=int, default=21, help="for each library and size")
    options = parser.parse_args()
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"not finished after {DEADLINE} s"))
    signal.alarm(DEADLINE)
    fastest = [compare(ranks, options) for ranks in options.ranks]
    return 0 if all(fastest) else 1


if __name__ == "__main__":
    sys.exit(main())
