"""Ranks whose strategy fingerprints differ."""

import time

import numpy as np
import pytest
from support.jobs import build_strategy, fails, wait_for_ranks

import orthostrat
from orthostrat import CollectiveTimeoutError, MismatchError


def both(one, other):
    return rf"different strategies: rank \d has \[({one}|{other})\], but rank \d has \[(?!\1\])"


@pytest.mark.ranks(4, timeout=30)
@pytest.mark.parametrize(
    ("odd", "shown"),
    [
        ({"dp": 1, "tp": 4}, "dp=1, tp=4"),
        ({"tp": 2, "dp": 2}, "tp=2, dp=2"),
        ({"dp": 2, "tp": 2, "ranks": [0, 2, 1, 3]}, r"dp=2, tp=2 over ranks \[0, 2, 1, 3\]"),
    ],
)
def test_both_layouts_are_shown_without_a_timeout(odd, shown):
    rank = orthostrat.get_rank()
    strategy = build_strategy(**odd) if rank == 3 else build_strategy(dp=2, tp=2)
    orthostrat.get_group().barrier()
    if rank >= 2:
        fails(MismatchError, both("dp=2, tp=2", shown), [3], strategy.group("tp").barrier)


@pytest.mark.ranks(2)
def test_equal_groups_of_different_strategies_give_no_result():
    rank, tensor = orthostrat.get_rank(), np.ones(1)
    group = (
        build_strategy(dp=2, tp=1).group("dp") if rank else build_strategy(dp=1, tp=2).group("tp")
    )
    fails(MismatchError, both("dp=2, tp=1", "dp=1, tp=2"), [0, 1], group.all_reduce, tensor)
    assert tensor[0] == 1


@pytest.mark.ranks(4)
def test_several_strategies_may_be_built_in_any_order_and_at_any_time():
    rank = orthostrat.get_rank()
    if rank == 0:
        early = build_strategy(dp=1, tp=4)
    first = build_strategy(dp=2, tp=2)
    orthostrat.get_group().barrier()  # With equal axis names, `early` alone would conflict.
    assert len(first.group("tp").all_gather_object(rank)) == 2
    if rank == 3:
        time.sleep(0.5)
    own = build_strategy([rank // 2 * 2, rank // 2 * 2 + 1], ep=2)
    assert len(own.group("ep").all_gather_object(rank)) == 2
    second = early if rank == 0 else build_strategy(dp=1, tp=4)
    assert second.group("tp").all_gather_object(rank) == [0, 1, 2, 3]


@pytest.mark.ranks(4)
def test_across_hosts_the_timeout_shows_both_layouts(simulate_hosts, tmp_path):
    rank = simulate_hosts("aabb")
    orthostrat.init(timeout=0.5)
    strategy = build_strategy(dp=2, tp=2) if rank < 2 else build_strategy(dp=1, tp=4)
    orthostrat.new_group(range(4), timeout=60).barrier()
    if rank == 0:
        group = strategy.group("dp")
        fails(CollectiveTimeoutError, both("dp=2, tp=2", "dp=1, tp=4"), [2], group.barrier)
        (tmp_path / "done0").touch()
    wait_for_ranks(tmp_path, [0])


@pytest.mark.ranks(3)
def test_strategies_over_different_ranks_do_not_conflict():
    rank = orthostrat.get_rank()
    groups = [build_strategy([0, 2], dp=2).group("dp")] if rank != 1 else []
    orthostrat.get_group().barrier()
    if rank == 2:
        time.sleep(0.3)
    groups += [build_strategy([1, 2], dp=2).group("dp")] if rank != 0 else []
    for group in groups:
        group.barrier()


@pytest.mark.ranks(4)
def test_across_hosts_a_strategy_of_one_stage_does_not_conflict(simulate_hosts, tmp_path):
    rank = simulate_hosts("aabb")
    orthostrat.init(timeout=0.5)
    strategy = build_strategy(pp=2, tp=2)
    build_strategy(strategy.group("tp").ranks, ep=2)
    orthostrat.new_group(range(4), timeout=60).barrier()
    if rank == 0:
        error = fails(CollectiveTimeoutError, "rank 2", [2], strategy.group("pp").barrier)
        (tmp_path / "done0").touch()
        assert "different strategies" not in str(error)
    wait_for_ranks(tmp_path, [0])
