"""Fine-tune a Hugging Face Llama model with pipeline, data and tensor parallelism.

    pip install torch transformers
    orthostrat run -n 8 examples/finetune_llama.py --stop 10              # pp2 x dp2 x mp2
    orthostrat run -n 3 examples/finetune_llama.py --stop 20 --mp 3       # resumes at step 11
    orthostrat run -n 4 examples/finetune_llama.py --model FOLDER --out other

It loads the published weights straight into shards, trains on Python's language reference, and
saves in the background. A later run resumes from that checkpoint under any layout. At the end the
weights move to tensor-parallel inference ranks, which continue a prompt, and are exported to a
folder that `from_pretrained` loads. The model's layers are in llama_layers.py.
"""

import argparse
import math
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from huggingface_hub import snapshot_download
from llama_layers import Stage, check_supported
from torch import Tensor
from torch.nn.functional import cross_entropy
from train_torch import choose_device
from transformers import AutoConfig, AutoTokenizer

import orthostrat
from orthostrat import Layout, OrthogonalStrategy, Reshard, load_sharded, save_sharded
from orthostrat.torch import Pipeline, ShardedOptimizer, clip_grad_norm_

ROWS, LENGTH = 8, 64
LEARNING_RATE, WEIGHT_DECAY, MAX_NORM = 1e-4, 0.1, 1.0
SAVE_EVERY = 5
PROMPT, NEW_TOKENS = "The for statement is used to", 12


def read_text(tokenizer: Any) -> Tensor:
    """Rows of LENGTH tokens and the token that follows."""
    tokens = tokenizer("".join(topics.values())[:100_000], verbose=False)["input_ids"]
    return torch.tensor(tokens).unfold(0, LENGTH + 1, LENGTH)


def draw_batch(text: Tensor, step: int) -> Tensor:
    """It depends only on the step, so a resumed run sees the same data."""
    return text[torch.randint(len(text), (ROWS,), generator=torch.Generator().manual_seed(step))]


def next_token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return cross_entropy(logits.flatten(0, 1), targets.flatten())


def decay_groups(model: torch.nn.Module) -> list[dict[str, Any]]:
    """Matrices decay, and the norms' weights do not."""
    weights = list(model.parameters())
    return [
        {"params": [each for each in weights if each.ndim > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [each for each in weights if each.ndim == 1], "weight_decay": 0},
    ]


def train(options: argparse.Namespace, config: Any, text: Tensor) -> dict[str, Any]:
    """Returns the entries of this rank's trained weights."""
    strategy = OrthogonalStrategy.from_layout(options.layout)
    pp, dp, mp = strategy.strategy_group("pp"), strategy.group("dp"), strategy.group("mp")
    model = Stage(config, mp, pp.stage, pp.world_size).to(text.device)
    weights, checkpoint = model.entries(), options.out / "checkpoint"
    load_sharded(options.model, weights, strategy, cast=True)
    optimizer = ShardedOptimizer(
        decay_groups(model), torch.optim.AdamW, dp, op="avg", lr=LEARNING_RATE
    )
    state = weights | optimizer.entries(weights)
    try:
        done = load_sharded(checkpoint, state, strategy)["step"]
    except FileNotFoundError:
        done = 0
    pipeline, saving = Pipeline(model, pp, next_token_loss), None
    for step in range(done + 1, options.stop + 1):
        rows = draw_batch(text, step).chunk(dp.nranks)[dp.rank]
        loss = pipeline.step(rows[:, :-1].chunk(len(rows)), rows[:, 1:].chunk(len(rows)))
        if config.tie_word_embeddings and pp.embedding_group is not None:
            pp.embedding_group.all_reduce(model.table.grad)
        norm = clip_grad_norm_(weights, MAX_NORM, strategy, optimizer=optimizer)
        optimizer.step()
        optimizer.zero_grad()
        dp.all_reduce(loss, "avg")
        report(f"step {step:4}  loss {loss:.6f}  gradient norm {norm:.5f}")
        if step % SAVE_EVERY == 0 or step == options.stop:
            saving = save_sharded(checkpoint, state, strategy, extra={"step": step}, sync_op=False)
    if saving:
        saving.wait()
    return weights


def hand_over(weights: Any, layout: Layout, config: Any, device: torch.device) -> Stage | None:
    """Moves the weights to the last few ranks, and returns the model on those."""
    ranks = range(layout.size)[-config.num_key_value_heads :]
    group = orthostrat.new_group(ranks)
    model = Stage(config, group).to(device) if group.is_member() else None
    target = model.entries() if model else {}
    with Reshard(weights, layout, target, Layout({"mp": len(ranks)}, ranks)) as reshard:
        reshard.run()  # A reinforcement-learning loop would run it again after each update.
    return model


@torch.no_grad()
def generate(model: Stage, tokens: Tensor) -> Tensor:
    for _ in range(NEW_TOKENS):
        tokens = torch.cat([tokens, model(tokens[None])[0, -1:].argmax(-1)])
    return tokens


def export(out: Path, config: Any, tokenizer: Any) -> None:
    config.save_pretrained(out / "export")
    tokenizer.save_pretrained(out / "export")
    files = [str(out.absolute() / name) for name in ("checkpoint", "export/model.safetensors")]
    merge = ["-m", "orthostrat", "merge", "--force", "--exclude", "*.optimizer.*", *files]
    subprocess.run([sys.executable, *merge], check=True)


def report(line: str) -> None:
    if orthostrat.get_rank() == 0:
        print(line, flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tune a Llama model on many ranks.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--out", type=Path, default="finetuned", help="for checkpoint and export")
    parser.add_argument("--stop", type=int, default=10, help="the last step")
    parser.add_argument("--pp", type=int, help="pipeline stages (default: 2 if it fits)")
    parser.add_argument("--mp", type=int, help="tensor-parallel ranks (default: 2 if it fits)")
    options, size = parser.parse_args(), orthostrat.get_world_size()
    if any(each is not None and each < 1 for each in (options.stop, options.pp, options.mp)):
        parser.error("--stop, --pp and --mp must be at least 1")
    pp = options.pp or math.gcd(2, size // (options.mp or 1))
    mp = options.mp or math.gcd(2, size // pp)
    if size % (pp * mp):
        parser.error(f"pp={pp} times mp={mp} does not divide the {size} ranks")
    if ROWS % (dp := size // (pp * mp)):
        parser.error(f"dp={dp} cannot split the batch's {ROWS} rows evenly; choose --pp or --mp")
    options.mp, options.layout = mp, Layout({"pp": pp, "dp": dp, "mp": mp})
    return options


def main() -> None:
    options, device = parse_options(), choose_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not Path(options.model).is_dir():
        wanted = ["*.json", "*.txt", "*.model", "*.safetensors"]
        options.model = snapshot_download(options.model, allow_patterns=wanted)
    config = AutoConfig.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    check_supported(config, options.mp)
    report("pp{} x dp{} x mp{} on {}".format(*options.layout.degrees, device.type))

    weights = train(options, config, read_text(tokenizer).to(device))
    if model := hand_over(weights, options.layout, config, device):
        prompt = torch.tensor(tokenizer(PROMPT)["input_ids"], device=device)
        tokens = generate(model, prompt)
        if orthostrat.get_rank() == options.layout.size - 1:
            print(f"generated: {tokenizer.decode(tokens)!r}")
    if orthostrat.get_rank() == 0:
        export(options.out, config, tokenizer)
        print(f"exported to {options.out / 'export'}")


if __name__ == "__main__":
    main()
