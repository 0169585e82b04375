"""One rank of a comparison. It sleeps on a socket until it is told what to time.

Each kind of work is verified before its first trial.
"""

import sys
import time
from collections.abc import Iterator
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


def prepare(library: Library, work: Work, memory: tuple[Array, Array]) -> Step:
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
    if not is_right(work.collective, library, tensor, out):
        sys.exit(f"wrong result of {work}")
    tensor[:] = 0  # Repeated sums stay finite.
    return step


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


def peak_memory() -> int:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) << 10


def measure_memory(library: Library, work: Work) -> int:
    tensor = np.ones(work.size // 4, np.float32)
    step, before = library.bind(work, tensor, tensor), peak_memory()
    time_step(step, 4, warming=0)
    return peak_memory() - before


def main() -> None:
    name, address = sys.argv[1:]
    library = LIBRARIES[name]()
    largest = largest_size(library.size)
    private = np.zeros(max(SIZES), np.uint8), np.zeros(max(SIZES), np.uint8)
    shared: tuple[Array, Array] | None = None
    steps: dict[Work, Step] = {}
    with Client(address) as driver:
        for fields, operations in iter(driver.recv, None):
            work = Work(*fields)
            if work.form == "memory":
                driver.send(measure_memory(library, work))
                continue
            if work.form == "shared" and not shared:
                shared = library.share(largest), library.share(largest)
            if work not in steps:
                memory = shared if shared and work.form == "shared" else private
                steps[work] = prepare(library, work, memory)
            driver.send(time_step(steps[work], operations, warming=1 + operations // 4))


if __name__ == "__main__":
    main()
