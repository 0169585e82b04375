"""One rank of a comparison. It sleeps on a socket until it is told what to time.

Each kind of work is verified before its first trial.
"""

import functools
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from multiprocessing.connection import Client
from pathlib import Path

import ml_dtypes  # noqa: F401  Gives NumPy its bfloat16.
import numpy as np

sys.path.append(str(Path(__file__).parents[1]))
from common.comparison import SIZES, Work, largest_size
from common.libraries import LIBRARIES, Array, Library, Step

# Prime, so that no chunk's size is a multiple; small, so that bfloat16 holds the sums exactly.
PERIOD = 13
ROW = np.arange(PERIOD << 12) % PERIOD
PARTED = ("all_gather", "reduce_scatter", "all_to_all")
# Answers one byte, and computes until the next. It ends when its parent does.
BUSY_SCRIPT = """\
import os, select
while os.write(1, os.read(0, 1)):
    while not select.select([0], [], [], 0)[0]:
        sum(range(10_000))
    os.read(0, 1)
"""


def rows_of(array: Array, first: int) -> Iterator[tuple[Array, Array]]:
    """Stretches of it, each with the pattern that goes on from element `first`."""
    pattern = (ROW[: array.size] + first) % PERIOD
    for start in range(0, array.size, ROW.size):
        row = array[start : start + ROW.size]
        yield row, pattern[: row.size]


def holds(array: Array, first: int, ranks: range) -> bool:
    """Whether it is the sum of those ranks' tensors, from element `first` on."""
    return all(np.array_equal(row, p * len(ranks) + sum(ranks)) for row, p in rows_of(array, first))


def is_right(collective: str, library: Library, tensor: Array, out: Array) -> bool:
    rank, everyone = library.rank, range(library.size)
    if collective == "all_reduce":
        return holds(tensor, 0, everyone)
    if collective == "reduce_scatter":
        return holds(out, rank * out.size, everyone)
    if collective == "broadcast":
        return holds(tensor, 0, range(1))
    if collective == "send_recv":
        return holds(tensor, 0, range(rank & ~1, rank | 1))
    first = rank * out.size // library.size if collective == "all_to_all" else 0
    parts = np.split(out, library.size)
    return all(holds(parts[n], first, range(n, n + 1)) for n in everyone)


def prepare(library: Library, work: Work, memory: tuple[Array, Array]) -> tuple[Step, Array]:
    """Also returns the tensor that the step reads."""
    count, is_parted = work.size // 4, work.collective in PARTED
    part = max(1, count // library.size)
    whole = part * library.size if is_parted else count
    tensor, out = (each.view(work.dtype)[:whole] for each in memory)
    tensor = tensor[:part] if work.collective == "all_gather" else tensor
    out = out[:part] if work.collective == "reduce_scatter" else out
    step = library.bind(work, tensor, out)
    for row, pattern in rows_of(tensor, 0):
        row[:] = pattern + library.rank
    out[:] = -1
    time_step(step, 1, warming=0)
    if library.communicates and not is_right(work.collective, library, tensor, out):
        sys.exit(f"wrong result of {work}")
    tensor[:] = 0  # Repeated sums stay finite.
    return step, tensor


def time_step(step: Step, operations: int, warming: int) -> float:
    """Seconds per operation. Warming fills the caches, and brings the ranks into step."""
    repeats = -(-operations // step.operations)
    if step.repeat:
        step.repeat(warming)
        start = time.perf_counter()
        step.repeat(repeats)
    else:
        calls = step.calls * repeats
        for call in step.calls * -(-warming // step.operations):
            call()
        start = time.perf_counter()
        for call in calls:
            call()
    return (time.perf_counter() - start) / repeats / step.operations


def time_rewritten(step: Step, tensor: Array, operations: int) -> float:
    """The same, less the time of negating the tensor before each operation."""
    each = len(step.calls) // step.operations
    series = [step.calls[at : at + each] for at in range(0, len(step.calls), each)]
    seconds = []
    for calls in series * (1 + -(-operations // step.operations)):
        np.negative(tensor, out=tensor)
        start = time.perf_counter()
        for call in calls:
            call()
        seconds.append(time.perf_counter() - start)
    return float(np.mean(seconds[len(series) :]))


@functools.cache
def start_neighbour() -> "subprocess.Popen[bytes]":
    """A child shares this rank's binding, and its group in the scheduler."""
    command = [sys.executable, "-S", "-c", BUSY_SCRIPT]
    return subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


@contextmanager
def busy_neighbour() -> Iterator[None]:
    child = start_neighbour()
    child.stdin.write(b"1")
    if not child.stdout.read(1):
        sys.exit("the busy process has ended")
    yield
    child.stdin.write(b"0")


def peak_memory() -> int:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) << 10


def measure_memory(library: Library, work: Work) -> int:
    tensor = np.ones(work.size // 4, np.float32)
    step, before = library.bind(work, tensor, tensor), peak_memory()
    time_step(step, 4, warming=0)
    return peak_memory() - before


def main() -> None:
    name, address = sys.argv[1:]
    if cpus := os.environ.get("BIND_TO", "").split():
        os.sched_setaffinity(0, [int(cpus[int(os.environ["RANK"])])])
    library = LIBRARIES[name]()
    largest = largest_size(library.size)
    private = np.zeros(max(SIZES), np.uint8), np.zeros(max(SIZES), np.uint8)
    shared: tuple[Array, Array] | None = None
    steps: dict[Work, tuple[Step, Array]] = {}
    with Client(address) as driver:
        for request in iter(driver.recv, None):
            if request == "affinity":
                driver.send(os.sched_getaffinity(0))
                continue
            fields, operations = request
            work = Work(*fields)
            if work.form == "memory":
                driver.send(measure_memory(library, work))
                continue
            if work.form == "shared" and not shared:
                shared = library.share(largest), library.share(largest)
            if work not in steps:
                memory = shared if shared and work.form == "shared" else private
                steps[work] = prepare(library, work, memory)
            step, tensor = steps[work]
            with busy_neighbour() if work.busy and library.rank == 0 else nullcontext():
                if work.rewritten:
                    seconds = time_rewritten(step, tensor, operations)
                else:
                    seconds = time_step(step, operations, warming=1 + operations // 4)
            driver.send(seconds)


if __name__ == "__main__":
    main()
