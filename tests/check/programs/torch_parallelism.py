"""Correct uses of torch's own parallelism, written for 4 GPUs. The arguments name those to run."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

# The weights and activations are large enough that fake ones do not move.
WIDTH, ROWS = 256, 128


def layers(count=2):
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(count)))


def batch(rows=ROWS):
    return torch.randn(rows, WIDTH, device="cuda")


def train(model, steps=2, clip=nn.utils.clip_grad_norm_):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        loss = model(batch()).square().mean()
        assert torch.isfinite(loss)
        loss.backward()
        clip(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def ddp():
    model = DistributedDataParallel(layers().cuda(), device_ids=[rank], bucket_cap_mb=0.2)
    for _ in range(3):
        with model.no_sync():
            model(batch()).sum().backward()
        model(batch()).sum().backward()


def ddp_options():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    for options in ("find_unused_parameters", "static_graph", "gradient_as_bucket_view"):
        train(DistributedDataParallel(layers().to(rank), [rank], rank, **{options: True}), 3)
    model = DistributedDataParallel(layers().cuda())
    model.register_comm_hook(None, fp16_compress_hook)
    train(model)


def ddp_join():
    model = DistributedDataParallel(layers().append(nn.BatchNorm1d(WIDTH)).cuda())
    with model.join():
        train(model, 2 + rank % 3)


def ddp_mixed_precision():
    model = nn.SyncBatchNorm.convert_sync_batchnorm(layers().append(nn.BatchNorm1d(WIDTH)))
    model = torch.compile(DistributedDataParallel(model.cuda(), device_ids=[rank]))
    optimizer, scaler = torch.optim.Adam(model.parameters(), fused=True), torch.amp.GradScaler()
    for _ in range(2):
        with torch.autocast("cuda"):
            loss = model(batch()).float().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(layers().cuda())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, capturable=True)
    model(batch()).sum().backward()
    optimizer.step()
    optimizer.consolidate_state_dict()


def fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    policy, device = ModuleWrapPolicy({nn.Linear}), torch.cuda.current_device()
    model = FullyShardedDataParallel(layers(), auto_wrap_policy=policy, device_id=device)
    train(model, clip=lambda _, limit: model.clip_grad_norm_(limit))


def shard(model, mesh, **options):
    from torch.distributed.fsdp import fully_shard

    for module in (*model, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def fsdp2():
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
    from torch.distributed.fsdp import MixedPrecisionPolicy

    train(model := shard(layers(3), None, mp_policy=MixedPrecisionPolicy(torch.bfloat16)))
    get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))


def hsdp():
    train(shard(layers(3), init_device_mesh("cuda", (2, 2), mesh_dim_names=("copy", "shard"))))


def split_layers(mesh, **last):
    from torch.distributed.tensor import parallel

    model = layers().cuda()  # torch 2.7 would misread a plan with the path "0.0".
    parallel.parallelize_module(model[0][0], mesh, parallel.ColwiseParallel())
    parallel.parallelize_module(model[1][0], mesh, parallel.RowwiseParallel(**last))
    return model


def tensor_parallel():
    train(split_layers(init_device_mesh("cuda", (4,))))


def fsdp2_and_tensor_parallel():
    from torch.distributed.tensor import Shard

    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
    train(shard(split_layers(mesh["tp"], output_layouts=Shard(0)), mesh["dp"]))


def pipeline(name, mesh=None):
    from torch.distributed import pipelining

    group = mesh["pp"].get_group() if mesh else dist.new_group()
    size, own = group.size(), group.rank()
    if name in ("GPipe", "1F1B"):
        pieces = [own]
    else:
        pieces = [own, 2 * size - 1 - own if name in ("ZBVZeroBubble", "DualPipeV") else own + size]
    stages = [
        pipelining.PipelineStage(
            shard(layers(1), mesh["dp"]) if mesh else layers(1).cuda(),
            piece,
            size * len(pieces),
            torch.device("cuda", rank),
            group=group,
        )
        for piece in pieces
    ]
    kind = getattr(pipelining, f"Schedule{name}")
    schedule = kind(stages if stages[1:] else stages[0], 8, loss_fn=nn.functional.mse_loss)
    for _ in range(2):
        inputs = [batch(4 * ROWS)] if stages[0].is_first else []
        schedule.step(*inputs, target=batch(4 * ROWS) if stages[-1].is_last else None)


def pipeline_and_fsdp2():
    pipeline("1F1B", init_device_mesh("cuda", (2, 2), mesh_dim_names=("pp", "dp")))


def experts():
    """The splits of the all-to-all come from a router, and so from made-up values."""
    tokens, router = batch(4 * ROWS), nn.Linear(WIDTH, 4).cuda()
    chosen = router(tokens).softmax(-1).topk(2).indices.flatten()
    counts = torch.bincount(chosen, minlength=4)
    dist.all_to_all_single(arriving := torch.empty_like(counts), counts)
    received = tokens.new_empty(int(arriving.sum()), WIDTH)
    sent = tokens[chosen.argsort() // 2]
    dist.all_to_all_single(received, sent, arriving.tolist(), counts.tolist())
    assert len(received) > 0


rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
for case in sys.argv[1:]:
    torch.manual_seed(0)
    if case in globals():
        globals()[case]()
    else:
        pipeline(case)
    dist.barrier(device_ids=[rank])
dist.destroy_process_group()
