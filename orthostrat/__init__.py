"""Parallel axes, groups and collectives for training on many devices."""

from orthostrat._core import (
    DPGroup,
    GradientSync,
    Group,
    Layout,
    MPGroup,
    OrthogonalStrategy,
    ParallelContext,
    PPGroup,
    RankTable,
    Schedule,
    ShardedParameters,
    ShardingGroup,
    StrategyGroupBase,
    Task,
    auto_parallel_context,
    batch,
    get_auto_parallel_context,
    get_group,
    get_local_rank,
    get_rank,
    get_world_size,
    is_initialized,
    live_ranks,
    new_group,
    reset_auto_parallel_context,
    set_auto_parallel_context,
    shared_zeros,
)
from orthostrat._errors import (
    BackendError,
    CheckpointError,
    CollectiveError,
    CollectiveTimeoutError,
    Error,
    MismatchError,
    NothingFitsError,
    PeerLostError,
    StrategyError,
)
from orthostrat._job import init, shutdown
from orthostrat._reduce_op import ReduceOp

__version__ = "0.1.0"

# Their modules are imported at first use, so that a job starts sooner.
_LAZY = {
    **dict.fromkeys(
        ("Cluster", "Constants", "Device", "Model", "Plan", "estimate", "plan"), "_planner"
    ),
    "GroupStats": "_watch",
    "Part": "_checkpoint.entries",
    "RNGStatesTracker": "_rng",
    "SaveTask": "_checkpoint.background",
    "compare_replicas": "_checkpoint",
    "Reshard": "_checkpoint.reshard",
    "get_hosts": "_job.hosts",
    "load_sharded": "_checkpoint",
    "nccl": "nccl",
    "regroup": "_job.regroup",
    "save_sharded": "_checkpoint",
    "verify": "_job.verify",
    "write_record": "_job.flight_record",
}

TYPE_CHECKING = False
if TYPE_CHECKING:
    from orthostrat import nccl
    from orthostrat._checkpoint import compare_replicas, load_sharded, save_sharded
    from orthostrat._checkpoint.background import SaveTask
    from orthostrat._checkpoint.entries import Part
    from orthostrat._checkpoint.reshard import Reshard
    from orthostrat._job.flight_record import write_record
    from orthostrat._job.hosts import get_hosts
    from orthostrat._job.regroup import regroup
    from orthostrat._job.verify import verify
    from orthostrat._planner import Cluster, Constants, Device, Model, Plan, estimate, plan
    from orthostrat._rng import RNGStatesTracker
    from orthostrat._watch import GroupStats
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        module = import_module(f"{__name__}.{_LAZY[name]}")
        globals()[name] = module if name == _LAZY[name] else getattr(module, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})


del TYPE_CHECKING

__all__ = [
    "BackendError",
    "CheckpointError",
    "Cluster",
    "CollectiveError",
    "CollectiveTimeoutError",
    "Constants",
    "DPGroup",
    "Device",
    "Error",
    "GradientSync",
    "Group",
    "GroupStats",
    "Layout",
    "MPGroup",
    "MismatchError",
    "Model",
    "NothingFitsError",
    "OrthogonalStrategy",
    "PPGroup",
    "ParallelContext",
    "Part",
    "PeerLostError",
    "Plan",
    "RNGStatesTracker",
    "RankTable",
    "ReduceOp",
    "Reshard",
    "SaveTask",
    "Schedule",
    "ShardedParameters",
    "ShardingGroup",
    "StrategyError",
    "StrategyGroupBase",
    "Task",
    "auto_parallel_context",
    "batch",
    "compare_replicas",
    "estimate",
    "get_auto_parallel_context",
    "get_group",
    "get_hosts",
    "get_local_rank",
    "get_rank",
    "get_world_size",
    "init",
    "is_initialized",
    "live_ranks",
    "load_sharded",
    "nccl",
    "new_group",
    "plan",
    "regroup",
    "reset_auto_parallel_context",
    "save_sharded",
    "set_auto_parallel_context",
    "shared_zeros",
    "shutdown",
    "verify",
    "write_record",
]
