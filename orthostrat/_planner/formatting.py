"""Formats the parts of a plan, for its repr, its errors and the report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orthostrat._planner.plans import Plan

_PLAIN = {"precision": "bf16", "recompute": "none", "interleave": 1, "sequence_parallel": False}
_UNSHARDED = {"sharding": 1, "sharding_stage": 1}


def degrees_of(chosen: Plan) -> dict[str, int]:
    """cp lies just inside dp, and is an axis only above 1."""
    degrees = {}
    for axis in chosen.order:
        degrees[axis] = getattr(chosen, axis)
        if axis == "dp" and chosen.cp > 1:
            degrees["cp"] = chosen.cp
    return degrees


def expert_degrees_of(chosen: Plan) -> dict[str, int]:
    replicas = chosen.dp * chosen.cp * chosen.mp // (chosen.ep * chosen.etp)
    return {"pp": chosen.pp, "edp": replicas, "ep": chosen.ep, "etp": chosen.etp}


def format_degrees(degrees: Mapping[str, int]) -> str:
    return " ".join(f"{axis}={degree}" for axis, degree in degrees.items())


def format_axes(chosen: Plan) -> str:
    """With the experts' degrees that are above 1."""
    experts = {axis: degree for axis in ("ep", "etp") if (degree := getattr(chosen, axis)) > 1}
    return format_degrees(degrees_of(chosen) | experts)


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
