"""Plans as the flags of Megatron and torchtitan.

The slow tests give the flags to each framework's own parser and checks. For those, put a checkout
of Megatron-LM with triton, and torchtitan 0.3 with tyro and spmd_types, on PYTHONPATH. Megatron
needs Python 3.12.
"""

import contextlib
import importlib.util
import random
import sys
import warnings
from dataclasses import dataclass, field, replace
from functools import partial

import pytest
from support.models import DEEPSEEK, GPT3, LLAMA, MIXTRAL

from orthostrat import Cluster, Layout, StrategyError, estimate, plan

BIASED = replace(MIXTRAL, biases=True)
LARGE = replace(LLAMA, layers=126, hidden=16384, heads=128, ffn_hidden=53248)


def price(model=LLAMA, dp=4, cp=1, mp=2, pp=2, micro_batches=8, **choices):
    cluster = Cluster(device="h100", devices=dp * cp * mp * pp)
    choices = {"dp": dp, "cp": cp, "mp": mp, "pp": pp, "micro_batch": 1} | choices
    return estimate(model, cluster, global_batch=dp * micro_batches, **choices)


def test_nvidias_run_of_llama_405b_as_megatrons_flags():
    choices = {"interleave": 8, "sequence_parallel": True, "sharding": -1, "precision": "fp8"}
    found = price(LARGE, dp=4, cp=2, mp=8, pp=8, micro_batches=64, **choices)
    assert " ".join(found.arguments("megatron")) == (
        "--seq-length 8192 --global-batch-size 256 --micro-batch-size 1 "
        "--tensor-model-parallel-size 8 --sequence-parallel --tp-comm-overlap "
        "--context-parallel-size 2 --pipeline-model-parallel-size 8 "
        "--pipeline-model-parallel-layout Et|(tt|)*62,tL --use-distributed-optimizer "
        "--overlap-grad-reduce --overlap-param-gather --bf16 --fp8-format hybrid "
        "--fp8-recipe tensorwise --fp8-param-gather --cross-entropy-loss-fusion"
    )


def test_a_pipeline_of_experts_as_torchtitans_flags():
    found = price(replace(MIXTRAL, layers=3), cp=2, ep=4, sharding=4, recompute="full")
    assert " ".join(found.arguments("torchtitan")).replace("--parallelism.", "") == (
        "--training.seq_len 8192 --training.global_batch_size 32 --training.local_batch_size 8 "
        "--training.disable_cuda_graphs data_parallel_replicate_degree 2 "
        "data_parallel_shard_degree 2 context_parallel_degree 2 tensor_parallel_degree 2 "
        "no_enable_sequence_parallel expert_parallel_degree 4 pipeline_parallel_degree 2 "
        "pipeline_parallel_schedule 1F1B pipeline_parallel_microbatch_size 1 "
        "module_fqns_per_model_part tok_embeddings,layers.0,layers.1 layers.2,norm,lm_head "
        "fsdp_reshard_after_forward default --compile.enable activation-checkpoint:full"
    )
    with pytest.warns(RuntimeWarning, match="no flag for fp8"):
        price(precision="fp8").arguments("torchtitan")


@pytest.mark.parametrize(
    ("framework", "choices", "message"),
    [
        ("megatron", {"order": ("dp", "pp", "mp")}, "the order pp, dp, mp"),
        ("megatron", {"interleave": 2, "micro_batches": 5}, "micro-batches is divisible by pp"),
        ("megatron", {"interleave": 2, "overlap": False}, "two stages only with overlap"),
        ("megatron", {"model": MIXTRAL}, "needs sequence_parallel"),
        ("megatron", {"model": BIASED, "mp": 1, "etp": 2}, "etp to be 1 for experts with biases"),
        ("megatron", {"model": MIXTRAL, "mp": 1, "ep": 4, "sharding": 2}, "divisible by ep x etp"),
        ("megatron", {"pp": 1, "sharding": 2, "sharding_stage": 3}, "only over all of dp x cp"),
        ("torchtitan", {"order": ("pp", "mp", "dp")}, "the order pp, dp, mp"),
        ("torchtitan", {"micro_batches": 1}, "at least pp micro-batches"),
        ("torchtitan", {"gradient_fp32_sync": False}, "needs gradient_fp32_sync"),
        ("torchtitan", {"model": GPT3, "fused": False}, "needs flash_attention"),
        ("torchtitan", {"model": replace(LLAMA, mtp_layers=1)}, "cannot place mtp_layers"),
        ("torchtitan", {"model": replace(LLAMA, tied_embeddings=True)}, "tied_embeddings in a"),
        (
            "torchtitan",
            {"model": replace(LLAMA, seq_len=4100), "cp": 2, "sequence_parallel": True},
            "divisible by 2 x cp x mp",
        ),
        ("torchtitan", {"recompute": "selective"}, "selective recomputation"),
        ("torchtitan", {"model": MIXTRAL, "ep": 2, "etp": 2}, "etp to be 1"),
        ("torchtitan", {"cp": 2}, "sharding to be divisible by cp"),
        ("torchtitan", {"model": MIXTRAL, "ep": 4}, "sharding x mp to be divisible by ep"),
        ("torchtitan", {"pp": 1, "sharding": 4}, "needs sharding_stage 3"),
    ],
)
def test_a_plan_that_a_framework_cannot_run_has_no_flags(framework, choices, message):
    with pytest.raises(StrategyError, match=message):
        price(**choices).arguments(framework)


def test_other_frameworks_are_refused():
    problem = {"model": LLAMA, "cluster": Cluster(device="h100", devices=8), "global_batch": 8}
    for call in (price().arguments, lambda name: plan(**problem, framework=name)):
        with pytest.raises(ValueError, match="'megatron' or 'torchtitan', not 'jax'"):
            call("jax")
    with pytest.raises(StrategyError, match=r"no layout of 8 .* torchtitan needs gradient_fp32"):
        plan(**problem, framework="torchtitan", gradient_fp32_sync=False)


def some_plans(framework):
    """Some of the best of several problems, and random choices that the framework should run."""
    pick = random.Random(0).choice
    windowed = replace(LLAMA, layers=30, window=1024, full_layers=10)
    models = [LLAMA, windowed, MIXTRAL, BIASED, GPT3, DEEPSEEK, replace(DEEPSEEK, mtp_layers=1)]
    cluster = Cluster(device="h100", devices=512)
    found = [
        each
        for model in (*models, LARGE)
        for each in plan(model, cluster, global_batch=1024, framework=framework)[:5]
    ]
    options = {
        **dict.fromkeys(("dp", "cp", "mp", "pp", "ep", "interleave"), (1, 1, 2, 4)),
        **dict.fromkeys(("sequence_parallel", "overlap", "gradient_fp32_sync"), (False, True)),
        **{"model": models, "etp": (1, 1, 2), "fused": (True, True, False)},
        **{"sharding": (1, 2, -1), "sharding_stage": (1, 1, 2, 3), "precision": ("bf16", "fp8")},
        "recompute": ("none", "selective", "full"),
    }
    while len(found) < 200:
        with contextlib.suppress(StrategyError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            each = price(**{name: pick(values) for name, values in options.items()})
            each.arguments(framework)
            found.append(each)
    return found


def megatron_model_flags(model):
    flags = (
        f"--num-layers {model.layers} --hidden-size {model.hidden} "
        f"--num-attention-heads {model.heads} --ffn-hidden-size {model.ffn_hidden} "
        f"--max-position-embeddings {model.seq_len} --position-embedding-type rope "
        "--mock-data --no-rope-fusion "
    )
    if not model.biases:
        flags += "--disable-bias-linear "
    if model.kv_heads < model.heads:
        flags += f"--group-query-attention --num-query-groups {model.kv_heads} "
    if model.experts:
        flags += f"--num-experts {model.experts} --moe-router-topk {model.experts_per_token} "
    return (flags + "--multi-latent-attention" * bool(model.kv_rank)).split()


@pytest.mark.slow
def test_megatron_accepts_the_flags_and_understands_the_plan(monkeypatch):
    if not (importlib.util.find_spec("megatron") and importlib.util.find_spec("megatron.training")):
        pytest.skip("no checkout of Megatron-LM is on PYTHONPATH")
    from megatron.core import parallel_state
    from megatron.core.transformer import transformer_config
    from megatron.core.transformer.moe import moe_utils
    from megatron.core.transformer.transformer_block import get_num_layers_to_build
    from megatron.training import arguments

    # What it would ask of a GPU and of Transformer Engine.
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: (10, 0))
    monkeypatch.setattr(arguments, "get_device_arch_version", lambda: 10)
    for module in (arguments, transformer_config):
        monkeypatch.setattr(module, "is_te_min_version", lambda *_, **__: True)
    for name in vars(moe_utils):
        if name.startswith("fused_"):
            monkeypatch.setattr(moe_utils, name, object())
    refusals = {}
    for each in some_plans("megatron"):
        monkeypatch.setenv("WORLD_SIZE", str(each.cluster.devices))
        flags = [*megatron_model_flags(each.model), *each.arguments("megatron")]
        monkeypatch.setattr(sys, "argv", ["pretrain_gpt.py", *flags])
        try:
            args = arguments.validate_args(arguments.parse_args())
            config = arguments.core_transformer_config_from_args(args)
        except (AssertionError, ValueError) as error:
            refusals[str(error)] = each
            continue
        assert (args.data_parallel_size, args.sequence_parallel) == (
            each.dp,
            each.sequence_parallel and each.mp > 1,
        )
        assert (config.virtual_pipeline_model_parallel_size or 1) == each.interleave
        chunks = range(each.interleave) if each.interleave > 1 else [None]
        parallel_state.set_virtual_pipeline_model_parallel_world_size(
            config.virtual_pipeline_model_parallel_size
        )
        layout = config.pipeline_model_parallel_layout
        count = (
            layout.get_num_layers_to_build if layout else partial(get_num_layers_to_build, config)
        )
        built = [count(vp_stage=c, pp_rank=s) for c in chunks for s in range(each.pp)]
        assert tuple(built) == each.chunk_layers
    assert not refusals, refusals


@pytest.mark.slow
def test_torchtitan_accepts_the_flags_and_understands_the_plan():
    if not importlib.util.find_spec("torchtitan"):
        pytest.skip("torchtitan is not on PYTHONPATH")
    import tyro
    from torchtitan.config import CompileConfig, ParallelismConfig, TrainingConfig
    from torchtitan.config.manager import ConfigManager, custom_registry
    from torchtitan.distributed import ParallelDims
    from torchtitan.distributed.activation_checkpoint import ActivationCheckpointingConfig, FullAC

    @dataclass
    class Sections:
        """Those of Trainer.Config, which needs the whole training stack to be imported."""

        training: TrainingConfig = field(default_factory=TrainingConfig)
        parallelism: ParallelismConfig = field(default_factory=ParallelismConfig)
        compile: CompileConfig = field(default_factory=CompileConfig)
        activation_checkpoint: ActivationCheckpointingConfig = field(default_factory=FullAC.Config)

    ConfigManager()  # Registers its rules.
    for each in some_plans("torchtitan"):
        flags = replace(each, precision="bf16").arguments("torchtitan")
        config = tyro.cli(Sections, args=flags, registry=custom_registry)
        dims = ParallelDims.from_config(config.parallelism, each.cluster.devices)
        assert (dims.dp_replicate * dims.dp_shard, dims.dp_shard * dims.cp) == (
            each.dp,
            each.sharding,
        )
        assert (dims.cp, dims.tp, dims.pp, dims.ep) == (each.cp, each.mp, each.pp, each.ep)
        assert dims.dp_shard * dims.cp * dims.tp % dims.ep == 0
        assert each.global_batch % (config.training.local_batch_size * each.dp) == 0
        assert (config.activation_checkpoint is None) == (each.recompute == "none")
        assert each.mp == 1 or config.parallelism.enable_sequence_parallel == each.sequence_parallel
        if parts := config.parallelism.module_fqns_per_model_part:
            assert (
                tuple(sum("layers." in name for name in part) for part in parts)
                == each.chunk_layers
            )
        assert bool(parts) == (each.pp > 1)


def test_ranks_lie_as_megatron_lays_them():
    found = price(MIXTRAL, cp=2, ep=4, etp=2)
    dense = Layout.from_megatron("tp-cp-ep-dp-pp", tp=2, cp=2, dp=4, pp=2)
    experts = Layout.from_megatron("tp-cp-ep-dp-pp", tp=2, ep=4, dp=2, pp=2)
    for ours, theirs in ((found.layout, dense), (found.expert_layout, experts)):
        for axis in ours.names:
            name = {"mp": "tp", "etp": "tp", "edp": "dp"}.get(axis, axis)
            assert sorted(ours.groups(axis).tolist()) == sorted(theirs.groups(name).tolist())
