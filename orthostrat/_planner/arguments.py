"""A plan as a framework's flags. csrc/planner/framework.c says which plans each can run."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby, pairwise
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orthostrat._planner.plans import Plan

# A flag is left out if its value is False, and stands alone if it is True.
_Flags = Mapping[str, bool | int | str | list[str]]


def _flatten(flags: _Flags) -> list[str]:
    words: list[str] = []
    for flag, value in flags.items():
        if value is not False:
            values = [] if value is True else value if isinstance(value, list) else [str(value)]
            words += [flag, *values]
    return words


def _megatron_layout(chunk_layers: Sequence[int], mtp_layers: int) -> str:
    """Such as `Et|(tt|)*62,tL`: the embedding, the layers of each chunk, and the loss."""

    def chunk(layers: int) -> str:
        return "t" * layers if layers < 3 else f"t*{layers}"

    first, *middle, last = chunk_layers
    runs = [(chunk(layers), len(list(same))) for layers, same in groupby(middle)]
    between = "".join(f"({each}|)*{count}," if count > 1 else f"{each}|" for each, count in runs)
    return f"E{chunk(first)}|{between}{chunk(last)}{'m' * mtp_layers}L"


def _megatron_pipeline(plan: Plan) -> _Flags:
    is_interleaved, is_even = plan.interleave > 1, len(set(plan.chunk_layers)) == 1
    return {
        "--pipeline-model-parallel-size": plan.pp,
        "--num-virtual-stages-per-pipeline-rank": is_even and is_interleaved and plan.interleave,
        "--pipeline-model-parallel-layout": not is_even
        and _megatron_layout(plan.chunk_layers, plan.model.mtp_layers),
        "--no-overlap-p2p-communication": is_interleaved and not plan.overlap,
        "--mtp-num-layers": plan.model.mtp_layers or False,
    }


def _megatron_experts(plan: Plan) -> _Flags:
    # The flex dispatcher sends a token to each host once, as the estimate assumes.
    is_flex = plan.fused and plan.crosses_hosts["ep"]
    return {
        "--expert-model-parallel-size": plan.ep,
        "--expert-tensor-parallel-size": plan.etp,
        "--moe-token-dispatcher-type": "flex" if is_flex else "alltoall",
        "--moe-router-dtype": is_flex and "fp32",
        "--moe-grouped-gemm": True,
        "--moe-permute-fusion": plan.fused,
    }


def _megatron_recomputation(plan: Plan) -> _Flags:
    if plan.recompute == "full":
        method = {"--recompute-granularity": "full", "--recompute-method": "uniform"}
        return {**method, "--recompute-num-layers": 1}
    parts = {
        "core_attn": not plan.flash_attention,
        "mla_up_proj": plan.model.kv_rank,
        "moe_act": plan.model.experts,
    }
    modules = [name for name, is_there in parts.items() if is_there]
    if plan.recompute == "none" or not modules:
        return {}
    return {"--recompute-granularity": "selective", "--recompute-modules": modules}


def _megatron_gradients(plan: Plan) -> _Flags:
    replicas, is_sharded = plan.dp * plan.cp, plan.sharding > 1
    strategy = is_sharded and {2: "optim_grads", 3: "optim_grads_params"}.get(plan.sharding_stage)
    return {
        "--use-distributed-optimizer": is_sharded,
        "--num-distributed-optimizer-instances": 1 < plan.sharding < replicas
        and replicas // plan.sharding,
        "--use-megatron-fsdp": bool(strategy),
        "--data-parallel-sharding-strategy": strategy or False,
        "--ckpt-format": bool(strategy) and "fsdp_dtensor",
        "--overlap-grad-reduce": plan.overlap_gradients,
        "--overlap-param-gather": plan.overlap_gradients and is_sharded,
        "--grad-reduce-in-bf16": not plan.gradient_fp32_sync,
    }


def megatron(plan: Plan) -> list[str]:
    splits, is_fp8 = plan.mp > 1 and plan.sequence_parallel, plan.precision == "fp8"
    has_window = 0 < plan.model.window < plan.model.seq_len
    return _flatten(
        {
            "--seq-length": plan.model.seq_len,
            "--global-batch-size": plan.global_batch,
            "--micro-batch-size": plan.micro_batch,
            "--tensor-model-parallel-size": plan.mp,
            "--sequence-parallel": splits,
            "--tp-comm-overlap": splits and plan.overlap,
            "--context-parallel-size": plan.cp,
            # Transformer Engine's ring takes no window.
            "--cp-comm-type": plan.cp > 1 and has_window and "all_gather",
            **_megatron_pipeline(plan),
            **(_megatron_experts(plan) if plan.model.experts else {}),
            **_megatron_recomputation(plan),
            **_megatron_gradients(plan),
            "--bf16": True,
            "--fp8-format": is_fp8 and "hybrid",
            "--fp8-recipe": is_fp8 and "tensorwise",
            "--fp8-param-gather": is_fp8 and plan.sharding > 1,
            "--attention-backend": not plan.flash_attention and "unfused",
            "--cross-entropy-loss-fusion": plan.fused,
        }
    )


def _torchtitan_modules(chunk_layers: Sequence[int]) -> list[str]:
    bounds = pairwise(accumulate(chunk_layers, initial=0))
    parts = [[f"layers.{index}" for index in range(*each)] for each in bounds]
    parts[0].insert(0, "tok_embeddings")
    parts[-1] += ["norm", "lm_head"]
    return [",".join(part) for part in parts]


def torchtitan(plan: Plan) -> list[str]:
    if plan.precision == "fp8":
        message = "torchtitan has no flag for fp8, so choose a --config with Float8LinearConverter"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    is_pipelined, splits = plan.pp > 1, plan.mp > 1 and plan.sequence_parallel
    parallelism: _Flags = {
        "data_parallel_replicate_degree": plan.dp * plan.cp // plan.sharding,
        "data_parallel_shard_degree": plan.sharding // plan.cp,
        "context_parallel_degree": plan.cp,
        "tensor_parallel_degree": plan.mp,
        "enable_sequence_parallel": splits,
        "no_enable_sequence_parallel": plan.mp > 1 and not splits,
        "expert_parallel_degree": plan.ep,
        "pipeline_parallel_degree": plan.pp,
        "pipeline_parallel_schedule": is_pipelined
        and ("Interleaved1F1B" if plan.interleave > 1 else "1F1B"),
        "pipeline_parallel_microbatch_size": is_pipelined and plan.micro_batch,
        "module_fqns_per_model_part": is_pipelined and _torchtitan_modules(plan.chunk_layers),
        "fsdp_reshard_after_forward": "default",
    }
    return _flatten(
        {
            "--training.seq_len": plan.model.seq_len,
            "--training.global_batch_size": plan.global_batch,
            # A pipeline cuts this batch into micro-batches, and otherwise gradients accumulate.
            "--training.local_batch_size": plan.micro_batch
            * (plan.micro_batches if is_pipelined else 1),
            "--training.disable_cuda_graphs": is_pipelined or plan.ep > 1,
            **{f"--parallelism.{name}": value for name, value in parallelism.items()},
            "--compile.enable": plan.fused or (splits and plan.overlap),
            "--compile.enable_async_tensor_parallel": splits and plan.overlap,
            f"activation-checkpoint:{plan.recompute}": True,
        }
    )


WRITERS = {"megatron": megatron, "torchtitan": torchtitan}
