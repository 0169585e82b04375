"""Replacements for Paddle's strategy classes, built on our layouts and Paddle's own groups."""

from orthostrat._interop.frameworks import require as _require

_require("paddle", "paddlepaddle", (3, 0))

from orthostrat._rng import RNGStatesTracker
from orthostrat.paddle._groups import (
    DPGroup,
    MPGroup,
    PPGroup,
    ShardingGroup,
    StrategyGroupBase,
)
from orthostrat.paddle._strategy import OrthogonalStrategy
from orthostrat.paddle._topology import CommunicateTopology

__all__ = [
    "CommunicateTopology",
    "DPGroup",
    "MPGroup",
    "OrthogonalStrategy",
    "PPGroup",
    "RNGStatesTracker",
    "ShardingGroup",
    "StrategyGroupBase",
]
