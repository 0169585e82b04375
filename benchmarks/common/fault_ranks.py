"""The ranks of a trial of the fault matrix: how they are started, and what each of them does."""

import json
import os
import random
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import orthostrat

# mpiexec runs this file as a script.
sys.path.extend(str(Path(__file__).parents[2] / name) for name in ("benchmarks", "tests"))
from common import programs
from common.fault_trials import HEALTHY, LENGTH, SIGNALS, Trial, make_trial
from common.programs import Call

TIMEOUT, LONGEST_DELAY, DEADLINE = 5, 3.2, 60
MPIS, STAND_INS = ("mpich", "openmpi"), ("standin", "standin-on-two-hosts")
BACKENDS = ("shm", *MPIS, *STAND_INS, "gloo")

Ranks = list[tuple[int, socket.socket]]
"""Each one's process, and a socket on which it is started and reports."""


def fault_hook(trial: Trial, rank: int) -> Callable[[Call], None]:
    rng = random.Random(f"{trial.seed} {rank}")

    def before(call: Call) -> None:
        is_due = rank == trial.planted and call.number == trial.at
        if trial.fault == HEALTHY:
            # Some outlast the time after which a deadlock is looked for.
            time.sleep(LONGEST_DELAY if is_due and trial.seed % 4 == 0 else rng.random() ** 8 / 10)
        elif trial.fault in SIGNALS and rank == trial.planted and call.number == LENGTH - 1:
            signal.pause()
        elif is_due and trial.fault == "exit":
            os._exit(0)
        elif is_due and trial.fault == "exception":
            raise ZeroDivisionError

    return before


def join(trial: Trial, rank: int, folder: str, backend: str) -> Any:
    """Returns what makes the calls. All settings but the timeout are the defaults."""
    layout = trial.program.layout
    timeout = DEADLINE / 2 if trial.fault == HEALTHY else TIMEOUT
    if backend == "gloo":
        return sys.modules["common.gloo_programs"].Gloo(trial.program, rank, folder, timeout)
    if backend in MPIS:
        orthostrat.init("mpi", timeout=timeout)
        return programs.Ours(layout)
    os.environ |= {"ORTHOSTRAT_JOB_ID": folder, "LOCAL_RANK": str(rank)}
    if backend == "standin-on-two-hosts":
        os.environ |= {"ORTHOSTRAT_HOST_ID": str(rank % 2), "ORTHOSTRAT_STORE": f"{folder}/store"}
    orthostrat.init(rank=rank, world_size=layout.size, timeout=timeout)
    if backend == "shm":
        return programs.Ours(layout)
    import standin
    from support.backends import StandIn

    memory = StandIn(None)
    standin.ignore_mismatches()
    return programs.InMemoryOf(layout, memory)


def run_rank(trial: Trial, rank: int, folder: str, backend: str, connection: socket.socket) -> None:
    library = join(trial, rank, folder, backend)
    connection.send(b"joined")
    connection.recv(1)
    calls = trial.faulty if rank == trial.planted else trial.program.calls
    report: dict[str, Any] = {"error": None}
    try:
        wrong = programs.find_wrong(trial.program, calls, rank, library, fault_hook(trial, rank))
        # On NCCL a wrong result may return, as long as it does not get past verify().
        first = list(wrong)[:1] if backend in STAND_INS else next(wrong, None)
        if backend in STAND_INS or not (first or backend == "gloo"):
            orthostrat.verify()
        if first:
            raise programs.WrongResultError(f"rank {rank}: {first}")
    except Exception as error:
        told = {"culprits": getattr(error, "culprits", None), "message": str(error)}
        report = {"error": type(error).__name__, "at": time.monotonic(), **told}
    orthostrat.shutdown()
    connection.send(json.dumps(report).encode())


def fork_rank(trial: Trial, rank: int, folder: str, backend: str) -> tuple[int, socket.socket]:
    ours, its = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with its:
        if (pid := os.fork()) == 0:
            try:
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
                run_rank(trial, rank, folder, backend, its)
            finally:
                os._exit(0)
    return pid, ours


@contextmanager
def forked(trial: Trial, folder: str, backend: str) -> Iterator[Ranks]:
    ranks = [fork_rank(trial, rank, folder, backend) for rank in range(trial.program.layout.size)]
    try:
        yield ranks
    finally:
        for pid, connection in ranks:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            connection.close()


@contextmanager
def under_mpiexec(trial: Trial, folder: str, backend: str) -> Iterator[Ranks]:
    from support.mpis import Mpi
    from support.processes import private_disk

    size = trial.program.layout.size
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener, ExitStack() as stack:
        listener.bind(f"{folder}/socket")
        listener.listen(size)
        listener.settimeout(DEADLINE)
        arguments = (__file__, trial.seed, trial.fault, folder, backend)
        # MPICH leaves files there when it is killed.
        prefix = private_disk("/dev/shm", "1g")
        stack.enter_context(Mpi(backend).start(size, *arguments, prefix=prefix))
        connections = [stack.enter_context(listener.accept()[0]) for _ in range(size)]
        by_rank = sorted(
            (json.loads(connection.recv(64)), connection) for connection in connections
        )
        yield [(pid, connection) for (_, pid), connection in by_rank]


def run_under_mpiexec(seed: str, fault: str, folder: str, backend: str) -> None:
    rank = int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(f"{folder}/socket")
        connection.send(json.dumps([rank, os.getpid()]).encode())
        run_rank(make_trial(int(seed), fault), rank, folder, backend, connection)
        connection.recv(
            1
        )  # Exiting after a failure would abort the others before they have reported.


if __name__ == "__main__":
    run_under_mpiexec(*sys.argv[1:])
