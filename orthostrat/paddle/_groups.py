"""Replacements for the classes of Paddle's `fleet.base.strategy_group`.

Paddle numbers groups as it makes them, so every rank makes all of them. Our private names are
mangled, because a subclass written for Paddle's classes may use any other name.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, SupportsIndex

import paddle.distributed as dist

import orthostrat
from orthostrat import Group, Layout, StrategyError
from orthostrat._core import _require_order
from orthostrat._rng import RNGStatesTracker
from orthostrat.paddle import _gloo, _job

Rows = Iterable[Iterable[SupportsIndex]]


def _new_group(ranks: list[int]) -> Any:
    with _gloo.own_store(ranks):
        return dist.new_group(ranks=ranks)


def _read_rows(list_of_ranks: Rows, job_size: int, has_stages: bool) -> list[list[int]]:
    """Checks every row first, so that no rank waits in a group that another rank has refused."""
    rows = []
    for number, ranks in enumerate(_require_order(list_of_ranks, "list_of_ranks")):
        if not isinstance(ranks, Iterable):
            raise TypeError(f"list_of_ranks is a list of lists, but row {number} is {ranks!r}")
        if has_stages:
            _require_order(ranks, "a pipeline's stages")
        try:
            rows.append(list(Layout({"row": -1}, iter(ranks)).ranks))
            _job.require_in_job(rows[-1], job_size)
        except StrategyError as error:
            raise StrategyError(f"row {number} of list_of_ranks: {error}") from None
    if not rows:
        raise StrategyError("list_of_ranks has no rows")
    return rows


class StrategyGroupBase:
    """This rank's Paddle groups among some rows of global ranks. Every rank must make it."""

    def __init__(self, list_of_ranks: Rows, *, keep_order: bool = False) -> None:
        _job.refuse_keep_order(keep_order)
        self._rank, job_size = _job.rank_and_size()
        self._list_of_ranks = _read_rows(list_of_ranks, job_size, isinstance(self, PPGroup))
        made = [(row, _new_group(row)) for row in self._list_of_ranks]
        self.list_of_group: list[Any] = [group for row, group in made if self._rank in row]
        self.random_states_tracker = RNGStatesTracker()
        self.__groups = tuple(self.list_of_group)
        self.__lengths = [len(row) for row in self._list_of_ranks]

    @property
    def group(self) -> Any:
        """This rank's Paddle group: None if it is in no row, a list if in several."""
        return self.__groups[0] if len(self.__groups) == 1 else list(self.__groups) or None

    @property
    def world_size(self) -> Any:
        """The length of a row, or a list of lengths if they differ."""
        return self.__lengths[0] if len(set(self.__lengths)) == 1 else list(self.__lengths)

    def add_random_seed(self, name: str, seed: int) -> None:
        """Add a random stream to this object's tracker."""
        self.random_states_tracker.add(name, seed)

    def get_random_states_tracker(self) -> RNGStatesTracker:
        """This object's own tracker."""
        return self.random_states_tracker

    def __repr__(self) -> str:
        return f"{type(self).__name__}(world_size={self.world_size}, group=<{self.group}>)"


def _refuse_several_rows(owner: StrategyGroupBase, kind: str) -> None:
    if (count := len(owner.list_of_group)) > 1:
        raise StrategyError(
            f"rank {owner._rank} is in {count} {kind} groups, but may be in only one"
        )


class DPGroup(StrategyGroupBase):
    """This rank's data-parallel group."""

    def __init__(self, list_of_ranks: Rows, *, keep_order: bool = False) -> None:
        super().__init__(list_of_ranks, keep_order=keep_order)
        _refuse_several_rows(self, "dp")


class MPGroup(StrategyGroupBase):
    """This rank's tensor-parallel group."""

    def __init__(self, list_of_ranks: Rows, *, keep_order: bool = False) -> None:
        super().__init__(list_of_ranks, keep_order=keep_order)
        _refuse_several_rows(self, "mp")


class ShardingGroup(StrategyGroupBase):
    """This rank's sharding group."""

    def __init__(self, list_of_ranks: Rows, *, keep_order: bool = False) -> None:
        super().__init__(list_of_ranks, keep_order=keep_order)
        _refuse_several_rows(self, "sharding")


def _neighbours(row: list[int], stage: int) -> tuple[int, int]:
    return row[stage - 1], row[(stage + 1) % len(row)]


def _make_p2p_groups(rows: list[list[int]]) -> dict[tuple[str, int], Any]:
    """A group for each direction and sender, in the order in which Paddle's class makes them."""
    p2p = {}
    for row in rows:
        for stage, sender in enumerate(row if len(row) > 1 else []):
            before, after = _neighbours(row, stage)
            p2p["forward", sender] = _new_group([sender, after])
            p2p["backward", sender] = _new_group([before, sender])
    return p2p


class PPGroup(StrategyGroupBase):
    """This rank's stage of a pipeline. Each row lists its stages in order."""

    def __init__(self, list_of_ranks: Rows, *, keep_order: bool = False) -> None:
        super().__init__(list_of_ranks, keep_order=keep_order)
        rank, rows = self._rank, self._list_of_ranks
        p2p = _make_p2p_groups(rows)
        _refuse_several_rows(self, "pp")
        self.__row = row = next((row for row in rows if rank in row), [])
        if p2p and not row:
            raise StrategyError(f"rank {rank} is in no pipeline of the PPGroup")
        self.__neighbours: tuple[int | None, int | None] = (None, None)
        self.__links: tuple[Any, Any, Any, Any] = (None, None, None, None)
        if len(row) > 1:
            self.__neighbours = before, after = _neighbours(row, row.index(rank))
            sending = p2p["forward", rank], p2p["backward", rank]
            self.__links = (*sending, p2p["backward", after], p2p["forward", before])

    @property
    def rank_of_prev_stage(self) -> int | None:
        """The global rank before this one on the ring; None at degree 1."""
        return self.__neighbours[0]

    @property
    def rank_of_next_stage(self) -> int | None:
        """The global rank after this one on the ring; None at degree 1."""
        return self.__neighbours[1]

    @property
    def p2p_groups(self) -> tuple[Any, Any, Any, Any]:
        """Paddle groups: (send_next, send_prev, recv_next, recv_prev). Four None at degree 1."""
        return self.__links

    # Paddle's class lacks what follows. Cached properties let a subclass assign to these names.

    @cached_property
    def stage(self) -> int | Any:
        """This rank's position in its row as given."""
        return self.__row.index(self._rank) if self.__row else None

    @cached_property
    def is_first_stage(self) -> bool:
        return self.__row[:1] == [self._rank]

    @cached_property
    def is_last_stage(self) -> bool:
        return self.__row[-1:] == [self._rank]

    @cached_property
    def embedding_group(self) -> Group | None:
        """The orthostrat Group of the first and last stage; None on those between."""
        return self.__native_pipeline().embedding_group

    def __native_pipeline(self) -> orthostrat.PPGroup:
        """An `orthostrat.PPGroup` of the same rows. It starts our job, so it is made lazily."""
        if self.__twin is None:
            _job.require_same_job()
            self.__twin = orthostrat.PPGroup(self._list_of_ranks)
        return self.__twin

    __twin: orthostrat.PPGroup | None = None

    def send_forward(self, tensor: Any, **options: Any) -> Any:
        """As in `orthostrat.PPGroup`, like the five below. They do not use `p2p_groups`."""
        return self.__native_pipeline().send_forward(tensor, **options)

    def recv_forward(self, tensor: Any, **options: Any) -> Any:
        return self.__native_pipeline().recv_forward(tensor, **options)

    def send_backward(self, tensor: Any, **options: Any) -> Any:
        return self.__native_pipeline().send_backward(tensor, **options)

    def recv_backward(self, tensor: Any, **options: Any) -> Any:
        return self.__native_pipeline().recv_backward(tensor, **options)

    def exchange(self, **transfers_and_options: Any) -> Any:
        return self.__native_pipeline().exchange(**transfers_and_options)

    def run(self, *passes_and_count: Any, **options: Any) -> None:
        self.__native_pipeline().run(*passes_and_count, **options)
