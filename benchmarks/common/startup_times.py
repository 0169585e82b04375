"""Times an import and a launch, each in new processes."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from common.report import print_table

DEADLINE = 60


IMPORT_SCRIPT = """\
import time
start = time.perf_counter()
import {module}
print(time.perf_counter() - start)
"""


# Linux has one monotonic clock for all processes. Without NumPy, whose import would dwarf the rest.
RANK_SCRIPT = """\
import array, os, time
{imports}
tensor = array.array("f", [1, 2])
{all_reduce}
finished = time.monotonic()
assert tensor.tolist() == [{ranks}, 2 * {ranks}]
os.write(1, f"{{finished}}\\n".encode())
"""


OUR_LINES = {
    "imports": "import orthostrat",
    "all_reduce": "orthostrat.get_group().all_reduce(tensor)",
}
MPI_LINES = {
    "imports": "import mpi4py; mpi4py.rc.threads = False; from mpi4py import MPI",
    "all_reduce": "MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, tensor)",
}


Timer = Callable[[], float]


def numbers_printed_by(
    command: list[str], settings: dict[str, str], cwd: Path | None
) -> list[float]:
    # No installed package compiles its modules at every start.
    environ = {name: os.environ[name] for name in os.environ.keys() - {"PYTHONDONTWRITEBYTECODE"}}
    with subprocess.Popen(
        command, env=environ | settings, cwd=cwd, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as process:
        try:
            output = process.communicate(timeout=DEADLINE)[0]
        finally:
            process.terminate()  # A launcher that is killed instead would leave its ranks.
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return [float(line) for line in output.split()]


def time_import(module: str, settings: dict[str, str], cwd: Path | None = None) -> float:
    command = [sys.executable, "-c", IMPORT_SCRIPT.format(module=module)]
    return numbers_printed_by(command, settings, cwd)[0]


def time_launch(
    command: list[str], settings: dict[str, str], ranks: int, cwd: Path | None = None
) -> float:
    """Seconds from starting `command` until its last rank has finished RANK_SCRIPT."""
    start = time.monotonic()
    finished = numbers_printed_by(command, settings, cwd)
    if len(finished) != ranks:
        raise RuntimeError(f"{len(finished)} of {ranks} ranks finished under {command}")
    return max(finished) - start


def compare(title: str, timers: dict[str, Timer], trials: int, limit: float) -> None:
    """Prints a table, and whether the first timer takes under `limit` of each other's time.

    The timers' trials are interleaved, so that the machine's drift affects them alike.
    """
    ours = next(iter(timers))
    for timer in timers.values():
        timer()  # Fills the caches of files and bytecode.
    rounds = [[timer() for timer in timers.values()] for _ in range(trials)]
    quartiles = {
        name: statistics.quantiles(times, method="inclusive")
        for name, times in zip(timers, zip(*rounds, strict=True), strict=True)
    }
    ratios = {name: quartiles[ours][1] / median for name, (_, median, _) in quartiles.items()}
    rows = [
        [name, f"{median * 1e3:.1f}", f"{low * 1e3:.1f}-{high * 1e3:.1f}", f"{ratios[name]:.3f}"]
        for name, (low, median, high) in quartiles.items()
    ]
    print_table(title, ["", "median ms", "quartiles", "ours / it"], rows)
    is_met = all(ratio < limit for name, ratio in ratios.items() if name != ours)
    print(f"\nTarget, under {limit:.2f}: {'met' if is_met else 'MISSED'}")
