"""Train a mixture of experts on a folded layout, in PyTorch.

    orthostrat run -n 8 examples/train_moe.py                # pp2 x dp2 x sp2, as pp2 x edp1 x ep4
    orthostrat run -n 4 examples/train_moe.py --pp 1 --ep 2
    orthostrat run -n 8 --share-gpu examples/train_moe.py    # on fewer GPUs than ranks

Attention and experts lay different grids over the same ranks. Within a pipeline stage, attention
splits the batch (dp) and the sequence (sp), while the experts are split (ep) and replicated (edp).
Each token goes to its two best experts, so ranks exchange uneven numbers of rows, and drop none.

The data and the check against one process are those of train_torch.py.
"""

import argparse
import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, gelu, linear, scaled_dot_product_attention
from train_torch import BATCH, CONTEXT, VOCAB, batches, choose_device, compare, gradients, weights

import orthostrat
from orthostrat import Group, Layout, OrthogonalStrategy
from orthostrat.torch import Pipeline, all_to_all, exchange_counts

HEADS, HEAD_SIZE, HIDDEN, BLOCKS, EXPERTS, CHOSEN = 4, 8, 32, 2, 8, 2
WIDTH = HEADS * HEAD_SIZE
LEARNING_RATE, MOMENTUM = 0.1, 0.9
# In float32, rounding now and then tips a close choice of expert, and two runs diverge.
DTYPE, TOLERANCE = torch.float64, 1e-10


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.experts_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv = weights(3, HEADS, HEAD_SIZE, WIDTH, scale=WIDTH**-0.5)
        self.mix = weights(HEADS, HEAD_SIZE, WIDTH)
        self.router = weights(EXPERTS, WIDTH, scale=WIDTH**-0.5)
        self.up = weights(EXPERTS, HIDDEN, WIDTH, scale=WIDTH**-0.5)
        self.down = weights(EXPERTS, HIDDEN, WIDTH)

    def attend(self, qkv: Tensor) -> Tensor:
        """From (3, batch, heads, tokens, size) to (batch, heads, tokens, size)."""
        return scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], is_causal=True)

    def expert(self, index: int, rows: Tensor) -> Tensor:
        return gelu(linear(rows, self.up[index])) @ self.down[index]

    def run_experts(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Each row's output. The rows are sorted by expert, and expert `i` gets `counts[i]`."""
        parts = torch.split(rows, counts.tolist())
        return torch.cat([self.expert(index, part) for index, part in enumerate(parts)])

    def forward(self, x: Tensor) -> Tensor:
        qkv = torch.einsum("btw,nhsw->nbhts", self.attention_norm(x), self.qkv)
        x = x + torch.einsum("bhts,hsw->btw", self.attend(qkv), self.mix)
        tokens = self.experts_norm(x).flatten(0, 1)
        scores, choices = linear(tokens, self.router).topk(CHOSEN)
        order = choices.flatten().argsort(stable=True)
        counts = choices.flatten().bincount(minlength=EXPERTS)
        outputs = self.run_experts(tokens[order // CHOSEN], counts)[order.argsort()]
        blend = scores.softmax(1).unsqueeze(1) @ outputs.view(-1, CHOSEN, WIDTH)
        return x + blend.view_as(x)


class ParallelBlock(Block):
    def __init__(self, sp: Group, ep: Group) -> None:
        super().__init__()
        self.sp, self.ep = sp, ep
        self.up = nn.Parameter(self.up.chunk(ep.nranks)[ep.rank].clone())
        self.down = nn.Parameter(self.down.chunk(ep.nranks)[ep.rank].clone())

    def attend(self, qkv: Tensor) -> Tensor:
        """Trades all heads of some tokens for some heads of all tokens, and back."""
        heads = super().attend(all_to_all(qkv, self.sp, scatter_dim=-3, gather_dim=-2))
        return all_to_all(heads, self.sp, scatter_dim=-2, gather_dim=-3)

    def run_experts(self, rows: Tensor, counts: Tensor) -> Tensor:
        own = len(self.up)
        arriving = exchange_counts(counts, self.ep)  # From each member, for each expert here.
        sent = counts.view(-1, own).sum(1).tolist()
        received = [sum(arriving[start : start + own]) for start in range(0, EXPERTS, own)]
        parts = torch.split(all_to_all(rows, self.ep, counts=sent, out_counts=received), arriving)
        # An expert with no rows runs all the same: that keeps this rank in the backward pass.
        outputs = torch.cat([self.expert(index % own, part) for index, part in enumerate(parts)])
        return all_to_all(outputs, self.ep, counts=received, out_counts=sent)


class Model(nn.Module):
    def __init__(self, *groups: Group) -> None:
        """Every rank draws the same weights, and given its sp and ep groups, keeps its experts."""
        super().__init__()
        torch.manual_seed(1)
        self.tokens, self.positions = weights(VOCAB, WIDTH, scale=1), weights(CONTEXT, WIDTH)
        self.norm, self.head = nn.LayerNorm(WIDTH), weights(VOCAB, WIDTH)
        self.blocks = nn.Sequential(
            *(ParallelBlock(*groups) if groups else Block() for _ in range(BLOCKS))
        )

    def embed(self, rows: Tensor, span: slice) -> Tensor:
        return self.tokens[rows[:, span]] + self.positions[span]

    def loss(self, x: Tensor, rows: Tensor, span: slice) -> Tensor:
        """These tokens' share of the whole batch's loss."""
        logits, targets = linear(self.norm(x), self.head).flatten(0, 1), rows[:, 1:][:, span]
        return cross_entropy(logits, targets.flatten(), reduction="sum") / (BATCH * CONTEXT)


def train_alone(device: torch.device) -> Iterator[float]:
    model, span = Model().to(device, DTYPE), slice(CONTEXT)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM)
    for rows in batches(device):
        optimizer.zero_grad()
        loss = model.loss(model.blocks(model.embed(rows, span)), rows, span)
        torch.autograd.backward(loss)
        optimizer.step()
        yield loss.item()


class Stage(nn.Module):
    """The model's blocks, after its embedding on the first stage."""

    def __init__(self, model: Model, span: slice, is_first: bool) -> None:
        super().__init__()
        self.model, self.span, self.is_first = model, span, is_first

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.model.blocks(self.model.embed(x, self.span) if self.is_first else x)
        return y


def train_parallel(
    dense: OrthogonalStrategy, sparse: OrthogonalStrategy, device: torch.device
) -> Iterator[float]:
    pp, dp, sp = dense.strategy_group("pp"), dense.group("dp"), dense.group("sp")
    stage, edp = dense.group("dp", "sp"), sparse.group("edp")
    model = Model(sp, sparse.group("ep")).to(device, DTYPE)
    share, length = BLOCKS // pp.world_size, CONTEXT // sp.nranks
    model.blocks = nn.Sequential(*list(model.blocks)[pp.stage * share :][:share])
    span = slice(sp.rank * length, (sp.rank + 1) * length)
    pipeline = Pipeline(Stage(model, span, pp.is_first_stage), pp, partial(model.loss, span=span))
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM)
    experts, others = list[Tensor](), list[Tensor]()
    for name, weight in model.named_parameters():
        (experts if name.endswith((".up", ".down")) else others).append(weight)
    for batch in batches(device):
        optimizer.zero_grad()
        rows = batch.chunk(dp.nranks)[dp.rank]
        loss = pipeline.step(inputs=[rows], targets=[rows])
        # An expert already has the gradients of its whole ep group, so only its replicas are left.
        for replicas, parameters in ((edp, experts), (stage, others)):
            for grad in gradients(parameters):
                replicas.all_reduce(grad)
        optimizer.step()
        stage.all_reduce(loss)
        yield loss.item()


def parse_layouts() -> tuple[Layout, Layout]:
    """The grid for attention and the grid for experts. The ranks left over go to dp and edp."""
    parser = argparse.ArgumentParser(description="Train a mixture of experts on many ranks.")
    work = {"pp": (BLOCKS, "blocks", 2), "sp": (HEADS, "heads", 2), "ep": (EXPERTS, "experts", 8)}
    for axis, (count, what, _) in work.items():
        parser.add_argument(f"--{axis}", type=int, help=f"ranks that share the {count} {what}")
    degrees, size = vars(parser.parse_args()), orthostrat.get_world_size()
    for axis, (count, what, usual) in work.items():
        ranks = size if axis == "pp" else size // degrees["pp"]
        if degrees[axis] is None:
            degrees[axis] = math.gcd(usual, ranks)
        if degrees[axis] < 1 or count % degrees[axis] or ranks % degrees[axis]:
            parser.error(f"{axis}={degrees[axis]} must divide the {count} {what} and {ranks} ranks")
    dense = Layout({"pp": degrees["pp"], "dp": -1, "sp": degrees["sp"]}, range(size))
    if BATCH % dense.degrees[1]:
        parser.error(f"dp={dense.degrees[1]} must divide the {BATCH} rows of a batch")
    sparse = dense.fuse("stage", "dp", "sp").split("stage", {"edp": -1, "ep": degrees["ep"]})
    # A block's attention and its experts must lie on the same stage of the same pipeline.
    dense.require_same_groups(sparse, "pp")
    return dense, sparse


def describe(layout: Layout) -> str:
    return " x ".join(map("{}{}".format, layout.names, layout.degrees))


def main() -> None:
    dense, sparse = parse_layouts()
    strategies = OrthogonalStrategy.from_layout(dense), OrthogonalStrategy.from_layout(sparse)
    device = choose_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    losses = list(train_parallel(*strategies, device))
    if orthostrat.get_rank() == 0:
        print(f"{describe(dense)}, as {describe(sparse)} on {device.type}")
        compare(losses, list(train_alone(device)), TOLERANCE)


if __name__ == "__main__":
    main()
