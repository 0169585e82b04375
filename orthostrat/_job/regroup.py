"""`regroup`: lets the surviving ranks go on after others are lost."""

import operator
from collections.abc import Iterable

from orthostrat import _core, _job
from orthostrat._errors import PeerLostError, StrategyError


def _leave_out(lost: set[int]) -> list[int]:
    ranks = [rank for rank in _core.live_ranks() if rank not in lost]
    if _core.get_rank() not in ranks:
        raise StrategyError(f"rank {_core.get_rank()} cannot regroup, as it is one of the lost")
    return ranks


def _agree_on_survivors(ranks: list[int], left_out: set[int], timeout: float | None) -> list[int]:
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
    """Fail all of this rank's groups, wait for the other survivors, and return their global ranks.

    Every survivor calls it, and all get the same list. Peers that are still waiting for this rank
    get a PeerLostError, so that they can regroup too. The ranks in `lost` are left out, as are
    those known to be gone: pass the error's `culprits`. Make new groups and strategies afterwards.
    """
    left_out = set(map(operator.index, lost))
    ranks = _leave_out(left_out)
    _core._fail_groups(sorted(set(range(_core.get_world_size())).difference(ranks)))
    _job.checkpoint_channels().clear()
    try:
        survivors = _agree_on_survivors(ranks, left_out, timeout)
        _job.set_survivors(list(survivors))
        return survivors
    finally:
        _core._end_regrouping()
