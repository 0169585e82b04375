"""A group's totals, the flight record on request, and going on after ranks are lost."""

import operator
import os
from collections.abc import Iterable
from typing import NamedTuple

from orthostrat import _core, _job
from orthostrat._errors import PeerLostError, StrategyError


class GroupStats(NamedTuple):
    """This rank's finished calls on a group, through any handle, since the group last connected."""

    __module__ = "orthostrat"  # type: ignore[misc]

    calls: int
    bytes: int
    """Of the calls' inputs, or of the outputs where this rank had none."""
    seconds: float
    """From each call to its end."""
    waited_for: dict[int, float]
    """By the global rank of each other member on this host: the seconds by which it came later."""


def write_record(folder: str | os.PathLike[str] | None = None) -> str:
    """Write this rank's flight record, by default into ORTHOSTRAT_RECORD_DIR. Returns its path."""
    made = _job.make_record_folder(folder)
    if not made:
        raise ValueError("give a folder, or set ORTHOSTRAT_RECORD_DIR")
    return _core._write_record(made)


def _leave_out(lost: set[int]) -> list[int]:
    ranks = [rank for rank in _core.live_ranks() if rank not in lost]
    if _core.get_rank() not in ranks:
        raise StrategyError(f"rank {_core.get_rank()} cannot regroup, as it is one of the lost")
    return ranks


def _meet(ranks: list[int], left_out: set[int], timeout: float | None) -> list[int]:
    while True:
        try:
            with _core.new_group(ranks, channel="regroup", timeout=timeout) as survivors:
                survivors.barrier()
            return ranks
        except PeerLostError as error:
            left_out.update(error.culprits)
            if ranks == (ranks := _leave_out(left_out)):
                raise


def regroup(lost: Iterable[int] = (), *, timeout: float | None = None) -> list[int]:
    """Fail all of this rank's groups, meet the other survivors, and return their global ranks.

    Every survivor calls it, and all get the same list. Those who are still waiting for this rank
    get a PeerLostError, and so come too. `lost` is left out beside those that are known to be gone:
    pass the error's `culprits`. Make new groups and strategies afterwards.
    """
    left_out = set(map(operator.index, lost))
    ranks = _leave_out(left_out)
    _core._fail_groups(sorted(set(range(_core.get_world_size())).difference(ranks)))
    _job.checkpoint_channels().clear()
    try:
        survivors = _meet(ranks, left_out, timeout)
        _job.note_survivors(list(survivors))
        return survivors
    finally:
        _core._end_regrouping()
