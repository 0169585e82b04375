"""Formats the parts of a plan, for its repr, its errors and the report."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orthostrat._planner.plans import Plan

_PLAIN = {"recompute": "none", "interleave": 1, "sequence_parallel": False}
_UNSHARDED = {"sharding": 1, "sharding_stage": 1}


def format_bytes(size: int) -> str:
    for unit, name in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if size >= unit:
            return f"{size / unit:,.1f} {name}"
    return f"{size} B"


def degrees_of(chosen: Plan) -> dict[str, int]:
    return {axis: getattr(chosen, axis) for axis in chosen.order}


def format_axes(chosen: Plan) -> str:
    return " ".join(f"{axis}={degree}" for axis, degree in degrees_of(chosen).items())


def format_stages(stage_layers: Sequence[int]) -> str:
    """As Python, such as `[6]*15+[5]`."""
    runs = [(layers, len(list(same))) for layers, same in groupby(stage_layers)]
    return "+".join(f"[{layers}]" + f"*{count}" * (count > 1) for layers, count in runs)


def format_settings(chosen: Plan) -> str:
    """The micro-batch, and the choices that are not `estimate`'s defaults."""
    unusual = [key for key, value in (_PLAIN | _UNSHARDED).items() if getattr(chosen, key) != value]
    words = [f"{name}={getattr(chosen, name)!r}" for name in ("micro_batch", *unusual)]
    if len(set(chosen.stage_layers)) > 1:
        words.append(f"stage_layers={format_stages(chosen.stage_layers)}")
    return " ".join(words)
