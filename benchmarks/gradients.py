"""Synchronising GPT-2 small's gradients, beside DistributedDataParallel on Gloo.

A step is the backward pass of a model whose gradients cost nothing to compute, and all that
follows until each `.grad` holds the mean. Trials alternate in the same processes, and
each result is verified.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from common.comparison import DEADLINE
from common.report import Target, print_table, print_targets
from torch import Tensor, nn

import orthostrat
from orthostrat.torch import sync_gradients

TARGET = 3
WIDTH, LAYERS, VOCAB, POSITIONS = 768, 12, 50257, 1024
NORM = [(WIDTH,), (WIDTH,)]
BLOCK = [
    *NORM,
    *[(WIDTH, 3 * WIDTH), (3 * WIDTH,), (WIDTH, WIDTH), (WIDTH,)],
    *NORM,
    *[(WIDTH, 4 * WIDTH), (4 * WIDTH,), (4 * WIDTH, WIDTH), (WIDTH,)],
]
SHAPES = [(VOCAB, WIDTH), (POSITIONS, WIDTH), *BLOCK * LAYERS, *NORM]


class Layer(torch.autograd.Function):
    """Its backward pass hands over a gradient that was filled before the clock started."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, gradients: list[Tensor]) -> Tensor:
        ctx.gradients = gradients
        return x.clone()

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor, Tensor, None]:
        # Like a computed one, it has no other holder, and so becomes `.grad` without a copy.
        return dx, ctx.gradients.pop(), None


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.empty(shape) for shape in SHAPES)

    def forward(self, gradients: list[Tensor]) -> Tensor:
        x = torch.zeros(())
        for weight in self.weights:
            x = Layer.apply(x, weight, gradients)
        return x


Candidate = tuple[nn.Module, Callable[[], object]]


def ours(**settings: object) -> Candidate:
    model, context = Model(), orthostrat.ParallelContext(gradients_mean=True, **settings)
    return model, sync_gradients(model, orthostrat.get_group(), context).finish


def ddp(**options: Any) -> Candidate:
    return nn.parallel.DistributedDataParallel(Model(), init_sync=False, **options), lambda: None


def time_step(candidate: Candidate) -> float:
    (model, finish), world = candidate, orthostrat.get_group()
    model.zero_grad()
    loss = model([torch.full(shape, float(n + world.rank)) for n, shape in enumerate(SHAPES)])
    world.barrier()
    start = time.perf_counter()
    loss.backward()
    finish()
    seconds = time.perf_counter() - start
    for index, weight in enumerate(model.parameters()):
        mean = index + (world.nranks - 1) / 2
        if any(abs(bound - mean) > 1e-4 for bound in weight.grad.aminmax()):
            sys.exit(f"wrong mean in gradient {index}")
    return max(world.all_gather_object(seconds))


def run_rank(trials: int) -> None:
    dist.init_process_group("gloo")
    candidates = {
        "GradientSync": ours(),
        "GradientSync, 25 MiB buckets": ours(all_reduce_fusion_bytes=25 << 20),
        "DDP on Gloo": ddp(),
        "DDP on Gloo, gradient_as_bucket_view": ddp(gradient_as_bucket_view=True),
    }
    warm_up = 2  # DDP rebuilds its buckets in its second step.
    steps = [[time_step(each) for each in candidates.values()] for _ in range(warm_up + trials)]
    medians = [statistics.median(column) for column in zip(*steps[warm_up:], strict=True)]
    best_ddp = min(medians[2:])
    if dist.get_rank() == 0:
        rows = [
            [n, f"{s * 1e3:,.0f}", f"{best_ddp / s:.2f}"]
            for n, s in zip(candidates, medians, strict=True)
        ]
        title = (
            f"{dist.get_world_size()} ranks, {len(SHAPES)} float32 gradients: median ms per step"
        )
        print_table(title, ["", "time", "times faster"], rows)
        print_targets([Target("least speed-up", best_ddp / max(medians[:2]), TARGET)])
    dist.destroy_process_group()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--trials", type=int, default=9)
    options = parser.parse_args()
    if "RANK" in os.environ:
        run_rank(options.trials)
        return 0
    command = [sys.executable, "-m", "orthostrat", "run", "-n", str(options.ranks), *sys.argv]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(command, env=environment, timeout=DEADLINE).returncode


if __name__ == "__main__":
    sys.exit(main())
