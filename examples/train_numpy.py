"""Train a byte-level language model with data, tensor and pipeline parallelism, in NumPy.

    orthostrat run -n 8 examples/train_numpy.py                # dp2 x mp2 x pp2
    orthostrat run -n 4 examples/train_numpy.py --pp 4

The model predicts each byte of Python's language reference from the bytes before it. Rank 0 also
trains the whole model by itself, prints both losses, and fails unless they agree and fall.
"""

import argparse
import math
import sys
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from numpy.typing import NDArray

import orthostrat
from orthostrat import DPGroup, MPGroup, OrthogonalStrategy, PPGroup

Array = NDArray[Any]
Weights = dict[str, Array]

VOCAB, CONTEXT, EMBEDDING, HIDDEN, BLOCKS = 256, 8, 8, 96, 8
WIDTH = CONTEXT * EMBEDDING
STEPS, BATCH, MICRO_BATCHES = 30, 480, 4
# A much larger learning rate makes training amplify rounding, until any two runs drift apart.
LEARNING_RATE, MOMENTUM, MAX_NORM = 0.05, 0.9, 1.25
TOLERANCE = 1e-5


def batches() -> Iterator[Array]:
    """Each row is CONTEXT bytes and the byte that follows. Every rank draws the same batches."""
    text = np.frombuffer("".join(topics.values()).encode(), np.uint8)
    windows = np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1)
    rng = np.random.default_rng(0)
    for _ in range(STEPS):
        yield windows[rng.integers(len(windows), size=BATCH)]


def initial_weights() -> Weights:
    rng = np.random.default_rng(1)
    weights = {"embedding": rng.normal(0, 1, (VOCAB, EMBEDDING))}
    for i in range(BLOCKS):
        weights[f"up{i}"] = rng.normal(0, WIDTH**-0.5, (WIDTH, HIDDEN))
        weights[f"down{i}"] = rng.normal(0, 0.02, (HIDDEN, WIDTH))
    weights["head"] = rng.normal(0, 0.02, (WIDTH, VOCAB))
    return {name: weight.astype(np.float32) for name, weight in weights.items()}


def cross_entropy(logits: Array, targets: Array) -> tuple[float, Array]:
    """The mean loss, and its gradient with respect to the logits."""
    probs = np.exp(logits - logits.max(axis=1, keepdims=True))
    probs /= probs.sum(axis=1, keepdims=True)
    rows = np.arange(len(targets))
    loss = -np.log(probs[rows, targets]).mean()
    probs[rows, targets] -= 1
    return float(loss), probs / len(targets)


def update(weights: Weights, velocity: Weights, grads: Weights, norm: float) -> None:
    """One step of SGD with momentum, clipped by the norm of the whole model's gradient."""
    for name, grad in grads.items():
        velocity[name] = MOMENTUM * velocity.get(name, 0) + grad / max(1, norm / MAX_NORM)
        weights[name] -= LEARNING_RATE * velocity[name]


# One process: the whole model on the whole batch.


def loss_and_grads(weights: Weights, batch: Array) -> tuple[float, Weights]:
    x = weights["embedding"][batch[:, :-1]].reshape(-1, WIDTH)
    saved = []
    for i in range(BLOCKS):
        hidden = np.tanh(x @ weights[f"up{i}"])
        saved.append((i, x, hidden))
        x = x + hidden @ weights[f"down{i}"]
    loss, dlogits = cross_entropy(x @ weights["head"], batch[:, -1])

    grads = {"head": x.T @ dlogits, "embedding": np.zeros_like(weights["embedding"])}
    dx = dlogits @ weights["head"].T
    for i, x, hidden in reversed(saved):
        dhidden = dx @ weights[f"down{i}"].T * (1 - hidden**2)
        grads[f"down{i}"], grads[f"up{i}"] = hidden.T @ dx, x.T @ dhidden
        dx = dx + dhidden @ weights[f"up{i}"].T
    np.add.at(grads["embedding"], batch[:, :-1], dx.reshape(-1, CONTEXT, EMBEDDING))
    return loss, grads


def train_alone() -> Iterator[float]:
    weights, velocity = initial_weights(), Weights()
    for batch in batches():
        loss, grads = loss_and_grads(weights, batch)
        update(weights, velocity, grads, math.hypot(*map(np.linalg.norm, grads.values())))
        yield loss


# Many ranks: pp splits the blocks, mp each block's hidden units, and dp the batch.


class Stage:
    """This rank's part of the model."""

    def __init__(self, mp: orthostrat.Group, pp: PPGroup) -> None:
        self.mp, self.pp, self.first, self.last = mp, pp, pp.is_first_stage, pp.is_last_stage
        self.blocks = np.split(np.arange(BLOCKS), pp.world_size)[pp.stage]
        whole, self.weights = initial_weights(), Weights()
        for i in self.blocks:
            # A column-parallel layer feeds a row-parallel one with no communication in between.
            self.weights[f"up{i}"] = np.hsplit(whole[f"up{i}"], mp.nranks)[mp.rank].copy()
            self.weights[f"down{i}"] = np.vsplit(whole[f"down{i}"], mp.nranks)[mp.rank].copy()
        if self.first:
            self.weights["embedding"] = whole["embedding"]
        if self.last:
            self.weights["head"] = whole["head"]
        self.micro_batches: list[Array] = []
        self.in_flight: dict[int, tuple[Array, list[tuple[int, Array, Array]]]] = {}
        self.loss = np.zeros(1)
        self.grads = {name: np.zeros_like(weight) for name, weight in self.weights.items()}

    def compute_grads(self, batch: Array) -> None:
        """Run the batch through the pipeline, on the one-forward-one-backward schedule."""
        for array in (self.loss, *self.grads.values()):
            array.fill(0)
        self.micro_batches = np.split(batch, MICRO_BATCHES)
        self.pp.run(self.forward, self.backward, MICRO_BATCHES, empty=np.empty)

    def forward(self, x: Array | None, micro_batch: int, chunk: int) -> Array | None:
        """Take the previous stage's output, if there is one, and return the next one's input."""
        if x is None:
            batch = self.micro_batches[micro_batch]
            x = self.weights["embedding"][batch[:, :-1]].reshape(-1, WIDTH)
        saved = []
        for i in self.blocks:
            hidden = np.tanh(x @ self.weights[f"up{i}"])
            saved.append((i, x, hidden))
            partial = hidden @ self.weights[f"down{i}"]
            self.mp.all_reduce(partial)
            x = x + partial
        self.in_flight[micro_batch] = x, saved
        return None if self.last else x

    def backward(self, dx: Array | None, micro_batch: int, chunk: int) -> Array | None:
        """Take the next stage's gradient, if there is one, and return the previous one's."""
        batch, (output, saved) = self.micro_batches[micro_batch], self.in_flight.pop(micro_batch)
        if dx is None:
            loss, dlogits = cross_entropy(output @ self.weights["head"], batch[:, -1])
            self.loss += loss / MICRO_BATCHES
            dlogits /= MICRO_BATCHES
            self.grads["head"] += output.T @ dlogits
            dx = dlogits @ self.weights["head"].T
        for i, x, hidden in reversed(saved):
            dhidden = dx @ self.weights[f"down{i}"].T * (1 - hidden**2)
            self.grads[f"down{i}"] += hidden.T @ dx
            self.grads[f"up{i}"] += x.T @ dhidden
            partial = dhidden @ self.weights[f"up{i}"].T
            self.mp.all_reduce(partial)
            dx = dx + partial
        if self.first:
            np.add.at(self.grads["embedding"], batch[:, :-1], dx.reshape(-1, CONTEXT, EMBEDDING))
        return None if self.first else dx


def train_parallel(strategy: OrthogonalStrategy) -> Iterator[float]:
    dp, mp = strategy.strategy_group("dp").group, strategy.strategy_group("mp").group
    pp, model = strategy.strategy_group("pp"), strategy.fused_strategy_group("model").group
    stage, velocity = Stage(mp, pp), Weights()
    # All mp ranks hold the same embedding and head, which must count once in the gradient's norm.
    counted = [name for name in stage.weights if mp.rank == 0 or name not in ("embedding", "head")]
    for batch in batches():
        stage.compute_grads(np.split(batch, dp.nranks)[dp.rank])
        for array in (*stage.grads.values(), stage.loss):
            dp.all_reduce(array, "avg")
        squared_norm = np.array([sum(np.sum(stage.grads[name] ** 2) for name in counted)])
        model.all_reduce(squared_norm)
        update(stage.weights, velocity, stage.grads, math.sqrt(squared_norm.item()))
        pp.group.broadcast(stage.loss, root=pp.world_size - 1)
        yield stage.loss.item()


def parse_degrees(parser: argparse.ArgumentParser) -> dict[str, int]:
    """Of the axes left out, the last takes the spare ranks and the others 2 each if they can."""
    work = {
        "mp": (HIDDEN, "hidden units"),
        "pp": (BLOCKS, "blocks"),
        "dp": (BATCH // MICRO_BATCHES, "rows of a micro-batch"),
    }
    for axis, (count, what) in work.items():
        parser.add_argument(f"--{axis}", type=int, help=f"ranks that share the {count} {what}")
    flags, size = parser.parse_args(), orthostrat.get_world_size()
    degrees = {axis: getattr(flags, axis) for axis in work}
    left_out = [axis for axis in work if degrees[axis] is None]
    for axis, (count, what) in work.items():
        if axis in left_out:
            spare = max(1, size // math.prod(filter(None, degrees.values())))
            degrees[axis] = spare if axis == left_out[-1] else math.gcd(2, spare)
        if degrees[axis] < 1 or count % degrees[axis]:
            parser.error(f"{axis}={degrees[axis]} cannot split the {count} {what} evenly")
    if (needed := math.prod(degrees.values())) != size:
        parser.error(f"the degrees {degrees} need {needed} ranks, but the job has {size}")
    return degrees


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small language model on many ranks.")
    degrees = parse_degrees(parser)
    strategy = OrthogonalStrategy(
        [
            ("dp", degrees["dp"], DPGroup),
            ("mp", degrees["mp"], MPGroup),
            ("pp", degrees["pp"], PPGroup),
        ],
        fused_strategy_dict={"model": ["mp", "pp"]},
    )
    losses = list(train_parallel(strategy))
    if orthostrat.get_rank() == 0:
        print("dp{dp} x mp{mp} x pp{pp}".format(**degrees))
        compare(losses, list(train_alone()))


def compare(losses: list[float], expected: list[float], first_step: int = 1) -> None:
    differences = [abs(a - b) / b for a, b in zip(losses, expected, strict=True)]
    print("step    parallel  one process  relative difference")
    for step, row in enumerate(zip(losses, expected, differences, strict=True), first_step):
        print("{:4}  {:10.7f}  {:11.7f}  {:19.1e}".format(step, *row))
    if not all(difference <= TOLERANCE for difference in differences):
        sys.exit(f"The losses differ by more than {TOLERANCE:.0e}.")
    if losses[-1] >= losses[0]:
        sys.exit("The loss did not fall.")
    print(f"The losses agree to {max(differences):.1e} and fall.")


if __name__ == "__main__":
    main()
