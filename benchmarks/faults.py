"""The fault matrix: random programs in which one rank goes wrong, once all have joined.

A trial passes if every rank ends in time, none gets a wrong result, and each error's culprits are
the planted rank alone, or both members where a group of two disagrees. Healthy trials have random
delays instead, and pass if nothing is raised. Exits with 1 unless all pass and leave nothing.
Other jobs' sockets and files in /dev/shm would count as left, so run it alone.

Programs end with verify(). On MPI, the launcher may end the job at a death. On the stand-in for
NCCL, where calls that differ finish over garbage or hang, a wrong result may return but must not
get past verify(). On both, culprits are counted but not required. On Gloo nothing is required.
"""

import argparse
import json
import os
import random
import select
import socket
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from common.fault_ranks import BACKENDS, DEADLINE, MPIS, STAND_INS, forked, under_mpiexec
from common.fault_trials import FAULTS, HEALTHY, SIGNALS, Trial, make_trial
from common.report import print_table

EXACT = ("right", "both of two")
CAUGHT = (*EXACT, "other culprits", "error", "job ended")


def receive_report(connection: socket.socket, deadline: float) -> dict[str, Any]:
    if not select.select([connection], [], [], max(0, deadline - time.monotonic()))[0]:
        return {"error": "hang"}
    return dict(json.loads(connection.recv(1 << 16) or b'{"error": "crash"}'))


class Outcome(NamedTuple):
    verdict: str
    seconds: float
    details: str


def judge(trial: Trial, reports: dict[int, dict[str, Any]], backend: str) -> str:
    is_ended = backend in MPIS and trial.fault in ("kill", "exit")
    errors = {report["error"] for report in reports.values()}
    for error, verdict in [
        ("hang", "hang"),
        ("WrongResultError", "wrong result"),
        ("crash", "job ended" if is_ended else "crash"),
    ]:
        if error in errors:
            return verdict
    if trial.fault == HEALTHY:
        return "right" if errors == {None} else "false alarm"
    if None in errors:
        return "unnoticed"
    blamed = {tuple(sorted(report["culprits"] or ())) for report in reports.values()}
    if blamed == {(trial.planted,)}:
        return "right"
    allowed = {tuple(sorted({trial.planted, other})) for other in (trial.planted, *trial.partners)}
    return "both of two" if blamed <= allowed else "error" if blamed == {()} else "other culprits"


def run_trial(seed: int, fault: str, backend: str) -> Outcome:
    trial = make_trial(seed, fault)
    starting = under_mpiexec if backend in MPIS else forked
    with tempfile.TemporaryDirectory() as folder, starting(trial, folder, backend) as ranks:
        for _, connection in ranks:
            connection.settimeout(DEADLINE)
            if connection.recv(16) != b"joined":
                raise RuntimeError(f"{fault}, seed {seed}: a rank could not join")
        start = time.monotonic()
        for _, connection in ranks:
            connection.send(b"!")
        if fault in SIGNALS:
            time.sleep(random.Random(seed).random() ** 2 * 0.005 * len(ranks))
            os.kill(ranks[trial.planted][0], SIGNALS[fault])
            start = time.monotonic()
        reports = {
            rank: receive_report(connection, start + DEADLINE)
            for rank, (_, connection) in enumerate(ranks)
            if rank != trial.planted or fault not in FAULTS[:4]
        }
    seconds = max(report.get("at", start) for report in reports.values()) - start
    told = (f"\n  rank {rank}: {report}" for rank, report in reports.items())
    details = f"{fault}, seed {seed}: rank {trial.planted} at call {trial.at}:{''.join(told)}"
    return Outcome(judge(trial, reports, backend), seconds, details)


def list_leftovers() -> set[str]:
    sockets = Path("/proc/net/unix").read_text().split()
    return {*os.listdir("/dev/shm"), *(name for name in sockets if "orthostrat" in name)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100, help="of each fault (default: 100)")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--side-by-side", type=int, default=8)
    parser.add_argument("--only", choices=[*FAULTS, HEALTHY], action="append")
    parser.add_argument("--backend", choices=BACKENDS, default="shm")
    options = parser.parse_args()
    backend = options.backend
    if backend == "gloo":
        __import__("common.gloo_programs")
    if backend in STAND_INS:
        __import__("standin").build()  # Once, rather than in every rank.
    before, rows, passed = list_leftovers(), [], True
    with ProcessPoolExecutor(options.side_by_side) as pool:
        for fault in options.only or [*FAULTS, *[HEALTHY] * (backend != "gloo")]:
            count = options.trials * (len(FAULTS) if fault == HEALTHY else 1)
            seeds = range(options.first_seed, options.first_seed + count)
            outcomes = list(pool.map(run_trial, seeds, [fault] * count, [backend] * count))
            for each in outcomes:
                if (
                    each.verdict not in (EXACT if backend == "shm" else CAUGHT)
                    and backend != "gloo"
                ):
                    passed = False
                    print(each.verdict, each.details, file=sys.stderr)
            verdicts = Counter(each.verdict for each in outcomes).most_common()
            times = [each.seconds for each in outcomes]
            told = ", ".join(f"{number:,} {verdict}" for verdict, number in verdicts)
            rows.append([fault, told, f"{statistics.median(times):.2f}", f"{max(times):.2f}"])
    print_table(
        "Trials, and seconds from the signal or the first call to the last error",
        ["", "", "median", "most"],
        rows,
    )
    left = list_leftovers() - before
    print(f"\nLeft behind: {', '.join(left) or 'nothing'}")
    return 0 if passed and not left else 1


if __name__ == "__main__":
    sys.exit(main())
