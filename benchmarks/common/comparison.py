"""Keeps a job of each library alive and interleaves their trials, so drift affects them alike."""

import argparse
import importlib
import math
import operator
import os
import signal
import statistics
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from common.report import KIB, MIB

RANK_SCRIPT = str(Path(__file__).with_name("comparison_rank.py"))
SIZES = (8, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 64 * MIB)
OURS = "orthostrat"
DEADLINE = 1800


def largest_size(ranks: int) -> int:
    return 64 * MIB if ranks == 2 else 16 * MIB


class JobSpec(NamedTuple):
    launcher: list[str]
    """Up to the script's name."""
    library: str
    environment: Mapping[str, str] = {}


def cores() -> list[int]:
    """One of the allowed CPUs on each physical core."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    allowed = sorted(os.sched_getaffinity(0), reverse=True)
    return sorted({Path(siblings.format(cpu)).read_text(): cpu for cpu in allowed}.values())


def is_crowded(ranks: int) -> bool:
    return ranks > len(os.sched_getaffinity(0))


def under_our_launcher(ranks: int, library: str, bound: bool = False) -> JobSpec:
    launcher = [sys.executable, "-m", "orthostrat", "run", "-n", str(ranks)]
    binding = {"BIND_TO": " ".join(map(str, cores()))} if bound else {}
    return JobSpec(launcher, library, {"GLOO_SOCKET_IFNAME": "lo", **binding})


def mpis(
    ranks: int, options: argparse.Namespace, bound: bool | None = None, yielding: bool = False
) -> dict[str, JobSpec]:
    """Those in `options`, each with the settings that suit this number of ranks on this machine."""
    yielding |= is_crowded(ranks)
    bound = not is_crowded(ranks) if bound is None else bound
    binding = ["--bind-to", "core" if bound else "none"]

    def spec(prefix: Path, arguments: list[str], settings: dict[str, str]) -> JobSpec:
        mpiexec, python = (str(prefix.absolute() / "bin" / name) for name in ("mpiexec", "python"))
        # They allocate in every large call, and would otherwise fault those pages in each time.
        kept = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
        return JobSpec([mpiexec, *arguments, "-n", str(ranks), python], "mpi", kept | settings)

    no_locks = {"MPI4PY_RC_THREAD_LEVEL": "single"}
    specs = {}
    if options.mpich:
        # Without its locks, MPICH never yields.
        settings = {"MPIR_CVAR_ENABLE_HEAVY_YIELD": "1"} if yielding else no_locks
        specs["MPICH"] = spec(options.mpich, binding, settings)
    if options.openmpi:
        settings = no_locks | {
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl": "self,sm",
            "OMPI_MCA_mpi_yield_when_idle": str(int(yielding)),
        }
        arguments = ["--allow-run-as-root", "--oversubscribe", *binding]
        specs["Open MPI"] = spec(options.openmpi, arguments, settings)
    if options.impi:
        settings = no_locks | {
            "I_MPI_ROOT": str(options.impi.absolute()),
            "I_MPI_FABRICS": "shm",
            "I_MPI_PIN": str(int(bound)),
            "I_MPI_PIN_DOMAIN": "core",
        }
        if yielding:
            settings |= {"I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1"}
        specs["Intel MPI"] = spec(options.impi, ["-hosts", "localhost"], settings)
    return specs


def without_kernel_copies(open_mpi: JobSpec) -> JobSpec:
    """Copying twice through large fragments is faster at some sizes, and slower at others."""
    fragments = {
        f"OMPI_MCA_btl_sm_{each}": str(128 * KIB) for each in ("eager_limit", "max_send_size")
    }
    return open_mpi._replace(
        environment={**open_mpi.environment, **fragments, "OMPI_MCA_smsc": "^cma"}
    )


def add_mpi_options(parser: argparse.ArgumentParser) -> None:
    for library in ("mpich", "openmpi", "impi"):
        wanted = f"a virtual environment with requirements/{library}.txt, and all that this one has"
        parser.add_argument(f"--{library}", type=Path, help=wanted)


def import_copy(folder: Path, name: str) -> Any:
    """Makes the orthostrat in `folder` the current one. It runs a job of its own beside others."""
    for module in [each for each in sys.modules if each.partition(".")[0] == "orthostrat"]:
        del sys.modules[module]
    sys.path.insert(0, str(folder))
    os.environ["ORTHOSTRAT_JOB_ID"] = os.environ.get("ORTHOSTRAT_JOB_ID", "") + name
    copy = importlib.import_module("orthostrat")
    assert Path(copy._core.__file__).is_relative_to(folder)
    return copy


def set_deadline() -> None:
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"not finished after {DEADLINE} s"))
    signal.alarm(DEADLINE)


Job = list["Connection[Any, Any]"]


@contextmanager
def start(spec: JobSpec, ranks: int) -> Iterator[Job]:
    with Listener(backlog=2 * ranks) as listener:
        address = str(listener.address)
        launcher = subprocess.Popen(
            [*spec.launcher, RANK_SCRIPT, spec.library, address],
            env={**os.environ, "OMP_NUM_THREADS": "1", **spec.environment},
            stdin=subprocess.DEVNULL,
        )

        def stand_in_for_ranks() -> None:
            """Ends the wait for ranks that never started."""
            launcher.wait()
            with suppress(OSError):
                for _ in range(ranks):
                    Client(address).close()

        threading.Thread(target=stand_in_for_ranks, daemon=True).start()
        try:
            job = [listener.accept() for _ in range(ranks)]
            if launcher.returncode is None:
                yield job
                for rank in job:
                    rank.send(None)
            if launcher.wait():
                sys.exit(f"{' '.join(spec.launcher)} failed on {spec.library}")
        finally:
            launcher.terminate()


class Work(NamedTuple):
    collective: str
    size: int
    """The bytes of the larger buffer, if it were float32."""
    form: str = "plain"
    """How the call is made, in that library's words."""
    dtype: str = "float32"
    rewritten: bool = False
    """Whether each rank reads and overwrites its tensor before each call, which is not timed."""
    busy: bool = False
    """Whether a child process of rank 0 computes all the while, as a data loader would."""


class Runner(NamedTuple):
    job: Job
    work: Work

    def run_trial(self, calls: int) -> float:
        """Seconds per call on the slowest rank, or for the form "memory", the most bytes added."""
        for rank in self.job:
            rank.send((tuple(self.work), calls))
        return max(float(rank.recv()) for rank in self.job)


def affinities(job: Job) -> list[set[int]]:
    """The CPUs on which each rank may run."""
    for rank in job:
        rank.send("affinity")
    return [rank.recv() for rank in job]


Name = TypeVar("Name")
LEAST_TRIALS, FAR_SLOWER = 3, 4


def measure(
    runners: Mapping[Name, Runner],
    trials: int,
    trial_seconds: float = 0.01,
    rivals: Sequence[Name] = (),
) -> dict[Name, list[float]]:
    """A rival that is far slower than another in each of the first trials gets no more."""
    calls = dict.fromkeys(runners, 1)

    def run_trial(name: Name) -> float:
        """Corrects the number of calls each time, as a call's time can change a thousandfold."""
        taken = runners[name].run_trial(calls[name])
        calls[name] = min(8 * calls[name], math.ceil(trial_seconds / taken))
        return taken

    for name in runners:
        before = 0
        while calls[name] >= 8 * before:
            before = calls[name]
            run_trial(name)
    seconds: dict[Name, list[float]] = {name: [] for name in runners}
    for trial in range(trials):
        for name in runners:
            seconds[name].append(run_trial(name))
        if trial + 1 == LEAST_TRIALS and rivals:
            best = [min(each) for each in zip(*(seconds[name] for name in rivals), strict=True)]
            runners = {
                name: runner
                for name, runner in runners.items()
                if name not in rivals
                or min(map(operator.truediv, seconds[name], best)) < FAR_SLOWER
            }
    return seconds


def ratio(seconds: Sequence[float], others: Sequence[float]) -> float:
    """Trial by trial, as the machine's speed jumps between levels."""
    return statistics.median(map(operator.truediv, seconds, others))
