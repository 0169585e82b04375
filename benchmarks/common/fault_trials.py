"""The trials of the fault matrix: a random program, and how one rank goes wrong in it."""

import random
import signal
from dataclasses import dataclass, replace

from common import programs
from common.programs import Call, Program

SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}
FAULTS = [*SIGNALS, "exit", "exception", "skipped call", "swapped calls"]
FAULTS += [f"wrong {what}" for what in ("size", "type", "root", "reduction")]
HEALTHY = "healthy"
LENGTH = 12


@dataclass(frozen=True)
class Trial:
    seed: int
    fault: str
    program: Program
    planted: int
    at: int
    faulty: list[Call]
    """The planted rank's calls."""
    partners: set[int]
    """With which it is one of two in a faulty call."""


def inject(fault: str, program: Program, planted: int, at: int) -> list[Call] | None:
    """None if the fault would change nothing there."""
    calls, (call, following) = list(program.calls), program.calls[at : at + 2]
    members = program.members(call, planted)
    if len(members) < 2:
        return None
    if fault == "skipped call":
        del calls[at]
    elif fault == "swapped calls":
        if len(set(members) & set(program.members(following, planted))) < 2:
            return None
        calls[at : at + 2] = following, call
    elif fault == "wrong size":
        calls[at] = replace(call, count=call.count + 1)
    elif fault == "wrong type":
        calls[at] = replace(call, dtype=programs.TYPES[programs.TYPES.index(call.dtype) ^ 1])
    elif fault == "wrong root":
        calls[at] = replace(call, root=(call.root + 1) % len(members))
        return calls if call.method in programs.ROOTED else None
    elif fault == "wrong reduction":
        calls[at] = replace(call, reduction="max" if call.reduction == "sum" else "sum")
        return calls if call.method in programs.REDUCING else None
    return calls


def make_trial(seed: int, fault: str) -> Trial:
    rng = random.Random(f"{seed} {fault}")
    while True:
        size = rng.randint(2, 8)
        program = programs.make_program(rng, size, LENGTH, most_lag=2 * (fault == HEALTHY))
        planted, at = rng.randrange(size), rng.randrange(LENGTH - 1)
        if faulty := inject(fault, program, planted, at):
            touched = program.calls[at : at + 1 + (fault == "swapped calls")]
            # Skipping the call before a transfer looks just like the partner skipping the transfer.
            if fault == "skipped call" and program.calls[at + 1].method == "transfer":
                touched = program.calls[at : at + 2]
            groups = [program.members(call, planted) for call in touched]
            disagrees = faulty != program.calls
            partners = {rank for group in groups if len(group) == 2 and disagrees for rank in group}
            return Trial(seed, fault, program, planted, at, faulty, partners - {planted})
