"""Going on without the ranks that were lost."""

import signal

import numpy as np
import pytest
from support.backends import on_backends
from support.devices import sum_of_ones
from support.jobs import build_strategy, die, fails, sync_ranks, wait_for_ranks
from support.processes import wait_until

import orthostrat
from orthostrat import CollectiveTimeoutError, PeerLostError, StrategyError


@on_backends(4, may_die=[1])
def test_survivors_in_other_groups_get_the_error_and_regroup(backend):
    strategy = build_strategy(dp=2, tp=2)
    groups = [strategy.group("tp"), strategy.group("dp")]
    assert [sum_of_ones(backend, group) for group in groups] == [2, 2]
    assert orthostrat.live_ranks() == [0, 1, 2, 3]
    sync_ranks()
    if orthostrat.get_rank() == 1:
        die()
    error = fails(
        PeerLostError, "rank 1", [1], lambda: [sum_of_ones(backend, g) for g in groups * 2]
    )
    assert orthostrat.regroup(error.culprits) == orthostrat.live_ranks() == [0, 2, 3]
    assert sum_of_ones(backend, build_strategy([0, 2, 3], dp=3, tp=1).group("dp")) == 3
    orthostrat.new_group([0, 2, 3], channel="end").barrier()


@pytest.mark.ranks(4, may_die=[2, 3])
def test_a_rank_that_dies_during_regroup_is_left_out():
    sync_ranks()
    rank = orthostrat.get_rank()
    if rank == 2:
        wait_until(lambda: 3 not in orthostrat.live_ranks())
    if rank >= 2:
        die()
    assert orthostrat.regroup() == [0, 1]
    assert orthostrat.new_group([0, 1]).all_gather_object(rank) == [0, 1]


@pytest.mark.ranks(3, may_die=[2])
def test_a_rank_that_dies_while_it_waits_for_a_late_survivor_is_left_out():
    sync_ranks()
    if orthostrat.get_rank() == 2:
        signal.setitimer(signal.ITIMER_REAL, 0.4)
    elif orthostrat.get_rank() == 1:
        wait_until(lambda: 2 not in orthostrat.live_ranks())
    assert orthostrat.regroup() == [0, 1]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("hosts", ["aaa", "abc"])
def test_a_rank_that_hangs_is_left_out(simulate_hosts, tmp_path, hosts):
    rank = simulate_hosts(hosts)
    sync_ranks()
    if rank == 2:
        wait_for_ranks(tmp_path, [0, 1])
        with pytest.raises(StrategyError, match="one of the lost"):
            orthostrat.regroup([2])
        return
    group = orthostrat.new_group(range(3), timeout=0.5)
    error = fails(CollectiveTimeoutError, "rank 2", [2], group.barrier)
    assert orthostrat.regroup(error.culprits) == [0, 1]
    assert build_strategy([0, 1], dp=2).group("dp").all_gather_object(rank) == [0, 1]
    (tmp_path / f"done{rank}").touch()


@pytest.mark.ranks(2)
def test_old_groups_fail_and_new_handles_work():
    old = orthostrat.new_group([0, 1])
    old.barrier()
    assert orthostrat.regroup() == [0, 1]
    with pytest.raises(PeerLostError, match="is regrouping"):
        old.barrier()
    orthostrat.new_group([0, 1]).all_reduce(tensor := np.ones(1))
    assert tensor[0] == 2


@pytest.mark.ranks(3, may_die=[2], timeout=30)
def test_regroup_wakes_a_survivor_in_a_group_that_the_other_never_made():
    sync_ranks()
    if orthostrat.get_rank() == 2:
        die()
    wait_until(lambda: 2 not in orthostrat.live_ranks())
    if orthostrat.get_rank() == 0:
        group = orthostrat.new_group([0, 1], channel="late")
        fails(PeerLostError, "rank 1 is regrouping without rank 2", [2], group.barrier)
    assert orthostrat.regroup() == [0, 1]
    orthostrat.new_group([0, 1], channel="late").barrier()
