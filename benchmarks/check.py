"""`orthostrat check` on the fault matrix's programs, and on a short script at many ranks.

A correct program passes if the check reports nothing, not even a note. A faulty one passes if the
check's first finding is of the right kind, and names the planted rank. Exits with 1 unless all
pass. Each check is forked from this process, which saves starting Python for each.
"""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from common import checked_program
from common.checked_program import REORDERED
from common.fault_trials import FAULTS, HEALTHY
from common.report import print_table

import orthostrat._cli.check.session
from orthostrat._launch import processes

PROGRAMS_PER_CHECK = 50
"""Correct programs of one size run in turn, as forking their ranks would take most of the time."""
OUT_OF_STEP = {"mismatch", "deadlock", "ended-early", "unreceived-send"}
KINDS = {
    "kill": {"ended-early", "unreceived-send"},
    "exit": {"ended-early", "unreceived-send"},
    "stop": {"hang"},
    "exception": {"script-failed"},
    "skipped call": OUT_OF_STEP,
    "swapped calls": OUT_OF_STEP,
    REORDERED: {"gpu-order"},
}
SHORT_SCRIPT = """
import numpy as np
import orthostrat

layout = orthostrat.Layout({"pp": 4, "dp": orthostrat.get_world_size() // 32, "tp": 8})
strategy = orthostrat.OrthogonalStrategy.from_layout(layout)
pp, dp, tp = (strategy.group(axis) for axis in layout.names)
x = np.ones(1024, "float32")
for step in range(10):
    if pp.rank > 0:
        pp.recv(x, pp.rank - 1)
    tp.all_reduce(x, "avg")
    if pp.rank < 3:
        pp.send(x, pp.rank + 1)
    dp.all_reduce(x, "avg")
    orthostrat.get_group().all_reduce(x[:1], "max")
"""


def check(size: int, *arguments: object) -> tuple[dict[str, Any], str]:
    # The ranks would inherit a TemporaryDirectory's exit handler.
    with tempfile.NamedTemporaryFile() as report, tempfile.TemporaryFile("w+") as text:

        def main() -> int:
            os.dup2(text.fileno(), 1)
            os.dup2(1, 2)
            line = ["check", "-n", size, "--json", report.name, *arguments]
            return orthostrat._cli.main(list(map(str, line)))

        os.waitpid(processes.fork(main), 0)
        text.seek(0)
        return json.loads(Path(report.name).read_bytes()), text.read()


def run_correct(size: int, seeds: list[int]) -> list[str]:
    report, text = check(size, checked_program.__file__, HEALTHY, *seeds)
    if report["status"] == 0 and not report["notes"] and len(report["finished"]) == size:
        return ["passed"] * len(seeds)
    print(f"{HEALTHY}, seeds {seeds}\n{text}", file=sys.stderr)
    return ["wrong"] * len(seeds)


def run_faulty(fault: str, seed: int) -> list[str]:
    """What was found, or "wrong"."""
    trial = checked_program.make(seed, fault)
    patience = ["--patience=1"] * (fault == "stop")
    size, script = trial.program.layout.size, checked_program.__file__
    report, text = check(size, *patience, script, fault, seed)
    found = [each for section in ("faults", "problems", "notes") for each in report[section]]
    if found and found[0]["kind"] in KINDS.get(fault, {"mismatch"}):
        shown = {rank for side in found[0]["sides"] for rank in side["ranks"]}
        if trial.planted in (found[0]["culprits"] or shown):
            return [" and ".join(each["kind"] for each in found)]
    print(f"{fault}, seed {seed}: rank {trial.planted} at call {trial.at}\n{text}", file=sys.stderr)
    return ["wrong"]


def correct_jobs(count: int) -> list[tuple[int, list[int]]]:
    by_size: dict[int, list[int]] = {}
    for seed in range(count):
        by_size.setdefault(checked_program.make(seed, HEALTHY).program.layout.size, []).append(seed)
    return [
        (size, seeds[start : start + PROGRAMS_PER_CHECK])
        for size, seeds in by_size.items()
        for start in range(0, len(seeds), PROGRAMS_PER_CHECK)
    ]


def time_many_ranks(size: int) -> bool:
    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:
        print(SHORT_SCRIPT, file=script, flush=True)
        began, before = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
        report, text = check(size, script.name)
    used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])
    print(f"{text}{size} ranks: {time.monotonic() - began:.1f} s, {used:.1f} s of CPU time")
    return bool(report["status"] == 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--correct", type=int, default=1000, help="programs (default: 1000)")
    parser.add_argument("--trials", type=int, default=10, help="of each fault (default: 10)")
    parser.add_argument("--ranks", type=int, default=512, help="a multiple of 32, or 0 for none")
    parser.add_argument("--only", choices=[*FAULTS, REORDERED], action="append")
    parser.add_argument("--side-by-side", type=int, default=8)
    options = parser.parse_args()
    with ProcessPoolExecutor(options.side_by_side) as pool:
        started = [
            (fault, pool.submit(run_faulty, fault, seed))
            for fault in options.only or [*FAULTS, REORDERED]
            for seed in range(options.trials)
        ]
        started += [
            (HEALTHY, pool.submit(run_correct, *job)) for job in correct_jobs(options.correct)
        ]
        outcomes: dict[str, Counter[str]] = {}
        for fault, future in started:
            outcomes.setdefault(fault, Counter()).update(future.result())
    rows = [
        [fault, ", ".join(f"{count:,} {found}" for found, count in each.most_common())]
        for fault, each in outcomes.items()
    ]
    print_table("What the check found", ["", ""], rows)
    passed = not any(each["wrong"] for each in outcomes.values())
    return 0 if (not options.ranks or time_many_ranks(options.ranks)) and passed else 1


if __name__ == "__main__":
    sys.exit(main())
