"""Tensor-parallel decoding and a DDP training step of a pretrained model, beside Gloo.

Both backends run in the same two processes, through torch.distributed, and their trials alternate.
They must give the same logits and the same trained weights, bit for bit, and the split model must
choose the tokens that the whole one chooses. It needs transformers, and downloads the model.
"""

import argparse
import copy
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import transformers
from common.comparison import DEADLINE, OURS, ratio
from common.report import print_table
from torch import Tensor, nn

import orthostrat.torch  # noqa: F401  So that a build in place will do.

MODEL, RANKS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2
PROMPT = "Explain how several computers can share the work of training one neural network."

Groups = dict[str, dist.ProcessGroup]
Seconds = dict[str, list[float]]


def keep(layer: nn.Linear, dimension: int, units: int) -> None:
    """Divides the weight into so many units, and keeps this rank's share of them."""
    parts = layer.weight.detach().unflatten(dimension, (units, -1)).tensor_split(RANKS, dimension)
    layer.weight = nn.Parameter(parts[dist.get_rank()].flatten(dimension, dimension + 1).clone())


class TensorParallel:
    """A Llama model split as Megatron splits it: two all-reduces in each layer, and an all-gather
    of the logits. Key-value heads stay whole, so one rank may get more of them."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.group = copy.deepcopy(model), dist.group.WORLD
        heads = model.config.num_key_value_heads
        for layer in self.model.model.layers:
            attention, mlp = layer.self_attn, layer.mlp
            for first, last, units in [
                ((attention.q_proj, attention.k_proj, attention.v_proj), attention.o_proj, heads),
                ((mlp.gate_proj, mlp.up_proj), mlp.down_proj, RANKS),
            ]:
                for projection in first:
                    keep(projection, 0, units)
                keep(last, 1, units)
                last.register_forward_hook(self.add_up)
        keep(self.model.lm_head, 0, RANKS)
        self.model.lm_head.register_forward_hook(self.gather)

    def add_up(self, _layer: nn.Module, _inputs: object, output: Tensor) -> None:
        dist.all_reduce(output, group=self.group)

    def gather(self, _layer: nn.Module, _inputs: object, logits: Tensor) -> Tensor:
        whole = logits.new_empty(RANKS * logits.numel())
        dist.all_gather_single(whole, logits.flatten(), group=self.group)
        return whole.view(1, 1, -1)

    def decode(self, group: dist.ProcessGroup, prompt: Tensor, tokens: int) -> tuple[float, Tensor]:
        self.group = group
        return decode(self.model, prompt, tokens)


@torch.no_grad()
def decode(model: nn.Module, prompt: Tensor, tokens: int) -> tuple[float, Tensor]:
    """Greedily. Returns the seconds per token after the prompt, and each token's logits."""
    outputs = [model(prompt, logits_to_keep=1)]
    start = time.perf_counter()
    for _ in range(tokens):
        last = outputs[-1]
        outputs.append(model(last.logits.argmax(-1), cache=last.cache))
    return (time.perf_counter() - start) / tokens, torch.cat([each.logits for each in outputs])


def trainer(model: nn.Module, group: dist.ProcessGroup, batch: Tensor) -> Callable[[], float]:
    ddp = nn.parallel.DistributedDataParallel(
        model.train(), process_group=group, gradient_as_bucket_view=True, init_sync=False
    )
    optimizer = torch.optim.SGD(ddp.parameters(), lr=1e-3)

    def step() -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        ddp(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        return time.perf_counter() - start

    return step


def alternate(steps: dict[str, Callable[[], float]], trials: int, warming: int) -> Seconds:
    """Each time is that of the slower rank."""
    seconds: Seconds = {name: [] for name in steps}
    for _ in range(warming + trials):
        for name, step in steps.items():
            dist.barrier()
            taken = torch.tensor(step())
            dist.all_reduce(taken, dist.ReduceOp.MAX)
            seconds[name].append(taken.item())
    return {name: each[warming:] for name, each in seconds.items()}


def time_decoding(
    model: nn.Module, groups: Groups, prompt: Tensor, options: argparse.Namespace
) -> Seconds:
    split, logits = TensorParallel(model), []

    def step(group: dist.ProcessGroup) -> float:
        seconds, found = split.decode(group, prompt, options.tokens)
        logits.append(found)
        return seconds

    seconds = alternate({n: partial(step, group) for n, group in groups.items()}, options.trials, 1)
    if not all(torch.equal(each, logits[0]) for each in logits):
        sys.exit("the backends gave different logits")
    if not torch.equal(logits[0].argmax(-1), decode(model, prompt, options.tokens)[1].argmax(-1)):
        sys.exit("the split model chose other tokens than the whole one")
    return seconds


def time_training(
    model: nn.Module, groups: Groups, text: Tensor, options: argparse.Namespace
) -> Seconds:
    batch = text.repeat(1, options.length).roll(dist.get_rank())[:, : options.length]
    before = model.lm_head.weight.detach().clone()
    models = model, copy.deepcopy(model)
    steps = {n: trainer(each, groups[n], batch) for n, each in zip(groups, models, strict=True)}
    seconds = alternate(steps, options.trials, 2)  # DDP rebuilds its buckets in its second step.
    if torch.equal(before, model.lm_head.weight):
        sys.exit("training changed nothing")
    if not all(map(torch.equal, *(each.parameters() for each in models))):
        sys.exit("the backends trained different weights")
    return seconds


def run_rank(options: argparse.Namespace) -> None:
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(MODEL)(
        PROMPT, return_tensors="pt"
    ).input_ids
    dist.init_process_group(OURS)
    groups = {OURS: dist.group.WORLD, "Gloo": dist.new_group(backend="gloo")}
    results = {
        "decoding, per token": time_decoding(model, groups, prompt, options),
        f"DDP step, {options.length} tokens a rank": time_training(model, groups, prompt, options),
    }
    rows = [
        [
            name,
            *(f"{statistics.median(each) * 1e3:,.1f}" for each in seconds.values()),
            f"{ratio(seconds['Gloo'], seconds[OURS]):.2f}",
        ]
        for name, seconds in results.items()
    ]
    if dist.get_rank() == 0:
        print_table(f"{MODEL} on {RANKS} ranks: median ms", ["", *groups, "speed-up"], rows)
    dist.destroy_process_group()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=7, help="for each backend and task")
    parser.add_argument("--tokens", type=int, default=16, help="to decode in each trial")
    parser.add_argument("--length", type=int, default=128, help="of each rank's training sequence")
    options = parser.parse_args()
    if "RANK" in os.environ:
        run_rank(options)
        return 0
    command = [sys.executable, "-m", "orthostrat", "run", "-n", str(RANKS), *sys.argv]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(command, env=environment, timeout=DEADLINE).returncode


if __name__ == "__main__":
    sys.exit(main())
