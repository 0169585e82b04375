"""Keeps a job of each library alive and interleaves their trials, so drift affects them alike."""

import argparse
import importlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.connection import Connection, Listener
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


def under_our_launcher(ranks: int, library: str) -> JobSpec:
    launcher = [sys.executable, "-m", "orthostrat", "run", "-n", str(ranks)]
    return JobSpec(launcher, library, {"GLOO_SOCKET_IFNAME": "lo"})


def mpis(ranks: int, mpich: Path, openmpi: Path) -> dict[str, JobSpec]:
    """Each with the settings that suit this number of ranks on this machine."""
    crowded = ranks > len(os.sched_getaffinity(0))
    placing = ["--bind-to", "none" if crowded else "core", "-n", str(ranks)]

    def mpiexec(prefix: Path, *options: str) -> list[str]:
        return [str(prefix / "bin/mpiexec"), *options, *placing, str(prefix / "bin/python")]

    # Both allocate in every large call, and would otherwise fault those pages in each time.
    both = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
    no_locks = {"MPI4PY_RC_THREAD_LEVEL": "single"}
    return {
        # Without its locks, MPICH never yields.
        "MPICH": JobSpec(
            mpiexec(mpich),
            "mpi",
            both | ({"MPIR_CVAR_ENABLE_HEAVY_YIELD": "1"} if crowded else no_locks),
        ),
        "Open MPI": JobSpec(
            mpiexec(openmpi, "--allow-run-as-root", "--oversubscribe"),
            "mpi",
            {
                **both,
                **no_locks,
                "OMPI_MCA_pml": "ob1",
                "OMPI_MCA_btl": "self,sm",
                "OMPI_MCA_mpi_yield_when_idle": str(int(crowded)),
            },
        ),
    }


def without_kernel_copies(open_mpi: JobSpec) -> JobSpec:
    """Copying twice through large fragments is faster at some sizes, and slower at others."""
    fragments = {
        f"OMPI_MCA_btl_sm_{each}": str(128 * KIB) for each in ("eager_limit", "max_send_size")
    }
    return open_mpi._replace(
        environment={**open_mpi.environment, **fragments, "OMPI_MCA_smsc": "^cma"}
    )


def add_mpi_options(parser: argparse.ArgumentParser) -> None:
    for library in ("mpich", "openmpi"):
        wanted = f"a virtual environment with {library} and mpi4py, and all that this one has"
        parser.add_argument(f"--{library}", type=Path, required=True, help=wanted)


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
    with Listener(backlog=ranks) as listener:
        launcher = subprocess.Popen(
            [*spec.launcher, RANK_SCRIPT, spec.library, str(listener.address)],
            env={**os.environ, "OMP_NUM_THREADS": "1", **spec.environment},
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


class Work(NamedTuple):
    collective: str
    size: int
    """The bytes of the larger buffer, if it were float32."""
    form: str = "plain"
    """How the call is made, in that library's words."""
    dtype: str = "float32"


class Runner(NamedTuple):
    job: Job
    work: Work

    def run_trial(self, calls: int) -> float:
        """Seconds per call on the slowest rank, or for the form "memory", the most bytes added."""
        for rank in self.job:
            rank.send((tuple(self.work), calls))
        return max(float(rank.recv()) for rank in self.job)

    def count_calls_per_trial(self, seconds: float) -> int:
        calls = 1
        while self.run_trial(calls) * calls < seconds:
            calls *= 2
        return calls


Name = TypeVar("Name")


def measure(
    runners: Mapping[Name, Runner], trials: int, trial_seconds: float = 0.01
) -> dict[Name, list[float]]:
    calls = {name: runner.count_calls_per_trial(trial_seconds) for name, runner in runners.items()}
    seconds: dict[Name, list[float]] = {name: [] for name in runners}
    for _ in range(trials):
        for name, runner in runners.items():
            seconds[name].append(runner.run_trial(calls[name]))
    return seconds
