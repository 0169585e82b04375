"""One rank of benchmarks/all_reduce.py. Rank 0 prints one line of JSON."""

import json
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]
SAMPLE_SECONDS = 0.03
SAMPLES = 3


class Library(NamedTuple):
    rank: int
    size: int
    bind: Callable[[Array], Callable[[], Any]]
    """Prepares the library's fastest in-place sum of that array, so that only the call is timed."""


def load_orthostrat() -> Library:
    import orthostrat

    orthostrat.init(check=True)
    world = orthostrat.get_group()
    return Library(world.rank, world.nranks, lambda array: partial(world.all_reduce, array))


def load_gloo() -> Library:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    return Library(
        dist.get_rank(),
        dist.get_world_size(),
        lambda array: partial(dist.all_reduce, torch.from_numpy(array)),
    )


def load_mpi() -> Library:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    return Library(
        world.rank,
        world.size,
        lambda array: partial(world.Allreduce, MPI.IN_PLACE, [array, MPI.FLOAT], MPI.SUM),
    )


def mean_over_ranks(library: Library, value: float) -> float:
    total = np.array([value], np.float32)
    library.bind(total)()
    return float(total[0]) / library.size


def time_calls(library: Library, call: Callable[[], Any], calls: int) -> float:
    mean_over_ranks(library, 0)  # So that all start together.
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return mean_over_ranks(library, time.perf_counter() - start)


def verify(library: Library, array: Array) -> None:
    # A row at a time, so that checking adds no memory.
    rows = array.reshape(-1, min(array.size, 1024))
    ramp = np.arange(rows.shape[1], dtype=np.float32)
    rows[:] = ramp + library.rank
    library.bind(array)()
    expected = ramp * library.size + sum(range(library.size))
    if not (np.array_equal(rows.min(0), expected) and np.array_equal(rows.max(0), expected)):
        sys.exit(f"wrong sum at {array.nbytes} bytes")
    array[:] = 0


def measure(library: Library, array: Array) -> list[float]:
    """Seconds per call, once for each sample."""
    verify(library, array)
    call, calls = library.bind(array), 2
    while time_calls(library, call, calls) < SAMPLE_SECONDS:
        calls *= 2
    return [time_calls(library, call, calls) / calls for _ in range(SAMPLES)]


def peak_memory() -> int:
    match = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024


def main() -> None:
    name, *arguments = sys.argv[1:]
    sizes = [int(size) for size in arguments]
    library = {"orthostrat": load_orthostrat, "gloo": load_gloo, "mpi": load_mpi}[name]()
    buffer = np.ones(max(sizes) // 4, np.float32)
    baseline = peak_memory()
    results = [
        {"seconds": measure(library, buffer[: size // 4]), "memory": peak_memory() - baseline}
        for size in sizes
    ]
    if library.rank == 0:
        print(json.dumps(results), flush=True)


if __name__ == "__main__":
    main()
