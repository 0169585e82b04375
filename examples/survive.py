"""Lose a rank in mid-training, and go on with the others.

    orthostrat run -n 4 --keep-going examples/survive.py

The last rank kills itself at step 10. The survivors regroup, agree on the step, and divide the same
batches among themselves, so the weights end as those of one process. The launcher still exits with
the dead rank's code.
"""

import os
import signal
import sys

import numpy as np
from numpy.typing import NDArray

import orthostrat
from orthostrat import DPGroup, Group, OrthogonalStrategy

STEPS, FATAL_STEP, ROWS, LEARNING_RATE = 30, 10, 60, 0.2
Array = NDArray[np.float64]


def gradient(weights: Array, step: int, part: int, parts: int) -> Array:
    """One part's share of the gradient of a least-squares fit."""
    inputs = np.array_split(np.random.default_rng(step).normal(size=(ROWS, 3)), parts)[part]
    return np.array(inputs.T @ (inputs @ (weights - [1, 2, 3])) / ROWS)


def data_parallel(ranks: list[int]) -> Group:
    return OrthogonalStrategy([("dp", len(ranks), DPGroup)], strategy_rank_list=ranks).group("dp")


def train() -> Array:
    rank, size = orthostrat.get_rank(), orthostrat.get_world_size()
    ranks, step, weights = list(range(size)), 0, np.zeros(3)
    while True:
        try:
            dp = data_parallel(ranks)
            # A call can finish on some members and fail on others, which leaves them a step apart.
            step, weights = max(dp.all_gather_object((step, weights)), key=lambda state: state[0])
            while step < STEPS:
                if (rank, step) == (size - 1, FATAL_STEP) and size > 1:
                    os.kill(os.getpid(), signal.SIGKILL)
                total = gradient(weights, step, dp.rank, dp.nranks)
                dp.all_reduce(total)
                step, weights = step + 1, weights - LEARNING_RATE * total
            return np.asarray(weights)
        except orthostrat.PeerLostError as error:
            ranks = orthostrat.regroup(error.culprits)
            if rank == ranks[0]:
                print(f"step {step}: lost {error.culprits}, going on with {ranks}")


def main() -> None:
    weights, alone = train(), np.zeros(3)
    for step in range(STEPS):
        alone -= LEARNING_RATE * gradient(alone, step, 0, 1)
    if not np.allclose(weights, alone, rtol=1e-12):
        sys.exit(f"the weights {weights} differ from one process's {alone}")
    print(f"rank {orthostrat.get_rank()} has the weights of one process: {weights.round(3)}")


if __name__ == "__main__":
    main()
