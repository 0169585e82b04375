"""Reads published tables of training runs, for benchmarks/planner.py.

Five forms are known by their headings: those of vTrain, LLM Foundry, DGXC, SimuMax and
Megatron-Bridge. docs/cost-model.md says where each is published.
"""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.published_models import find_name, make_model
from orthostrat import Model

Row = dict[str, str]


@dataclass(frozen=True)
class Run:
    model: Model
    device: str
    devices: int
    network_gbps: int | None
    choices: dict[str, Any]
    seconds: float
    name: str = ""
    """Of the model, if the run had fused kernels."""
    memory_gib: float | None = None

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
        "fused": False,
    }
    return Run(
        _mpt_with(int(row["NumParams"]), int(row["SeqLen (T)"])),
        row["GPU"].replace("_", "-"),
        devices,
        int(network[1]) if network else 3200,
        choices,
        int(row["GlobalBatchSize (T)"]) / int(row["Throughput (T/s)"]),
    )


def _count(cell: str) -> int:
    """A degree that is not used is blank, "NA" or "n/a"."""
    return int(cell) if cell.isdigit() else 1


def _megatron_choices(devices: int, batch: int, **degrees: int) -> dict[str, Any]:
    """Megatron with its distributed optimizer. The tables' own DP columns mean different things."""
    mp, pp, cp = degrees["mp"], degrees["pp"], degrees["cp"]
    usual = {"global_batch": batch, "dp": devices // (mp * pp * cp), "sharding": -1}
    return usual | degrees | {"sequence_parallel": mp > 1}


def _nvidia_choices(row: Row, devices: int) -> dict[str, Any]:
    """NVIDIA's recipes reduce gradients in 16 bits."""
    columns = {"mp": "TP", "pp": "PP", "cp": "CP", "ep": "EP", "micro_batch": "MBS"}
    degrees = {name: _count(row[column]) for name, column in columns.items()}
    degrees["interleave"] = _count(row["VP"]) if degrees["pp"] > 1 else 1
    return _megatron_choices(devices, int(row["GBS"]), **degrees) | {"gradient_fp32_sync": False}


def _dgxc_runs(row: Row) -> Iterator[Run]:
    name, devices, seconds = find_name(row["model"]), int(row["GPUs"]), float(row["step_seconds"])
    model = make_model(name, int(row["SeqLen"]), layers=int(row["Layers"]))
    choices = _nvidia_choices(row, devices) | {"precision": row["precision"].lower()}
    if model.experts:
        choices["etp"] = int(row["ETP"] or row["TP"])  # The second is Megatron's default.
    tokens = choices["global_batch"] * model.seq_len
    if abs(tokens / seconds / float(row["tokens_per_s"]) - 1) < 0.05:
        yield Run(model, row["gpu"], devices, None, choices, seconds, name)


def _simumax_run(row: Row) -> Run:
    """Eight B200s, with nothing overlapped. The layout is in the name of the case."""
    name = find_name(row["case"])
    given = {key: int(n) for key, n in re.findall(r"_([a-z]+)(\d+)(?=_)", row["case"])}
    changes = (
        {"dense_layers": 1} if "DeepSeek" in name else {"kv_heads": 16} if "405B" in name else {}
    )
    model = make_model(name, given.get("seq", 4096), layers=given["l"], **changes)
    degrees = {"mp": given["tp"], "pp": given["pp"], "cp": given.get("cp", 1), "micro_batch": 1}
    choices = _megatron_choices(8, given["dp"] * given["mbc"], ep=given.get("ep", 1), **degrees)
    seconds, memory = float(row["real ms"]) / 1000, float(row["real alloc GiB"])
    return Run(model, "b200", 8, None, choices | {"overlap": False}, seconds, name, memory)


def _deepseek_stages(pp: int, interleave: int) -> list[int]:
    """Its recipe fills equal chunks, and spares the last, which has the head and its prediction."""
    chunk = -(-61 // (pp * interleave))
    spare = chunk * pp * interleave - 61
    stages = [chunk * interleave] * pp
    stages[-1] -= min(spare, chunk)
    stages[0] -= spare - min(spare, chunk)
    return stages


def _bridge_run(row: Row) -> Run:
    name, devices = find_name(row["Model"]), int(row["#-GPUs"])
    predicts = name == "DeepSeek-V3" and "w/o MTP" not in row["Model"]
    model = make_model(name, int(row["Sequence Length"]), mtp_layers=int(predicts))
    choices = _nvidia_choices(row, devices)
    # The release without this column ran in 8 bits.
    choices["precision"] = "bf16" if row["Precision"] == "BF16" else "fp8"
    choices["sharding_stage"] = 3 if int(row["FSDP"] or 0) else 1
    if name == "DeepSeek-V3":
        choices["stage_layers"] = _deepseek_stages(choices["pp"], choices["interleave"])
    tokens = choices["global_batch"] * model.seq_len
    seconds = tokens / devices / int(row["Tokens / sec / GPU"])
    return Run(model, row["System"], devices, None, choices, seconds, name)


def _bridge_runs(row: Row) -> Iterator[Run]:
    """A second run of a row is in brackets, in the cells where it differs."""
    is_priced = not re.search("Nemotron|DeepSeekV4", row["Model"])
    is_priced &= row["System"] in ("DGX-H100", "DGX-B200", "DGX-GB200")
    if not is_priced or row["task"] != "Pre-Training" or "FP4" in row["Precision"]:
        return
    pairs = {key: re.fullmatch(r"(\d+) \((\d+)\)", cell) for key, cell in row.items()}
    for which in (1, 2) if pairs["Tokens / sec / GPU"] else (1,):
        run = _bridge_run(row | {key: pair[which] for key, pair in pairs.items() if pair})
        if run.devices // run.choices["pp"] >= run.choices["ep"]:  # One has more ep than ranks.
            yield run


def _runs_of(row: Row) -> Iterator[Run]:
    if "Tokens / sec / GPU" in row:
        yield from _bridge_runs(row)
    elif "tokens_per_s" in row:
        yield from _dgxc_runs(row)
    elif "real ms" in row:
        yield _simumax_run(row)
    elif "Sharding Strategy" not in row:
        yield _vtrain_run(row)
    elif "fp8" not in row["Precision"]:  # The planner has no fp8 among unfused kernels.
        yield _foundry_run(row)


def read_runs(path: Path) -> Iterator[Run]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file)
        for row in rows:
            try:
                yield from _runs_of(row)
            except KeyError as error:
                raise ValueError(f"line {rows.line_num} lacks {error}") from None
            except (TypeError, ValueError) as error:
                raise ValueError(f"line {rows.line_num}: {error}") from None
