"""Parallel axes, groups and collectives for training on many devices."""

from orthostrat._core import (
    Group,
    Layout,
    RankTable,
    Task,
    batch,
    get_group,
    get_local_rank,
    get_rank,
    get_world_size,
    is_initialized,
    new_group,
)
from orthostrat._errors import (
    BackendError,
    CollectiveError,
    CollectiveTimeoutError,
    Error,
    MismatchError,
    PeerLostError,
    StrategyError,
)
from orthostrat._job import init, shutdown
from orthostrat._reduce_op import ReduceOp

__all__ = [
    "BackendError",
    "CollectiveError",
    "CollectiveTimeoutError",
    "Error",
    "Group",
    "Layout",
    "MismatchError",
    "PeerLostError",
    "RankTable",
    "ReduceOp",
    "StrategyError",
    "Task",
    "batch",
    "get_group",
    "get_local_rank",
    "get_rank",
    "get_world_size",
    "init",
    "is_initialized",
    "new_group",
    "shutdown",
]
