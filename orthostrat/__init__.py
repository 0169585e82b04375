"""Parallel axes, groups and collectives for training on many devices."""

from orthostrat._core import Layout, RankTable
from orthostrat._errors import (
    BackendError,
    CollectiveError,
    CollectiveTimeoutError,
    Error,
    MismatchError,
    PeerLostError,
    StrategyError,
)

__all__ = [
    "BackendError",
    "CollectiveError",
    "CollectiveTimeoutError",
    "Error",
    "Layout",
    "MismatchError",
    "PeerLostError",
    "RankTable",
    "StrategyError",
]
