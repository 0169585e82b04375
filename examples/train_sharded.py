"""Train with Adam's state sharded, save, and resume under another layout.

    orthostrat run -n 8 examples/train_sharded.py --save run --stop 15    # dp2 x mp2 x pp2
    orthostrat run -n 4 examples/train_sharded.py --resume run --dp 4
    orthostrat run -n 3 examples/train_sharded.py --resume run --mp 3
    python examples/train_sharded.py --resume run

The model and its pipeline are those of train_numpy.py. Rank 0 also trains the whole model by itself
without a break, prints both losses, and fails unless they agree and fall.
"""

import argparse
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import train_numpy
from train_numpy import STEPS, Array, Stage

import orthostrat
from orthostrat import OrthogonalStrategy, ParallelContext, ShardedParameters

LEARNING_RATE, DECAYS, EPSILON = 0.003, (0.9, 0.99), 1e-6


class Adam:
    """Adam updates each element independently, so it works on a flat shard of the weights."""

    def __init__(self, weights: Array) -> None:
        self.weights = weights
        self.mean, self.square = np.zeros_like(weights), np.zeros_like(weights)

    def update(self, grad: Array, step: int) -> None:
        self.mean += (1 - DECAYS[0]) * (grad - self.mean)
        self.square += (1 - DECAYS[1]) * (grad**2 - self.square)
        mean, square = self.mean / (1 - DECAYS[0] ** step), self.square / (1 - DECAYS[1] ** step)
        self.weights -= LEARNING_RATE * mean / (np.sqrt(square) + EPSILON)


def train_alone() -> Iterator[float]:
    weights = train_numpy.initial_weights()
    optimizers = {name: Adam(weight) for name, weight in weights.items()}
    for step, batch in enumerate(train_numpy.batches(), 1):
        loss, grads = train_numpy.loss_and_grads(weights, batch)
        for name, grad in grads.items():
            optimizers[name].update(grad, step)
        yield loss


def placement(name: str) -> tuple[str | None, ...]:
    """Which axis cuts each dimension of a weight."""
    return {"up": (None, "mp"), "down": ("mp", None)}.get(name.rstrip("0123456789"), (None, None))


class Trainer:
    def __init__(self, strategy: OrthogonalStrategy, context: ParallelContext) -> None:
        self.strategy, self.steps_done = strategy, 0
        self.dp, self.pp = strategy.group("dp"), strategy.strategy_group("pp")
        self.stage = stage = Stage(strategy.group("mp"), self.pp)
        self.sharded = ShardedParameters(
            stage.weights.values(), stage.grads.values(), self.dp, context
        )
        self.adam = Adam(np.from_dlpack(self.sharded.param_shard))

    def state(self) -> dict[str, Any]:
        """Each stage lists only its own weights. The same entries serve to save and to load."""
        entries: dict[str, Any] = {}
        for index, (name, weight) in enumerate(self.stage.weights.items()):
            entries[name] = weight, placement(name)
            entries[f"{name}.mean"] = self.sharded.part(self.adam.mean, index, placement(name))
            entries[f"{name}.square"] = self.sharded.part(self.adam.square, index, placement(name))
        return entries

    def save(self, folder: str) -> None:
        orthostrat.save_sharded(
            folder, self.state(), self.strategy, extra={"step": self.steps_done}
        )

    def resume(self, folder: str) -> None:
        self.steps_done = orthostrat.load_sharded(folder, self.state(), self.strategy)["step"]

    def train(self, stop: int) -> Iterator[float]:
        for batch in islice(train_numpy.batches(), self.steps_done, stop):
            self.stage.compute_grads(np.split(batch, self.dp.nranks)[self.dp.rank])
            self.sharded.reduce()
            self.steps_done += 1
            self.adam.update(np.from_dlpack(self.sharded.grad_shard), self.steps_done)
            self.sharded.gather()
            self.dp.all_reduce(self.stage.loss, "avg")
            self.pp.group.broadcast(self.stage.loss, root=self.pp.world_size - 1)
            yield self.stage.loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train with sharded Adam, save and resume.")
    parser.add_argument("--resume", metavar="FOLDER", help="a checkpoint to start from")
    parser.add_argument("--save", metavar="FOLDER", help="where to save after the last step")
    parser.add_argument("--stop", type=int, default=STEPS, help=f"the last step, up to {STEPS}")
    degrees, flags = train_numpy.parse_degrees(parser), parser.parse_args()
    context = ParallelContext(
        parallel_mode="semi_auto_parallel", pipeline_stages=degrees["pp"], gradients_mean=True
    )
    trainer = Trainer(context.build_strategy(dp=degrees["dp"], mp=degrees["mp"]), context)
    if flags.resume:
        trainer.resume(flags.resume)
    start = trainer.steps_done
    if not start + 1 < flags.stop <= STEPS:
        parser.error(f"--stop must be from {start + 2} to {STEPS}, as {start} steps are done")
    losses = list(trainer.train(flags.stop))
    if flags.save:
        trainer.save(flags.save)
    if orthostrat.get_rank() == 0:
        print("dp{dp} x mp{mp} x pp{pp}".format(**degrees))
        train_numpy.compare(losses, list(islice(train_alone(), start, flags.stop)), start + 1)


if __name__ == "__main__":
    main()
