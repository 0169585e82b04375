"""What a ParallelContext's settings mean for a search."""

import inspect
from itertools import pairwise
from typing import Any

from orthostrat._core import ParallelContext
from orthostrat._errors import NothingFitsError, StrategyError
from orthostrat._planner.cluster import Cluster
from orthostrat._planner.model import Model
from orthostrat._planner.plans import Plan, plan, require_job_of

_AXES = ("pp", "dp", "mp")


def _read_settings(context: ParallelContext) -> list[tuple[str, Any, str]]:
    """The keywords of `plan` that the settings fix, each with its value and the setting's name."""
    same = {
        "search": "auto_parallel_search_mode",
        "pp": "pipeline_stages",
        "gradient_fp32_sync": "gradient_fp32_sync",
    }
    fixed = [
        (key, getattr(context, name), name) for key, name in same.items() if context.is_set(name)
    ]
    if context.enable_parallel_optimizer:
        fixed.append(
            ("sharding", context.optimizer_weight_shard_size, "optimizer_weight_shard_size")
        )
    elif context.is_set("enable_parallel_optimizer"):
        fixed.append(("sharding", 1, "enable_parallel_optimizer"))
    if context.strategy_ckpt_load_file:
        saved = context.load_strategy().layout
        order = tuple(name for name in saved.names if name != "cp")
        is_inside_dp = "cp" not in saved.names or ("dp", "cp") in pairwise(saved.names)
        if sorted(order) != sorted(_AXES) or not is_inside_dp:
            raise StrategyError(
                "a plan has the axes pp, dp and mp, and perhaps cp just after dp, but "
                f"strategy_ckpt_load_file has {saved.names}"
            )
        degrees = {"cp": 1} | dict(zip(saved.names, saved.degrees, strict=True))
        for key, value in (*degrees.items(), ("order", order)):
            fixed.append((key, value, "strategy_ckpt_load_file"))
    return fixed


def _merge_choices(context: ParallelContext, choices: dict[str, Any]) -> dict[str, Any]:
    """Adds the settings' choices. The default is no sharding, and ShardedParameters' stage 1.

    It is also no cp, as a script that does not pass `cp` would not know to split its sequences.
    """
    if unknown := choices.keys() - inspect.signature(plan).parameters.keys():
        raise StrategyError(
            f"{min(unknown)!r} is no keyword of plan, and the only axes are pp, dp, cp and mp, "
            "and ep and etp for experts"
        )
    given = {key: value for key, value in choices.items() if value is not None}
    if isinstance(given.get("order"), list):
        given["order"] = tuple(given["order"])
    for key, value, setting in _read_settings(context):
        if given.setdefault(key, value) != value:
            raise StrategyError(f"{key} is {given[key]!r}, but {setting} makes it {value!r}")
    if "cp" not in choices:
        given.setdefault("cp", 1)
    if given.setdefault("sharding_stage", 1) == 1:
        given.setdefault("sharding", 1)
    return given


def find_best(context: ParallelContext, /, model: Model, cluster: Cluster, **choices: Any) -> Plan:
    if (mode := context.parallel_mode) != "auto_parallel":
        raise StrategyError(
            f"to plan for a model, parallel_mode must be 'auto_parallel', not {mode!r}"
        )
    best = plan(model, cluster, **_merge_choices(context, choices))[0]
    if (steps := context.grad_accumulation_step) not in (1, best.micro_batches):
        raise StrategyError(
            f"grad_accumulation_step is {steps}, but {best!r} has {best.micro_batches} "
            "micro-batches in a step; set it from the plan, or give dp and micro_batch"
        )
    return best


def choose_plan(context: ParallelContext, keywords: dict[str, Any]) -> Plan:
    """For build_strategy, which has entered the job."""
    if missing := [name for name in ("model", "cluster", "global_batch") if name not in keywords]:
        raise StrategyError(
            "parallel_mode 'auto_parallel' plans from model, cluster and global_batch, but "
            f"build_strategy was given no {' or '.join(missing)}; to choose the degrees "
            "yourself, use 'semi_auto_parallel'"
        )
    if isinstance(keywords["cluster"], Cluster):
        require_job_of(keywords["cluster"])
    try:
        return find_best(context, **keywords)
    except NothingFitsError as error:
        if not context.strategy_ckpt_load_file:
            raise
        # The file shows that this layout has run, whatever this release estimates.
        return error.closest
