"""Time to list every group of every axis of a dp x pp16 x tp8 grid, beside NumPy and Megatron.

Each starts from the degrees. orthostrat and NumPy end with an int64 array per axis, and Megatron
with its lists. Needs numpy and `pip install --no-deps megatron-core`.
"""

import argparse
import timeit
from functools import partial
from typing import Any

import numpy as np
from common.megatron_generator import load_rank_generator

from orthostrat import Layout

RankGenerator = load_rank_generator()


def with_orthostrat(axes: dict[str, int]) -> list[Any]:
    layout = Layout(axes)
    return [np.asarray(layout.groups(name)) for name in axes]


def with_numpy(axes: dict[str, int]) -> list[Any]:
    dp, pp, tp = axes.values()
    grid = np.arange(dp * pp * tp).reshape(dp, pp, tp)
    return [
        grid.transpose(1, 2, 0).copy().reshape(-1, dp),
        grid.transpose(0, 2, 1).copy().reshape(-1, pp),
        grid.reshape(-1, tp),  # already in order, so NumPy need not copy
    ]


def with_megatron(axes: dict[str, int]) -> list[Any]:
    generator = RankGenerator(order="tp-pp-dp", ep=1, cp=1, **axes)
    return [generator.get_ranks(name) for name in axes]


def seconds(lister: Any, axes: dict[str, int], number: int) -> float:
    return timeit.timeit(partial(lister, axes), number=number) / number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[1024, 16_384, 131_072, 1_048_576])
    print(f"{'ranks':>10} {'orthostrat':>13} {'NumPy':>22} {'Megatron':>25}")
    for size in parser.parse_args().sizes:
        axes = {"dp": size // 128, "pp": 16, "tp": 8}
        for baseline in with_numpy, with_megatron:
            if not all(map(np.array_equal, with_orthostrat(axes), baseline(axes))):
                raise SystemExit(f"{baseline.__name__} lists other groups at {size} ranks")
        # Their trials alternate, so that a busy moment of the machine slows both.
        number = max(1, 2**19 // size)
        trials = [
            [seconds(lister, axes, number) for lister in (with_orthostrat, with_numpy)]
            for _ in range(50)
        ]
        ours, numpy = np.min(trials, axis=0)
        megatron = min(seconds(with_megatron, axes, 1) for _ in range(2))
        print(
            f"{size:>10,} {ours * 1e6:>10.1f} us {numpy * 1e6:>10.1f} us {numpy / ours:>7.2f}x"
            f" {megatron * 1e3:>11.1f} ms {megatron / ours:>9,.0f}x"
        )


if __name__ == "__main__":
    main()
