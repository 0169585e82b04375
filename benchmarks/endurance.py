"""A soak of a million mixed calls, 64 ranks on two cores, and a minute of waiting.

Exits with 1 if memory, descriptors or threads grow, or a result is wrong.
"""

import argparse
import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import programs
from common.report import Target, print_table, print_targets

import orthostrat

SOAK_CALLS, READINGS, MOST_GROWTH_KIB = 1_000_000, 10, 256
WAIT, MOST_SHARE, DEADLINE = 60, 0.01, 1800


def read_usage() -> tuple[int, int, int]:
    """Resident KiB, descriptors and threads."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    descriptors, threads = (len(os.listdir(f"/proc/self/{each}")) for each in ("fd", "task"))
    return pages * os.sysconf("SC_PAGESIZE") >> 10, descriptors, threads


def make_rarer_calls(world: orthostrat.Group) -> None:
    """Objects, a batch, and a group that is connected, fails and is dropped."""
    if world.all_gather_object(world.rank) != world.ranks:
        sys.exit("wrong objects")
    with orthostrat.batch():
        world.send(np.ones(3), (world.rank + 1) % world.nranks)
        world.recv(np.ones(3), (world.rank - 1) % world.nranks)
    with contextlib.suppress(orthostrat.MismatchError):
        orthostrat.new_group(world.ranks, channel="odd").all_reduce(np.ones(1 + world.rank))
        sys.exit("a mismatch went unnoticed")


def soak() -> bool:
    world, length = orthostrat.get_group(), 500
    program = programs.make_program(random.Random(1), world.nranks, length, most_lag=3, large=0.004)
    library, readings = programs.Ours(program.layout), []
    for _ in range(READINGS):
        for _ in range(SOAK_CALLS // READINGS // length):
            programs.run(program, program.calls, world.rank, library, id)
            make_rarer_calls(world)
        world.barrier()
        readings.append(read_usage())
    columns = np.array(world.all_gather_object(readings))
    growth = (columns[:, 1:] - columns[:, :1]).max(axis=(0, 1))
    if world.rank == 0:
        rows = [[f"{n:,}" for n in row] for row in (columns[0, 0], columns[0, -1], growth)]
        names = ["rank 0 after a tenth", "at the end", "most growth on any rank"]
        title = f"{SOAK_CALLS:,} checked calls on each of {world.nranks} ranks"
        print_table(
            title,
            ["", "KiB", "descriptors", "threads"],
            [[n, *r] for n, r in zip(names, rows, strict=True)],
        )
    return bool((growth <= (MOST_GROWTH_KIB, 0, 0)).all())


def crowd() -> bool:
    world, start = orthostrat.get_group(), time.monotonic()
    program = programs.make_program(random.Random(1), world.nranks, 200, most_lag=3, large=0)
    programs.run(program, program.calls, world.rank, programs.Ours(program.layout), id)
    if world.rank == 0:
        cores, seconds = len(os.sched_getaffinity(0)), time.monotonic() - start
        print(f"\n{program.layout} on {cores} cores: 200 checked calls in {seconds:.1f} s")
    return True


def idle() -> bool:
    world = orthostrat.get_group()
    world.barrier()
    start, used = time.monotonic(), time.process_time()
    time.sleep(WAIT * (world.rank == 0))
    world.all_reduce(np.ones(1))
    share = max(world.all_gather_object((time.process_time() - used) / (time.monotonic() - start)))
    if world.rank == 0:
        print(f"\nWaiting {WAIT} s, the busiest of {world.nranks} ranks used {share:.2%} of a core")
        print_targets([Target("% of a core", 100 * share, 100 * MOST_SHARE, is_ceiling=True)])
    return True


PARTS = {"soak": (soak, 4), "crowd": (crowd, 64), "idle": (idle, 8)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append")
    chosen = parser.parse_args().only or list(PARTS)
    if "RANK" in os.environ:
        return int(not PARTS[chosen[0]][0]())
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    codes = []
    for name in chosen:
        with tempfile.TemporaryDirectory() as records:
            launcher = ["-m", "orthostrat", "run", "-n", str(PARTS[name][1]), "--record", records]
            command = [sys.executable, *launcher, __file__, "--only", name]
            codes.append(subprocess.run(command, timeout=DEADLINE).returncode)
    return int(any(codes))


if __name__ == "__main__":
    sys.exit(main())
