"""The methods of ParallelContext that build a strategy, and that save and load its files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, SupportsIndex

from orthostrat import _core, _job
from orthostrat._context import files, known_place
from orthostrat._context_files import SavedParameter, SavedStrategy
from orthostrat._core import Group, Layout, OrthogonalStrategy, ParallelContext
from orthostrat._errors import StrategyError
from orthostrat._paths import user_path
from orthostrat._placement import Placement

if TYPE_CHECKING:
    from orthostrat._planner import Cluster, Model, Plan

_WHOLE_MODEL_MODES = ("stand_alone", "data_parallel")

# Nobody waits for rank 0 to write a group file, so every rank remembers what the file will hold.
# Keyed by path, with the settings of the job that saved it.
_groups_being_saved: dict[str, tuple[object, Layout, Mapping[str, list[str]], bool]] = {}


def _enter_job(context: ParallelContext) -> None:
    if context.is_set("device_num") and known_place() is None:
        _job.init(rank=context.global_rank, world_size=context.device_num)
    context._check_job()


def _require_mode_allows(mode: str, degrees: Mapping[str, Any], source: str) -> None:
    if mode not in _WHOLE_MODEL_MODES:
        return
    for axis, degree in degrees.items():
        if degree != 1 and (mode, axis) != ("data_parallel", "dp"):
            fitting = "data_parallel" if axis == "dp" else "hybrid_parallel"
            raise StrategyError(
                f"{source} {axis}={degree}, which parallel_mode {mode!r} does not allow; "
                f"set parallel_mode to {fitting!r}"
            )


def _require_mode_chosen(context: ParallelContext, cause: str) -> None:
    if not context.is_set("parallel_mode") and (size := _core.get_world_size()) > 1:
        raise StrategyError(
            f"{cause}, so each of the job's {size} ranks would train alone; set parallel_mode to "
            "'data_parallel' or 'hybrid_parallel', or to 'stand_alone' if that is what you want"
        )


def _new_layout(
    context: ParallelContext, degrees: dict[str, Any], ranks: Iterable[SupportsIndex] | None
) -> Layout:
    mode, stages = context.parallel_mode, context.pipeline_stages
    if degrees.get("pp", stages) != stages:
        raise StrategyError(
            f"pp is {degrees['pp']!r}, but pipeline_stages, which sets it, is {stages}"
        )
    _require_mode_allows(mode, {"pp": stages}, "pipeline_stages asks for")
    _require_mode_allows(mode, degrees, "build_strategy was given")
    axes = {"pp": stages, "dp": -1} | degrees
    axes["mp"] = axes.pop("mp", 1)
    if mode == "stand_alone":
        if ranks is not None:
            raise StrategyError("parallel_mode 'stand_alone' has one rank, so it takes no ranks")
        _require_mode_chosen(context, "parallel_mode is not set")
        return Layout(axes, [_core.get_rank()])
    return _cover_job(axes, ranks)


def _cover_job(axes: Mapping[str, Any], ranks: Iterable[SupportsIndex] | None) -> Layout:
    size = _core.get_world_size()
    layout = Layout(axes, range(size) if ranks is None else ranks)
    if layout.size != size:
        raise StrategyError(
            f"ranks has {layout.size} entries, but must order all {size} of the job"
        )
    return layout


def plan(context: ParallelContext, /, model: Model, cluster: Cluster, **choices: Any) -> Plan:
    from orthostrat._planner.automatic import find_best

    return find_best(context, model, cluster, **choices)


def _wants_a_plan(context: ParallelContext, keywords: dict[str, Any]) -> bool:
    """A "model" that is an integer is the degree of an axis with that name."""
    if not hasattr(keywords.get("model", 1), "__index__"):
        return True
    return context.parallel_mode == "auto_parallel" and not context.strategy_ckpt_load_file


def _saved_layout(
    context: ParallelContext,
    layout: Layout,
    degrees: dict[str, Any],
    ranks: Iterable[SupportsIndex] | None,
) -> Layout:
    source = f"strategy_ckpt_load_file {context.strategy_ckpt_load_file!r} has"
    saved = dict(zip(layout.names, layout.degrees, strict=True))
    if context.is_set("parallel_mode"):
        _require_mode_allows(context.parallel_mode, saved, source)
    if context.is_set("pipeline_stages") and saved.get("pp", 1) != context.pipeline_stages:
        raise StrategyError(
            f"{source} pp={saved.get('pp', 1)}, but pipeline_stages is {context.pipeline_stages}"
        )
    for axis, degree in degrees.items():
        if degree not in (saved.get(axis, 1), -1):
            raise StrategyError(
                f"{source} {axis}={saved.get(axis, 1)}, but build_strategy was given {degree!r}"
            )
    if ranks is not None and list(ranks) != list(layout.ranks):
        raise StrategyError(f"{source} another order of ranks than build_strategy was given")
    if layout.size == 1 and context.parallel_mode == "stand_alone":
        _require_mode_chosen(context, f"{source} a layout of one rank and parallel_mode is not set")
        return Layout(saved, [_core.get_rank()])
    if layout.size != _core.get_world_size():
        raise StrategyError(
            f"{source} a layout of size {layout.size}, but the job's size is "
            f"{_core.get_world_size()}; to change layouts, build without it and use load_sharded"
        )
    return layout


def _apply_settings(
    context: ParallelContext, strategy: OrthogonalStrategy, fusions: Iterable[str]
) -> None:
    context._attach(strategy)
    owners = [
        *map(strategy.strategy_group, strategy.layout.names),
        *map(strategy.fused_strategy_group, fusions),
    ]
    for owner in owners:
        links = (*getattr(owner, "p2p_groups", ()), getattr(owner, "embedding_group", None))
        for group in (owner.group, *links):
            if group is not None:
                context._attach(group)


def _list_groups(
    layout: Layout, fusions: Mapping[str, list[str]], keep_order: bool
) -> dict[str, list[list[int]]]:
    axes_of = {name: [name] for name in layout.names}
    for name, axes in fusions.items():
        if not isinstance(name, str) or axes_of.setdefault(name, axes) != axes:
            raise StrategyError(
                f"for group_ckpt_save_file, a fusion's name must be a str and no axis's: {name!r}"
            )
    if layout.size == 1:
        return {name: [[rank] for rank in range(_core.get_world_size())] for name in axes_of}
    return {
        name: [row if keep_order else sorted(row) for row in layout.groups(*axes)]
        for name, axes in axes_of.items()
    }


def build_strategy(
    context: ParallelContext,
    /,
    fused_strategy_dict: Mapping[str, Iterable[str]] | None = None,
    *,
    ranks: Iterable[SupportsIndex] | None = None,
    keep_order: bool = False,
    **degrees: Any,
) -> OrthogonalStrategy:
    _core._require_order(ranks, "ranks")
    saved = load_strategy(context) if context.strategy_ckpt_load_file else None
    _enter_job(context)
    chosen = None
    if _wants_a_plan(context, degrees):
        from orthostrat._planner.automatic import choose_plan

        chosen = choose_plan(context, degrees)
        degrees = dict(zip(chosen.layout.names, chosen.layout.degrees, strict=True))
    if saved:
        layout = _saved_layout(context, saved.layout, degrees, ranks)
    elif chosen:
        layout = _cover_job(degrees, ranks)
    else:
        layout = _new_layout(context, degrees, ranks)
    fusions: Any = {} if fused_strategy_dict is None else fused_strategy_dict
    if isinstance(fusions, Mapping):
        fusions = {
            name: axes
            if isinstance(axes, str)
            else list(_core._require_order(axes, "a fusion's axes"))
            for name, axes in fusions.items()
        }
    strategy = OrthogonalStrategy.from_layout(layout, fusions, keep_order=keep_order)
    _apply_settings(context, strategy, fusions)
    if chosen and (experts := chosen._add_experts(strategy, keep_order=keep_order)):
        _apply_settings(context, experts, ())
    if path := context.group_ckpt_save_file:
        entry = _job.current_settings(), layout, fusions, keep_order
        _groups_being_saved[os.path.realpath(user_path(path))] = entry
    if _core.get_rank() == 0 or _job.is_dry():
        if path := context.group_ckpt_save_file:
            groups = _list_groups(layout, fusions, keep_order)
            files.write_groups(path, _core.get_world_size(), groups)
        if path := context.strategy_ckpt_save_file:
            files.write_strategy(path, layout, saved.parameters if saved else {})
    return strategy


def _choose_path(context: ParallelContext, setting: str, path: Any = None) -> str:
    if path is None and not (path := getattr(context, setting)):
        raise ValueError(f"there is no file to use: {setting} is not set")
    return os.fsdecode(path)


def save_strategy(
    context: ParallelContext, tensors: Mapping[str, Any], strategy: OrthogonalStrategy | Layout
) -> bool:
    from orthostrat._checkpoint.entries import read_entries
    from orthostrat._checkpoint.participants import Participants
    from orthostrat._checkpoint.parts import find_global_tensor, share_holdings

    if not (path := context.strategy_ckpt_save_file):
        return False

    def describe() -> dict[str, Any]:
        entries = read_entries(tensors, participants, is_written=False)
        for name, entry in entries.items():
            if entry.placement is None:
                raise TypeError(
                    f"tensors[{name!r}]: a strategy file holds placements, which a Part or a "
                    "DTensor lacks; pass (tensor, placement)"
                )
            placed[name] = entry.placement, entry.layout
        return entries

    def write() -> None:
        tensors = {
            name: each for held, each in zip(holdings, found, strict=True) for name in held.names
        }
        parameters = {
            name: SavedParameter(tensors[name].shape, tensors[name].dtype, *each)
            for name, each in placed.items()
        }
        files.write_strategy(path, participants.layout, parameters)

    placed: dict[str, tuple[Placement, Layout]] = {}
    with Participants(strategy, "save_strategy") as participants:
        holdings = share_holdings(participants, describe)
        found = participants.run_locally(lambda: list(map(find_global_tensor, holdings)))
        for theirs, _ in participants.share(lambda: placed):
            placed.update({name: each for name, each in theirs.items() if name not in placed})
        participants.run_on_first_rank(write)
    return True


def load_strategy(context: ParallelContext, path: Any = None) -> SavedStrategy:
    return files.read_strategy(_choose_path(context, "strategy_ckpt_load_file", path))


def _read_groups(path: str) -> tuple[int, dict[str, list[list[int]]]]:
    saved = _groups_being_saved.get(os.path.realpath(user_path(path)))
    if saved and saved[0] is _job.current_settings():
        return _core.get_world_size(), _list_groups(*saved[1:])
    return files.read_groups(path)


def load_groups(context: ParallelContext, path: Any = None) -> dict[str, Group]:
    path = _choose_path(context, "group_ckpt_save_file", path)
    size, groups = _read_groups(path)
    _enter_job(context)
    if size != _core.get_world_size():
        raise StrategyError(
            f"the group file {path!r} is for a job of size {size}, but this one's size is "
            f"{_core.get_world_size()}"
        )
    rank = _core.get_rank()
    return {
        name: context._new_group(row, name)
        for name, rows in groups.items()
        for row in rows
        if rank in row
    }
