"""Strategies whose groups communicate."""

import itertools
import time

import numpy as np
import pytest

import orthostrat
from orthostrat import (
    DPGroup,
    Layout,
    MPGroup,
    OrthogonalStrategy,
    PPGroup,
    ShardingGroup,
    StrategyGroupBase,
)


def gathered_ranks(group):
    out = np.empty(group.nranks, "int64")
    group.all_gather(out, np.array([orthostrat.get_rank()]))
    return out.tolist()


def sum_of_ranks(group):
    total = np.array([orthostrat.get_rank()])
    group.all_reduce(total)
    return total.item()


@pytest.mark.ranks(2)
def test_what_paddle_asserts_of_a_strategy():
    def build(dp, mp, **options):
        axes = [("dp", dp, DPGroup), ("mp", mp, MPGroup)]
        axes += [("sharding", 1, ShardingGroup), ("pp", 1, PPGroup)]
        return OrthogonalStrategy(axes, {"checkness": ["mp", "sharding", "pp"]}, **options)

    for axis, fused_size, strategy in [
        ("dp", 1, build(2, 1)),
        ("mp", 2, build(1, 2, strategy_rank_list=[1, 0])),
    ]:
        along, fused = strategy.strategy_group(axis), strategy.fused_strategy_group("checkness")
        assert along.world_size == along.group.nranks == 2
        assert strategy.rank_in_strategy(axis) == orthostrat.get_rank()
        assert fused.world_size == fused.group.nranks == fused_size
    along.add_random_seed("local_seed", 123)
    along.add_random_seed("global_seed", 321)
    with along.get_random_states_tracker().rng_state("local_seed"):
        assert np.random.randint(1000) == np.random.RandomState(123).randint(1000)


@pytest.mark.ranks(2)
def test_what_paddle_asserts_of_the_group_classes():
    for kind in StrategyGroupBase, DPGroup, MPGroup, ShardingGroup:
        made, values = kind([[0, 1]]), np.array([1, 2, 3])
        made.group.all_reduce(values)
        assert (made.world_size, made.group.nranks, values.tolist()) == (2, 2, [2, 4, 6])

    pp, rank = PPGroup([[0, 1]]), orthostrat.get_rank()
    send_next, send_prev, recv_next, recv_prev = pp.p2p_groups
    assert pp.rank_of_prev_stage == pp.rank_of_next_stage == 1 - rank
    for sender in 0, 1:
        for outgoing, incoming in (send_next, recv_prev), (send_prev, recv_next):
            if rank == sender:
                outgoing.send(np.array([1, 2, 3]), outgoing.get_group_rank(1 - rank))
            else:
                values = np.zeros(3, "int64")
                incoming.recv(values, incoming.get_group_rank(1 - rank))
                assert values.tolist() == [1, 2, 3]


@pytest.mark.ranks(3)
def test_two_ranks_form_a_group_while_a_third_sleeps(tmp_path):
    done = tmp_path / "done"
    if orthostrat.get_rank() < 2:
        strategy = OrthogonalStrategy([("dp", 2, DPGroup)], {"all": ["dp"]}, [0, 1])
        strategy.connect()
        assert sum_of_ranks(strategy.strategy_group("dp").group) == 1
        done.touch()
    while not done.exists():
        time.sleep(0.01)


@pytest.mark.ranks(4)
def test_data_arrives_in_the_layouts_order():
    rank, order = orthostrat.get_rank(), [3, 1, 0, 2]
    assert gathered_ranks(DPGroup([order], keep_order=True).group) == order
    assert gathered_ranks(DPGroup([order]).group) == [0, 1, 2, 3]
    strategy = OrthogonalStrategy.from_layout(Layout({"dp": 2, "tp": 2}, order))
    assert gathered_ranks(strategy.group("tp")) == ([3, 1] if rank in (3, 1) else [0, 2])
    assert gathered_ranks(strategy.group("dp")) == ([3, 0] if rank in (3, 0) else [1, 2])

    plain, swapped = (
        OrthogonalStrategy.from_layout(Layout({"cp": 2, "tp": 2}, ranks))
        for ranks in ([0, 1, 2, 3], [0, 1, 3, 2])
    )
    assert gathered_ranks(swapped.group("tp")) == ([0, 1] if rank < 2 else [3, 2])
    assert gathered_ranks(plain.group("tp")) == ([0, 1] if rank < 2 else [2, 3])


@pytest.mark.ranks(8)
def test_dense_and_expert_gradients_use_their_own_groups():
    dense = Layout.from_megatron("tp-cp-ep-dp-pp", dp=8)
    experts = Layout.from_megatron("tp-cp-ep-dp-pp", tp=4, dp=2)
    dense.require_same_groups(experts, "pp")
    sums = [sum_of_ranks(OrthogonalStrategy.from_layout(g).group("dp")) for g in (dense, experts)]
    assert sums == [28, [4, 6, 8, 10][orthostrat.get_rank() % 4]]


@pytest.mark.ranks(2)
def test_forward_and_backward_never_cross_on_two_stages():
    pp, rank = PPGroup([[0, 1]]), orthostrat.get_rank()
    orders = list(itertools.permutations(range(4)))
    for number, (ahead, back) in itertools.product(range(24), [(1, 1), (3, 5)]):
        from_prev, from_next = np.zeros(ahead, "int64"), np.zeros(back, "int64")
        transfers = [
            ("send_forward", np.full(ahead, 10 + rank)),
            ("send_backward", np.full(back, 20 + rank)),
            ("recv_forward", from_prev),
            ("recv_backward", from_next),
        ]
        # The two ranks list the four in different orders.
        listed = [transfers[index] for index in orders[number * (1 + 4 * rank) % 24]]
        for way in "batch", "exchange", "tasks":
            from_prev[:] = from_next[:] = 0
            if way == "batch":
                with orthostrat.batch():
                    for method, tensor in listed:
                        getattr(pp, method)(tensor, wrap=True)
            elif way == "exchange":
                pp.exchange(**dict(listed), wrap=True)
            else:
                for task in [getattr(pp, m)(t, wrap=True, sync_op=False) for m, t in listed]:
                    task.wait()
            assert from_prev.tolist() == [11 - rank] * ahead
            assert from_next.tolist() == [21 - rank] * back


@pytest.mark.ranks(4)
@pytest.mark.parametrize("keep_order", [False, True])
def test_a_pipeline_in_a_custom_order(keep_order):
    row = [3, 1, 0, 2]
    strategy = OrthogonalStrategy([("pp", 4, PPGroup)], None, row, keep_order=keep_order)
    strategy.connect()
    pp, trail = strategy.strategy_group("pp"), np.full(4, -1)
    if not pp.is_first_stage:
        pp.recv_forward(trail)
    trail[pp.stage] = orthostrat.get_rank()
    if not pp.is_last_stage:
        pp.send_forward(trail, stream=None)
        pp.exchange(send_forward=None, recv_backward=trail, sync_op=False).wait()
    if not pp.is_first_stage:
        pp.send_backward(trail)
    assert trail.tolist() == row
    if pp.embedding_group:
        assert gathered_ranks(pp.embedding_group) == ([3, 2] if keep_order else [2, 3])


def test_one_stage_wraps_round_to_itself():
    pp, from_prev, from_next = PPGroup([[0]]), np.zeros(1), np.zeros(1)
    try:
        assert (pp.p2p_groups, pp.rank_of_next_stage) == ((None,) * 4, None)
        assert pp.embedding_group.ranks == [0]
        assert pp.exchange() is None
        sent = pp.send_backward(np.array([2.0]), wrap=True, sync_op=False)
        pp.exchange(send_forward=np.array([1.0]), recv_forward=from_prev, wrap=True)
        pp.recv_backward(from_next, wrap=True)
        sent.wait()
        assert (from_prev.item(), from_next.item()) == (1, 2)
    finally:
        orthostrat.shutdown()


@pytest.mark.ranks(2)
def test_an_exchange_refuses_a_receive_that_aliases_another_tensor():
    pp, room = PPGroup([[0, 1]]), np.arange(4) + 10 * orthostrat.get_rank()
    for other in ("send_forward", "send_backward", "recv_backward"):
        with pytest.raises(ValueError, match="received into may not share memory with"):
            pp.exchange(recv_forward=room[1:3], **{other: room[:2]}, wrap=True)
    sent = room[:1]
    pp.exchange(
        send_forward=sent,
        send_backward=sent,
        recv_forward=room[1:2],
        recv_backward=room[2:3],
        wrap=True,
    )
    assert room[1:3].tolist() == [10 - sent[0]] * 2
