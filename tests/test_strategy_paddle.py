"""Our strategy classes beside Paddle's own, which run on a `new_group` that makes no connection."""

import math
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import orthostrat

KINDS = {"dp": "DPGroup", "mp": "MPGroup", "sharding": "ShardingGroup", "pp": "PPGroup"}


@pytest.fixture(scope="module")
def fleet():
    pytest.importorskip("paddle", reason="paddlepaddle is not installed")
    from paddle.distributed.fleet.base import orthogonal_strategy, strategy_group

    yield SimpleNamespace(**vars(strategy_group) | vars(orthogonal_strategy))
    orthostrat.shutdown()


def as_rank(rank, size):
    def new_group(ranks):
        members = sorted(ranks)
        return SimpleNamespace(ranks=members, rank=members.index(rank) if rank in members else -1)

    orthostrat.shutdown()
    orthostrat.init("dry", rank=rank, world_size=size)
    return mock.patch.multiple(
        "paddle.distributed",
        is_initialized=lambda: True,
        get_rank=lambda: rank,
        get_world_size=lambda: size,
        new_group=new_group,
    )


def observe(module, degrees, fusion, ranks):
    axes = [(name, degree, getattr(module, KINDS[name])) for name, degree in degrees.items()]
    strategy = module.OrthogonalStrategy(axes, {"fused": fusion}, ranks)
    fused, pp = strategy.fused_strategy_group("fused"), strategy.strategy_group("pp")
    seen = {
        # Paddle orders these rows by the hashes of the other axes' names.
        "fused": (sorted(fused._list_of_ranks), fused.world_size, fused.group.ranks),
        "neighbours": (pp.rank_of_prev_stage, pp.rank_of_next_stage),
        "links": [group and group.ranks for group in pp.p2p_groups],
    }
    for name in degrees:
        axis = strategy.strategy_group(name)
        seen[name] = (list(axis._list_of_ranks), axis._rank, axis.world_size, axis.group.ranks)
        seen[f"rank in {name}"] = strategy.rank_in_strategy(name)
    return seen


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.permutations(list(KINDS)), st.data())
def test_a_rank_sees_what_it_sees_in_paddle(fleet, names, data):
    degrees = {name: data.draw(st.integers(1, 3)) for name in names}
    size = math.prod(degrees.values())
    fusion = data.draw(st.lists(st.sampled_from(names), unique=True))
    ranks = data.draw(st.none() | st.permutations(range(size)))
    with as_rank(data.draw(st.integers(0, size - 1)), size):
        assert observe(orthostrat, degrees, fusion, ranks) == observe(fleet, degrees, fusion, ranks)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda m: m.OrthogonalStrategy([("dp", 3, m.DPGroup)]),
        lambda m: m.OrthogonalStrategy([("dp", 4, m.DPGroup)], {"f": ["mp"]}),
        lambda m: m.OrthogonalStrategy([("dp", 4, m.DPGroup)]).strategy_group("mp"),
        lambda m: m.OrthogonalStrategy([("dp", 4, m.DPGroup)]).fused_strategy_group("dp"),
        lambda m: m.OrthogonalStrategy([("dp", 2, m.DPGroup)] * 2),
        lambda m: m.OrthogonalStrategy([("lambda", 4, m.DPGroup)]),
        lambda m: m.StrategyGroupBase([]),
        lambda m: m.MPGroup([[0, 1], [0, 2]]),
        lambda m: m.PPGroup([[1, 2]]),
    ],
)
def test_a_handler_for_paddles_error_catches_ours(fleet, misuse):
    with as_rank(0, 4), pytest.raises((AssertionError, ValueError)) as theirs:
        misuse(fleet)
    with pytest.raises(theirs.type):
        misuse(orthostrat)
