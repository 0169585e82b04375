"""Time and memory to build a dp x pp16 x mp8 strategy with one fused group, beside Paddle's.

Paddle's own classes run with `new_group` made free, so only their rank arithmetic is measured.
Needs paddlepaddle.
"""

import argparse
import ctypes
import gc
import mmap
import multiprocessing
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from paddle.distributed.fleet.base import orthogonal_strategy, strategy_group

import orthostrat

PADDLE = SimpleNamespace(**vars(strategy_group) | vars(orthogonal_strategy))
RANK = 5000


def resident_bytes() -> int:
    """Counts C's memory as well as Python's. What is free goes back to the system first."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def build(module: Any, size: int) -> object:
    axes = [
        ("dp", size // 128, module.DPGroup),
        ("pp", 16, module.PPGroup),
        ("mp", 8, module.MPGroup),
    ]
    return module.OrthogonalStrategy(axes, {"check": ["pp", "mp"]})


def measure(make: Callable[[], object], number: int, repeat: int) -> tuple[float, float]:
    """Seconds for a build (the best of `repeat` runs), and the bytes that its result holds."""
    before = resident_bytes()
    kept = [make() for _ in range(number)]
    held = (resident_bytes() - before) / number
    kept.clear()
    return min(timeit.repeat(make, number=number, repeat=repeat)) / number, held


def measure_ours(size: int) -> tuple[float, float]:
    orthostrat.init("dry", rank=RANK, world_size=size)
    return measure(partial(build, orthostrat, size), number=10_000, repeat=5)


def measure_paddle(size: int) -> tuple[float, float]:
    with mock.patch.multiple(
        "paddle.distributed",
        is_initialized=lambda: True,
        get_rank=lambda: RANK,
        get_world_size=lambda: size,
        new_group=lambda ranks: True,
    ):
        return measure(partial(build, PADDLE, size), number=1, repeat=3)


def in_child(function: Callable[[int], tuple[float, float]], size: int) -> tuple[float, float]:
    """Each measurement starts from the same heap, so none reuses memory that another freed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, size).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[131_072, 1_048_576])
    print(f"{'ranks':>10} {'orthostrat':>22} {'Paddle':>22} {'times faster':>14}")
    for size in parser.parse_args().sizes:
        ours, our_bytes = in_child(measure_ours, size)
        theirs, their_bytes = in_child(measure_paddle, size)
        print(
            f"{size:>10,} {ours * 1e6:>8.2f} us {our_bytes / 1e3:>7.1f} kB"
            f" {theirs * 1e3:>8.0f} ms {their_bytes / 1e6:>7.1f} MB {theirs / ours:>14,.0f}"
        )


if __name__ == "__main__":
    main()
