"""Train a small GPT with data, tensor and pipeline parallelism, in PyTorch.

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
from collections.abc import Iterable, Iterator
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, gelu, linear, scaled_dot_product_attention

import orthostrat
from orthostrat import DPGroup, Group, MPGroup, OrthogonalStrategy, PPGroup
from orthostrat.torch import Pipeline, copy_to_group, reduce_from_group

VOCAB, CONTEXT, HEADS, HEAD_SIZE, HIDDEN, BLOCKS = 256, 8, 8, 4, 96, 8
WIDTH = HEADS * HEAD_SIZE
STEPS, BATCH, MICRO_BATCHES = 24, 96, 4
MOST_ROWS = 480  # A batch grows to this if dp does not divide it.
# A much larger learning rate makes training amplify rounding, until any two runs drift apart.
LEARNING_RATE, MOMENTUM, MAX_NORM = 0.05, 0.9, 1.25
TOLERANCE = 1e-5


def batches(device: torch.device, dp: int = 1) -> Iterator[Tensor]:
    """Each row is CONTEXT bytes and the byte that follows. Every rank draws the same batches."""
    text = torch.frombuffer(bytearray("".join(topics.values()), "utf-8"), dtype=torch.uint8)
    windows = text.unfold(0, CONTEXT + 1, 1)
    rng = torch.Generator().manual_seed(0)
    rows = math.lcm(BATCH, dp * MICRO_BATCHES)
    for _ in range(STEPS):
        yield windows[torch.randint(len(windows), (rows,), generator=rng)].to(device, torch.long)


def weights(*shape: int, scale: float = 0.05) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * scale)


class Ends(nn.Module):
    """The embedding before the blocks and the head after them, which share one table."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = weights(VOCAB, WIDTH, scale=0.1), weights(CONTEXT, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, rows: Tensor) -> Tensor:
        return self.tokens[rows[:, :-1]] + self.positions

    def loss(self, x: Tensor, rows: Tensor) -> Tensor:
        return cross_entropy(linear(self.norm(x), self.tokens).flatten(0, 1), rows[:, 1:].flatten())


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv = weights(HEADS, 3, HEAD_SIZE, WIDTH, scale=WIDTH**-0.5)
        self.mix = weights(HEADS, HEAD_SIZE, WIDTH, scale=0.02)
        self.up = weights(HIDDEN, WIDTH, scale=WIDTH**-0.5)
        self.down = weights(HIDDEN, WIDTH, scale=0.02)

    def attention(self, x: Tensor) -> Tensor:
        if not len(self.qkv):  # With more ranks than heads, some have none.
            return x * 0
        q, k, v = torch.einsum("btw,hnsw->nbhts", x, self.qkv).contiguous()
        heads = scaled_dot_product_attention(q, k, v, is_causal=True)
        return torch.einsum("bhts,hsw->btw", heads, self.mix)

    def mlp(self, x: Tensor) -> Tensor:
        return gelu(linear(x, self.up)) @ self.down

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


def initial_layers() -> tuple[Ends, list[Block]]:
    """The same weights on every rank."""
    torch.manual_seed(1)
    return Ends(), [Block() for _ in range(BLOCKS)]


# One process: the whole model on the whole batch.


def train_alone(device: torch.device, dp: int = 1) -> Iterator[float]:
    ends, blocks = initial_layers()
    body = nn.Sequential(*blocks)
    model = nn.ModuleList([ends, body]).to(device)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM)
    for batch in batches(device, dp):
        optimizer.zero_grad()
        loss = ends.loss(body(ends(batch)), batch)
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        yield loss.item()


# Many ranks: pp splits the blocks, mp each block's heads and hidden units, and dp the batch.


class ParallelBlock(nn.Module):
    """Each half is a column-parallel layer feeding a row-parallel one, with one sum at its end."""

    def __init__(self, block: Block, mp: Group) -> None:
        super().__init__()
        self.block, self.mp = block, mp
        for name, whole in list(block.named_parameters(recurse=False)):
            setattr(block, name, nn.Parameter(whole.tensor_split(mp.nranks)[mp.rank].clone()))

    def forward(self, x: Tensor) -> Tensor:
        block, mp = self.block, self.mp
        x = x + reduce_from_group(block.attention(copy_to_group(block.attention_norm(x), mp)), mp)
        return x + reduce_from_group(block.mlp(copy_to_group(block.mlp_norm(x), mp)), mp)


def gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    """The gradients that exist: a stage has them only for the parameters that it used."""
    return [weight.grad for weight in parameters if weight.grad is not None]


def train_parallel(strategy: OrthogonalStrategy, device: torch.device) -> Iterator[float]:
    dp, mp = strategy.strategy_group("dp").group, strategy.strategy_group("mp").group
    pp, model = strategy.strategy_group("pp"), strategy.fused_strategy_group("model").group
    ends, blocks = initial_layers()
    share = BLOCKS // pp.world_size
    blocks = blocks[pp.stage * share :][:share]
    body = nn.Sequential(*(ParallelBlock(block, mp) for block in blocks))
    stage = nn.ModuleList([ends, body]).to(device)
    pipeline = Pipeline(nn.Sequential(ends, body) if pp.is_first_stage else body, pp, ends.loss)
    optimizer = torch.optim.SGD(stage.parameters(), LEARNING_RATE, MOMENTUM)
    # What several ranks hold must count once in the gradient's norm: all that mp does not split,
    # and the table of tokens, which the first and last stages share.
    counted = [weight for block in blocks for weight in block.parameters(recurse=False)]
    if mp.rank == 0:
        counted = [w for w in stage.parameters() if pp.is_first_stage or w is not ends.tokens]
    for batch in batches(device, dp.nranks):
        optimizer.zero_grad()
        micro_batches = batch.chunk(dp.nranks)[dp.rank].chunk(MICRO_BATCHES)
        loss = pipeline.step(inputs=micro_batches, targets=micro_batches)
        if pp.embedding_group is not None:
            pp.embedding_group.all_reduce(ends.tokens.grad)
        for tensor in (*gradients(stage.parameters()), loss):
            dp.all_reduce(tensor, "avg")
        square = nn.utils.get_total_norm(gradients(counted)).square()
        model.all_reduce(square)
        nn.utils.clip_grads_with_norm_(stage.parameters(), MAX_NORM, square.sqrt())
        optimizer.step()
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
    parser = argparse.ArgumentParser(description="Train a small GPT on many ranks.")
    work = {
        "mp": (HIDDEN, "hidden units"),
        "pp": (BLOCKS, "blocks"),
        "dp": (MOST_ROWS // MICRO_BATCHES, "rows of a micro-batch"),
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
        compare(losses, list(train_alone(device, degrees["dp"])))


def compare(losses: list[float], expected: list[float], tolerance: float = TOLERANCE) -> None:
    differences = [abs(a - b) / b for a, b in zip(losses, expected, strict=True)]
    print("step    parallel  one process  relative difference")
    for step, row in enumerate(zip(losses, expected, differences, strict=True), 1):
        print("{:4}  {:10.7f}  {:11.7f}  {:19.1e}".format(step, *row))
    if not all(difference <= tolerance for difference in differences):
        sys.exit(f"The losses differ by more than {tolerance:.0e}.")
    if losses[-1] >= losses[0]:
        sys.exit("The loss did not fall.")
    print(f"The losses agree to {max(differences):.1e} and fall.")


if __name__ == "__main__":
    main()
