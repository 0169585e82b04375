"""Lets process groups, meshes and parallel wrappers that a script asks of GPUs run on the CPU."""

from __future__ import annotations

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import SyncBatchNorm

from orthostrat._interop import tensors, torch_simulation_private
from orthostrat._simulate.devices import on_cpu
from orthostrat._simulate.patching import convert_arguments, when_imported, wrap


def _drop(argument: object) -> None:
    return None


def _mesh_on_cpu(device_type: str) -> Any:
    if device_type == "cuda":
        warnings.filterwarnings("ignore", "DTensor random operators may not have complete support")
    return on_cpu(device_type)


def _shard_on_cpu(original: Any, /, *arguments: Any, **named: Any) -> None:
    """The first FSDP looks for a GPU unless it is given a device."""
    original(*arguments, **{**named, "device_id": on_cpu(0)})


def _split_group(
    original: Any,
    parent_pg: Any = None,
    split_ranks: Any = (),
    timeout: Any = None,
    pg_options: Any = None,
    group_desc: str | None = None,
    **named: Any,
) -> Any:
    """torch splits only the groups of an accelerator."""
    parent: Any = parent_pg or dist.group.WORLD
    for positions in split_ranks:
        if parent.rank() in positions:
            ranks = [dist.get_global_rank(parent, each) for each in positions]
            return dist.new_group(
                ranks,
                timeout,
                None,
                pg_options,
                use_local_synchronization=True,
                group_desc=group_desc,
            )
    return None


class _ExchangeStatistics(torch.autograd.Function):
    """Makes the calls of SyncBatchNorm, whose kernels are for GPUs only, and changes nothing."""

    @staticmethod
    def forward(context: Any, input: Tensor, group: Any) -> Tensor:
        context.group = group
        own = torch.zeros(2 * input.size(1) + 1)
        dist.all_gather(
            [torch.empty_like(own) for _ in range(dist.get_world_size(group))], own, group
        )
        return input.view_as(input)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        dist.all_reduce(torch.zeros(2 * gradient.size(1)), group=context.group)
        return gradient, None


def _normalise_locally(original: Any, layer: Any, input: Tensor) -> Any:
    if layer.training and dist.is_initialized() and dist.get_world_size(layer.process_group) > 1:
        input = _ExchangeStatistics.apply(input, layer.process_group)  # type: ignore[no-untyped-call]
    return super(SyncBatchNorm, layer).forward(input)


def install() -> None:
    c10d = torch_simulation_private.c10d
    # A torch without NCCL would warn that it has no timeout for it.
    c10d.default_pg_nccl_timeout = c10d.default_pg_nccl_timeout or c10d.default_pg_timeout
    for module in (dist, c10d):
        for name in ("init_process_group", "new_group"):
            convert_arguments(module, name, device_id=_drop)
        convert_arguments(module, "barrier", device_ids=_drop)
        wrap(module, "split_group", _split_group)
    convert_arguments(DeviceMesh, "__init__", device_type=_mesh_on_cpu)
    ddp = torch.nn.parallel.DistributedDataParallel
    convert_arguments(ddp, "__init__", device_ids=_drop, output_device=_drop)
    when_imported(
        "torch.distributed.fsdp",
        lambda module: wrap(module.FullyShardedDataParallel, "__init__", _shard_on_cpu),
    )
    # The hybrid sharding of torch 2.7 asserts that it gets an event.
    wrap(torch.cpu.Stream, "record_event", lambda original, stream: torch.cpu.Event())
    wrap(SyncBatchNorm, "forward", _normalise_locally)
    torch_simulation_private.allow_sync_batch_norm()
    # For our own groups: `connect(device)` and `stream=`.
    convert_arguments(tensors, "device_index", device=on_cpu)
    wrap(tensors, "stream_handle", lambda original, stream: None)
