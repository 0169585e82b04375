"""Fits the speed of a cluster's kernels to one measured step."""

from __future__ import annotations

import math
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orthostrat._planner.cluster import Cluster
    from orthostrat._planner.plans import Plan

_SLOWEST, _FASTEST = 0.01, 100.0


def calibrate(cluster: Cluster, plan: Plan, step_seconds: float) -> Cluster:
    if not hasattr(plan, "_estimate_again"):
        raise TypeError(f"plan must be a Plan, not {type(plan).__name__}")
    if isinstance(step_seconds, bool) or not isinstance(step_seconds, Real):
        raise TypeError(f"step_seconds must be a number, not {type(step_seconds).__name__}")
    if not 0 < step_seconds < math.inf:
        raise ValueError(f"step_seconds must be above 0 and finite, not {step_seconds}")
    if plan.cluster.device != cluster.device:
        raise ValueError(
            f"the plan is for {plan.cluster.device!r}, but the cluster has {cluster.device!r}"
        )

    def seconds_at(speed: float) -> float:
        measured_on = replace(
            plan.cluster, constants=replace(cluster.constants, kernel_speed=speed)
        )
        return plan._estimate_again(cluster=measured_on).step_seconds

    shortest = max(seconds_at(_FASTEST), plan.utilisation * plan.step_seconds)
    longest = seconds_at(_SLOWEST)
    if not shortest <= step_seconds <= longest:
        raise ValueError(
            f"no speed of the kernels gives {plan!r} a step of {step_seconds:g} s: it can take "
            f"from {shortest:.3g} s, at the peak of the devices or their links, to "
            f"{longest:.3g} s. Check that the time is in seconds and is of this plan, "
            "and measure the links"
        )
    slow, fast = _SLOWEST, _FASTEST
    while slow < (speed := math.sqrt(slow * fast)) < fast:
        slow, fast = (speed, fast) if seconds_at(speed) > step_seconds else (slow, speed)
    return replace(cluster, constants=replace(cluster.constants, kernel_speed=fast))
