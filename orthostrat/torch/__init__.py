"""For PyTorch: a `torch.distributed` backend, `DeviceMesh`, autograd collectives and training."""

from orthostrat._interop.frameworks import require as _require

_require("torch", "torch", (2, 7))

from orthostrat._torch_plugin import register as _register
from orthostrat.torch._autograd import (
    all_gather,
    all_to_all,
    copy_to_group,
    exchange_counts,
    gather_from_group,
    reduce_from_group,
    reduce_scatter,
    scatter_to_group,
)
from orthostrat.torch._backend import process_group
from orthostrat.torch._gradient_sync import sync_gradients
from orthostrat.torch._mesh import device_mesh, mesh_layout
from orthostrat.torch._optimizer.clipping import clip_grad_norm_
from orthostrat.torch._optimizer.sharded import ShardedOptimizer
from orthostrat.torch._pipeline import Pipeline

_register()

__all__ = [
    "Pipeline",
    "ShardedOptimizer",
    "all_gather",
    "all_to_all",
    "clip_grad_norm_",
    "copy_to_group",
    "device_mesh",
    "exchange_counts",
    "gather_from_group",
    "mesh_layout",
    "process_group",
    "reduce_from_group",
    "reduce_scatter",
    "scatter_to_group",
    "sync_gradients",
]
