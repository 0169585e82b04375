"""Estimates the cost of one plan, and searches for the best."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsIndex

from orthostrat import _core
from orthostrat._core import Layout, OrthogonalStrategy
from orthostrat._errors import NothingFitsError, StrategyError
from orthostrat._planner.cluster import Cluster
from orthostrat._planner.formatting import degrees_of, format_axes, format_bytes, format_settings
from orthostrat._planner.model import Model

SEARCHES = ("dynamic_programming", "recursive_programming")

_CHOICES = (
    *("global_batch", "dp", "mp", "pp", "order", "micro_batch", "recompute", "interleave"),
    *("sequence_parallel", "sharding", "sharding_stage", "stage_layers"),
    *("overlap_gradients", "gradient_fp32_sync"),
)


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan:
    """One way to train a model on a cluster, and what it costs. `estimate` and `plan` make them."""

    __module__ = "orthostrat"

    model: Model
    cluster: Cluster
    global_batch: int
    dp: int
    mp: int
    pp: int
    order: tuple[str, str, str]
    micro_batch: int
    recompute: str
    interleave: int
    sequence_parallel: bool
    sharding: int
    sharding_stage: int
    stage_layers: tuple[int, ...]
    overlap_gradients: bool
    gradient_fp32_sync: bool

    micro_batches: int
    """How many each replica runs in a step."""
    step_seconds: float
    utilisation: float
    """The model's own operations, nothing recomputed, as a share of the devices' peak."""
    memory_bytes: int
    """At the peak of the fullest rank."""
    capacity_bytes: int
    fits: bool
    breakdown: dict[str, float] = field(hash=False)
    """What the slowest stage spends `step_seconds` on."""
    memory_breakdown: dict[str, int] = field(hash=False)
    crosses_hosts: dict[str, bool] = field(hash=False)

    @property
    def choices(self) -> dict[str, Any]:
        """The keywords with which `estimate` gives this plan."""
        return {name: getattr(self, name) for name in _CHOICES}

    @property
    def layout(self) -> Layout:
        return Layout(degrees_of(self))

    def build_strategy(
        self,
        fused_strategy_dict: Mapping[str, Iterable[str]] | None = None,
        *,
        ranks: Iterable[SupportsIndex] | None = None,
        keep_order: bool = False,
    ) -> OrthogonalStrategy:
        """This rank's strategy. The job must have as many ranks as the cluster has devices."""
        require_job_of(self.cluster)
        layout = Layout(degrees_of(self), ranks)
        return OrthogonalStrategy.from_layout(layout, fused_strategy_dict, keep_order=keep_order)

    def __repr__(self) -> str:
        remark = "" if self.fits else ", which does not fit"
        return (
            f"<Plan {format_axes(self)} {format_settings(self)}: "
            f"{self.step_seconds:.3g} s a step, {format_bytes(self.memory_bytes)}{remark}>"
        )


def require_job_of(cluster: Cluster) -> None:
    if cluster.devices != (size := _core.get_world_size()):
        raise StrategyError(
            f"the cluster has {cluster.devices} devices, but the job's size is {size}"
        )


def _flatten_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    model, cluster = arguments["model"], arguments["cluster"]
    for given, kind in ((model, Model), (cluster, Cluster)):
        if not isinstance(given, kind):
            name = kind.__name__
            raise TypeError(f"{name.lower()} must be a {name}, not {type(given).__name__}")
    hardware = {**vars(cluster.device), **vars(cluster.constants), **vars(cluster)}
    return {**vars(model), **hardware, **arguments}


def estimate(
    model: Model,
    cluster: Cluster,
    *,
    global_batch: int,
    dp: int,
    mp: int,
    pp: int,
    micro_batch: int,
    recompute: str = "none",
    interleave: int = 1,
    sequence_parallel: bool = False,
    sharding: int | None = None,
    sharding_stage: int = 1,
    order: Sequence[str] = ("pp", "dp", "mp"),
    stage_layers: Sequence[int] | None = None,
    overlap_gradients: bool = False,
    gradient_fp32_sync: bool = True,
) -> Plan:
    """The step time and peak memory of these choices, whether or not they fit.

    Batches count sequences. `sharding` neighbours along dp, or with -1 all, share the optimizer's
    state; from `sharding_stage` 2 the gradients too, and at 3 the weights. It is 1 by default, but
    -1 at those stages. `order` has the slowest axis first.
    """
    if sharding is None:
        sharding = 1 if sharding_stage == 1 else -1
    found = _core._estimate(_flatten_arguments(locals()), stage_layers)
    return Plan(model=model, cluster=cluster, **found)


def _nothing_fits(closest: Plan, search: str) -> NothingFitsError:
    name, amount = max(closest.memory_breakdown.items(), key=lambda item: item[1])
    others = f"; search {SEARCHES[0]!r} tries more layouts" * (search != SEARCHES[0])
    error = NothingFitsError(
        f"no plan fits. The closest, {format_axes(closest)} {format_settings(closest)}, "
        f"needs {format_bytes(closest.memory_bytes)}, which is "
        f"{format_bytes(closest.memory_bytes - closest.capacity_bytes)} more than the "
        f"{format_bytes(closest.capacity_bytes)} that a device can use. Its largest part is "
        f"{name!r}, with {format_bytes(amount)}{others}"
    )
    error.closest = closest
    return error


def plan(
    model: Model,
    cluster: Cluster,
    *,
    global_batch: int,
    search: str = "dynamic_programming",
    dp: int | None = None,
    mp: int | None = None,
    pp: int | None = None,
    micro_batch: int | None = None,
    recompute: str | None = None,
    interleave: int | None = None,
    sequence_parallel: bool | None = None,
    sharding: int | None = None,
    sharding_stage: int | None = None,
    order: Sequence[str] | None = None,
    even_stages: bool = False,
    overlap_gradients: bool = False,
    gradient_fp32_sync: bool = True,
) -> list[Plan]:
    """The plans that fit, fastest first: the best for each set of degrees that the search tried.

    A choice of `estimate` that is given is kept. Raises NothingFitsError rather than return none.
    """
    given = _flatten_arguments(locals())
    if search not in SEARCHES:
        raise ValueError(f"search must be {' or '.join(map(repr, SEARCHES))}, not {search!r}")
    if not isinstance(even_stages, bool):
        raise TypeError(f"even_stages must be True or False, not {even_stages!r}")
    is_greedy = search == "recursive_programming"
    tried = [
        Plan(model=model, cluster=cluster, **found)
        for found in _core._search(given, is_greedy, not (is_greedy or even_stages))
    ]
    if not (fitting := [each for each in tried if each.fits]):
        raise _nothing_fits(min(tried, key=lambda each: each.memory_bytes), search)
    return sorted(fitting, key=lambda each: each.step_seconds)
