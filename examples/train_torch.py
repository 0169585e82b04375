"""Train a byte-level language model with data, tensor and pipeline parallelism, in PyTorch.

    orthostrat run -n 8 examples/train_torch.py                # dp2 x mp2 x pp2
    orthostrat run -n 4 examples/train_torch.py --pp 4
    orthostrat run -n 8 --share-gpu examples/train_torch.py    # on fewer GPUs than ranks

The model predicts each byte of Python's language reference from the bytes before it. Rank 0 also
trains the whole model by itself, prints both losses, and fails unless they agree and fall.
"""

import argparse
import math
import os
import sys
from collections import deque
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

import orthostrat
from orthostrat import DPGroup, Group, MPGroup, OrthogonalStrategy, PPGroup

VOCAB, CONTEXT, EMBEDDING, HIDDEN, BLOCKS = 256, 8, 8, 96, 8
WIDTH = CONTEXT * EMBEDDING
STEPS, BATCH, MICRO_BATCHES = 30, 480, 4
# A much larger learning rate makes training amplify rounding, until any two runs drift apart.
LEARNING_RATE, MOMENTUM, MAX_NORM = 0.05, 0.9, 1.25
TOLERANCE = 1e-5


def batches(device: torch.device) -> Iterator[Tensor]:
    """Each row is CONTEXT bytes and the byte that follows. Every rank draws the same batches."""
    text = torch.frombuffer(bytearray("".join(topics.values()), "utf-8"), dtype=torch.uint8)
    windows = text.unfold(0, CONTEXT + 1, 1)
    rng = torch.Generator().manual_seed(0)
    for _ in range(STEPS):
        yield windows[torch.randint(len(windows), (BATCH,), generator=rng)].to(device, torch.long)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.randn(HIDDEN, WIDTH) * WIDTH**-0.5)
        self.down = nn.Parameter(torch.randn(WIDTH, HIDDEN) * 0.02)

    def forward(self, x: Tensor) -> Tensor:
        return x + linear(linear(x, self.up).tanh(), self.down)


def initial_layers() -> tuple[nn.Module, list[Block], nn.Module]:
    """The embedding, the blocks and the head, with the same weights on every rank."""
    torch.manual_seed(1)
    embedding = nn.Sequential(nn.Embedding(VOCAB, EMBEDDING), nn.Flatten())
    return embedding, [Block() for _ in range(BLOCKS)], nn.Linear(WIDTH, VOCAB, bias=False)


# One process: the whole model on the whole batch.


def train_alone(device: torch.device) -> Iterator[float]:
    embedding, blocks, head = initial_layers()
    model = nn.Sequential(embedding, *blocks, head).to(device)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM)
    for batch in batches(device):
        optimizer.zero_grad()
        loss = cross_entropy(model(batch[:, :-1]), batch[:, -1])
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        yield loss.item()


# Many ranks: pp splits the blocks, mp each block's hidden units, and dp the batch.


def summed(tensor: Tensor, group: Group) -> Tensor:
    """Sum into a copy, since autograd may still need the original."""
    total = tensor.clone(memory_format=torch.contiguous_format)
    group.all_reduce(total)
    return total


class CopyToGroup(torch.autograd.Function):
    """Every member uses the same input, so its gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return summed(grad, ctx.group), None


class SumOverGroup(torch.autograd.Function):
    """Every member adds a term to the output, so each gets its whole gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        return summed(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class ParallelBlock(nn.Module):
    """A column-parallel layer feeds a row-parallel one with no communication in between."""

    def __init__(self, block: Block, mp: Group) -> None:
        super().__init__()
        self.mp = mp
        self.up = nn.Parameter(block.up.chunk(mp.nranks, dim=0)[mp.rank].clone())
        self.down = nn.Parameter(block.down.chunk(mp.nranks, dim=1)[mp.rank].clone())

    def forward(self, x: Tensor) -> Tensor:
        shared: Tensor = CopyToGroup.apply(x, self.mp)  # type: ignore[no-untyped-call]
        partial = linear(linear(shared, self.up).tanh(), self.down)
        total: Tensor = SumOverGroup.apply(partial, self.mp)  # type: ignore[no-untyped-call]
        return x + total


def build_stage(mp: Group, pp: PPGroup) -> nn.Sequential:
    """This rank's part of the model."""
    embedding, blocks, head = initial_layers()
    share = BLOCKS // pp.world_size
    mine = blocks[pp.stage * share : (pp.stage + 1) * share]
    stage = nn.Sequential(*(ParallelBlock(block, mp) for block in mine))
    if pp.is_first_stage:
        stage.insert(0, embedding)
    if pp.is_last_stage:
        stage.append(head)
    return stage


def run_1f1b(stage: nn.Module, pp: PPGroup, batch: Tensor) -> Tensor:
    """Fill the pipeline, alternate one forward with one backward pass, then drain it.

    Returns the batch's loss on the last stage, and zero on the others.
    """
    micro_batches = iter(batch.chunk(MICRO_BATCHES))
    shape = (len(batch) // MICRO_BATCHES, WIDTH)
    warmup = min(pp.world_size - 1 - pp.stage, MICRO_BATCHES)
    in_flight: deque[tuple[Tensor | None, Tensor]] = deque()
    loss = torch.zeros(1, device=batch.device)
    y = dx = None
    for turn in "F" * warmup + "FB" * (MICRO_BATCHES - warmup) + "B" * warmup:
        # Neighbours send to each other at the same moment, and a send waits for its receive. So
        # one exchange posts the last pass's result together with the receive for the next pass.
        if turn == "F":
            x = None if pp.is_first_stage else torch.empty(shape, device=batch.device)
            pp.exchange(send_forward=y, send_backward=dx, recv_forward=x)
            rows = next(micro_batches)
            output = stage(rows[:, :-1] if x is None else x.requires_grad_())
            if pp.is_last_stage:
                output = cross_entropy(output, rows[:, -1]) / MICRO_BATCHES
                loss += output.detach()
            in_flight.append((x, output))
            y, dx = None if pp.is_last_stage else output, None
        else:
            dy = None if pp.is_last_stage else torch.empty(shape, device=batch.device)
            pp.exchange(send_forward=y, send_backward=dx, recv_backward=dy)
            x, output = in_flight.popleft()
            torch.autograd.backward(output, dy)
            y, dx = None, None if x is None else x.grad
    pp.exchange(send_backward=dx)
    return loss


def train_parallel(strategy: OrthogonalStrategy, device: torch.device) -> Iterator[float]:
    dp, mp = strategy.strategy_group("dp").group, strategy.strategy_group("mp").group
    pp, model = strategy.strategy_group("pp"), strategy.fused_strategy_group("model").group
    stage = build_stage(mp, pp).to(device)
    optimizer = torch.optim.SGD(stage.parameters(), LEARNING_RATE, MOMENTUM)
    # All mp ranks hold the same embedding and head, which must count once in the gradient's norm.
    counted = nn.ModuleList(m for m in stage if mp.rank == 0 or isinstance(m, ParallelBlock))
    for batch in batches(device):
        optimizer.zero_grad()
        loss = run_1f1b(stage, pp, batch.chunk(dp.nranks)[dp.rank])
        for tensor in (*(weight.grad for weight in stage.parameters()), loss):
            dp.all_reduce(tensor, "avg")
        grads = [weight.grad for weight in counted.parameters() if weight.grad is not None]
        norm = summed(nn.utils.get_total_norm(grads).square(), model).sqrt()
        nn.utils.clip_grads_with_norm_(stage.parameters(), MAX_NORM, norm)
        optimizer.step()
        pp.group.broadcast(loss, root=pp.world_size - 1)
        yield loss.item()


def choose_device() -> torch.device:
    gpus, ranks = torch.cuda.device_count(), orthostrat.get_world_size()
    # NCCL refuses two ranks on one GPU, unless --share-gpu gave each its own NCCL_HOSTID.
    if gpus >= ranks or (gpus and "NCCL_HOSTID" in os.environ):
        return torch.device("cuda", orthostrat.get_local_rank() % gpus)
    if gpus and orthostrat.get_rank() == 0:
        print(f"Using the CPU: {ranks} ranks need {ranks} GPUs, not {gpus}, or --share-gpu.")
    return torch.device("cpu")


def parse_degrees() -> dict[str, int]:
    """Of the axes left out, the last takes the spare ranks and the others 2 each if they can."""
    parser = argparse.ArgumentParser(description="Train a small language model on many ranks.")
    work = {
        "mp": (HIDDEN, "hidden units"),
        "pp": (BLOCKS, "blocks"),
        "dp": (BATCH // MICRO_BATCHES, "rows of a micro-batch"),
    }
    for axis, (count, what) in work.items():
        parser.add_argument(f"--{axis}", type=int, help=f"ranks that share the {count} {what}")
    degrees, size = vars(parser.parse_args()), orthostrat.get_world_size()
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
    degrees = parse_degrees()
    strategy = OrthogonalStrategy(
        [
            ("dp", degrees["dp"], DPGroup),
            ("mp", degrees["mp"], MPGroup),
            ("pp", degrees["pp"], PPGroup),
        ],
        fused_strategy_dict={"model": ["mp", "pp"]},
    )
    device = choose_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("highest")  # TF32 rounds too coarsely for TOLERANCE.
    strategy.connect(device)
    losses = list(train_parallel(strategy, device))
    if orthostrat.get_rank() == 0:
        print("dp{dp} x mp{mp} x pp{pp} on {}".format(device.type, **degrees))
        compare(losses, list(train_alone(device)))


def compare(losses: list[float], expected: list[float]) -> None:
    differences = [abs(a - b) / b for a, b in zip(losses, expected, strict=True)]
    print("step    parallel  one process  relative difference")
    for step, row in enumerate(zip(losses, expected, differences, strict=True), 1):
        print("{:4}  {:10.7f}  {:11.7f}  {:19.1e}".format(step, *row))
    if not all(difference <= TOLERANCE for difference in differences):
        sys.exit(f"The losses differ by more than {TOLERANCE:.0e}.")
    if losses[-1] >= losses[0]:
        sys.exit("The loss did not fall.")
    print(f"The losses agree to {max(differences):.1e} and fall.")


if __name__ == "__main__":
    main()
