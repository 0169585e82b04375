"""Estimates the cost of one plan, and searches for the best."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, SupportsIndex

from orthostrat import _core
from orthostrat._core import Layout, OrthogonalStrategy
from orthostrat._errors import NothingFitsError, StrategyError
from orthostrat._planner.arguments import WRITERS
from orthostrat._planner.cluster import Cluster, resolve_constants
from orthostrat._planner.coverage import find_unmeasured
from orthostrat._planner.formatting import (
    degrees_of,
    expert_degrees_of,
    format_axes,
    format_settings,
)
from orthostrat._planner.model import Model
from orthostrat._text import format_bytes

SEARCHES = ("dynamic_programming", "recursive_programming")

_CHOICES = (
    *("global_batch", "dp", "mp", "pp", "order", "micro_batch", "recompute", "interleave"),
    *("sequence_parallel", "sharding", "sharding_stage", "stage_layers"),
    *("overlap_gradients", "gradient_fp32_sync", "cp", "ep", "etp", "precision", "imbalance"),
    *("fused", "overlap"),
)
# By default, the first of these at which a plan fits.
HEADROOMS = (0.1, 0.05, 0.0)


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
    # These defaults serve pickles from before the fields existed.
    cp: int = 1
    ep: int = 1
    etp: int = 1
    precision: str = "bf16"
    imbalance: float = 1.0
    fused: bool = False
    overlap: bool = False

    chunk_layers: tuple[int, ...] = ()
    """The layers of each chunk, in the model's order: chunk c of stage s is at c * pp + s."""
    micro_batches: int
    """How many each replica runs in a step."""
    step_seconds: float
    utilisation: float
    """The model's own operations, nothing recomputed, as a share of the peak in `precision`."""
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

    @property
    def expert_layout(self) -> Layout | None:
        """The same ranks and stages on the axes pp, edp, ep and etp. None without experts."""
        return Layout(expert_degrees_of(self)) if self.model.experts else None

    @property
    def flash_attention(self) -> bool:
        return self.fused if self.model.flash_attention is None else self.model.flash_attention

    @property
    def unmeasured(self) -> tuple[str, ...]:
        """What this plan has that none of the runs behind the cost model had."""
        return find_unmeasured(self)

    def arguments(self, framework: str) -> list[str]:
        """The plan as flags of "megatron" or "torchtitan", to add to those of the model and data.

        Raises StrategyError if the framework cannot run it.
        """
        if framework not in tuple(WRITERS):
            raise ValueError(f"framework must be 'megatron' or 'torchtitan', not {framework!r}")
        return WRITERS[framework](self._estimate_again(framework=framework))

    def _estimate_again(self, **changes: Any) -> Plan:
        return _estimate({"model": self.model, "cluster": self.cluster} | self.choices | changes)

    def build_strategy(
        self,
        fused_strategy_dict: Mapping[str, Iterable[str]] | None = None,
        *,
        ranks: Iterable[SupportsIndex] | None = None,
        keep_order: bool = False,
    ) -> OrthogonalStrategy:
        """This rank's strategy. The job must have as many ranks as the cluster has devices.

        With experts, its attribute `experts` is the strategy of `expert_layout`.
        """
        require_job_of(self.cluster)
        layout = Layout(degrees_of(self), ranks)
        built = OrthogonalStrategy.from_layout(layout, fused_strategy_dict, keep_order=keep_order)
        self._add_experts(built, keep_order=keep_order)
        return built

    def _add_experts(
        self, strategy: OrthogonalStrategy, *, keep_order: bool
    ) -> OrthogonalStrategy | None:
        """For a model with experts, sets `strategy.experts` to their strategy on the same ranks."""
        if not self.model.experts:
            return None
        layout = Layout(expert_degrees_of(self), strategy.layout.ranks)
        experts = OrthogonalStrategy.from_layout(layout, keep_order=keep_order)
        vars(strategy)["experts"] = experts
        return experts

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
    flat = {
        each.name: getattr(part, each.name)
        for part in (model, cluster.device, cluster)
        for each in fields(part)
    }
    flat |= {"framework": None} | arguments
    # Each switch that is None follows the one before it.
    usual = cluster.device.fp8_tflops > 0
    for name in ("fused", "overlap", "overlap_gradients"):
        usual = flat[name] = usual if flat[name] is None else flat[name]
    is_fused = flat["fused"] is True
    if model.flash_attention is None:
        flat["flash_attention"] = is_fused
    return flat | resolve_constants(cluster.constants, fused=is_fused)


def _make_plan(given: dict[str, Any], found: dict[str, Any]) -> Plan:
    absent = ("cp",) * (found["cp"] == 1) + ("ep", "etp") * (not given["experts"])
    for axis in absent:
        del found["crosses_hosts"][axis]
    return Plan(model=given["model"], cluster=given["cluster"], **found)


def _estimate(arguments: dict[str, Any]) -> Plan:
    given = _flatten_arguments(arguments)
    return _make_plan(given, _core._estimate(given, given["stage_layers"]))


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
    overlap_gradients: bool | None = None,
    gradient_fp32_sync: bool = True,
    cp: int = 1,
    ep: int = 1,
    etp: int = 1,
    precision: str = "bf16",
    imbalance: float = 1.0,
    fused: bool | None = None,
    overlap: bool | None = None,
) -> Plan:
    """The step time and peak memory of these choices, whether or not they fit.

    Batches count sequences. `sharding` neighbours along dp and cp, or with -1 all, share the
    optimizer's state; from `sharding_stage` 2 the gradients too, and at 3 the weights. It is 1 by
    default, but -1 at those stages. `order` has the slowest axis first, and cp lies inside dp.
    `fused`, `overlap` and `overlap_gradients` are True by default on a device with fp8.
    """
    if sharding is None:
        sharding = 1 if sharding_stage == 1 else -1
    return _estimate(locals())


def _nothing_fits(closest: Plan, search: str, headroom: float, mp: int | None) -> NothingFitsError:
    name, amount = max(closest.memory_breakdown.items(), key=lambda item: item[1])
    others = f"; search {SEARCHES[0]!r} tries more layouts" * (search != SEARCHES[0])
    if mp is None and closest.cluster.devices > closest.cluster.per_host:
        others += "; mp crosses hosts only if it is given"
    limit = int(closest.capacity_bytes * (1 - headroom))
    kept = f" with a headroom of {headroom:g}" * (headroom > 0)
    error = NothingFitsError(
        f"no plan fits. The closest, {format_axes(closest)} {format_settings(closest)}, "
        f"needs {format_bytes(closest.memory_bytes)}, which is "
        f"{format_bytes(closest.memory_bytes - limit)} more than the "
        f"{format_bytes(limit)} that a device can use{kept}. Its largest part is "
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
    overlap_gradients: bool | None = None,
    gradient_fp32_sync: bool = True,
    cp: int | None = None,
    ep: int | None = None,
    etp: int | None = None,
    precision: str = "bf16",
    imbalance: float = 1.0,
    fused: bool | None = None,
    overlap: bool | None = None,
    headroom: float | None = None,
    framework: str | None = None,
) -> list[Plan]:
    """The plans that fit, fastest first: the best for each dp, cp, mp and pp that was tried.

    A choice of `estimate` that is given is kept, and mp crosses hosts only if it is given.
    `headroom` is the share of usable memory that stays free: by default a tenth, and less if
    nothing fits then. With `framework`, only what it can run is tried. Raises
    NothingFitsError rather than return no plan.
    """
    given = _flatten_arguments(locals())
    if search not in SEARCHES:
        raise ValueError(f"search must be {' or '.join(map(repr, SEARCHES))}, not {search!r}")
    if not isinstance(even_stages, bool):
        raise TypeError(f"even_stages must be True or False, not {even_stages!r}")
    is_greedy = search == "recursive_programming"
    given["allows_uneven"] = not (is_greedy or even_stages)
    for share in HEADROOMS if headroom is None else (headroom,):
        tried = [
            _make_plan(given, found)
            for found in _core._search(given | {"headroom": share}, is_greedy)
        ]
        limit = int(tried[0].capacity_bytes * (1 - share))
        if fitting := [each for each in tried if each.memory_bytes <= limit]:
            return sorted(fitting, key=lambda each: each.step_seconds)
        if not (closest := min(tried, key=lambda each: each.memory_bytes)).fits:
            break
    raise _nothing_fits(closest, search, headroom or 0, mp)
