"""A script for `orthostrat check`: the fault matrix's trials with a given fault and seeds."""

import os
import random
import sys
from dataclasses import replace
from pathlib import Path

import orthostrat

sys.path.append(str(Path(__file__).parents[1]))
from common import programs
from common.fault_trials import LENGTH, SIGNALS, Trial, make_trial
from common.programs import Call

REORDERED = "reordered tasks"
"""One rank starts two calls on different groups in the other order, which passes on CPUs."""


def make(seed: int, fault: str) -> Trial:
    if fault != REORDERED:
        return make_trial(seed, fault)
    rng = random.Random(seed)
    while True:
        trial = make_trial(rng.getrandbits(32), "swapped calls")
        one, other = trial.program.calls[trial.at : trial.at + 2]
        if one.axes != other.axes and trial.at + 2 < LENGTH:
            break

    def overlapped(calls: list[Call]) -> list[Call]:
        return [replace(call, lag=1) if call in (one, other) else call for call in calls]

    program = replace(trial.program, calls=overlapped(trial.program.calls))
    return replace(trial, fault=fault, program=program, faulty=overlapped(trial.faulty))


def run(seed: int, fault: str) -> None:
    trial, rank = make(seed, fault), orthostrat.get_rank()

    def before(call: Call) -> None:
        if rank != trial.planted or call.number != trial.at:
            return
        if fault in SIGNALS:
            os.kill(os.getpid(), SIGNALS[fault])
        elif fault == "exit":
            os._exit(0)
        elif fault == "exception":
            raise ZeroDivisionError

    calls = trial.faulty if rank == trial.planted else trial.program.calls
    programs.run(trial.program, calls, rank, programs.Ours(trial.program.layout), before)


if __name__ == "__main__":
    for seed in sys.argv[2:]:
        run(int(seed), sys.argv[1])
        orthostrat.shutdown()  # The next program has a job and a strategy of its own.
