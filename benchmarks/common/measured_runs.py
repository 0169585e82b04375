"""Reads published tables of training runs, for benchmarks/planner.py.

Two forms are known by their headings: vTrain's step times, and LLM Foundry's throughput.
"""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orthostrat import Model

Row = dict[str, str]


@dataclass(frozen=True)
class Run:
    model: Model
    device: str
    devices: int
    network_gbps: int
    choices: dict[str, Any]
    seconds: float

    @property
    def problem(self) -> tuple[Any, ...]:
        sizes = (self.model.hidden, self.model.heads, self.model.layers, self.model.seq_len)
        return (self.device, *sizes, self.devices, self.choices["global_batch"])


def _vtrain_run(row: Row) -> Run:
    """Megatron-DeepSpeed with full recomputation. The vocabulary is what vTrain itself assumes."""
    model = Model(
        layers=int(row["# layers"]),
        hidden=int(row["hidden size"]),
        heads=int(row["attention heads"]),
        seq_len=int(row["sequence length"]),
        vocab=50257,
    )
    choices = {
        "global_batch": int(row["global batch"]),
        "micro_batch": int(row["micro batch"]),
        "dp": int(row["data parallelism"]),
        "mp": int(row["tensor parallelism"]),
        "pp": int(row["pipeline parallelism"]),
        "recompute": "full",
    }
    seconds = float(row["iteration time (ms)"]) / 1000
    return Run(model, "a100-80gb", int(row["# GPUs"]), 800, choices, seconds)


def _mpt_with(parameters: int, seq_len: int) -> Model:
    """The table gives no sizes, but only one GPT with MPT's vocabulary has that many parameters."""
    vocab = 50368
    for hidden in range(128, 16384, 128):
        layers, rest = divmod(
            parameters - (vocab + seq_len + 2) * hidden, (12 * hidden + 13) * hidden
        )
        if rest == 0 and 0 < layers <= hidden // 32:
            sizes = {"layers": layers, "hidden": hidden, "heads": hidden // 128, "vocab": vocab}
            return Model(**sizes, seq_len=seq_len, dropout=False, flash_attention=True)
    raise ValueError(f"no MPT model has {parameters} parameters")


def _foundry_run(row: Row) -> Run:
    devices, network = int(row["# GPUs"]), re.search(r"(\d+) Gbps", row["Section"])
    choices = {
        "global_batch": int(row["GlobalBatchSize"]),
        "micro_batch": int(row["MicroBatchSize"]),
        "dp": devices,
        "mp": 1,
        "pp": 1,
        "recompute": "full" if row["Activation Checkpointing"] == "True" else "none",
        "sharding": devices,
        "sharding_stage": {"FULL_SHARD": 3, "SHARD_GRAD_OP": 2}[row["Sharding Strategy"]],
        "gradient_fp32_sync": row["MP Mode"] != "PURE",
    }
    return Run(
        _mpt_with(int(row["NumParams"]), int(row["SeqLen (T)"])),
        row["GPU"].replace("_", "-"),
        devices,
        int(network[1]) if network else 3200,
        choices,
        int(row["GlobalBatchSize (T)"]) / int(row["Throughput (T/s)"]),
    )


def read_runs(path: Path) -> Iterator[Run]:
    """Runs in 8-bit floats are left out, as the planner knows only 16 bits."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file)
        for row in rows:
            try:
                if "Sharding Strategy" not in row:
                    yield _vtrain_run(row)
                elif "fp8" not in row["Precision"]:
                    yield _foundry_run(row)
            except KeyError as error:
                raise ValueError(f"line {rows.line_num} lacks {error}") from None
            except (TypeError, ValueError) as error:
                raise ValueError(f"line {rows.line_num}: {error}") from None
